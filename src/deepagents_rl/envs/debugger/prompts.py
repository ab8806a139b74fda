"""What the model is shown."""

from collections.abc import Sequence

from deepagents_rl.envs.base import Prompt
from deepagents_rl.envs.code.lines import split_lines
from deepagents_rl.envs.debugger.bugs import Bug
from deepagents_rl.envs.debugger.turns import Action, Confidence, Statement, format_turn
from deepagents_rl.envs.prompts.excerpts import choose_windows, excerpt, prompt_bound, room_beside, token_bound
from deepagents_rl.envs.prompts.worked_example import AREA_FIXED, AREA_ISSUE, AREA_PATH, AREA_SOURCE
from deepagents_rl.records import Message, Task
from deepagents_rl.tools.editing import encodable

_RULES = Message(
    role="system",
    content="""Find and fix the bug. It is in one function. Answer each turn with five fields:
OBSERVATION: what you see
HYPOTHESIS: the line, and what is wrong in it
CONFIDENCE: low, medium or high
ACTION: inspect_lines, run_tests, request_context, propose_fix or give_up
DETAIL: the lines to inspect, the name to look up, or the complete fixed function""",
)
_EXAMPLE_TURN = Statement(
    observation="area returns the sum of the sides.",
    hypothesis="Line 2 uses + on width and height, where it should use *.",
    confidence=Confidence.HIGH,
    action=Action.PROPOSE_FIX,
    detail=AREA_FIXED,
)


def opening(task: Task, bug: Bug, budget: int, *, example: bool) -> Prompt:
    """The issue and the numbered file, or as much of it around the bug as `budget` tokens allow."""
    messages = [_RULES]
    if example:
        messages += [
            _request(AREA_ISSUE, AREA_PATH, "\n".join(numbered(AREA_SOURCE))),
            Message(role="assistant", content=format_turn(_EXAMPLE_TURN)),
        ]
    issue, path, lines = encodable(task.problem_statement.strip()), bug.file.path, numbered(bug.file.before)
    room = room_beside(issue, budget - prompt_bound([*messages, _request("", path, "")]))
    windows = choose_windows({path: lines}, {path: _needed(bug, lines, room)}, room, task.instance_id)
    return Prompt(messages=(*messages, _request(issue, path, excerpt(lines, windows[path]))), cuttable=(issue,))


def numbered(source: str) -> list[str]:
    lines = split_lines(source)
    return [f"{number}|{line}" for number, line in enumerate(lines if lines[-1] else lines[:-1], 1)]


def _needed(bug: Bug, lines: Sequence[str], room: int) -> list[range]:
    """The whole function if there is room, as a fix has to rewrite it."""
    first, last = bug.reference.function.first, bug.reference.function.last
    if token_bound("\n".join(lines[first - 1 : last])) <= room:
        return [range(first - 1, last)]
    return [range(line - 1, line) for line in sorted(bug.reference.lines)]


def _request(issue: str, path: str, listing: str) -> Message:
    return Message(role="user", content=f"Issue: {issue}\n\n{path}\n{listing}")
