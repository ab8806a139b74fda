"""A reference fix as the calls that a careful agent would make: search, read, edit, test."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from deepagents_rl.envs.code.changes import FileChange
from deepagents_rl.envs.code.lines import rewrites
from deepagents_rl.envs.code.symbols import MODULE
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task, ToolCall
from deepagents_rl.tasks import source_tree
from deepagents_rl.tasks.patches.parsing import parse_patch
from deepagents_rl.tasks.patches.writing import split_lines
from deepagents_rl.tasks.paths import is_code
from deepagents_rl.tools.parsing import MAX_CALLS
from deepagents_rl.tools.toolbox import READ_LINES

_LINES_AROUND = 8
_LONGEST_GAP = 1
"""Unchanged lines that one edit spans, to save a second."""


class FixPlan(NamedTuple):
    """The calls of one demonstration, in order."""

    search: ToolCall
    outlines: list[ToolCall]
    """Default reads of the long files, for when the search does not give the line to read."""
    reads: list[ToolCall]
    edits: list[ToolCall]
    test: ToolCall | None
    summary: str
    needs_search: bool
    """False if the issue names every file and each is read whole, so that a search would add nothing."""


class Replacement(NamedTuple):
    """One edit. `old` occurs once when the edits before it have been made. The lines are the original's, from 0."""

    old: str
    new: str
    start: int
    end: int


def plan_fix(task: Task, reference: Sequence[FileChange], *, can_test: bool) -> FixPlan:
    files = parse_patch(task.patch)
    moved = any(file.old_path and file.new_path and file.old_path != file.new_path for file in files)
    if not reference or moved or len(files) != len(reference):
        cause = "its fix moves a file, or changes a link or a binary file" if files else "it has no `patch`"
        raise InputError(f"{task.instance_id}: no demonstration can be written, as {cause}. Leave the task out.")
    edits = []
    for change in reference:
        if change.after is None:
            edits.append(_call("execute", command=f"rm {shlex.quote(change.path)}"))
        elif not change.before:
            edits.append(_call("write_file", file_path=change.path, content=change.after))
        else:
            steps = replacements(change.before.removeprefix("\ufeff"), change.after.removeprefix("\ufeff"))
            edits += [_call("edit_file", file_path=change.path, old_string=s.old, new_string=s.new) for s in steps]
    reads = [read for change in reference for read in reads_of(change)]
    names = sorted(name for change in reference for name in change.functions or () if name != MODULE)
    summary = f"Fixed {', '.join(f'`{name}`' for name in names[:3] or [reference[0].path])}."
    unknown = any("offset" in r.arguments or r.arguments["file_path"] not in task.problem_statement for r in reads)
    test = _test(task, reference) if can_test else None
    search = search_for(task, reference)
    found = search.arguments.get("pattern") in {f"def {name.rpartition('.')[2]}" for name in names}
    long = dict.fromkeys(read.arguments["file_path"] for read in reads if "offset" in read.arguments and not found)
    outlines = [_call("read_file", file_path=path) for path in long if is_code(path)]
    return FixPlan(search, outlines, reads, edits, test, summary, needs_search=unknown)


def as_turns(plan: FixPlan, max_turns: int, write: Callable[[Sequence[ToolCall]], str]) -> tuple[str, ...]:
    """One call a turn, then the summary, where there is room.

    Otherwise the test and the outlines go first, then calls share turns, then a needless search goes, and last
    the summary.
    """
    for size in range(1, MAX_CALLS + 1):
        turns: list[Sequence[ToolCall]] = [[plan.search]]
        for calls in (plan.reads, plan.edits):
            turns += [calls[index * size : (index + 1) * size] for index in range(ceil(len(calls) / size))]
        if len(turns) < max_turns:
            break
    if plan.outlines and len(turns) + 1 < max_turns:
        turns.insert(1, plan.outlines[:MAX_CALLS])
    if len(turns) >= max_turns and not plan.needs_search:
        del turns[0]
    elif plan.test and len(turns) + 1 < max_turns:
        turns.append([plan.test])
    return (*map(write, turns), *([plan.summary] if len(turns) < max_turns else []))


