"""The patch between two sets of files.

git sees only their bytes, in a repository of ours with no work tree: no attribute, filter, hook or
config of the workspace's has any say, and the cost follows the size of the change, not of the tree.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.trees import Blob

MAX_DIFF_BYTES = 2**20
MAX_CHANGED_BYTES = 32 * 2**20
MAX_CHANGED_FILES = 2000
OVERSIZE_REASON = f"it is too large: a patch may hold {MAX_DIFF_BYTES >> 20} MiB, in {MAX_CHANGED_FILES} files"
OVERSIZE_PATCH = "This patch is too large: the workspace changed by more than a patch may hold.\n"
"""Stands for a patch past a limit. It applies nowhere, so it is graded as a bad patch."""


def make_patch(before: Mapping[str, Blob], after: Mapping[str, Blob]) -> str:
    """The patch, or `OVERSIZE_PATCH`."""
    if not before and not after:
        return ""
    size = max(sum(len(blob.data) for blob in side.values()) for side in (before, after))
    if size > MAX_CHANGED_BYTES or max(len(before), len(after)) > MAX_CHANGED_FILES:
        return OVERSIZE_PATCH
    with bare_repository() as repository:
        stream = b"".join((*commit("before", before.items()), *commit("after", after.items())))
        import_commits(repository, stream)
        options = ("-r", "-p", "--binary", "--find-renames", "-l200")
        patch = git("--git-dir=.", "diff-tree", *options, "before", "after", cwd=repository).stdout
    return patch.decode(errors="surrogateescape") if len(patch) <= MAX_DIFF_BYTES else OVERSIZE_PATCH


def ignored(source: Path, paths: Iterable[str]) -> set[str]:
    """Those of the paths that the pristine source's .gitignore files name."""
    names = b"".join(b"./" + os.fsencode(path) + b"\0" for path in paths)
    if not names:
        return set()
    with bare_repository() as repository:
        places = (f"--git-dir={repository}", "--work-tree=.", "-c", f"core.excludesFile={os.devnull}")
        found = git(*places, "check-ignore", "--no-index", "--stdin", "-z", cwd=source, stdin=names, check=False)
    return {os.fsdecode(name[2:]) for name in found.stdout.split(b"\0") if name}


@contextmanager
def bare_repository(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="darl-", dir=parent) as folder:
        yield start_repository(Path(folder))


def start_repository(folder: Path) -> Path:
    """Make the least that git takes for a repository, without the cost of a process."""
    for name in ("objects/pack", "objects/info", "refs/heads"):
        (folder / name).mkdir(parents=True)
    (folder / "HEAD").write_text("ref: refs/heads/main\n")
    return folder


def import_commits(repository: Path, stream: bytes) -> None:
    # Newer git refuses names such as git~1 unless told that no checkout needs protecting.
    values = ("fastimport.unpackLimit=0", "pack.compression=1", "core.protectNTFS=false", "core.protectHFS=false")
    settings = [word for value in values for word in ("-c", value)]
    git("--git-dir=.", *settings, "fast-import", "--quiet", "--depth=0", cwd=repository, stdin=stream)


def commit(branch: str, files: Iterable[tuple[str, Blob | None]], tree: str | None = None) -> Iterator[bytes]:
    """A commit with no parent, for `git fast-import`: `tree`, or nothing, with these files set or removed."""
    yield f"commit refs/heads/{branch}\ncommitter darl <darl@localhost> 1577836800 +0000\ndata 6\nStart\n".encode()
    if tree:
        yield f'M 040000 {tree} ""\n'.encode()
    for path, blob in files:
        name = b'"%s"' % re.sub(rb'[\x00-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], os.fsencode(path))
        yield (
            b"M %o inline %s\ndata %d\n%s\n" % (blob.mode, name, len(blob.data), blob.data)
            if blob
            else b"D %s\n" % name
        )
