"""`blind`: change one operator where the issue points, run the issue's example, and try the next if it still fails.

It knows how bugs are planted, and reads the source for free. Each try takes a turn, so it has as many test runs as a
model that ran one in every turn. In `search_replace` it has what the model has: the prompt's lines, and one answer.
"""

import re
from collections.abc import Container, Iterator
from itertools import chain

from deepagents_rl.agent.policies.scripted import Turns
from deepagents_rl.authoring.planted.bugs import single_bugs
from deepagents_rl.authoring.planted.python_files import PythonFile, load_python
from deepagents_rl.envs.agent import AgentEnv
from deepagents_rl.envs.code.changes import FileChange
from deepagents_rl.envs.code.edits import calls_that_make
from deepagents_rl.envs.code.ranking import FileSearch
from deepagents_rl.envs.code.symbols import definitions, line_span, parse
from deepagents_rl.envs.prompts.worked_example import named_files
from deepagents_rl.envs.search_replace.blocks import blocks_between
from deepagents_rl.envs.search_replace.environment import SearchReplaceEnv
from deepagents_rl.records import Task, ToolCall
from deepagents_rl.tasks.patches.writing import split_lines
from deepagents_rl.tools.parsing.fences import SHELLS, code_blocks

_REVERSIBLE = (
    *("flipped_comparison", "wrong_boundary", "wrong_operator", "swapped_and_or", "negated_condition", "off_by_one"),
    *("flipped_constant", "wrong_function", "swapped_arguments", "swapped_branches", "swapped_break_continue"),
)
"""The kinds of bug that a second one of the same kind can undo."""
_PASSED = "The example passes."


def blind_turns(env: AgentEnv, task: Task) -> Turns:
    """With no example to run, its first guess is its answer."""
    issue = task.problem_statement
    if (file := _suspect(env, task)) is None:
        return
    examples = [block.text for block in code_blocks(issue) if block.language in SHELLS] if env.can_test(task) else []
    command = " && ".join([*(f"({example}) >/dev/null 2>&1" for example in examples), f"echo {_PASSED}"])
    run = [ToolCall(name="execute", arguments={"command": command})] if examples else []
    present = "".join(file.lines)
    for guess in _guesses(file, issue, env.config.train.seed, range(len(file.lines))):
        result = yield env.write_turn(task, "", [*calls_that_make(FileChange(file.path, present, guess)), *run])
        if not run or _PASSED in result:
            return
        present = guess


def blind_answer(env: SearchReplaceEnv, task: Task) -> Turns:
    """Its first guess among the lines that the prompt shows."""
    for file, windows in env.shown(task).items():
        if file.path.endswith(".py") and (module := parse(file.before)):
            source = PythonFile(file.path, file.encoding, tuple(split_lines(file.before)), module)
            for guess in _guesses(source, task.problem_statement, env.config.train.seed, set(chain(*windows))):
                yield env.write_answer(blocks_between(file.path, file.before, guess, windows))
                return


def _suspect(env: AgentEnv, task: Task) -> PythonFile | None:
    """The file that the issue names, or else the one that matches it best."""
    with env.sandbox.workspace(task) as workspace:
        files, issue = frozenset(workspace.files()), task.problem_statement
        paths = named_files(issue, files) or FileSearch(issue, files, workspace.original).best(1)
        return load_python(workspace.root, paths[0]) if paths else None


def _guesses(file: PythonFile, issue: str, seed: int, shown: Container[int]) -> Iterator[str]:
    """First in the functions that the issue's opening sentence names, then in those that it mentions, then in any."""
    opening, words = (set(re.findall(r"\w+", text)) for text in (issue.partition(". ")[0], issue))
    lines: dict[int, list[int]] = {}
    for name, function, _ in definitions(file.module):
        parts = name.split(".")
        rank = 0 if opening.issuperset(parts) else 1 if parts[-1] in words else 2
        lines.setdefault(rank, []).extend(line + 1 for line in line_span(function) if line in shown)
    for rank in sorted(lines):
        for bug in single_bugs([(file, dict.fromkeys(lines[rank], (0,)))], seed, _REVERSIBLE):
            yield file.edited(bug.edits)
