"""The queue: each distinct patch runs once, and none that was accepted is lost."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, Self

from deepagents_rl.errors import DarlError, Fault
from deepagents_rl.grading.patch_grader import PatchGrader
from deepagents_rl.grading.service.protocol import Job, JobRequest, digest_of
from deepagents_rl.grading.service.store import Store, StoredJob, StoredVerdict
from deepagents_rl.records import Status, Task, Verdict

logger = logging.getLogger(__name__)

MAX_JOBS = 512
_UNSAVED_KEPT = 4 * MAX_JOBS
_RECENT_KEPT = 10


class Activity(NamedTuple):
    """A moment's view of the queue."""

    queued: int
    running: list[tuple[str, float]]
    """Each running job's task, and its seconds so far."""
    recent: list[Verdict]
    graded: int
    cache_hits: int


class JobQueue:
    """Grades the accepted jobs, `workers` at a time, and keeps their verdicts in the store."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        grader: PatchGrader,
        store: Store,
        *,
        workers: int,
        timeout_s: float,
        max_jobs: int = MAX_JOBS,
    ) -> None:
        self._tasks, self._grader, self._store = tasks, grader, store
        self._timeout_s, self._max_jobs = timeout_s, max_jobs
        self.stopping = threading.Event()
        """Once set, no outcome is believed: whatever is stopping us may have killed the tests too."""
        self._pool = ThreadPoolExecutor(workers, "grader")
        self._lock = threading.RLock()
        self._held: dict[str, Future[None]] = {}
        self._running: dict[str, tuple[str, float]] = {}
        self._unsaved: OrderedDict[str, Verdict] = OrderedDict()
        """Faults, and verdicts that the disk refused: there for whoever is waiting, but never a cache."""
        self._recent: deque[Verdict] = deque(maxlen=_RECENT_KEPT)
        self._graded = self._cache_hits = 0

    def __enter__(self) -> Self:
        """Take up the jobs that the last process left."""
        for job_id in self._store.unfinished():
            job = self._store.job(job_id)
            task = self._tasks.get(job.instance_id)
            if task and self._job(task, job.patch, job.timeout_s).job_id == job_id:
                self._start(job_id)
            else:  # the task or the time limit has changed since
                self._store.finish(job_id, None)
        return self

    def __exit__(self, *_: object) -> None:
        """Does not wait for running tests: closing the grader ends them."""
        self.stopping.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def submit(self, tasks: Sequence[Task], requests: Sequence[JobRequest]) -> list[Job]:
        """Accept as many as fit. They are on disk before this returns."""
        jobs = [self._job(t, r.model_patch or "", r.timeout_s) for t, r in zip(tasks, requests, strict=True)]
        fingerprints = self._fingerprints(jobs)
        with self._lock:
            cached: dict[str, Verdict] = {}
            new: dict[str, StoredJob] = {}
            for job in jobs:
                if job.job_id in self._held:
                    continue
                stored = self._store.verdict(job.job_id)
                # No fingerprint was taken if the verdict came only just now, and then it is current.
                if stored and fingerprints.get(job.instance_id, stored.fingerprint) == stored.fingerprint:
                    cached[job.job_id] = stored.verdict.replace(cached=True)
                elif len(self._held) + len(new) < self._max_jobs:
                    new[job.job_id] = job
            self._store.add(list(new.values()))
            self._cache_hits += len(cached)
            for job_id in new:
                self._start(job_id)
            return [self._state(job.job_id, cached.get(job.job_id)) for job in jobs]

    def look(self, job_ids: Sequence[str]) -> list[Job]:
        with self._lock:
            return [self._state(job_id, self._verdict(job_id)) for job_id in job_ids]

    def ends_of(self, job_ids: Sequence[str]) -> list[Future[None]]:
        """A future for each of these jobs that is still held. Takes no lock, so that the event loop may ask."""
        return [end for job_id in job_ids if (end := self._held.get(job_id))]

    def activity(self) -> Activity:
        with self._lock:
            running = [(name, time.monotonic() - since) for name, since in self._running.values()]
            queued = len(self._held) - len(running)
            return Activity(queued, running, list(self._recent), self._graded, self._cache_hits)

    def _job(self, task: Task, patch: str, timeout_s: float | None) -> StoredJob:
        limit = float(min(timeout_s or self._timeout_s, self._timeout_s))
        return StoredJob(digest_of([task.fingerprint(), patch, limit]), task.instance_id, limit, patch)

    def _fingerprints(self, jobs: Sequence[StoredJob]) -> dict[str, str]:
        """Only of tasks with a stored verdict to check: for any other, taking one may mean a long download."""
        fingerprints = {}
        for name in {job.instance_id for job in jobs if self._store.verdict(job.job_id)}:
            fingerprints[name] = ""
            with suppress(DarlError, OSError):  # then the job runs, and its fault says why
                fingerprints[name] = self._grader.fingerprint(self._tasks[name])
        return fingerprints

    def _verdict(self, job_id: str) -> Verdict | None:
        if job_id in self._unsaved:
            return self._unsaved[job_id]
        stored = self._store.verdict(job_id)
        return stored.verdict if stored else None

    def _state(self, job_id: str, verdict: Verdict | None) -> Job:
        if job_id in self._held:
            return Job(job_id=job_id, state="running" if job_id in self._running else "queued")
        return Job(job_id=job_id, state="done" if verdict else "absent", verdict=verdict)

    def _start(self, job_id: str) -> None:
        self._unsaved.pop(job_id, None)
        self._held[job_id] = Future()
        self._held[job_id].set_running_or_notify_cancel()  # or a poll that gives up would cancel it
        self._pool.submit(self._work, job_id)

    def _work(self, job_id: str) -> None:
        instance_id = fingerprint = ""
        try:
            job = self._store.job(job_id)
            instance_id, task = job.instance_id, self._tasks[job.instance_id]
            with self._lock:
                self._running[job_id] = (instance_id, time.monotonic())
            fingerprint = self._grader.fingerprint(task)
            verdict = self._grader.grade(task, job.patch, job.timeout_s)
        except (DarlError, OSError) as error:
            verdict = Verdict.fault(instance_id, str(error))
        except Exception as error:  # or the job would be held, and its client would wait, for ever
            logger.exception("Grading %s failed.", instance_id)
            verdict = Verdict.fault(instance_id, f"The grader failed: {error!r}")
        if not self.stopping.is_set():
            self._finish(job_id, fingerprint, verdict)

    def _finish(self, job_id: str, fingerprint: str, verdict: Verdict) -> None:
        saved = verdict.status is not Status.FAULT
        with self._lock:
            try:
                self._store.finish(job_id, StoredVerdict(fingerprint, verdict) if saved else None)
            except Fault as fault:
                logger.warning("%s", fault)
                saved = False
            if not saved:
                self._unsaved[job_id] = verdict
                if len(self._unsaved) > _UNSAVED_KEPT:
                    self._unsaved.popitem(last=False)
            end = self._held.pop(job_id)
            self._running.pop(job_id, None)
            self._recent.append(verdict)
            self._graded += 1
        why = verdict.error or verdict.detail
        logger.info("%s: %s in %.1f s%s", verdict.instance_id, verdict.status, verdict.seconds, why and f" ({why})")
        end.set_result(None)
