"""A local folder as a source: a copy of its files as they are now."""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from deepagents_rl.cache import build_once, digest
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.tasks.formats import read_rows
from deepagents_rl.tasks.rows import field_for
from deepagents_rl.tasks.sources.repositories import local_git
from deepagents_rl.tasks.sources.tree_writer import Allowance, TreeWriter

# Besides being of no use, most of these hold a copy of the code, and so of a planted bug's fix.
_LEFT_OUT = re.compile(
    r"(?:^|/)(?:\.git|\.hg|\.svn|__pycache__|\.(?:pytest|mypy|ruff)_cache|\.hypothesis|\.tox|\.nox|\.DS_Store)$"
    r"|\.py[co]$|\.py(?:~|\.orig|\.bak)$"
    r"|^(?:build/(?:lib|bdist)[^/]*|dist/[^/]*\.(?:whl|tar\.gz)|htmlcov|docs?/_build)$"
    r"|(?:^|/)\.env$|^secrets\.json$"
)
_TASK_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".jsonl.gz")
_LARGE_FOLDER = 500
_LARGE_FOLDER_RECHECK_S = 5


@dataclass
class _Snapshot:
    tree: Path
    watched: list[str]
    signature: list[tuple[int, ...]]
    checked_at: float


_snapshots: dict[tuple[Path, Path], _Snapshot] = {}


def folder_tree(folder: Path, trees: Path) -> Path:
    """The copy under `trees` of what `folder` holds. While nothing changes, a repeat call reads no file."""
    known = _snapshots.get((folder, trees))
    if known and known.tree.is_dir():
        if len(known.watched) > _LARGE_FOLDER and time.monotonic() - known.checked_at < _LARGE_FOLDER_RECHECK_S:
            return known.tree
        if _signature(known.watched) == known.signature:
            known.checked_at = time.monotonic()
            return known.tree

    paths, allowance = [], Allowance(str(folder))
    for path in _list(folder, "", trees.parent):
        allowance.reserve(0)  # a home folder, named by mistake, is refused before it is all listed
        paths.append(path)
    paths = sorted(set(paths))
    parents = {parent for path in paths for parent in Path(path).parents} | {Path()}
    watched = [str(folder / path) for path in (*paths, *map(str, parents))]
    signature = _signature(watched)
    try:
        files = [path for path in paths if not _is_task_file(folder / path)]
        name = _content_digest(folder, files)
        tree = build_once(trees / name, lambda draft: _copy(folder, files, draft, name))
    except (PermissionError, FileNotFoundError) as error:
        raise Fault(f"{error.filename}: {error.strerror}, so {folder} cannot be copied. Check that file.") from error
    _snapshots[folder, trees] = _Snapshot(tree, watched, signature, time.monotonic())
    return tree


def _signature(paths: list[str]) -> list[tuple[int, ...]]:
    signature: list[tuple[int, ...]] = []
    for path in paths:
        try:
            status = os.lstat(path)
            signature.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode))
        except OSError:
            signature.append(())
    return signature


def _list(root: Path, prefix: str, cache: Path) -> Iterator[str]:
    """The files and links under `prefix`. In a git work tree, those that git does not ignore."""
    here = root / prefix
    if here == cache or (prefix and (here / "pyvenv.cfg").exists()):
        return
    names = _git_names(here)
    if names is None:
        names = os.listdir(here)
    else:
        # git lists files, not folders, so a virtual environment is known by its marker among them.
        skipped = tuple(name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg"))
        skipped += (f"{cache.relative_to(here)}/",) if cache.is_relative_to(here) else ()
        names = [name for name in names if not name.startswith(skipped)]
    for name in names:
        path = prefix + name.rstrip("/")
        if any(_LEFT_OUT.search(str(part)) for part in (path, *Path(path).parents)):
            continue
        full = root / path
        if full.is_symlink() or full.is_file():
            yield path
        elif full.is_dir():
            yield from _list(root, path + "/", cache)


def _git_names(folder: Path) -> list[str] | None:
    if not (folder / ".git").exists():
        return None
    listed = local_git("ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=folder, check=False)
    return None if listed.returncode else [os.fsdecode(name) for name in listed.stdout.split(b"\0") if name]


def _is_task_file(path: Path) -> bool:
    """A task file that lives inside its own source would hand the model every fix."""
    if not path.name.endswith(_TASK_FILE_SUFFIXES) or path.is_symlink():
        return False
    try:
        _, row = next(read_rows(path), ("", {}))
    except InputError:
        return False
    found = set(map(field_for, row))
    return "instance_id" in found and bool(found & {"patch", "test_patch", "setup_patch"})


def _content_digest(folder: Path, files: list[str]) -> str:
    allowance = Allowance(str(folder))
    statuses = [(folder / path).lstat() for path in files]
    for status in statuses:
        allowance.reserve(status.st_size)
    entries = []
    for path, status in zip(files, statuses, strict=True):
        if stat.S_ISLNK(status.st_mode):
            entries.append((path, "link", os.readlink(folder / path)))
        else:
            with (folder / path).open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
            entries.append((path, "program" if status.st_mode & stat.S_IXUSR else "file", content))
    return digest("folder", entries)


def _copy(folder: Path, files: list[str], draft: Path, name: str) -> None:
    writer = TreeWriter(draft, str(folder))
    for path in files:
        source = folder / path
        if source.is_symlink():
            writer.link(path, os.readlink(source))
        else:
            with source.open("rb") as file:
                writer.file(path, file, executable=bool(source.stat().st_mode & stat.S_IXUSR))
    if _content_digest(draft, files) != name:
        raise Fault(f"{folder} changed while it was being copied. Try again while nothing writes to it.")
