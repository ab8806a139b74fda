"""The built-in reward parts: how near an episode came to the reference fix, by what it read, changed and passed."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from contextlib import suppress
from pathlib import PurePosixPath
from statistics import fmean

from deepagents_rl.envs.code.changes import FileChange, changes_of
from deepagents_rl.envs.code.similarity import change_similarity, changes_code
from deepagents_rl.envs.code.symbols import MODULE, outline
from deepagents_rl.envs.rewards.part import EpisodeWork, RewardPart, damage_factor
from deepagents_rl.tasks.patches.parsing import PatchError, parse_patch
from deepagents_rl.tasks.paths import is_test_path
from deepagents_rl.tools.editing import decode

_Place = tuple[str, str]

_FREE_LINKED_FILES = 4
"""Files that call or import the fix's, or that it imports, which may be read at no cost."""
_FREE_OTHER_FILES = 3
_FREE_LINES = 300
"""Lines of each of the fix's files that may be read at no cost, beside the functions to fix."""
_MOST_STRAY_FILES = 50
"""A patch with this many more files than the fix has next to no precision, and is not worth parsing."""


def _measure_reading(work: EpisodeWork) -> dict[str, float]:
    """Whether the episode read the files and the functions that the fix changes.

    Looking around the fix is how one debugs, and is free. Only sweeping through a repository or a long file costs.
    """
    lines_read = work.lines_read
    fix = [change for change in _essential(work.reference) if change.before is not None]
    targets = {change.path for change in fix}
    if not (opened := targets & lines_read.keys()):
        return {"read_file": 0.0, "read_function": 0.0}
    decoys = _decoys(targets, work.files)
    others = decoys & lines_read.keys()
    linked = sum(_is_linked(path, decode(work.original(path) or b"")[0], fix) for path in others)
    free = min(linked, _FREE_LINKED_FILES)
    free += min((len(decoys) - free) // 2, _FREE_OTHER_FILES)
    precision = _precision(len(opened), max(len(others) - free, 0), len(decoys) - free)
    seen = [share for change in fix for share in _functions_seen(change, lines_read.get(change.path, set()))]
    return {"read_file": precision * _share(opened, targets), "read_function": precision * fmean(seen)}


def _measure_editing(work: EpisodeWork) -> dict[str, float]:
    """Whether the final diff changes what the fix does. An edit that was taken back is not in it.

    Each figure grows with similarity to the fix: junk in the right place shows no more than reading that place does.
    """
    if not (work.reference and (changes := _changes(work))):
        return {}
    fix = {change.path: change for change in _essential(work.reference)}
    made = [change for change in changes if changes_code(change)]
    sound = [c for c in made if c.path in fix and not c.breaks_syntax and bool(c.after) == bool(fix[c.path].after)]
    stray = [change for change in made if change.path not in fix and not is_test_path(change.path)]
    similarity = change_similarity([*sound, *stray], list(fix.values())) if sound else 0.0
    precision = similarity * _precision(
        len(sound), len(stray), len(_decoys(fix.keys(), work.files) | {c.path for c in stray})
    )
    return {
        "edit_file": precision * _share({change.path for change in sound}, fix.keys()),
        "edit_function": precision * _overlap(_places(sound), _places(list(fix.values()))),
        "likeness": similarity,
    }


TESTS = RewardPart("tests", 0.20, by_verdict=lambda verdict: (verdict and verdict.pass_frac) or 0.0)
READ_FILE = RewardPart("read_file", 0.05, _measure_reading)
READ_FUNCTION = RewardPart("read_function", 0.03, _measure_reading)
EDIT_FILE = RewardPart("edit_file", 0.04, _measure_editing, damage_factor)
EDIT_FUNCTION = RewardPart("edit_function", 0.06, _measure_editing, damage_factor)
SIMILARITY = RewardPart("likeness", 0.12, _measure_editing, damage_factor)


def _changes(work: EpisodeWork) -> list[FileChange]:
    """A new file that the fix does not have, such as a script that shows the bug, neither earns nor costs."""
    wanted = {change.path for change in work.reference}
    edited = [file.text for file in parse_patch(work.patch) if file.old_path or file.path in wanted]
    if 0 < len(edited) <= len(work.reference) + _MOST_STRAY_FILES:
        with suppress(PatchError):  # the model's doing, such as a folder in a file's place
            return changes_of("".join(edited), work.original)
    return []


def _essential(reference: Sequence[FileChange]) -> list[FileChange]:
    """The fix without the tests and comments that came with it, unless it has nothing else."""
    return [c for c in reference if not is_test_path(c.path) and changes_code(c)] or list(reference)


def _decoys(targets: Set[str], files: Collection[str]) -> set[str]:
    """The other files that a blind guess might pick. Tests are not among them: reading those is good practice."""
    suffixes = {PurePosixPath(path).suffix for path in targets}
    return {path for path in files if PurePosixPath(path).suffix in suffixes and not is_test_path(path)} - targets


def _precision(right: int, wrong: int, possible: int) -> float:
    """Precision, times the share of the possible wrong files that were left alone: trying them all is 0."""
    return right / (right + wrong) * (1 - wrong / possible) if wrong else 1.0


def _is_linked(path: str, text: str, fix: Sequence[FileChange]) -> bool:
    """Whether a file calls a function that the fix changes, or either of the two files imports the other."""
    names = {name.rpartition(".")[2] for change in fix for name in change.functions or ()}
    calls = any(re.search(rf"\b{re.escape(name)}\(", text) for name in names if not name.startswith("__"))
    return calls or any(_imports(text, change.path) or _imports(change.before or "", path) for change in fix)


def _imports(text: str, path: str) -> bool:
    module = PurePosixPath(path.removesuffix("/__init__.py")).stem
    return bool(re.search(rf"^[ \t#]*+(?:from|import|include|use)\b.*\b{re.escape(module)}\b", text, re.MULTILINE))


def _functions_seen(change: FileChange, lines: Set[int]) -> list[float]:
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


def _places(changes: Sequence[FileChange]) -> set[_Place]:
    return {(change.path, name) for change in changes for name in change.functions or (MODULE,)}


def _overlap(found: Set[_Place], wanted: Set[_Place]) -> float:
    """Recall times precision."""
    return _share(found, wanted) * _share(wanted, found)


def _share(some: Set[object], whole: Set[object]) -> float:
    return len(some & whole) / len(whole) if whole else 0.0
