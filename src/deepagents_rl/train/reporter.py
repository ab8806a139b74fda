"""Where a run's events and saved states go: the run folder, the trackers and the Hub."""

import logging
from collections.abc import Sequence

from deepagents_rl.errors import DarlError
from deepagents_rl.hub.store import HubStore
from deepagents_rl.records import Episode
from deepagents_rl.report import write_report
from deepagents_rl.runs.events import Event, Notice, Pushed, TracesFlushed
from deepagents_rl.runs.folder import RunFolder
from deepagents_rl.tracking.remote import Trackers
from deepagents_rl.train.state import RunState

log = logging.getLogger(__name__)


class RunReporter:
    """No outage of a tracker or of the Hub raises from here."""

    def __init__(self, folder: RunFolder, trackers: Trackers, hub: HubStore | None) -> None:
        self.folder, self.layout, self.trackers, self.hub = folder, folder.layout, trackers, hub
        self.unpushed: set[int] = set(hub.unpushed()) if hub else set()

    def emit(self, event: Event, episodes: Sequence[Episode] = ()) -> None:
        self.folder.emit(event, episodes)
        self.trackers.emit(event, episodes)
        for problem in self.trackers.problems():
            self.notice(event.step, problem)

    def notice(self, step: int, message: str) -> None:
        log.warning("%s", message)
        self.emit(Notice(step=step, message=message))

    def flush_traces(self, step: int) -> None:
        self.emit(TracesFlushed(step=step, trace_id=self.trackers.flush()))

    def push_checkpoints(self, state: RunState) -> None:
        """Push every checkpoint that the Hub lacks, oldest first, until one fails."""
        if self.hub is None:
            return
        for step in sorted(self.unpushed):
            final = state.final and step == state.checkpointed
            revision = self.hub.revision(step, final)
            pushed = Pushed(step=step, revision=revision, final=final, mean_reward=state.scores.get(step))
            try:
                self.hub.push_checkpoint(step, final=final)
            except DarlError as error:
                log.warning("%s was not pushed, and is kept for another try: %s", revision, error)
                self.emit(pushed.replace(error=str(error)))
                return
            self.unpushed.remove(step)
            log.info("Pushed %s", revision)
            self.emit(pushed)

    def push_state(self, step: int) -> None:
        if self.hub:
            try:
                self.hub.push_resume_state(step)
            except DarlError as error:
                self.notice(step, f"The resume state is saved here, but was not pushed: {error}")

    def write_report(self) -> None:
        try:
            write_report(self.layout.root)
        except (DarlError, OSError) as error:
            log.warning("The report was not written: %s", error)
