"""Episodes and evaluations as Langfuse traces: OpenTelemetry spans with Langfuse's attributes, and scores."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from langfuse import LangfuseOtelSpanAttributes as Key
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags

from deepagents_rl.records import Episode, Message, Turn
from deepagents_rl.runs.events import Evaluated
from deepagents_rl.secrets import Secrets
from deepagents_rl.tracking.scrubbing import scrub

_NAME = "deepagents-rl"


@dataclass(frozen=True)
class RunLabels:
    """What all of a run's traces share."""

    run_id: str
    name: str
    model: str
    host: str
    secrets: Secrets


class Trace:
    """Ids come from the operating system. Langfuse's own come from `random`, which training seeds, so they collide."""

    def __init__(self, run: RunLabels, name: str, split: str) -> None:
        self.id = os.urandom(16).hex()
        self.spans: list[ReadableSpan] = []
        self.scores: list[dict[str, Any]] = []
        self._secrets = run.secrets
        self._shared = {Key.TRACE_NAME: name, Key.TRACE_SESSION_ID: run.run_id, Key.TRACE_TAGS: [split, run.name]}

    def observe(
        self,
        kind: str,
        name: str,
        start: float,
        seconds: float,
        *,
        given: Any = None,
        result: Any = None,
        metadata: Mapping[str, Any] | None = None,
        error: str | None = None,
        model: str | None = None,
        usage: Mapping[str, int] | None = None,
    ) -> None:
        """Add an observation. The first is the root, and the parent of the rest."""
        values = {
            Key.OBSERVATION_TYPE: kind,
            Key.OBSERVATION_INPUT: given,
            Key.OBSERVATION_OUTPUT: result,
            Key.OBSERVATION_LEVEL: "ERROR" if error else None,
            Key.OBSERVATION_STATUS_MESSAGE: error,
            Key.OBSERVATION_MODEL: model,
            Key.OBSERVATION_USAGE_DETAILS: usage,
        }
        attributes: dict[str, Any] = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in scrub(values, self._secrets).items()
            if value is not None
        }
        for key, value in scrub(metadata or {}, self._secrets).items():
            if value is not None:
                attributes[f"{Key.OBSERVATION_METADATA}.{key}"] = json.dumps(value)
        attributes |= scrub(self._shared, self._secrets)
        root = self.spans[0].context if self.spans else None
        if root is None:
            attributes[Key.IS_APP_ROOT] = True
        context = SpanContext(int(self.id, 16), int.from_bytes(os.urandom(8)), False, TraceFlags(TraceFlags.SAMPLED))
        self.spans.append(
            ReadableSpan(
                name=scrub(name, self._secrets, 200),
                context=context,
                parent=root,
                resource=Resource({"service.name": _NAME}),
                instrumentation_scope=InstrumentationScope(_NAME),
                attributes=attributes,
                start_time=int(start * 1e9),
                end_time=int((start + seconds) * 1e9),
            )
        )

    def score(self, **values: float | None) -> None:
        # A score that is sent again replaces the first only if it has the same id and the same timestamp.
        shared = {"traceId": self.id, "dataType": "NUMERIC", "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}
        self.scores += [
            {"id": str(uuid.uuid4()), "name": name, "value": float(value), **shared}
            for name, value in values.items()
            if value is not None
        ]


def episode_trace(run: RunLabels, episode: Episode, step: int, split: str, now: float) -> Trace:
    """Each observation lasts as long as it did. They are laid end to end, so waits between them are left out."""
    trace, verdict = Trace(run, f"{split} episode", split), episode.verdict
    seconds = sum(turn.model_seconds + turn.tool_seconds for turn in episode.turns)
    seconds += verdict.seconds if verdict else 0
    clock = episode.started_at or now - seconds
    facts = episode.model_dump(include={"instance_id", "env", "group", "sample", "stop", "failure", "reward_parts"})
    trace.observe(
        "agent",
        episode.instance_id,
        clock,
        seconds,
        given=_chat(episode.prompt),
        result={"reward": episode.reward, "patch": episode.patch},
        metadata=facts | {"step": step, "split": split},
        error=episode.error,
    )
    unseen: Sequence[Message] = episode.prompt
    for number, turn in enumerate(episode.turns, 1):
        if not turn.forced:
            trace.observe(
                "generation",
                f"turn {number}",
                clock,
                turn.model_seconds,
                given=_chat(unseen),  # only what is new: whole histories grow with the square of the turns
                result=turn.text,
                metadata={"cut_off": turn.cut_off},
                model=run.model,
                usage={"input": turn.input_tokens, "output": turn.output_tokens},
            )
        _add_tools(trace, turn, clock + turn.model_seconds)
        clock += turn.model_seconds + turn.tool_seconds
        unseen = [*unseen, *turn.shown()] if turn.forced else turn.shown()
    if verdict:
        result = verdict.model_dump()
        trace.observe(
            "evaluator", "grader", clock, verdict.seconds, given=episode.patch, result=result, error=verdict.error
        )
    if episode.reward is not None:  # a fault has no scores, so that it never shows as a zero
        trace.score(
            reward_total=episode.reward,
            pass_frac=verdict.pass_frac if verdict else None,
            resolved=episode.resolved,
            n_tool_calls=episode.n_tool_calls,
        )
    return trace


def summary_trace(run: RunLabels, event: Evaluated, traced: Sequence[tuple[Episode, Trace]]) -> Trace:
    trace = Trace(run, f"{event.split} summary", event.split)
    links = [
        episode.model_dump(include={"instance_id", "reward", "resolved"})
        | {"trace_id": linked.id, "url": f"{run.host}/trace/{linked.id}"}
        for episode, linked in traced
    ]
    trace.observe(
        "chain",
        f"{event.split} at step {event.step}",
        event.at - event.seconds,
        event.seconds,
        given={"episodes": links},
        result=event.model_dump(exclude={"kind", "at"}),
        metadata={"step": event.step, "revision": event.revision},
    )
    trace.score(
        mean_reward_total=event.mean_reward_total, mean_pass_frac=event.mean_pass_frac, n_resolved=event.n_resolved
    )
    return trace


def _add_tools(trace: Trace, turn: Turn, start: float) -> None:
    """A turn's calls are timed together, so they share its time equally."""
    shown = turn.shown()
    for index, call in enumerate(turn.calls):
        seconds = turn.tool_seconds / len(turn.calls)
        trace.observe(
            "tool",
            call.name,
            start + index * seconds,
            seconds,
            given=call.arguments,
            result=shown[index].content if len(shown) == len(turn.calls) else turn.observation,
            metadata={"forced": turn.forced or None},
        )


def _chat(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [message.model_dump(exclude_defaults=True) for message in messages]
