"""How near an episode came to the reference fix, by what it read and what it changed. Each figure is 0 to 1."""

from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import PurePosixPath

from deepagents_rl.envs.changes import Change
from deepagents_rl.envs.likeness import change_likeness, changes_code
from deepagents_rl.envs.symbols import MODULE, functions_at, outline
from deepagents_rl.tasks.patches import is_test_path

_Place = tuple[str, str]


def reading_evidence(
    lines_read: Mapping[str, Set[int]], reference: Sequence[Change], files: Collection[str]
) -> dict[str, float]:
    """`lines_read` has the 1-based lines seen of each file that was opened; `files` is the whole repository."""
    fix = [change for change in _essential(reference) if change.before is not None]
    targets = {change.path for change in fix}
    aim = _aim({path for path in lines_read if path in files}, targets, files)
    seen: set[_Place] = set()
    wanted: set[_Place] = set()
    for change in fix:
        lines, source = lines_read.get(change.path, set()), change.before or ""
        parsed = outline(source) if change.is_python else None
        known = {function.name for function in parsed.functions} if parsed else set()
        if names := known & (change.functions or set()):
            wanted |= {(change.path, name) for name in names}
            seen |= {(change.path, name) for name in functions_at(source, lines)}
        else:  # the fix lies in no function that could have been read
            wanted.add((change.path, MODULE))
            seen |= {(change.path, MODULE)} if lines else set()
    opened = targets & lines_read.keys()
    return {"read_file": aim * _share(opened, targets), "read_function": aim * _overlap(seen, wanted)}


def editing_evidence(
    changes: Sequence[Change], reference: Sequence[Change], files: Collection[str]
) -> dict[str, float]:
    """`changes` is the final diff, so an edit that was taken back is not in it."""
    fix = {change.path: change for change in _essential(reference)}
    made = [change for change in changes if _counts(change.path, fix.keys()) and changes_code(change)]
    aim = _aim({change.path for change in made}, fix.keys(), files)
    # Wrecking the right file shows that it was found, and no more than reading it does.
    sound = [c for c in made if c.path in fix and not c.breaks_syntax and bool(c.after) == bool(fix[c.path].after)]
    stray = [change for change in made if change.path not in fix]
    return {
        "edit_file": aim * _share({change.path for change in sound}, fix.keys()),
        "edit_function": aim * _overlap(_places(sound), _places(list(fix.values()))),
        "likeness": change_likeness([*sound, *stray], list(fix.values())) if sound else 0.0,
    }


def _essential(reference: Sequence[Change]) -> list[Change]:
    """The fix without the tests and comments that came with it, unless it has nothing else."""
    return [c for c in reference if not is_test_path(c.path) and changes_code(c)] or list(reference)


def _counts(path: str, targets: Set[str]) -> bool:
    """Looking at tests and writing them is good practice, and neither earns nor costs."""
    return path in targets or not is_test_path(path)


def _aim(touched: Set[str], targets: Set[str], files: Collection[str]) -> float:
    """Precision, times the share of look-alike files that were left alone: trying them all is 0 in any repository."""
    suffixes = {PurePosixPath(path).suffix for path in targets}
    decoys = {path for path in files if PurePosixPath(path).suffix in suffixes and not is_test_path(path)} - targets
    return _share(targets, {path for path in touched if _counts(path, targets)}) * (1 - _share(touched, decoys))


def _places(changes: Sequence[Change]) -> set[_Place]:
    return {(change.path, name) for change in changes for name in change.functions or (MODULE,)}


def _overlap(found: Set[_Place], wanted: Set[_Place]) -> float:
    """Recall times precision."""
    return _share(found, wanted) * _share(wanted, found)


def _share(some: Set[object], whole: Set[object]) -> float:
    return len(some & whole) / len(whole) if whole else 0.0
