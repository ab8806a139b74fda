"""The `debugger` environment."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import fsum

from deepagents_rl.envs.base import Environment, Outcome, Score, Session, playable
from deepagents_rl.envs.code.fixed_files import fixed_files
from deepagents_rl.envs.debugger.bugs import Bug, find_bug, short_name
from deepagents_rl.envs.debugger.diagnosis import describe_bug
from deepagents_rl.envs.debugger.prompts import opening
from deepagents_rl.envs.debugger.session import DebuggerSession
from deepagents_rl.envs.debugger.turns import Action, Confidence, Statement, format_turn
from deepagents_rl.envs.prompts.excerpts import prompt_budget, token_bound
from deepagents_rl.envs.rewards.part import damage_factor
from deepagents_rl.errors import InputError
from deepagents_rl.records import Script, Task, Verdict
from deepagents_rl.tasks import python_env
from deepagents_rl.tasks.patches.parsing import parse_patch

log = logging.getLogger(__name__)

_UNSUITED = "the debugger needs a reference fix that lies in one Python function"
_DISCOUNT = 0.9


class DebuggerEnv(Environment):
    """The model reasons about a bug in one function, and earns for its diagnosis as well as for its fix."""

    name = "debugger"
    needs_answer = needs_issue = True

    @property
    def needs_grader(self) -> bool:
        return True

    def load_tasks(self, spec: str, limit: int | None = None) -> list[Task]:
        tasks = super().load_tasks(spec)
        for task in tasks:
            _tier(task)
        return playable(spec, tasks, lambda task: _find_bug(task) is not None, _UNSUITED, limit)

    def prepare(self, task: Task) -> None:
        if token_bound(_bug(task).fixed_code) > 2 * self.config.env.max_turn_tokens:
            log.warning("%s: its function is too long to rewrite in env.max_turn_tokens. Raise that.", task.instance_id)
        if self._test_cmd(task):
            python_env(task)

    def admits(self, task: Task, step: int) -> bool:
        tier = _tier(task)
        return tier is None or step >= self.config.env.debugger.tier_steps[tier - 1]

    @contextmanager
    def open(self, task: Task) -> Iterator[Session]:
        bug, limits = _bug(task), self.config.env
        with ExitStack() as stack:
            yield DebuggerSession(
                opening(task, bug, prompt_budget(limits), example=limits.worked_example),
                bug,
                lambda: stack.enter_context(self.sandbox.workspace(task)),
                self._test_cmd(task),
                limits.max_observation_chars,
            )

    def score(self, task: Task, outcome: Outcome, verdict: Verdict | None) -> Score:
        resolved, tier = bool(verdict and verdict.resolved), _tier(task)
        metrics = {f"solve_rate_tier{tier}": float(resolved)} if tier else {}
        if not outcome.evidence or (verdict and verdict.tampering and not resolved):
            return self.bad_format().replace(metrics=metrics)
        passed, evidence = (verdict and verdict.pass_frac) or 0.0, outcome.evidence
        fix = 1.0 if resolved else passed / 2
        earned = evidence | {
            # A Brier score, so the confidence that pays best is the true chance of passing.
            "hypothesis": evidence["hypothesis"] * (1 - (evidence["certainty"] - passed) ** 2 / 2),
            "fix": fix,
            "likeness": evidence["likeness"] * damage_factor(verdict),
            # With `fix` as the potential, the discounted shaping rewards of all the turns sum to this.
            "efficiency": fix * _DISCOUNT ** (evidence["turns"] - 1),
        }
        parts = {name: round(weight * earned[name], 9) for name, weight in self.config.env.debugger.weights}
        return Score(reward=round(fsum(parts.values()), 9), parts=parts, resolved=resolved, metrics=metrics)

    def demonstrate(self, task: Task) -> Script:
        bug = _bug(task)
        statement = Statement(
            observation=f"The issue comes from {short_name(bug.reference.function)}.",
            hypothesis=describe_bug(bug),
            confidence=Confidence.HIGH,
            action=Action.PROPOSE_FIX,
            detail=bug.fixed_code,
        )
        return Script(instance_id=task.instance_id, turns=(format_turn(statement),))

    def _test_cmd(self, task: Task) -> str | None:
        return task.test_cmd if task.test_cmd and self.sandbox.can_execute else None


def _find_bug(task: Task) -> Bug | None:
    # The patch alone rules out most tasks that do not suit, and saves fetching their sources.
    return find_bug(fixed_files(task)) if len(parse_patch(task.patch)) == 1 else None


def _bug(task: Task) -> Bug:
    if (bug := _find_bug(task)) is None:
        raise InputError(f"{task.instance_id}: {_UNSUITED}. Remove the task, or use another env.name.")
    return bug


def _tier(task: Task) -> int | None:
    tier = task.extra.get("tier")
    if tier in (None, ""):
        return None
    if tier not in (1, 2, 3, "1", "2", "3"):
        raise InputError(f"{task.instance_id}, field 'tier': found {str(tier)[:40]!r}. Write 1, 2 or 3, or no tier.")
    return int(tier)
