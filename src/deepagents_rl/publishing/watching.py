"""Following a kernel, and bringing its output home."""

import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.publishing.kaggle_account import KaggleAccount, KaggleUnreachable, KernelStatus

log = logging.getLogger(__name__)

POLL_S = 30.0
_MISSED_POLLS = 20


def current_status(account: KaggleAccount, kernel: str) -> KernelStatus:
    if (status := account.status(kernel)) is None:
        raise DarlError(f"Kaggle has no kernel {kernel} of yours. Run `darl kaggle push`, or check kaggle.kernel.")
    return status


def follow(account: KaggleAccount, kernel: str) -> Iterator[KernelStatus]:
    """The kernel's status, and each change of it until the session ends. A laptop may lose its network meanwhile."""
    status, missed = current_status(account, kernel), 0
    yield status
    while status.is_active:
        time.sleep(POLL_S)
        try:
            latest, missed = current_status(account, kernel), 0
        except KaggleUnreachable as error:
            if (missed := missed + 1) > _MISSED_POLLS:
                raise
            log.debug("%s", error)
            continue
        if latest != status:
            yield (status := latest)


def pull(account: KaggleAccount, kernel: str, out: Path) -> None:
    """Make `out` the kernel's run folder, with its log as `kernel.log`. It appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty, and pulling would overwrite it. Choose another --out.")
    if (status := current_status(account, kernel)).is_active:
        raise DarlError(f"{kernel} is still {status.state}, so it has no output yet. Wait with `darl kaggle status`.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".pulling-") as staging:
        account.download_output(kernel, Path(staging))
        run = Path(staging, "run")
        if not run.is_dir():
            log.warning("%s left no run folder, so there is only its log.", kernel)
            run.mkdir()
        (run / "kernel.log").write_text(account.log(kernel), encoding="utf-8")
        run.replace(out)
