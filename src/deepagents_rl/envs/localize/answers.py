"""Reading the places that an answer names, and comparing them with those of the fix."""

import re
from collections.abc import Set

from deepagents_rl.envs.repository import repository_path
from deepagents_rl.records import Task
from deepagents_rl.tasks.patches.parsing import parse_patch
from deepagents_rl.tasks.paths import is_test_path
from deepagents_rl.tools.parsing import without_thinking

_DECORATION = re.compile(r"\s*+(?:[-*+]\s|\d++[.)]\s)?+\s*+")
_LOOKS_LIKE_PATH = re.compile(r"(?=.*?(?:/|\.\w))[\w./@+*-]++")
_SEPARATOR = re.compile(r"[,;] *+(?:and )?(?=\S)| and ")
_LONGEST_LINE = 1000


def files_to_change(task: Task) -> tuple[set[str], set[str]]:
    """The files to name, and those that neither earn nor cost: the fix's tests, and files that do not exist yet."""
    files = parse_patch(task.patch)
    every = {file.old_path or file.path for file in files}
    wanted = {file.old_path for file in files if file.old_path and not is_test_path(file.old_path)} or every
    return wanted, every - wanted


def named_places(answer: str, files: frozenset[str]) -> set[tuple[str, str]]:
    """Each line's path and function, which may be empty. Lines of prose name nothing."""
    places = set()
    for line in without_thinking(answer).split("\n"):
        line = _DECORATION.sub("", line[:_LONGEST_LINE], count=1).replace("`", "").replace("**", "")
        listed = [_place(part, files) for part in _SEPARATOR.split(line)]
        if all(path in files for path, _ in listed):
            places.update(listed)
        elif (place := _place(line, files))[0] in files or _LOOKS_LIKE_PATH.fullmatch(place[0]):
            places.add(place)
    return places


def _place(text: str, files: frozenset[str]) -> tuple[str, str]:
    path, _, name = text.rstrip(" \t\r\"',.").lstrip("\"'").partition("::")
    if repository_path(path, files) not in files:  # a remark may follow, but a real name may look like one
        path = re.split(r":| - | \(| #", path, maxsplit=1)[0].strip().replace("\\", "/")
    function = re.match(r"[\w.]*", name.strip().replace("::", "."))
    known = repository_path(path, files)
    return known if known in files else path, function[0] if function else ""


def f1(named: Set[object], wanted: Set[object]) -> float:
    return 2 * len(named & wanted) / (len(named) + len(wanted)) if wanted else 0.0


def qualified(place: tuple[str, str], functions: Set[tuple[str, str]]) -> tuple[str, str]:
    """A method may be named without its class."""
    path, name = place
    methods = (known for known in functions if known[0] == path and known[1].endswith(f".{name}"))
    return place if place in functions else min(methods, default=place)
