"""The decoder's model calls: filling the cache, and one token for each sequence of a batch."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from deepagents_rl.model.attention import hidden_states, logits_of, own_attention
from deepagents_rl.model.decode.kv_cache import KVCache
from deepagents_rl.model.decode.sampler import sample
from deepagents_rl.model.decode.scheduler import DecodeBatch, Scheduler
from deepagents_rl.model.decode.sequence import Sequence, common_length
from deepagents_rl.model.projections import merged_weights

PREFILL_CHUNK = 1024


@contextmanager
def decoding(model: Any, merge: bool) -> Iterator[None]:
    """The model as a `ModelRunner` needs it. With `merge`, its projections are dense copies."""
    with merged_weights(model) if merge else nullcontext(), own_attention(model), torch.inference_mode():
        yield


class ModelRunner:
    """Runs the scheduler's batches through the model, and owns their cache. It adds its time to `seconds`."""

    _cache: KVCache

    def __init__(self, model: Any, seconds: dict[str, float]) -> None:
        self._model, self._seconds = model, seconds

    def serve(self, scheduler: Scheduler) -> None:
        """Take steps until the scheduler has no more."""
        if batch := self._wait_for(scheduler):
            self._start(batch.slots)
        while batch:
            scheduler.accept(batch, self._step(batch))
            batch = self._wait_for(scheduler)

    def _wait_for(self, scheduler: Scheduler) -> DecodeBatch | None:
        with self._timed("tools"):
            return scheduler.schedule()

    def _start(self, sequences: list[Sequence]) -> None:
        """Make a cache with a slot for each sequence, and compute the prefix that they all share."""
        first = sequences[0].ids
        shared = min(min(common_length(first, sequence.ids), sequence.length - 1) for sequence in sequences)
        self._cache = KVCache(self._model, len(sequences), shared)
        self._prefill(None, first, 0, shared)
        for sequence in sequences:
            sequence.cached = shared

    def _step(self, batch: DecodeBatch) -> list[tuple[int, float]]:
        """The next token of each active sequence, with its log-probability."""
        for sequence, source, target in batch.moves:
            self._cache.copy(source, target, 0, sequence.cached)
        self._cache.reserve(len(batch.slots), max(sequence.length for sequence in batch.active.values()))
        for slot in batch.active:
            self._catch_up(batch.slots, slot)
        sampled = self._decode(batch.active)
        for (slot, sequence), (_, logprob) in zip(batch.active.items(), sampled, strict=True):
            sequence.cached += 1
            if not math.isfinite(logprob):
                self._cache.wipe(slot)
                sequence.cached = self._cache.shared_length
        return sampled

    def _catch_up(self, slots: list[Sequence], slot: int) -> None:
        """Cache all but a sequence's last id, copying what another sequence has computed already."""
        sequence = slots[slot]
        stop = sequence.length - 1
        if sequence.cached < stop:
            known, source = max(
                (min(common_length(sequence.ids, other.ids), other.cached, stop), other_slot)
                for other_slot, other in enumerate(slots)
            )
            if known > sequence.cached:
                self._cache.copy(source, slot, sequence.cached, known)
            self._prefill(slot, sequence.ids, max(known, sequence.cached), stop)
            sequence.cached = stop

    def _prefill(self, slot: int | None, ids: list[int], start: int, stop: int) -> None:
        with self._timed("prefill"):
            for first in range(start, stop, PREFILL_CHUNK):
                last = min(first + PREFILL_CHUNK, stop)
                hidden_states(self._model, ids[first:last], list(range(first, last)), self._cache.prefill(slot, first))

    def _decode(self, active: dict[int, Sequence]) -> list[tuple[int, float]]:
        with self._timed("decode"):
            sequences = active.values()
            ids, positions = [sequence.ids[-1] for sequence in sequences], [sequence.cached for sequence in sequences]
            hidden = hidden_states(self._model, ids, positions, self._cache.decode(list(active), positions))
            return sample(logits_of(self._model, hidden), [sequence.sampler for sequence in sequences])

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        self._seconds[phase] += time.perf_counter() - started
