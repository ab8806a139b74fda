"""From a path as a model writes it to a path inside the workspace."""

import difflib
import os
import posixpath
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from deepagents_rl.sandbox.workspace import Workspace
from deepagents_rl.tasks.trees import MAX_PATH_LENGTH

_ROOT_NAMES = ("testbed", "repo")
_INVENTED_FOLDERS = ("src", "lib")
_MAX_LINKS = 40


class Mistake(Exception):
    """The model asked for something that cannot be done. The message is its observation."""


class Place(NamedTuple):
    """Where a written path leads, with a note for the model if that is not quite what it wrote."""

    path: str
    """Relative to the repository, with no symlink in it. The root is ""."""
    note: str = ""


def locate(workspace: Workspace, written: str, *, must_exist: bool = True) -> Place:
    """Find what a path means. Raises `Mistake` if that is outside the repository, or missing."""
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", written) or len(os.fsencode(written)) > MAX_PATH_LENGTH:
        raise Mistake("That is not a valid path.")
    if not os.path.lexists(workspace.root / written.lstrip("/")):
        written = written.strip()
    parts = [part for part in posixpath.normpath(written.lstrip("/")).split("/") if part != "."]
    parts, _ = without_prefix(workspace, parts, _ROOT_NAMES)
    path = _follow(workspace, parts, written)
    if os.path.lexists(workspace.root / path):
        return Place(path)
    shorter, dropped = without_prefix(workspace, parts, _INVENTED_FOLDERS)
    if dropped:
        other = _follow(workspace, shorter, written)
        # A new file may well start a new src/, unless the rest of its path is already there.
        folder = "" if must_exist else posixpath.dirname(other)
        if os.path.lexists(workspace.root / other) or (folder and os.path.isdir(workspace.root / folder)):
            return Place(other, f"Note: there is no {dropped}/ folder; using {other or '/'}.\n")
    if must_exist:
        raise Mistake(f"{path} does not exist.{_nearest(workspace, path)}")
    return Place(path)


def without_prefix(workspace: Workspace, parts: list[str], names: tuple[str, ...]) -> tuple[list[str], str]:
    """Drop a first part that is one of `names`, unless the repository really has it."""
    if parts and parts[0] in names and not os.path.lexists(workspace.root / parts[0]):
        return parts[1:], parts[0]
    return parts, ""


def matching(workspace: Workspace, pattern: str, folder: str) -> list[str]:
    """The files under a folder that fit a glob. A pattern with no slash fits at any depth."""
    parts = [part for part in pattern.strip().split("/") if part not in ("", ".")]
    if not parts or len(pattern) > MAX_PATH_LENGTH:
        raise Mistake("Give a pattern such as *.py.")
    if "/" not in pattern:
        parts = ["**", *parts]
    parts = without_prefix(workspace, parts, _ROOT_NAMES + _INVENTED_FOLDERS)[0] or ["*"]
    start = len(folder) + 1 if folder else 0
    return [
        path
        for path in files_under(workspace, folder)
        if _fits(path[start:].split("/"), parts) or (start and _fits(path.split("/"), parts))
    ]


def files_under(workspace: Workspace, place: str) -> list[str]:
    return [path for path in workspace.files() if not place or path == place or path.startswith(f"{place}/")]


def _fits(names: list[str], parts: list[str]) -> bool:
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {i + 1 for i in reached if i < len(names) and fnmatchcase(names[i], part)}):
            return False
    return len(names) in reached


def _follow(workspace: Workspace, parts: list[str], written: str) -> str:
    """Resolve symlinks one part at a time, so that nothing outside is even looked at."""
    done: list[str] = []
    pending, links = parts[::-1], 0
    outside = Mistake(f"{written} is outside the repository.")
    while pending:
        part = pending.pop()
        if part == "..":
            if not done:
                raise outside
            done.pop()
        elif part.lower() == ".git":
            raise Mistake("The file tools do not reach into .git.")
        elif os.path.islink(place := workspace.root.joinpath(*done, part)):
            target, links = os.readlink(place), links + 1
            if links > _MAX_LINKS:
                raise Mistake(f"{written} is a loop of symbolic links.")
            if target.startswith("/"):
                root = workspace.inside(workspace.root)
                if not f"{target}/".startswith(f"{root}/"):
                    raise outside
                done, target = [], target.removeprefix(root)
            pending += target.split("/")[::-1]
        elif part not in ("", "."):
            done.append(part)
            if len(os.fsencode("/".join(done))) > MAX_PATH_LENGTH:
                raise Mistake("That path is too long.")
    return "/".join(done)


def _nearest(workspace: Workspace, path: str) -> str:
    files = workspace.files()
    by_name: dict[str, list[str]] = {}
    for real in (*files, *sorted({posixpath.dirname(file) for file in files} - {""})):
        by_name.setdefault(posixpath.basename(real).lower(), []).append(real)
    names = difflib.get_close_matches(posixpath.basename(path).lower()[:80], by_name, n=3, cutoff=0.7)
    parts = set(path.split("/"))
    near = [real for name in names for real in sorted(by_name[name], key=lambda p: -len(parts & set(p.split("/"))))]
    if near:
        return f" Did you mean: {', '.join(near[:3])}"
    top = dict.fromkeys("".join(file.partition("/")[:2]) for file in files)
    return f" The top level has: {', '.join(list(top)[:20])}"
