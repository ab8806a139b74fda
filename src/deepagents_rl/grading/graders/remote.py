"""Grading on the home grader, through a tunnel that may drop, delay or damage anything."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.errors import DarlError, GraderUnavailable, InputError
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.grading.graders.connection import Closed, GraderConnection, Outage, TooLarge
from deepagents_rl.grading.patch_grader import screen
from deepagents_rl.grading.service.outline import Outliner, differences
from deepagents_rl.grading.service.protocol import (
    MAX_BATCH,
    MAX_WAIT_S,
    PROTOCOL_VERSION,
    RETRY_AFTER_S,
    Batch,
    Health,
    Job,
    JobRequest,
    Jobs,
    Poll,
    TaskState,
    TaskStates,
)
from deepagents_rl.records import Status, Task, Verdict

logger = logging.getLogger(__name__)

_FIRST_PATIENCE_S = 60.0
"""A grader that has never answered is more likely a wrong address than an outage, and GPU time is running."""
_PREPARING_POLL_S = 3.0
_BATCH_BYTES = 8 * 2**20


class RemoteGrader:
    """A `Grader` at `config.url`. `close()`, from any thread, makes waiting calls return."""

    def __init__(self, config: GraderConfig, token: str | None) -> None:
        self._connection = GraderConnection(config.url or "", token)
        self._patience_s = config.patience_s
        # Left at its default, the limit is the server's to choose.
        self._timeout_s = None if config.timeout_s == GraderConfig().timeout_s else config.timeout_s
        self._outline = Outliner()
        self._startup_ends: float | None = None
        self._gave_up_at: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def ready(self, tasks: Sequence[Task], *, patient: bool = False) -> list[Task]:
        """`patient` waits as long for a first answer as for a later one."""
        url = self._connection.url
        try:
            states = self._task_states(tasks, patient)
        except Outage as outage:
            raise GraderUnavailable(
                f"The grader at {url} does not answer ({outage}). "
                "Check that grader/server.py and its tunnel are running, and that SWE_GRADER_URL is their address."
            ) from None
        except Closed:
            raise GraderUnavailable(f"The connection to the grader at {url} was closed.") from None
        if held_back := [state for state in states if state.state != "ready"]:
            reasons = _some(f"{state.instance_id} ({state.reason})" for state in held_back)
            logger.warning("%d of %d tasks are not ready on the grader: %s", len(held_back), len(states), reasons)
        return [task for task, state in zip(tasks, states, strict=True) if state.state == "ready"]

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        work = _PendingJobs(self._connection, self._patience_s)
        slots = [screen(task, patch) or self._add(work, task, patch) for task, patch in submissions]
        heard_at, gave_up_at = self._connection.heard_at, self._gave_up_at
        error = ""
        try:
            work.finish()
        except Closed:
            error = "Grading was stopped before the verdict came."
        except Outage as outage:
            error = f"The grader at {self._connection.url} was away for over {self._patience_s:g} s ({outage})."
            if gave_up_at and gave_up_at > (heard_at or 0) and self._connection.heard_at == heard_at:
                raise GraderUnavailable(
                    f"{error} It was away for the batch before, too. Start grader/server.py and its tunnel again."
                ) from None
            self._gave_up_at = time.monotonic()
        return [
            slot if isinstance(slot, Verdict) else work.verdicts.get(slot) or Verdict.fault(task.instance_id, error)
            for slot, (task, _) in zip(slots, submissions, strict=True)
        ]

    def _add(self, work: "_PendingJobs", task: Task, patch: str) -> str | Verdict:
        try:
            [outline] = self._outline([task])
        except (DarlError, OSError) as error:
            return Verdict.fault(task.instance_id, str(error))
        return work.add(
            JobRequest(instance_id=task.instance_id, model_patch=patch, timeout_s=self._timeout_s, outline=outline)
        )

    def _task_states(self, tasks: Sequence[Task], patient: bool) -> list[TaskState]:
        """The grader's word on each task, after a short wait for those that it is still preparing."""
        connection, patience_s = self._connection, self._patience_s
        if self._startup_ends is None:
            short_s = min(patience_s, _FIRST_PATIENCE_S)
            self._check_health(patience_s if patient else short_s)
            self._startup_ends = time.monotonic() + short_s
        while True:
            listing = connection.persist(lambda _: connection.ask("/v1/tasks", TaskStates), self._patience_s)
            states = self._match(tasks, {state.instance_id: state for state in listing.tasks})
            if time.monotonic() >= self._startup_ends or all(state.state != "preparing" for state in states):
                return states
            connection.pause(_PREPARING_POLL_S)

    def _check_health(self, patience_s: float) -> None:
        """Without the token, which goes to no address before that has shown itself to be a grader."""
        connection = self._connection
        health = connection.persist(lambda _: connection.ask("/health", Health, anonymous=True), patience_s)
        if health.protocol != PROTOCOL_VERSION:
            raise GraderUnavailable(
                f"The grader at {connection.url} speaks protocol {health.protocol}, and this client speaks "
                f"{PROTOCOL_VERSION}. Install the same version of deepagents-rl on both machines."
            )

    def _match(self, tasks: Sequence[Task], known: dict[str, TaskState]) -> list[TaskState]:
        grader = f"The grader at {self._connection.url}"
        if unknown := [task.instance_id for task in tasks if task.instance_id not in known]:
            raise GraderUnavailable(
                f"{grader} does not know these tasks: {_some(unknown)}. "
                "Restart it with a --tasks for each file or split that you use here."
            )
        states = [known[task.instance_id] for task in tasks]
        if ungradable := [state.reason for state in states if state.state == "ungradable"]:
            raise InputError(f"{grader} can never grade {len(ungradable)} of these tasks. {ungradable[0]}")
        if changed := [
            f"{state.instance_id} (in {', '.join(fields)})"
            for outline, state in zip(self._outline(tasks), states, strict=True)
            if (fields := differences(outline, state.outline))
        ]:
            raise GraderUnavailable(
                f"{grader} has other content for these tasks: {_some(changed)}. "
                "Give both machines the same task file and sources, and restart the grader."
            )
        return states


