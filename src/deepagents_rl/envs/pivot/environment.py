"""The `pivot` environment."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from deepagents_rl.config import Config
from deepagents_rl.envs.base import Environment, OneTurnSession, Outcome, Prompt, Score, Session
from deepagents_rl.envs.pivot.loading import load_pivots, pivot_of
from deepagents_rl.envs.pivot.matching import ActionMatch, match_answer
from deepagents_rl.envs.pivot.rows import Pivot
from deepagents_rl.errors import InputError
from deepagents_rl.records import Message, Script, Task, ToolCall, Verdict
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tools.parsing import format_call

_TOOL, _ARGUMENTS = 0.1, 0.4


class PivotEnv(Environment):
    """The model gives the next action of a recorded conversation, and earns by how well it matches."""

    name = "pivot"
    needs_answer = True

    def __init__(self, config: Config, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._sources: dict[str, set[str]] = {}

    def load_tasks(self, spec: str, limit: int | None = None) -> list[Task]:
        tasks = load_pivots(spec, self.config, limit)
        self._sources.setdefault(spec, set()).update(source for task in tasks for source in pivot_of(task).sources)
        trained = self._sources.get(self.config.tasks.train, set())
        for key, held_out in (("tasks.eval", self.config.tasks.eval), ("tasks.test", self.config.tasks.test)):
            if held_out and (shared := sorted(trained & self._sources.get(held_out, set()))):
                raise InputError(
                    f"tasks.train and {key} both have rows from {', '.join(shared[:5])}. A later row holds an "
                    f"earlier one's answer, so keep each trajectory on one side, or set {key} to SOURCE:heldout."
                )
        return tasks

    def open(self, task: Task) -> AbstractContextManager[Session]:
        pivot = pivot_of(task)
        prompt = Prompt(
            messages=_with_example(pivot) if self.config.env.worked_example else pivot.messages,
            tools=pivot.tools,
            cuttable=tuple(message.content for message in pivot.messages),
            stop_texts=("<tool_response>",),
        )
        return nullcontext(OneTurnSession(prompt, partial(_judge, pivot)))

    def score(self, task: Task, outcome: Outcome, verdict: Verdict | None) -> Score:
        if outcome.failure:
            return self.bad_format()
        exact = bool(outcome.metrics["exact_match"])
        parts = {
            "tool": _TOOL * outcome.metrics["tool_accuracy"],
            "arguments": _ARGUMENTS * outcome.metrics["argument_similarity"],
            "exact": (1 - _TOOL - _ARGUMENTS) * exact,
        }
        return Score(reward=round(sum(parts.values()), 9), parts=parts, resolved=exact)

    def demonstrate(self, task: Task) -> Script:
        pivot = pivot_of(task)
        turn = pivot.expected if isinstance(pivot.expected, str) else "\n".join(map(format_call, pivot.expected_calls))
        return Script(instance_id=task.instance_id, turns=(turn,))


def _judge(pivot: Pivot, text: str | None, cut_off: bool) -> Outcome:
    match = match_answer(pivot, text or "", cut_off=cut_off)
    tool, arguments, exact = match or ActionMatch()
    metrics = {
        "format_accuracy": float(match is not None),
        "tool_accuracy": tool,
        "argument_similarity": arguments,
        "exact_match": float(exact),
    }
    failure = "length_cutoff" if cut_off else "no_action"
    return Outcome(metrics=metrics, failure=failure if match is None else None)


def _with_example(pivot: Pivot) -> tuple[Message, ...]:
    """A conversation's earlier calls are its worked example. One that has none is shown the form of a call."""
    if not pivot.tools or any(message.calls for message in pivot.messages):
        return pivot.messages
    function = pivot.tools[0]["function"]
    call = ToolCall(
        name=function["name"], arguments=dict.fromkeys(list(function["parameters"]["properties"])[:1], "...")
    )
    example = (
        Message(role="user", content="Show the form of a call."),
        Message(role="assistant", content="", calls=(call,)),
        Message(role="tool", content="Right."),
    )
    system = pivot.messages[0].role == "system"
    return (*pivot.messages[:system], *example, *pivot.messages[system:])