def search_for(task: Task, reference: Sequence[FileChange]) -> ToolCall:
    """A search that leads to the fix, by a name from the issue if there is one: the model has no other."""
    words = set(re.findall(r"\w+", task.problem_statement))
    changed = [name for change in reference for name in sorted(change.functions or ()) if name != MODULE]
    definitions = [found for c in reference for found in re.findall(r"\b(def|class) (\w+)", c.before or "")]
    owners = {part for name in changed for part in name.split(".")}
    known = [(kind, name) for kind, name in definitions if name in words and not name.startswith("__")]
    if known:
        kind, name = max(known, key=lambda found: (found[1] in owners, found[0] == "def", len(found[1])))
        return _call("grep", pattern=f"{kind} {name}")
    present = words & set(re.findall(r"\w{6,}", reference[0].before or "")) if reference else set()
    return _call("grep", pattern=max(sorted(present), key=len)) if present else _call("ls", path="/")


def replacements(before: str, after: str) -> Iterator[Replacement]:
    """Short replacements that turn one text, which is not empty, into the other."""
    old, new = split_lines(before), split_lines(after)
    for i1, i2, j1, j2 in _changed_blocks(old, new):
        head, tail = new[:j1], old[i2:]
        current = "".join(head + old[i1:])
        above = below = 0
        while True:
            lead, trail = "".join(head[len(head) - above :]), "".join(tail[:below])
            found, put = lead + "".join(old[i1:i2]) + trail, lead + "".join(new[j1:j2]) + trail
            if found.endswith("\n") and put.endswith("\n") and _occurs_once(found.rstrip("\r\n"), current):
                end = 2 if found.endswith("\r\n") and put.endswith("\r\n") else 1
                found, put = found[:-end], put[:-end]
            if _occurs_once(found, current) and (found.strip() or found == current):
                break
            if above < len(head) and (above <= below or below == len(tail)):
                above += 1
            else:
                below += 1
        yield Replacement(found, put, i1, i2)


def _occurs_once(part: str, text: str) -> bool:
    return bool(part) and text.find(part) == text.rfind(part)


def _changed_blocks(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int, int, int]]:
    blocks: list[tuple[int, int, int, int]] = []
    for gone, come in rewrites(old, new):
        i1, j1 = gone.start, come.start
        if blocks and i1 - blocks[-1][1] <= _LONGEST_GAP:
            i1, _, j1, _ = blocks.pop()
        blocks.append((i1, gone.stop, j1, come.stop))
    return blocks


def reads_of(change: FileChange) -> list[ToolCall]:
    """Windows that show every line that an edit will quote."""
    if not (change.before and change.after):
        return []
    windows: list[tuple[int, int]] = []
    for step in replacements(change.before, change.after):
        reach = max(_LINES_AROUND, step.old.count("\n") - (step.end - step.start) + 1)
        start = max(0, step.start - reach)
        if windows and start <= windows[-1][1] + _LINES_AROUND:
            start = windows.pop()[0]
        windows.append((start, step.end + reach))
    if len(split_lines(change.before)) <= READ_LINES:
        return [_call("read_file", file_path=change.path)]
    return [_call("read_file", file_path=change.path, offset=start, limit=end - start) for start, end in windows]


def _test(task: Task, reference: Sequence[FileChange]) -> ToolCall | None:
    """A run of the tests that the repository already has for the fixed module."""
    if "pytest" not in (task.test_cmd or ""):
        return None
    tree, name = source_tree(task), f"test_{PurePosixPath(reference[0].path).stem}.py"
    found = min(
        (path.relative_to(tree).as_posix() for path in tree.rglob("test_*.py") if path.name == name), default=""
    )
    return _call("execute", command=f"python -m pytest -q {shlex.quote(found)} | tail -n 3") if found else None


def _call(name: str, **arguments: Any) -> ToolCall:
    return ToolCall(name=name, arguments=arguments)
