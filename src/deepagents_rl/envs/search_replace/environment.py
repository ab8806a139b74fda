"""The `search_replace` environment."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import fmean
from typing import Any

from deepagents_rl.config import Config
from deepagents_rl.envs.base import Environment, OneTurnSession, Outcome, Prompt, Score, Session, playable
from deepagents_rl.envs.code.changes import FileChange
from deepagents_rl.envs.code.fixed_files import FixedFile, diff_files, fixed_files, similarity_to_fix
from deepagents_rl.envs.code.similarity import changes_code
from deepagents_rl.envs.prompts.excerpts import prompt_budget
from deepagents_rl.envs.rewards.part import damage_factor
from deepagents_rl.envs.search_replace.blocks import EditBlock, Failure, apply_blocks, blocks_between, parse_answer
from deepagents_rl.envs.search_replace.oracle import listed_files, listing_of, with_columns
from deepagents_rl.envs.search_replace.prompts import answer, ask
from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Script, Task, Verdict
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks.lazy import Spool

_WINDOW = 32
"""Answers that format accuracy is judged on, so that one lucky group does not retire the example."""


class SearchReplaceEnv(Environment):
    """The model sees the files to fix and answers once with edits, which earn by their similarity to the fix."""

    name = "search_replace"
    needs_answer = True

    def __init__(self, config: Config, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self.settings = config.env.search_replace
        self._recent_formats: list[float] = []
        self._example_retired = False

    @property
    def needs_grader(self) -> bool:
        return self.settings.run_tests

    def load_tasks(self, spec: str, limit: int | None = None) -> list[Task]:
        spool = Spool()
        tasks = [spool.keep(with_columns(task, self.settings)) for task in super().load_tasks(spec, limit)]
        tasks = playable(spec, tasks, lambda task: bool(task.problem_statement.strip()), "the row has no issue text")
        return playable(spec, tasks, self._listing_fits, "the fix does not apply to the files that the row lists")

    def prepare(self, task: Task) -> None:
        self._files(task)

    def open(self, task: Task) -> AbstractContextManager[Session]:
        files = self._files(task)
        prompt, shown = self._ask(task, files)
        return nullcontext(OneTurnSession(prompt, partial(self._judge, files, shown)))

    def shown(self, task: Task) -> dict[FixedFile, list[range]]:
        """The files of the task's prompt, each with the lines that the model sees."""
        files = self._files(task)
        _, shown = self._ask(task, files)
        return {file: shown[file.path] for file in files}

    def score(self, task: Task, outcome: Outcome, verdict: Verdict | None) -> Score:
        if outcome.failure:
            return self.bad_format()
        similarity = outcome.metrics["similarity"]
        if verdict is None:
            return Score(
                reward=similarity, parts={"likeness": similarity}, resolved=bool(outcome.metrics["exact_match"])
            )
        if verdict.tampering and not verdict.resolved:
            return Score(reward=0.0)
        parts = {"likeness": similarity * damage_factor(verdict) / 4, "tests": (verdict.pass_frac or 0.0) / 4}
        earned = sum(parts.values())
        if verdict.resolved:
            return Score(reward=1.0, parts=parts | {"resolved": 1 - earned}, resolved=True)
        return Score(reward=earned, parts=parts)

    def demonstrate(self, task: Task) -> Script:
        shown = self.shown(task)
        blocks = [block for f, lines in shown.items() for block in blocks_between(f.path, f.before, f.after, lines)]
        return Script(instance_id=task.instance_id, turns=(self.write_answer(blocks),))

    def write_answer(self, blocks: Sequence[EditBlock]) -> str:
        """As the model would write it here."""
        thought = f"The fix belongs in {' and '.join(dict.fromkeys(block.path for block in blocks))}."
        return answer(thought, blocks, think=self.settings.require_think)

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, float]:
        counts = {f"failures/{label}": float(sum(e.failure == label for e in episodes)) for label in Failure}
        return super().summarize(episodes) | counts

    def learn(self, episodes: Sequence[Episode]) -> None:
        formats = [e.metrics["format_accuracy"] for e in episodes if "format_accuracy" in e.metrics]
        self._recent_formats = (self._recent_formats + formats)[-max(_WINDOW, len(formats)) :]
        if len(self._recent_formats) >= _WINDOW and fmean(self._recent_formats) >= self.settings.example_until:
            self._example_retired = True

    def state(self) -> dict[str, Any]:
        return {"recent_formats": list(self._recent_formats), "example_retired": self._example_retired}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._recent_formats = list(state.get("recent_formats", ()))
        self._example_retired = bool(state.get("example_retired"))

    def _listing_fits(self, task: Task) -> bool:
        """Nobody can repair one row of a public dataset, so a bad one must not stop the run."""
        listed = listed_files(listing_of(task, self.settings))
        try:
            return not listed or not task.patch or bool(fixed_files(task, listed))
        except InputError:
            return False

    def _files(self, task: Task) -> tuple[FixedFile, ...]:
        files = fixed_files(task, listed_files(listing_of(task, self.settings)))
        if not files:
            raise InputError(
                f"{task.instance_id}: search_replace needs a reference fix that changes a text file. "
                "Give the task one, or remove it."
            )
        return files

    def _ask(self, task: Task, files: Sequence[FixedFile]) -> tuple[Prompt, dict[str, list[range]]]:
        limits, settings = self.config.env, self.settings
        return ask(
            task,
            files,
            prompt_budget(limits),
            think=settings.require_think,
            example=limits.worked_example and not self._example_retired,
            functions_only=settings.functions_only,
        )

    def _judge(
        self, files: Sequence[FixedFile], shown: Mapping[str, Sequence[range]], text: str | None, cut_off: bool
    ) -> Outcome:
        blocks: list[EditBlock] | Failure = Failure.LENGTH_CUTOFF if cut_off else Failure.NO_PATCH_CONTENT
        if text is not None and not cut_off:
            blocks = parse_answer(text, require_think=self.settings.require_think)
        originals = {file.path: file.before for file in files}
        result = blocks if isinstance(blocks, Failure) else apply_blocks(originals, blocks, shown)
        if isinstance(result, Failure):
            return Outcome(
                failure=result.value,
                metrics={"format_accuracy": 0.0, "similarity": 0.0, "exact_match": 0.0},
                trainable=self.settings.train_on_cutoffs or result is not Failure.LENGTH_CUTOFF,
            )
        edits = {file: result[file.path] for file in files}
        similarity = similarity_to_fix(edits)
        # Similarity is blind to place: the right line in the wrong function is no match.
        exact = similarity == 1 and not any(
            changes_code(FileChange(f.path, text, f.after)) for f, text in edits.items()
        )
        return Outcome(
            patch=diff_files(edits),
            needs_tests=self.settings.run_tests,
            metrics={"format_accuracy": 1.0, "similarity": similarity, "exact_match": float(exact)},
        )