class _PendingJobs:
    """One call's patches, by digest, on their way from unsent to held by the grader to graded."""

    def __init__(self, connection: GraderConnection, patience_s: float) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self._connection, self._patience_s = connection, patience_s
        self._requests: dict[str, JobRequest] = {}
        self._held: dict[str, str] = {}
        """The grader's job id for each digest."""
        self._batch_bytes = _BATCH_BYTES

    def add(self, request: JobRequest) -> str:
        digest = request.content_digest()
        self._requests[digest] = request.replace(digest=digest)
        return digest

    def finish(self) -> None:
        while len(self.verdicts) < len(self._requests):
            graded = len(self.verdicts)
            while (digests := self._next_batch()) and self._submit(digests):
                pass
            self._collect()
            if len(self.verdicts) == graded:  # the queue is full of others' work, or the grader lost ours
                self._connection.pause(RETRY_AFTER_S)

    def _next_batch(self) -> list[str]:
        digests: list[str] = []
        size = 0
        for digest, request in self._requests.items():
            if digest not in self.verdicts and digest not in self._held:
                size += len(request.to_json())
                if len(self._held) + len(digests) == MAX_BATCH or (digests and size > self._batch_bytes):
                    break
                digests.append(digest)
        return digests

    def _submit(self, digests: list[str]) -> bool:
        """Send one batch, and say whether the grader has room for another."""
        batch = Batch(jobs=[self._requests[digest] for digest in digests])
        try:
            jobs = self._ask(lambda _: self._connection.ask("/v1/jobs", Jobs, batch), "digest", digests)
        except TooLarge:
            if len(digests) > 1:
                self._batch_bytes = len(batch.to_json()) // 2
            else:
                detail = "The patch is larger than the grader or its tunnel takes."
                self.verdicts[digests[0]] = Verdict.failed(batch.jobs[0].instance_id, detail, Status.BAD_PATCH)
            return True
        self._note(digests, jobs)
        return all(job.state != "absent" for job in jobs)

    def _collect(self) -> None:
        pause_s = 0.1
        while self._held:
            started = time.monotonic()
            self._poll()
            if self._held:  # a tunnel that fails every long poll at once must not set us spinning through its quota
                self._connection.pause(max(started + pause_s - time.monotonic(), 0))
                pause_s = min(2 * pause_s, MAX_WAIT_S / 4)

    def _poll(self) -> None:
        digests, job_ids = list(self._held), list(self._held.values())

        def attempt(is_retry: bool) -> Jobs:
            # A retry asks for an answer at once, so that time spent in the queue never counts as outage.
            poll = Poll(job_ids=job_ids, wait_s=0 if is_retry else MAX_WAIT_S)
            return self._connection.ask("/v1/verdicts", Jobs, poll, wait_s=poll.wait_s)

        self._note(digests, self._ask(attempt, "job_id", job_ids))

    def _ask(self, attempt: Callable[[bool], Jobs], field: str, expected: list[str]) -> list[Job]:
        def checked(is_retry: bool) -> list[Job]:
            jobs = attempt(is_retry).jobs
            if [getattr(job, field) for job in jobs] != expected:
                raise Outage("a reply about other jobs")
            return jobs

        return self._connection.persist(checked, self._patience_s)

    def _note(self, digests: list[str], jobs: list[Job]) -> None:
        for digest, job in zip(digests, jobs, strict=True):
            self._held.pop(digest, None)
            if job.verdict:
                self.verdicts[digest] = job.verdict
            elif job.state != "absent":
                self._held[digest] = job.job_id


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
