"""The `localize` environment: the model searches and reads, or chooses from candidates, and then answers."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

from deepagents_rl.config.environment import EnvConfig
from deepagents_rl.config.templates import PromptTemplates
from deepagents_rl.envs.base import OneTurnSession, Outcome, Prompt, Score, Session, Step
from deepagents_rl.envs.code.symbols import outline
from deepagents_rl.envs.localize.answers import f1, files_to_change, named_places, qualified
from deepagents_rl.envs.localize.candidates import CandidateFile, cached_candidates
from deepagents_rl.envs.prompts import worked_example as example
from deepagents_rl.envs.repository import RepositoryEnv, ToolSession
from deepagents_rl.envs.rewards import less_repairs
from deepagents_rl.errors import InputError
from deepagents_rl.records import Message, Script, Task, Verdict
from deepagents_rl.sandbox import Workspace
from deepagents_rl.tasks.patches.parsing import parse_patch
from deepagents_rl.tools.toolbox import READ_ONLY_TOOLS

SHARES = {"classes": 0.15, "functions": 0.25}
"""The parts of the reward that these decide, where they count. The files decide the rest."""


class LocalizeEnv(RepositoryEnv):
    """The model names the files to change, and earns by how well they match those of the reference fix."""

    name = "localize"
    needs_answer = True

    def prepare(self, task: Task) -> None:
        if not parse_patch(task.patch):
            raise InputError(
                f"{task.instance_id}: localize scores against the reference fix, and `patch` holds none. "
                "Add it, or leave the task out."
            )
        if self.config.env.only_chooses:
            self.candidates(task)
        else:
            super().prepare(task)

    @contextmanager
    def open(self, task: Task) -> Iterator[Session]:
        if self.config.env.only_chooses:
            yield self._choosing(task)
        else:
            with super().open(task) as session:
                yield session

    def _choosing(self, task: Task) -> Session:
        """With no tools, it needs no copy of the repository."""
        settings = self.config.env.model_copy(update={"worked_example": False, "force_first_tool": False})
        prompt = self.with_candidates(task, _Session.opening(settings, task.problem_statement, tools=()))
        files = self.sandbox.baseline(task).files()
        return OneTurnSession(prompt, lambda text, cut_off: self.judge(task, None if cut_off else text, files))

    def start(self, workspace: Workspace) -> Session:
        return _Session(self, workspace)

    def score(self, task: Task, outcome: Outcome, verdict: Verdict | None) -> Score:
        if outcome.failure:
            return self.bad_format()
        shares = {name: share for name, share in SHARES.items() if name in outcome.evidence}
        shares = {"files": 1 - sum(shares.values()), **shares}
        parts = {name: share * outcome.evidence[name] for name, share in shares.items()}
        exact = all(outcome.evidence[name] == 1 for name in shares)
        return less_repairs(Score(reward=round(sum(parts.values()), 9), parts=parts, resolved=exact), outcome)

    def candidates(self, task: Task) -> Sequence[CandidateFile]:
        """Those that the prompt lists, or the best file if it lists none."""
        count = max(self.config.env.localize.candidates, 1)
        return cached_candidates(task.problem_statement, self.sandbox.baseline(task), count)

    def with_candidates(self, task: Task, prompt: Prompt) -> Prompt:
        if not self.config.env.localize.candidates:
            return prompt
        *earlier, request = prompt.messages
        listing = "\n".join(map(str, self.candidates(task)))
        request = request.replace(content=f"{request.content}\n\nThe files that match it best:\n{listing}")
        return prompt.replace(messages=(*earlier, request))

    def judge(self, task: Task, answer: str | None, files: frozenset[str]) -> Outcome:
        wanted, optional = files_to_change(task)
        places = named_places(answer or "", files)
        evidence = {"files": f1({path for path, _ in places} - optional, wanted)}
        named = {(path, name) for path, name in places if name and path not in optional}
        if named or self.config.env.localize.require_functions:
            evidence |= self._exact_places(task, named)
        metrics = {f"{name}_f1": value for name, value in evidence.items()} | {"answered": float(bool(places))}
        return Outcome(evidence=evidence, metrics=metrics, failure=None if places else "no_answer")

    def _exact_places(self, task: Task, named: Set[tuple[str, str]]) -> dict[str, float]:
        """The scores of the classes and the functions, for those of the two that the fix changes."""
        classes, functions = self.classes_to_change(task), self.functions_to_change(task)
        named = {qualified(place, functions) for place in named}
        bare = {(path, name) for path, name in named - functions if "." not in name and name.lstrip("_")[:1].isupper()}
        bare |= named & classes
        owners = {(path, name.partition(".")[0]) for path, name in named if "." in name}
        levels = {"classes": (bare | owners, classes), "functions": (named - bare, functions)}
        return {level: f1(given, wanted) for level, (given, wanted) in levels.items() if wanted}

    def demonstrate(self, task: Task) -> Script:
        """The bare answer. `demos/scripted/` writes the demonstrations that search first."""
        self.prepare(task)
        return Script(instance_id=task.instance_id, turns=(self.answer(task),))

    def answer(self, task: Task) -> str:
        """What earns the whole reward."""
        places: set[tuple[str, str]] = set()
        if self.config.env.localize.require_functions:
            places = self.functions_to_change(task)
            places |= self.classes_to_change(task) - {(path, name.partition(".")[0]) for path, name in places}
        files = files_to_change(task)[0] - {path for path, _ in places}
        return "\n".join(sorted([*map("::".join, places), *files]))

    def classes_to_change(self, task: Task) -> set[tuple[str, str]]:
        files = files_to_change(task)[0]
        return {
            (change.path, name)
            for change in self.reference(task)
            if change.path in files and change.is_python
            if (before := outline(change.before or "")) and (after := outline(change.after or ""))
            for name, code in before.classes.items()
            if after.classes.get(name) != code
        }

    def functions_to_change(self, task: Task) -> set[tuple[str, str]]:
        files = files_to_change(task)[0]
        return {
            (change.path, function.name)
            for change in self.reference(task)
            if change.path in files and (changed := change.functions) and (before := outline(change.before or ""))
            for function in before.functions
            if function.name in changed
        }


class _Session(ToolSession):
    def __init__(self, env: LocalizeEnv, workspace: Workspace) -> None:
        self.env, self.task, settings = env, workspace.task, env.config.env
        super().__init__(settings, workspace, READ_ONLY_TOOLS)
        self.answer = ""
        prompt = self.opening(settings, self.task.problem_statement, self.files, tools=READ_ONLY_TOOLS)
        self.prompt = env.with_candidates(self.task, prompt).replace(last_turn_advice=self._how_to_answer(settings))

    @classmethod
    def templates(cls, settings: EnvConfig) -> PromptTemplates:
        return settings.localize

    @classmethod
    def briefing(cls, settings: EnvConfig, *, runs: bool) -> tuple[str, Sequence[Message]]:
        sample = f"{example.PATH}::{example.FUNCTION}" if settings.localize.require_functions else example.PATH
        return f"Find where the issue must be fixed. {cls._how_to_answer(settings)}", example.localizing(sample)

    @staticmethod
    def _how_to_answer(settings: EnvConfig) -> str:
        form = "path::function" if settings.localize.require_functions else "path"
        return f"Answer with the files to change, one {form} a line, and no tool call."

    def step(self, text: str, *, cut_off: bool = False, forced: bool = False) -> Step:
        step = super().step(text, cut_off=cut_off, forced=forced)
        if step.done:
            self.answer = text
        return step

    def finish(self) -> Outcome:
        outcome = self.env.judge(self.task, self.answer, self.files)
        evidence = outcome.evidence | {"repairs": float(self.repaired)}
        return outcome.replace(evidence=evidence, metrics=self.metrics() | outcome.metrics)
