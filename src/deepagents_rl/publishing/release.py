"""Publishing a run: everything is checked first, then the bundle goes to the Hub and the kernel to Kaggle."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deepagents_rl.config import Config, dump_config, with_values
from deepagents_rl.config.loading import VARIABLES
from deepagents_rl.errors import DarlError
from deepagents_rl.hub.repo import HubRepo
from deepagents_rl.publishing import shipped
from deepagents_rl.publishing.bundle import build_bundle, refuse_secrets, upload_bundle
from deepagents_rl.publishing.forecast import forecast
from deepagents_rl.publishing.inputs import KNOWN_SIZES, needs_home_grader, pack_inputs, preview_tasks
from deepagents_rl.publishing.kaggle_account import KaggleAccount
from deepagents_rl.publishing.kernel import (
    SCRIPT,
    SECRETS_DATASET,
    KernelSettings,
    kernel_metadata,
    render_script,
    write_kernel,
)
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.secrets import WANDB_SETTINGS, Secrets, needed_secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    """A run that is ready to go, of which nothing has left this machine."""

    files: Mapping[str, bytes] = field(repr=False)
    settings: KernelSettings
    secrets: Mapping[str, str] = field(repr=False)
    """What the kernel must find on Kaggle."""
    forecast: Sequence[str]
    """Its tasks, hours and memory, as lines for the user."""


def prepare(config: Config, secrets: Secrets, overrides: Sequence[str] = ()) -> Release:
    required = ["HF_TOKEN", *needed_secrets(config, secrets)]
    given, sets = config, preview_tasks(config, Sandbox(config.sandbox), unread=KNOWN_SIZES)
    if needs_home_grader(config, sets) and not config.grader.url:
        required += ["SWE_GRADER_URL", "SWE_GRADER_TOKEN"]
    secrets.require(required if config.hub.repo_id else ["HF_REPO_ID", *required])

    # Settings from variables are in the config by now, but `--set` must also beat the variables on Kaggle.
    pinned = {item.partition("=")[0].strip(): item for item in overrides}
    pinned = {key: item for key, item in pinned.items() if key in VARIABLES.values()}
    if secrets.get("SWE_GRADER_URL") and "grader.url" not in pinned:
        config = with_values(config, {"grader.url": None})  # a tunnel's address is private, and changes
        required.append("SWE_GRADER_URL")
    with tempfile.TemporaryDirectory() as folder:
        config = pack_inputs(config, Path(folder))
        written = dump_config(config, only_set=True)
        refuse_secrets({"the run's config": written.encode()}, secrets)
        files = build_bundle(Path(folder), written, secrets)
    settings = KernelSettings(
        command="train",
        repo_id=config.hub.repo_id or "",
        commit="main",
        config=written,
        overrides=list(pinned.values()),
        required=sorted(set(required)),
    )
    refuse_secrets({SCRIPT: render_script(settings).encode()}, secrets)
    carried = {name: value for name in (*settings.required, *WANDB_SETTINGS) if (value := secrets.get(name))}
    lines = forecast(given, sets, secrets.get("HF_TOKEN"))
    _announce(config, settings, runs_tests=any(found.needs_grader for found in sets))
    return Release(files, settings, carried, lines)


def publish(release: Release, kernel: str, folder: Path, *, doctor: bool = False) -> None:
    """Upload the bundle, and write the kernel that is pinned to it into `folder`."""
    metadata = kernel_metadata(folder, kernel, gpu=not doctor)
    repo = HubRepo(release.settings.repo_id, release.secrets["HF_TOKEN"])
    commit = upload_bundle(release.files, repo)
    log.info(
        "Uploaded %s (%d files) to %s at commit %s.", shipped.PACKAGE, len(release.files), repo.repo_id, commit[:10]
    )
    write_kernel(folder, release.settings.replace(commit=commit, command="doctor" if doctor else "train"), metadata)


def launch(release: Release, config: Config, folder: Path, *, doctor: bool = False) -> str:
    """Publish, bring the secrets dataset up to date, and start the kernel. Gives its address."""
    account = KaggleAccount()
    kernel = kernel_id(config, account.username)
    if (status := account.status(kernel)) and status.is_active:
        raise DarlError(
            f"{kernel} is still {status.state}, and a second session would push over its state. Wait with `darl kaggle "
            "status` or cancel it on Kaggle. For a second run, set another kaggle.kernel and run.name."
        )
    with tempfile.TemporaryDirectory() as aside:
        if doctor:  # `folder` stays ready for training
            folder = Path(aside)
        publish(release, kernel, folder, doctor=doctor)
        dataset = f"{kernel.partition('/')[0]}/{SECRETS_DATASET}"
        log.info("Storing %s in the private dataset %s.", ", ".join(release.secrets), dataset)
        account.store_secrets(dataset, release.secrets)
        return account.push_kernel(folder)


def kernel_id(config: Config, username: str | None = None) -> str:
    """`owner/slug`. Kaggle's client is asked only if nothing else names the owner."""
    kernel = config.kaggle.kernel
    return kernel if "/" in kernel else f"{username or KaggleAccount().username}/{kernel}"


def _announce(config: Config, settings: KernelSettings, *, runs_tests: bool) -> None:
    trackers = [
        label
        for label, key in (("W&B", "WANDB_API_KEY"), ("Langfuse", "LANGFUSE_SECRET_KEY"))
        if key in settings.required
    ]
    task_specs = [stage.tasks for stage in config.all_stages()]
    where = "in the kernel"
    if "SWE_GRADER_TOKEN" in settings.required:
        where = "on the home grader" if config.grader.send == "all" else "in the kernel, or else on the home grader"
    log.info(
        "Run '%s' (%s mode) trains %s on %s. %s. Tracking: %s.",
        *(config.run.name, config.run.mode, config.model.id or "the default model", ", then ".join(task_specs)),
        f"Tests run {where}" if runs_tests else "No tests run",
        " and ".join(trackers) or "the run folder only",
    )
    early = bool(config.sft.examples) + sum(stage.steps or 0 for stage in config.stages if stage.score is None)
    if config.stages and config.run.mode == "full" and not config.train.epochs and config.train.steps <= early:
        log.warning(
            "The last stage begins after step %d, so train.steps=%d never reaches it.", early, config.train.steps
        )
