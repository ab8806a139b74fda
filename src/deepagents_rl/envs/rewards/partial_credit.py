"""How near an episode came to the reference fix, by what it read and what it changed. Each figure is 0 to 1."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from pathlib import PurePosixPath
from statistics import fmean

from deepagents_rl.envs.code.changes import Change
from deepagents_rl.envs.code.symbols import MODULE, outline
from deepagents_rl.envs.rewards.similarity import change_likeness, changes_code
from deepagents_rl.tasks.paths import is_test_path
from deepagents_rl.tools.editing import decode

_Place = tuple[str, str]

_FREE_LINKED_FILES = 4
"""Files that call or import the fix's, or that it imports, which may be read at no cost."""
_FREE_OTHER_FILES = 3
_FREE_LINES = 300
"""Lines of each of the fix's files that may be read at no cost, beside the functions to fix."""


def reading_evidence(
    lines_read: Mapping[str, Set[int]],
    reference: Sequence[Change],
    files: Collection[str],
    original: Callable[[str], bytes | None],
) -> dict[str, float]:
    """`lines_read` has the 1-based lines seen of each file that was opened; `files` is the whole repository.

    Looking around the fix is how one debugs, and is free. Only sweeping through a repository or a long file costs.
    """
    fix = [change for change in _essential(reference) if change.before is not None]
    targets = {change.path for change in fix}
    if not (opened := targets & lines_read.keys()):
        return {"read_file": 0.0, "read_function": 0.0}
    decoys = _decoys(targets, files)
    others = decoys & lines_read.keys()
    linked = sum(_is_linked(path, decode(original(path) or b"")[0], fix) for path in others)
    free = min(linked, _FREE_LINKED_FILES)
    free += min((len(decoys) - free) // 2, _FREE_OTHER_FILES)
    aim = _aim(len(opened), max(len(others) - free, 0), len(decoys) - free)
    seen = [share for change in fix for share in _functions_seen(change, lines_read.get(change.path, set()))]
    return {"read_file": aim * _share(opened, targets), "read_function": aim * fmean(seen)}


def editing_evidence(
    changes: Sequence[Change], reference: Sequence[Change], files: Collection[str]
) -> dict[str, float]:
    """`changes` is the final diff, so an edit that was taken back is not in it.

    Each figure grows with likeness to the fix: junk in the right place shows no more than reading that place does.
    """
    fix = {change.path: change for change in _essential(reference)}
    made = [change for change in changes if changes_code(change)]
    sound = [c for c in made if c.path in fix and not c.breaks_syntax and bool(c.after) == bool(fix[c.path].after)]
    stray = [change for change in made if change.path not in fix and not is_test_path(change.path)]
    likeness = change_likeness([*sound, *stray], list(fix.values())) if sound else 0.0
    aim = likeness * _aim(len(sound), len(stray), len(_decoys(fix.keys(), files) | {c.path for c in stray}))
    return {
        "edit_file": aim * _share({change.path for change in sound}, fix.keys()),
        "edit_function": aim * _overlap(_places(sound), _places(list(fix.values()))),
        "likeness": likeness,
    }


def _essential(reference: Sequence[Change]) -> list[Change]:
    """The fix without the tests and comments that came with it, unless it has nothing else."""
    return [c for c in reference if not is_test_path(c.path) and changes_code(c)] or list(reference)


def _decoys(targets: Set[str], files: Collection[str]) -> set[str]:
    """The other files that a blind guess might pick. Tests are not among them: reading those is good practice."""
    suffixes = {PurePosixPath(path).suffix for path in targets}
    return {path for path in files if PurePosixPath(path).suffix in suffixes and not is_test_path(path)} - targets


def _aim(right: int, wrong: int, possible: int) -> float:
    """Precision, times the share of the possible wrong files that were left alone: trying them all is 0."""
    return right / (right + wrong) * (1 - wrong / possible) if wrong else 1.0


def _is_linked(path: str, text: str, fix: Sequence[Change]) -> bool:
    """Whether a file calls a function that the fix changes, or either of the two files imports the other."""
    names = {name.rpartition(".")[2] for change in fix for name in change.functions or ()}
    calls = any(re.search(rf"\b{re.escape(name)}\(", text) for name in names if not name.startswith("__"))
    return calls or any(_imports(text, change.path) or _imports(change.before or "", path) for change in fix)


def _imports(text: str, path: str) -> bool:
    module = PurePosixPath(path.removesuffix("/__init__.py")).stem
    return bool(re.search(rf"^[ \t#]*+(?:from|import|include|use)\b.*\b{re.escape(module)}\b", text, re.MULTILINE))


def _functions_seen(change: Change, lines: Set[int]) -> list[float]:
    """For each function that the fix changes in a file: 0 if unread, and otherwise 1, or less for a sweep."""
    parsed = outline(change.before or "") if change.is_python else None
    changed = change.functions or set()
    spans: dict[str, set[int]] = defaultdict(set)
    for name, first, last in parsed.functions if parsed else ():
        if name in changed:
            spans[name].update(range(first, last + 1))
    focus = _FREE_LINES / max(len(set(lines).difference(*spans.values())), _FREE_LINES)
    # A fix that lies in no function is read with any line of its file.
    return [focus * (not lines.isdisjoint(span)) for span in spans.values()] or [focus * bool(lines)]


def _places(changes: Sequence[Change]) -> set[_Place]:
    return {(change.path, name) for change in changes for name in change.functions or (MODULE,)}


def _overlap(found: Set[_Place], wanted: Set[_Place]) -> float:
    """Recall times precision."""
    return _share(found, wanted) * _share(wanted, found)


def _share(some: Set[object], whole: Set[object]) -> float:
    return len(some & whole) / len(whole) if whole else 0.0
