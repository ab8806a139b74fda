"""What the model is shown."""

from collections.abc import Mapping, Sequence

from deepagents_rl.envs.base import Prompt
from deepagents_rl.envs.code.fixed_files import FixedFile
from deepagents_rl.envs.code.lines import rewrites, split_lines
from deepagents_rl.envs.code.symbols import changed_functions, outline
from deepagents_rl.envs.prompts.excerpts import choose_windows, excerpt, prompt_bound, room_beside
from deepagents_rl.envs.prompts.worked_example import AREA_FIXED, AREA_ISSUE, AREA_PATH, AREA_SOURCE
from deepagents_rl.envs.search_replace.blocks import EditBlock, format_blocks
from deepagents_rl.records import Message, Task
from deepagents_rl.tools.editing import encodable

_THINK = "Think briefly in <think></think> tags, then write"
_FORMAT = format_blocks([EditBlock("path/of/file", ("old lines",), ("new lines",))])
_EXAMPLE_THOUGHT = "area adds the sides. It should multiply them."
_EXAMPLE_BLOCK = EditBlock(AREA_PATH, (split_lines(AREA_SOURCE)[-1],), (split_lines(AREA_FIXED)[-1],))
_NEW_FILE = "[a new file: leave SEARCH empty]"


def ask(
    task: Task, files: Sequence[FixedFile], budget: int, *, think: bool, example: bool, functions_only: bool
) -> tuple[Prompt, dict[str, list[range]]]:
    """A prompt of about `budget` tokens, and the lines of each file that it shows. Those to change are always there."""
    rules = f"Fix the issue. {_THINK if think else 'Write'} SEARCH/REPLACE edits. Copy the SEARCH lines exactly."
    # Shown both, a small model copies the placeholders and not the example.
    opening = [Message(role="system", content=rules if example else f"{rules}\n{_FORMAT}")]
    if example:
        opening += [
            _request(AREA_ISSUE, {AREA_PATH: AREA_SOURCE}),
            Message(role="assistant", content=answer(_EXAMPLE_THOUGHT, [_EXAMPLE_BLOCK], think=think)),
        ]
    issue = encodable(task.problem_statement.strip())
    lines = {file.path: split_lines(file.before) for file in files}
    needed = {file.path: [old for old, _ in rewrites(lines[file.path], split_lines(file.after))] for file in files}
    room = budget - prompt_bound([*opening, _request("", dict.fromkeys(lines, _NEW_FILE))])
    parts = {file.path: part for file in files if functions_only and (part := _changed_functions(file))}
    shown = choose_windows(lines, needed, room_beside(issue, room), task.instance_id, parts)
    listings = {
        file.path: excerpt(lines[file.path], shown[file.path], parts.get(file.path, ())) if file.before else _NEW_FILE
        for file in files
    }
    return Prompt(messages=(*opening, _request(issue, listings)), cuttable=(issue,)), shown


def answer(thought: str, blocks: Sequence[EditBlock], *, think: bool) -> str:
    return (f"<think>{thought}</think>\n" if think else "") + format_blocks(blocks)


def _changed_functions(file: FixedFile) -> set[int]:
    """Their lines, less the docstrings. Empty unless the fix changes only functions that are there already."""
    found = outline(file.before) if file.path.endswith(".py") else None
    names = changed_functions(file.before, file.after) if found else None
    if found is None or not names or not names <= {function.name for function in found.functions}:
        return set()
    spans = (range(function.first, function.last + 1) for function in found.functions if function.name in names)
    return {line - 1 for span in spans for line in span if line not in found.docstring_lines}


def _request(issue: str, listings: Mapping[str, str]) -> Message:
    files = "".join(f"\n\n### {path}\n{listing}" for path, listing in listings.items())
    return Message(role="user", content=f"Issue: {issue}{files}")
