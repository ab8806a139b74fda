"""Decoding many episodes as one batch, while their tools run on other threads."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from deepagents_rl.envs.base import Prompt
from deepagents_rl.errors import Fault
from deepagents_rl.model.attention import hidden_states, logits_of, own_attention
from deepagents_rl.model.chat import ChatFormat
from deepagents_rl.model.decode.kv_cache import KVCache
from deepagents_rl.model.decode.sampler import Sampler, sample
from deepagents_rl.model.decode.transcript import Transcript, common_length
from deepagents_rl.model.projections import merged_weights
from deepagents_rl.records import Reply, Tokens

PREFILL_CHUNK = 1024


@contextmanager
def decoding(model: Any, merge: bool) -> Iterator[None]:
    """The model as the engine runs it."""
    with merged_weights(model) if merge else nullcontext(), own_attention(model), torch.inference_mode():
        yield


class Row(Transcript):
    """One episode's `Conversation`. The engine touches it only while its thread waits in `reply`."""

    def __init__(self, engine: "Engine", chat: ChatFormat, sampler: Sampler) -> None:
        super().__init__(chat)
        self.engine, self.sampler = engine, sampler
        self.stop_texts: tuple[str, ...] = ()
        self.cached = 0
        """Leading ids whose keys and values are in the cache."""
        self.turn = range(0)
        """The positions that the present turn may fill."""
        self.waiting = self.closed = False
        self.expected_by = math.inf
        self.answer: Reply | Fault = Fault("The rollout was stopped.")

    def begin(self, prompt: Prompt) -> None:
        super().begin(prompt)
        self.stop_texts = prompt.stop_texts

    def reply(self, max_tokens: int) -> Reply:
        with self.engine.changed:
            self.turn, self.waiting = range(self.length, self.length + max_tokens), True
            self.engine.changed.notify_all()
            self.engine.changed.wait_for(lambda: not self.waiting or self.engine.stopped)
            if self.waiting:
                raise self.engine.failure or Fault("The rollout was stopped.")
        if isinstance(self.answer, Fault):
            raise self.answer
        return self.answer

    def close(self) -> Tokens | None:
        with self.engine.changed:
            self.closed = True
            self.engine.changed.notify_all()
        return None if self.waiting else super().close()

    def accept(self, token: int, logprob: float) -> Reply | Fault | None:
        """Append a sampled token, and give the turn if that ends it."""
        if not math.isfinite(logprob):
            return Fault("The model's logits overflowed. Set model.dtype to bfloat16 or float32.")
        self.write(token, logprob)
        written = self.ids[self.turn.start :]
        if token in self.chat.end_ids:
            return Reply(self.chat.decode(written[:-1]), len(written))
        if any(text in self.chat.decode(written[-len(text) - 1 :]) for text in self.stop_texts):
            return Reply(self.chat.decode(written), len(written))
        if self.length == self.turn.stop:
            return Reply(self.chat.decode(written), len(written), cut_off=True)
        return None


class Engine:
    """Serves one batch of rows until all are closed.

    A row that has ended a turn is waited for `patience_s`, so that quick tools give the same batches, and so the same
    rounding, on every run. After that the others go on without it.
    """

    def __init__(
        self, model: Any, chat: ChatFormat, samplers: Sequence[Sampler], patience_s: float, seconds: dict[str, float]
    ) -> None:
        self.changed = threading.Condition()
        self.stopped = False
        self.failure: BaseException | None = None
        self.rows = [Row(self, chat, sampler) for sampler in samplers]
        self._model, self._patience_s, self._seconds = model, patience_s, seconds

    def stop(self, failure: BaseException | None = None) -> None:
        with self.changed:
            self.stopped, self.failure = True, self.failure or failure
            self.changed.notify_all()

    def serve(self) -> None:
        if not (seated := self._ready()):
            return
        shared = min(min(common_length(seated[0].ids, row.ids), row.length - 1) for row in seated)
        cache = KVCache(self._model, len(seated), shared)
        self._prefill(cache, None, seated[0].ids, 0, shared)
        for row in seated:
            row.cached = shared
        while ready := self._ready():
            _unseat_closed(cache, seated, ready)
            cache.reserve(len(seated), max(row.length for row in ready))
            active = [(seat, row) for seat, row in enumerate(seated) if row in ready]
            for seat, row in active:
                self._catch_up(cache, seated, seat, row)
            self._decode(cache, active)

    def _ready(self) -> list[Row]:
        """The rows that want a token, once the others are back or overdue. Empty when there will be no more."""
        with self._timed("tools"), self.changed:
            while not self.stopped and (live := [row for row in self.rows if not row.closed]):
                ready = [row for row in live if row.waiting]
                wait = max((row.expected_by for row in live if not row.waiting), default=0) - time.monotonic()
                if ready and wait <= 0:
                    return ready
                self.changed.wait(wait if ready and wait < math.inf else None)
            return []

    def _catch_up(self, cache: KVCache, seated: list[Row], seat: int, row: Row) -> None:
        """Cache all but the row's last id, copying what another row has computed already."""
        stop = row.length - 1
        if row.cached < stop:
            known, source = max((min(common_length(row.ids, r.ids), r.cached, stop), i) for i, r in enumerate(seated))
            if known > row.cached:
                cache.copy(source, seat, row.cached, known)
            self._prefill(cache, seat, row.ids, max(known, row.cached), stop)
            row.cached = stop

    def _prefill(self, cache: KVCache, seat: int | None, ids: list[int], start: int, stop: int) -> None:
        with self._timed("prefill"):
            for first in range(start, stop, PREFILL_CHUNK):
                last = min(first + PREFILL_CHUNK, stop)
                hidden_states(self._model, ids[first:last], list(range(first, last)), cache.prefill(seat, first))

    def _decode(self, cache: KVCache, active: list[tuple[int, Row]]) -> None:
        with self._timed("decode"):
            positions = [row.cached for _, row in active]
            attend = cache.decode([seat for seat, _ in active], positions)
            hidden = hidden_states(self._model, [row.ids[-1] for _, row in active], positions, attend)
            chosen = sample(logits_of(self._model, hidden), [row.sampler for _, row in active])
        with self.changed:
            for (seat, row), (token, logprob) in zip(active, chosen, strict=True):
                row.cached += 1
                if answer := row.accept(token, logprob):
                    if isinstance(answer, Fault):
                        cache.wipe(seat)
                        row.cached = 0
                    row.answer, row.waiting, row.expected_by = answer, False, time.monotonic() + self._patience_s
                    self.changed.notify_all()

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        self._seconds[phase] += time.perf_counter() - started


def _unseat_closed(cache: KVCache, seated: list[Row], ready: list[Row]) -> None:
    """Fill each finished row's seat with the last row, so that the batch shrinks."""
    for seat in reversed(range(len(seated))):
        if seated[seat].closed and seated[seat] not in ready:
            last = seated.pop()
            if seat < len(seated):
                seated[seat] = last
                cache.copy(len(seated), seat, 0, max(last.cached, cache.shared_length))
