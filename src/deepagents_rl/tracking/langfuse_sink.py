"""Events to Langfuse.

This uses the OTLP exporter inside Langfuse's SDK and the scores route, and not the `Langfuse` object over them. That
object cannot start an observation in the past, hides failed uploads, and blocks the exit in an outage.
"""

import base64
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import httpx
import requests
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from deepagents_rl.config import Config
from deepagents_rl.records import Episode
from deepagents_rl.runs.events import Evaluated, Event, Started, StepDone
from deepagents_rl.secrets import Secrets
from deepagents_rl.tracking.langfuse_traces import RunLabels, Trace, episode_trace, summary_trace
from deepagents_rl.tracking.upload_queue import Rejected, Undelivered, Upload, UploadQueue

_REQUEST_S = 10.0
_FLUSH_S = 20.0
_UPLOAD_BYTES = 2**20
_UPLOAD_SCORES = 500


class LangfuseSink:
    """Sends a run's episodes and evaluations as traces with scores, in the background."""

    def __init__(self, config: Config, secrets: Secrets, run_id: str, report: Callable[[str], None]) -> None:
        host = config.langfuse.host.rstrip("/")
        self._run = RunLabels(run_id, config.run.name, config.model.id or "", host, secrets)
        self._train_traces, self._total_steps = config.langfuse.train_traces, config.train.steps
        self._summary_id: str | None = None
        self._status: int | None = None

        public_key, secret_key = secrets.get("LANGFUSE_PUBLIC_KEY"), secrets.get("LANGFUSE_SECRET_KEY")
        session = requests.Session()
        session.hooks["response"].append(self._note_status)
        self._exporter = OTLPSpanExporter(
            endpoint=f"{host}/api/public/otel/v1/traces",
            headers={
                "Authorization": "Basic " + base64.b64encode(f"{public_key}:{secret_key}".encode()).decode(),
                "x-langfuse-ingestion-version": "4",
            },
            timeout=_REQUEST_S,
            compression=Compression.Gzip,
            session=session,
        )
        # It logs every retry; the queue reports each outage once.
        logging.getLogger(OTLPSpanExporter.__module__).setLevel(logging.CRITICAL)
        self._http = httpx.Client(base_url=host, auth=(public_key or "", secret_key or ""), timeout=_REQUEST_S)
        self._queue = UploadQueue("Langfuse", report)

    def emit(self, event: Event, episodes: Sequence[Episode] = ()) -> None:
        match event:
            case Started():
                self._run = replace(self._run, name=event.run_name, model=event.model)
                self._total_steps = event.total_steps
            case StepDone():
                chosen = self._sample(event.step, episodes)
                self._post(
                    [episode_trace(self._run, e, event.step, "train", event.at) for e in chosen], expendable=True
                )
            case Evaluated():
                self._summary_id = None
                traces = [episode_trace(self._run, e, event.step, event.split, event.at) for e in episodes]
                summary = summary_trace(self._run, event, list(zip(episodes, traces, strict=True)))
                self._post([*traces, summary], expendable=False)
                self._summary_id = summary.id

    def flush(self) -> str | None:
        self._queue.flush(_FLUSH_S)
        return self._summary_id

    def close(self) -> None:
        self._queue.close(_FLUSH_S)
        self._exporter.shutdown()
        self._http.close()

    def _sample(self, step: int, episodes: Sequence[Episode]) -> list[Episode]:
        """This step's share of the run's traces. It depends on the step alone, so a resume keeps to the total."""

        def due(steps: int) -> int:
            return min(-(-steps * self._train_traces // max(self._total_steps, 1)), self._train_traces)

        count = min(due(step) - due(step - 1), len(episodes))
        return random.Random(f"{self._run.run_id}/{step}").sample(list(episodes), count)

    def _post(self, traces: Sequence[Trace], *, expendable: bool) -> None:
        # By span, as one long episode can be over the 5 MB that a request may have.
        spans: list[ReadableSpan] = []
        size = 0
        for span in (span for trace in traces for span in trace.spans):
            spans.append(span)
            size += 1000 + sum(len(str(value).encode()) for value in (span.attributes or {}).values())
            if size >= _UPLOAD_BYTES or span is traces[-1].spans[-1]:
                self._queue.post(Upload(partial(self._send_spans, spans), size, expendable))
                spans, size = [], 0
        # Last and together: the free plan takes 1,000 requests of spans a minute, but may take only 30 of scores.
        scores = [score for trace in traces for score in trace.scores]
        for start in range(0, len(scores), _UPLOAD_SCORES):
            batch = scores[start : start + _UPLOAD_SCORES]
            self._queue.post(Upload(partial(self._send_scores, batch), 500 * len(batch), expendable))

    def _note_status(self, response: requests.Response, **_: Any) -> None:
        self._status = response.status_code  # the exporter says only that it failed

    def _send_spans(self, spans: Sequence[ReadableSpan]) -> None:
        self._status = None
        if self._exporter.export(spans) is not SpanExportResult.SUCCESS or (self._status or 0) >= 300:
            raise _failure(self._status)

    def _send_scores(self, scores: list[dict[str, Any]]) -> None:
        reply = self._post_scores(scores)
        refused = reply.json().get("rejected", 0) if reply.status_code == 207 else 0
        if reply.status_code == 400:  # an older Langfuse takes one score a request
            while scores:  # the list shrinks, so that a retry goes on from the first score that did not arrive
                refused += self._post_scores(scores[0]).status_code == 400
                del scores[0]
        if refused:
            raise Rejected(f"{refused} scores were refused")

    def _post_scores(self, body: object) -> httpx.Response:
        try:
            reply = self._http.post("/api/public/scores", json=body)
        except httpx.HTTPError:
            raise _failure(None) from None
        if not reply.is_success and reply.status_code != 400:
            raise _failure(reply.status_code)
        return reply


def _failure(status: int | None) -> Exception:
    if status in (400, 413, 422):
        return Rejected(f"HTTP {status}")
    if status == 401:
        return Undelivered("its keys were refused; check them, and that LANGFUSE_HOST is their region")
    if status == 403:
        return Undelivered("HTTP 403, as when the month's free units are used up; see its Usage page")
    return Undelivered(f"HTTP {status}" if status else "no answer")
