"""The episodes in play: choosing their tasks, bounding their number, and ending them all."""

import itertools
import threading
import uuid
from collections import defaultdict
from concurrent.futures import wait
from typing import Self

from deepagents_rl.envs.setup import EnvSetup
from deepagents_rl.records import Task
from deepagents_rl.serving.protocol import Code, RequestError, ResetRequest
from deepagents_rl.serving.remote_episode import RemoteEpisode

IDLE_S = 900.0
"""Seconds that an episode waits for its client's next turn."""


class Episodes:
    """All of a server's episodes. Safe to call from several threads."""

    def __init__(self, setup: EnvSetup, limit: int, idle_s: float = IDLE_S) -> None:
        self.setup, self.limit, self.idle_s = setup, limit, idle_s
        self.splits: dict[str, list[Task]] = defaultdict(list)
        for task in setup.tasks:
            self.splits[split_of(task)].append(task)
        self._by_id = {task.instance_id: task for task in setup.tasks}
        self._turn = itertools.count()
        self._live: dict[str, RemoteEpisode] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        wait([episode.ended for episode in self.stop()], timeout=30)

    def stop(self) -> list[RemoteEpisode]:
        """Take no more episodes, and tell those in play to end."""
        with self._lock:
            live, self.limit = list(self._live.values()), 0
        for episode in live:
            episode.abandon()
        self.setup.env.sandbox.interrupt()
        return live

    def start(self, request: ResetRequest) -> RemoteEpisode:
        episode = RemoteEpisode(request.episode_id or uuid.uuid4().hex, self._choose(request), self.idle_s)
        with self._lock:
            if episode.id in self._live:
                raise RequestError(Code.SESSION_ERROR, "An episode with this episode_id is in play. Choose another.")
            if len(self._live) >= self.limit:
                advice = "Wait for one to end, or raise --max-episodes."
                raise RequestError(Code.CAPACITY_REACHED, f"{self.limit} episodes are in play. {advice}")
            self._live[episode.id] = episode
        threading.Thread(target=episode.play, args=(self.setup, lambda: self._free(episode)), daemon=True).start()
        return episode

    def find(self, episode_id: str) -> RemoteEpisode:
        if (episode := self._live.get(episode_id)) is None:
            raise RequestError(Code.SESSION_ERROR, "No episode with this episode_id is in play. Call reset.")
        return episode

    def tasks(self, split: str | None, index: int | None = None) -> list[Task]:
        """The tasks of a split: by default `train`, or the only one served. `index` is checked against their number."""
        if split is None:
            split = "train" if len(self.splits) > 1 else next(iter(self.splits))
        if split not in self.splits:
            raise RequestError(Code.VALIDATION_ERROR, f"split: choose one of {', '.join(self.splits)}.")
        tasks = self.splits[split]
        if index is not None and index >= len(tasks):
            raise RequestError(Code.VALIDATION_ERROR, f"index: choose from 0 to {len(tasks) - 1}.")
        return tasks

    def _choose(self, request: ResetRequest) -> Task:
        if request.instance_id is not None:
            if (task := self._by_id.get(request.instance_id)) is None:
                raise RequestError(Code.VALIDATION_ERROR, "instance_id: this server has no such task.")
            if request.split not in (None, split_of(task)):
                raise RequestError(Code.VALIDATION_ERROR, f"instance_id: that task is in the split {split_of(task)}.")
            return task
        tasks = self.tasks(request.split, request.index)
        place = request.seed if request.index is None else request.index
        return tasks[(next(self._turn) if place is None else place) % len(tasks)]

    def _free(self, episode: RemoteEpisode) -> None:
        with self._lock:
            del self._live[episode.id]


def split_of(task: Task) -> str:
    return task.split or "train"
