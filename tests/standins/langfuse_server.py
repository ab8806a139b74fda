"""A stand-in for Langfuse: OTLP traces and scores."""

import base64
import json
import time
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.standins.loopback import Refused, Reply, route
from tests.standins.recording import RecordingServer, decoded


@dataclass
class Observation:
    id: str
    trace_id: str
    parent_id: str
    name: str
    start: float
    end: float
    attributes: dict

    @property
    def kind(self):
        return self.attributes["langfuse.observation.type"]

    def field(self, name):
        """`input`, `output`, `usage_details`, `metadata.step` and so on, parsed if it is JSON."""
        text = self.attributes.get(f"langfuse.observation.{name}")
        try:
            return json.loads(text)
        except (TypeError, ValueError):
            return text


def _plain(value):
    content = getattr(value, value.WhichOneof("value"))
    return [_plain(item) for item in content.values] if value.HasField("array_value") else content


class LangfuseStandIn(RecordingServer):
    def __init__(self, public_key="pk-lf-stand-in-0123456789", secret_key="sk-lf-stand-in-9876543210"):
        super().__init__()
        self.public_key, self.secret_key = public_key, secret_key
        self.observations = {}
        self.scores = {}
        """Observations by id, and scores by id and timestamp. As in Langfuse, a repeated key overwrites."""
        self.suspended = False
        """Whether the month's units are used up."""
        self.takes_lists = True
        """An older Langfuse takes one score a request."""

    @property
    def env(self):
        return {
            "LANGFUSE_HOST": self.url,
            "LANGFUSE_PUBLIC_KEY": self.public_key,
            "LANGFUSE_SECRET_KEY": self.secret_key,
        }

    @property
    def traces(self):
        """Trace id to its observations, the root first."""
        traces = {}
        for observation in sorted(self.observations.values(), key=lambda found: bool(found.parent_id)):
            traces.setdefault(observation.trace_id, []).append(observation)
        return traces

    def scores_of(self, trace_id):
        return {score["name"]: score["value"] for score in self.scores.values() if score["traceId"] == trace_id}

    def _authorize(self, request):
        keys = base64.b64encode(f"{self.public_key}:{self.secret_key}".encode()).decode()
        if request.headers.get("authorization") != f"Basic {keys}":
            raise Refused(401, "Invalid credentials. Confirm that you've configured the correct host.")

    def _admit(self, request, max_bytes):
        self._authorize(request)
        if self.suspended:
            raise Refused(403, "Ingestion suspended: Usage threshold exceeded.")
        if len(decoded(request)) > max_bytes:
            raise Refused(413, "Body too large")

    @route("GET", "/api/public/projects")
    def projects(self, request):
        self._authorize(request)
        return {"data": [{"id": "p1", "name": "project", "organization": {"id": "o1", "name": "o"}, "metadata": {}}]}

    @route("POST", "/api/public/otel/v1/traces")
    def take_spans(self, request):
        self._admit(request, 5_000_000)
        for resource in ExportTraceServiceRequest.FromString(decoded(request)).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                self.observations[span.span_id.hex()] = Observation(
                    span.span_id.hex(),
                    span.trace_id.hex(),
                    span.parent_span_id.hex(),
                    span.name,
                    span.start_time_unix_nano / 1e9,
                    span.end_time_unix_nano / 1e9,
                    {attribute.key: _plain(attribute.value) for attribute in span.attributes},
                )
        return {}

    @route("POST", "/api/public/scores")
    def take_scores(self, request):
        self._admit(request, 1_000_000)
        body = json.loads(decoded(request))
        if isinstance(body, list) and not self.takes_lists:
            raise Refused(400, "Invalid request data")
        for score in body if isinstance(body, list) else [body]:
            self.scores[score["id"], score.get("timestamp") or time.time()] = score
        return Reply({"message": "Accepted"}, 202) if isinstance(body, list) else {"id": body["id"]}
