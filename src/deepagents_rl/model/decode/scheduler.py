"""Which sequences get a token next, and in which slots of the cache. The decoder's only lock is here."""

import math
import threading
import time
from typing import NamedTuple

from deepagents_rl.errors import Fault
from deepagents_rl.model.decode.sequence import Sequence
from deepagents_rl.records import Reply


class DecodeBatch(NamedTuple):
    """One decoding step, as the scheduler hands it to the model runner."""

    slots: list[Sequence]
    """The sequence in each slot of the cache, including those that are away at their tools."""
    active: dict[int, Sequence]
    """The sequences that want a token, by ascending slot."""
    moves: list[tuple[Sequence, int, int]]
    """Each sequence that has changed slots since the last step, with its old slot and its new one, in order."""


class Scheduler:
    """Where the episodes' threads, which ask for turns, meet the decoder's thread, which asks for batches.

    A sequence that has ended a turn is waited for `patience_s`, so that quick tools give the same batches, and so the
    same rounding, on every run. After that the others go on without it.
    """

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._changed = threading.Condition()
        self._sequences: list[Sequence] = []
        self._slots: list[Sequence] = []
        self._stopped = False
        self._failure: BaseException | None = None

    def add(self, sequence: Sequence) -> None:
        """Call this before the first `schedule`, which gives out the slots."""
        self._sequences.append(sequence)

    def wait_for_turn(self, sequence: Sequence, max_tokens: int) -> Reply:
        """Block an episode's thread until the model has written its next turn."""
        with self._changed:
            sequence.turn, sequence.waiting = range(sequence.length, sequence.length + max_tokens), True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not sequence.waiting or self._stopped)
            if sequence.waiting or sequence.answer is None:
                raise self._failure or Fault("The rollout was stopped.")
        if isinstance(sequence.answer, Fault):
            raise sequence.answer
        return sequence.answer

    def close(self, sequence: Sequence) -> None:
        with self._changed:
            sequence.closed = True
            self._changed.notify_all()

    def stop(self, failure: BaseException | None = None) -> None:
        """Give no more batches. Waiting and later turns raise `failure`, or else a `Fault`."""
        with self._changed:
            self._stopped, self._failure = True, self._failure or failure
            self._changed.notify_all()

    def schedule(self) -> DecodeBatch | None:
        """Block the decoder's thread until there is a step to take. None when there will be no more."""
        with self._changed:
            if not self._wait_until_ready():
                return None
            moves = self._assign_slots()
            active = {slot: sequence for slot, sequence in enumerate(self._slots) if sequence.waiting}
            return DecodeBatch(list(self._slots), active, moves)

    def accept(self, batch: DecodeBatch, sampled: list[tuple[int, float]]) -> None:
        """Give each active sequence its token and log-probability, and wake those whose turn has ended."""
        with self._changed:
            for sequence, (token, logprob) in zip(batch.active.values(), sampled, strict=True):
                if answer := sequence.accept(token, logprob):
                    sequence.answer, sequence.waiting = answer, False
                    sequence.expected_by = time.monotonic() + self._patience_s
                    self._changed.notify_all()

    def _wait_until_ready(self) -> bool:
        """Until some sequence wants a token, and all others are back from their tools or overdue."""
        while not self._stopped and (live := [sequence for sequence in self._sequences if not sequence.closed]):
            wanted = any(sequence.waiting for sequence in live)
            wait = max((away.expected_by for away in live if not away.waiting), default=0) - time.monotonic()
            if wanted and wait <= 0:
                return True
            self._changed.wait(wait if wanted and wait < math.inf else None)
        return False

    def _assign_slots(self) -> list[tuple[Sequence, int, int]]:
        """Fill each closed sequence's slot with the last sequence, so that the batch shrinks."""
        slots = self._slots = self._slots or [sequence for sequence in self._sequences if not sequence.closed]
        moves = []
        for slot in reversed(range(len(slots))):
            if slots[slot].closed:
                last = slots.pop()
                if slot < len(slots):
                    slots[slot] = last
                    moves.append((last, len(slots), slot))
        return moves
