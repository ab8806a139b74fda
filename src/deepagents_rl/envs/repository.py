"""What the environments that work in a copy of the task's repository have in common."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from deepagents_rl.config import Config
from deepagents_rl.envs.base import Environment, Outcome, Prompt, Score, Session
from deepagents_rl.envs.code.changes import Change, changes_of, reference_changes
from deepagents_rl.envs.prompts import worked_example
from deepagents_rl.envs.prompts.running_tests import NO_TESTS, how_to_test
from deepagents_rl.envs.rewards.partial_credit import editing_evidence, reading_evidence
from deepagents_rl.envs.rewards.presets import PRESETS
from deepagents_rl.envs.tool_use import ToolUse, printable, repository_path
from deepagents_rl.records import Message, Task, Verdict
from deepagents_rl.sandbox import OVERSIZE_PATCH, Sandbox, Workspace
from deepagents_rl.tasks import python_env, source_tree
from deepagents_rl.tasks.patches.parsing import PatchError, parse_patch

_TOP_LEVEL_NAMES = 30
_REFERENCES_KEPT = 256
_MOST_STRAY_FILES = 50
"""A patch with this many more files than the fix has next to no precision, and is not worth parsing."""


class RepositoryEnv(Environment):
    needs_issue = True
    reading_tool = "read_file"

    def __init__(self, config: Config, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._references: dict[str, list[Change]] = {}

    @contextmanager
    def open(self, task: Task) -> Iterator[Session]:
        with self.sandbox.workspace(task) as workspace:
            yield self.start(workspace)

    @abstractmethod
    def start(self, workspace: Workspace) -> Session:
        """Begin an episode in a fresh workspace."""

    def prepare(self, task: Task) -> None:
        source_tree(task)
        self.reference(task)

    def reference(self, task: Task) -> list[Change]:
        """The reference fix, which is empty for a task that has none."""
        if (reference := self._references.get(key := task.fingerprint())) is None:
            if len(self._references) >= _REFERENCES_KEPT:  # each holds whole files, and a task set can be huge
                self._references.clear()
            reference = self._references[key] = reference_changes(task)
        return reference

    def opening(
        self, system: str, example: Sequence[Message], task: Task, files: frozenset[str], note: str = ""
    ) -> Prompt:
        """`example` is what the model does with the made-up issue."""
        issue = printable(task.problem_statement.replace("\r\n", "\n").strip())
        messages = [Message(role="system", content=system)]
        if self.config.env.worked_example:
            messages += [self._request(worked_example.ISSUE, frozenset([worked_example.PATH]), ""), *example]
        return Prompt(messages=(*messages, self._request(issue, files, note)), cuttable=(issue,))

    def _request(self, issue: str, files: frozenset[str], note: str) -> Message:
        names = sorted({"".join(path.partition("/")[:2]) for path in files if not path.startswith(".")})
        if len(names) > _TOP_LEVEL_NAMES:
            names = [*sorted(names, key=lambda name: not name.endswith("/"))[:_TOP_LEVEL_NAMES], "..."]
        lines = [printable(f"Files: {' '.join(names)}"), *([note] if note else []), f"Issue: {issue}"]
        if self.config.env.worked_example:
            # Without this line, a very small model takes the function in the issue for a tool and calls that.
            mentioned = (repository_path(word.rstrip("."), files) for word in re.findall(r"[\w./-]+", issue))
            lines.append(f"\nStart with {'grep' if files.isdisjoint(mentioned) else self.reading_tool}.")
        return Message(role="user", content="\n".join(lines))


class RepairEnv(RepositoryEnv):
    """The model changes the repository, and the hidden tests judge its patch."""

    @property
    def needs_grader(self) -> bool:
        return True

    def prepare(self, task: Task) -> None:
        super().prepare(task)
        if self.sandbox.can_execute:
            python_env(task)

    def score(self, task: Task, outcome: Outcome, verdict: Verdict | None) -> Score:
        return PRESETS[self.config.reward.preset](outcome, verdict)

    def can_test(self, task: Task) -> bool:
        """Whether the model's commands have the task's packages, and so can run its tests."""
        return bool(task.test_cmd or task.fail_to_pass) and self.sandbox.can_run(task)

    def note_on_tests(self, task: Task) -> str:
        return how_to_test(task) if self.can_test(task) else NO_TESTS

    def outcome(self, tools: ToolUse) -> Outcome:
        workspace = tools.workspace
        patch = workspace.diff()
        evidence = {"calls": float(tools.calls), "edits": float(tools.edits)}
        if patch != OVERSIZE_PATCH and (reference := self.reference(workspace.task)):
            evidence |= reading_evidence(tools.lines_read, reference, tools.files, workspace.original)
            # A new file that the fix does not have, such as a script that shows the bug, neither earns nor costs.
            wanted = {change.path for change in reference}
            edited = [file.text for file in parse_patch(patch) if file.old_path or file.path in wanted]
            if 0 < len(edited) <= len(reference) + _MOST_STRAY_FILES:
                with suppress(PatchError):  # the model's doing, such as a folder in a file's place
                    evidence |= editing_evidence(
                        changes_of("".join(edited), workspace.original), reference, tools.files
                    )
        metrics = tools.metrics() | {"has_patch": float(bool(patch))}
        return Outcome(patch=patch, needs_tests=bool(patch), evidence=evidence, metrics=metrics)
