"""One debugging episode: what each action does, and what the episode leaves to be scored."""

from collections.abc import Callable
from functools import cached_property
from itertools import islice

from deepagents_rl.envs.base import CUT_OFF, Outcome, Prompt, Step
from deepagents_rl.envs.code.fixed_files import diff_files, similarity_to_fix
from deepagents_rl.envs.debugger.bugs import Bug, Fix, read_fix
from deepagents_rl.envs.debugger.diagnosis import hypothesis_score, localization_score
from deepagents_rl.envs.debugger.prompts import numbered
from deepagents_rl.envs.debugger.turns import Action, Confidence, Statement, line_spans, parse_turn
from deepagents_rl.records import ToolCall
from deepagents_rl.sandbox import Workspace
from deepagents_rl.tools.editing import encodable
from deepagents_rl.tools.toolbox import Toolbox

_MOST_LINES = 120
_NO_TESTS = (4, 5)
"""pytest's exit statuses for a test file that only the grader has, and for nothing to collect."""
_CERTAINTY = {Confidence.LOW: 0.0, Confidence.MEDIUM: 0.5, Confidence.HIGH: 1.0}


class DebuggerSession:
    """Carries out each turn's action, and keeps the one statement and the one fix that will be scored."""

    def __init__(
        self, prompt: Prompt, bug: Bug, open_workspace: Callable[[], Workspace], test_cmd: str | None, max_chars: int
    ) -> None:
        """`test_cmd` is None where tests cannot run beside the model."""
        self.prompt, self.bug, self.test_cmd, self.max_chars = prompt, bug, test_cmd, max_chars
        self._open_workspace = open_workspace
        self.turns = self.wasted = self.readings = 0
        self.taken: set[tuple[Action, str]] = set()
        self.certainty = 0.0
        """The highest stated, so that backing down after the tests have failed does not pay."""
        self.statement: Statement | None = None
        """The one that came with the last fix, or else the last."""
        self.fix: Fix | None = None

    @cached_property
    def workspace(self) -> Workspace:
        """Made on first use: many episodes only read the one file."""
        return self._open_workspace()

    def step(self, text: str, *, cut_off: bool = False, forced: bool = False) -> Step:
        statement = CUT_OFF.observations[0] if cut_off else parse_turn(text)
        if isinstance(statement, Statement) and statement.action is Action.GIVE_UP:
            return Step(role="user", done=True)  # whatever else it says earns nothing
        self.turns += 1
        if isinstance(statement, str):
            return self._refuse(statement)
        fix = read_fix(self.bug, statement.detail) if statement.action is Action.PROPOSE_FIX else self.fix
        if (key := self._identify(statement, fix)) in self.taken:
            return self._refuse("You have already done that. Try something else.")
        self.taken.add(key)
        self.certainty = max(self.certainty, _CERTAINTY[statement.confidence])
        if self.fix is None or (isinstance(fix, Fix) and statement.action is Action.PROPOSE_FIX):
            self.statement = statement
        if isinstance(fix, str):
            return Step(observations=(f"Not applied. {fix}",), role="user")
        self.fix = fix
        self.readings += statement.action in (Action.INSPECT_LINES, Action.REQUEST_CONTEXT)
        observation, done = self._act(statement)
        call = ToolCall(name=statement.action.value, arguments={"detail": statement.detail})
        return Step(observations=(encodable(observation),), role="user", calls=(call,), done=done)

    def finish(self) -> Outcome:
        """Only one statement and one fix count, so a string of guesses is worth one guess."""
        metrics = {"format_accuracy": 1 - self.wasted / self.turns if self.turns else 0.0}
        if self.statement is None:
            return Outcome(metrics=metrics, failure="no_valid_turn" if self.turns else None)
        edits = {self.bug.file: self.fix.source if self.fix else self.bug.file.before}
        evidence = {
            "format": 1 / (1 + self.wasted),
            "hypothesis": hypothesis_score(self.bug, self.statement.hypothesis),
            "certainty": self.certainty,
            "localization": localization_score(self.bug, self.statement, self.fix),
            "likeness": similarity_to_fix(edits),
            "turns": max(self.turns - self.readings, 1),  # reading the code is free
        }
        return Outcome(patch=diff_files(edits), needs_tests=self.fix is not None, evidence=evidence, metrics=metrics)

    def _refuse(self, reason: str) -> Step:
        self.wasted += 1
        return Step(observations=(reason,), role="user")

    @staticmethod
    def _identify(statement: Statement, fix: Fix | str | None) -> tuple[Action, str]:
        """What makes two turns the same: the words around an action do not."""
        if statement.action is Action.INSPECT_LINES:
            return statement.action, str(line_spans(statement.detail))
        if statement.action is Action.REQUEST_CONTEXT or isinstance(fix, str):
            return statement.action, statement.detail.strip()
        return statement.action, fix.source if fix else ""

    def _act(self, statement: Statement) -> tuple[str, bool]:
        """The observation, and whether the episode is over."""
        if statement.action is Action.INSPECT_LINES:
            return self._inspect(statement.detail), False
        if statement.action is Action.REQUEST_CONTEXT:
            return self._look_up(statement.detail), False
        report, failing = self._run_tests()
        if statement.action is Action.RUN_TESTS:
            return report, False
        return (f"Applied, but tests fail:\n{report}", False) if failing else ("Applied.", True)

    def _inspect(self, detail: str) -> str:
        lines = numbered(self.bug.file.before)
        wanted = (line for span in line_spans(detail) for line in lines[max(span.start - 1, 0) : span.stop - 1])
        found = "\n".join(islice(wanted, _MOST_LINES))[: self.max_chars]
        return found or f"DETAIL must give lines from 1 to {len(lines)}, such as 1-{min(len(lines), 20)}."

    def _look_up(self, detail: str) -> str:
        """Where a name occurs in the repository. With no name, where the file's functions lie."""
        if not (name := detail.strip().partition("\n")[0].strip("` ").removesuffix("()")):
            places = (f"{f.name}: lines {f.first}-{f.last}" for f in self.bug.functions)
            return "\n".join(places)[: self.max_chars]
        toolbox = Toolbox(self.workspace, names=("grep",), max_chars=self.max_chars)
        return toolbox.call(ToolCall(name="grep", arguments={"pattern": name})).text

    def _run_tests(self) -> tuple[str, bool]:
        """The repository's own tests on the latest fix, and whether they fail. The hidden tests are not there."""
        if self.test_cmd is None:
            return "Tests cannot run here. Reason from the code.", False
        if self.fix:
            self.workspace.write(self.bug.file.path, self.bug.file.encode(self.fix.source))
        result = self.workspace.run(self.test_cmd, max_output=self.max_chars)
        if result.timed_out:
            return f"{result.output}\nThe tests ran out of time.", True
        if result.exit_code in _NO_TESTS:
            return "The repository has no tests for this yet. Reason from the code.", False
        return result.output, result.exit_code != 0
