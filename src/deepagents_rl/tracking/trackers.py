"""W&B and Langfuse behind one sink that never raises and never holds training up."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from deepagents_rl.config import Config
from deepagents_rl.errors import require_extra
from deepagents_rl.records import Episode
from deepagents_rl.runs.events import Event, Sink
from deepagents_rl.secrets import WANDB_SETTINGS, Secrets, needed_secrets

if TYPE_CHECKING:
    from deepagents_rl.tracking.langfuse_sink import LangfuseSink

logger = logging.getLogger(__name__)

_MAX_PROBLEMS = 20


class Trackers:
    """A `Sink` for whichever of the two services are on."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._sinks: dict[str, Sink] = {}
        self._langfuse: LangfuseSink | None = None
        self._problems: list[str] = []
        self._lock = threading.Lock()

    def emit(self, event: Event, episodes: Sequence[Episode] = ()) -> None:
        for service, sink in self._sinks.items():
            try:
                sink.emit(event, episodes)
            except Exception as error:  # noqa: BLE001 - no chart is worth a night's training
                self._report(f"{service} was not sent a '{event.kind}' event ({error!r}).")

    def flush(self) -> str | None:
        """Wait a bounded time for traces to arrive, and give the id of the last evaluation's summary trace."""
        return self._langfuse.flush() if self._langfuse else None

    def problems(self) -> list[str]:
        """Outages, recoveries and losses since the last call."""
        with self._lock:
            problems, self._problems = self._problems, []
        return problems

    def _report(self, problem: str) -> None:
        problem = self._secrets.redact(problem)
        with self._lock:
            if problem not in self._problems[-1:]:
                self._problems = [*self._problems, problem][-_MAX_PROBLEMS:]


@contextmanager
def open_trackers(config: Config, secrets: Secrets, *, run_id: str, folder: Path) -> Iterator[Trackers]:
    """Waits for no network. Raises only if a service that must be on lacks its keys or its package.

    Problems that nobody has collected by the end, such as a failed last upload, go to the log.
    """
    values = {name: secrets.get(name) or os.environ.get(name, "").strip() for name in WANDB_SETTINGS}
    variables = {name: value for name, value in values.items() if value}
    on = _switched_on(config, secrets, variables.get("WANDB_MODE"))
    require_extra("train", *on)
    trackers = Trackers(secrets)
    try:
        with ExitStack() as stack:
            if "wandb" in on:
                from deepagents_rl.tracking.wandb_sink import WandbSink

                wandb = trackers._sinks["W&B"] = WandbSink(config, secrets, variables, run_id, folder, trackers._report)
                stack.callback(wandb.close)
            if "langfuse" in on:
                from deepagents_rl.tracking.langfuse_sink import LangfuseSink

                langfuse = LangfuseSink(config, secrets, run_id, trackers._report)
                trackers._sinks["Langfuse"] = trackers._langfuse = langfuse
                stack.callback(langfuse.close)
            yield trackers
    finally:
        for problem in trackers.problems():
            logger.warning("%s", problem)


def _switched_on(config: Config, secrets: Secrets, wandb_mode: str | None) -> list[str]:
    """The packages of the services that are on."""
    keys = [name for name in needed_secrets(config, secrets) if name.startswith(("WANDB_", "LANGFUSE_"))]
    secrets.require(keys)
    on = {key.partition("_")[0].lower() for key in keys}
    if wandb_mode == "offline" and config.wandb.enabled is not False:
        on.add("wandb")
    return sorted(on - {"wandb"} if wandb_mode == "disabled" else on)
