"""The code bundle on the Hub's `main`: the package, its pins, and the run's config and local inputs."""

import gzip
import hashlib
import io
import json
import os
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path

from deepagents_rl.errors import InputError
from deepagents_rl.hub.repo import HubRepo
from deepagents_rl.publishing import shipped
from deepagents_rl.secrets import Secrets

FORMAT_VERSION = 1
MAX_INPUT_BYTES = 1 << 30
_TOKEN_SHAPES = re.compile(rb"\bhf_[A-Za-z0-9]{30,}|\bsk-lf-[0-9a-f-]{36}|-----BEGIN [A-Z ]{0,20}PRIVATE KEY")


def build_bundle(inputs: Path, config: str, secrets: Secrets) -> dict[str, bytes]:
    """The bundle's files by path. The same sources give the same bytes, so an unchanged bundle makes no commit."""
    files = shipped.package_files()
    files["requirements.txt"] = "".join(f"{line}\n" for line in shipped.train_requirements()).encode()
    files["requirements.lock"] = shipped.lock().encode()
    files["kernel.toml"] = config.encode()  # for a script that has no settings, as in a fresh checkout
    refuse_secrets(files, secrets)
    files["inputs.tar.gz"] = _archive(inputs, secrets)
    digests = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    files["bundle.json"] = json.dumps({"format_version": FORMAT_VERSION, "files": digests}, indent=1).encode()
    return files


def upload_bundle(files: Mapping[str, bytes], repo: HubRepo) -> str:
    """Commit the bundle and give the commit. A final adapter and its model card stay as they are."""
    repo.open_for_writing()
    package = f"{shipped.PACKAGE.name}/"
    return repo.commit("main", files, "Update the code bundle", replaces=lambda path: path.startswith(package))


def refuse_secrets(files: Mapping[str, bytes], secrets: Secrets) -> None:
    """Fail on the user's secrets, and on anything shaped like one: these files are ours, and hold no test keys."""
    _refuse(
        {
            path: secrets.found_in(data) or (_TOKEN_SHAPES.search(data) and "a token or key")
            for path, data in files.items()
        }
    )


def _refuse(findings: Mapping[str, str | None]) -> None:
    if lines := [f"\n  {path} holds {name}" for path, name in findings.items() if name]:
        raise InputError(f"Nothing was uploaded, because:{''.join(lines)}\nTake the secrets out, and push again.")


def _archive(folder: Path, secrets: Secrets) -> bytes:
    """One archive, since the Hub keeps neither links nor executable bits."""
    paths = sorted(folder.rglob("*"))
    if (size := sum(path.lstat().st_size for path in paths)) > MAX_INPUT_BYTES:
        raise InputError(
            f"The local tasks and their sources take {size >> 20} MiB, and a bundle holds {MAX_INPUT_BYTES >> 20}. "
            "Put the tasks in a Hub dataset, and name their sources by git URL."
        )
    findings = {}
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", mtime=0) as zipped, tarfile.open(fileobj=zipped, mode="w") as archive:
        for path in paths:
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            content = b""
            if path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif path.is_dir():
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            else:
                content = path.read_bytes()
                entry.size, entry.mode = len(content), 0o755 if path.stat().st_mode & 0o100 else 0o644
            findings[f"the run's input {entry.name}"] = secrets.found_in(content)
            archive.addfile(entry, io.BytesIO(content))
    _refuse(findings)
    return buffer.getvalue()
