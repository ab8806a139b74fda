"""One episode's token ids, which are only ever appended to, and its state in the decoder."""

import math
from collections import abc

from deepagents_rl.envs.base import Prompt
from deepagents_rl.errors import Fault
from deepagents_rl.model.chat import ChatFormat
from deepagents_rl.model.decode.sampler import Sampler
from deepagents_rl.records import Message, Reply, Tokens


class Transcript:
    """The ids of one episode, and the log-probabilities of those that the model wrote.

    The decoder and the warm start each add a `reply` to it, which makes it a `Conversation`.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        self.ids: list[int] = []
        self._prompt_length = 0
        self._logprobs: dict[int, float] = {}
        """By position, for the ids that the model wrote."""

    @property
    def length(self) -> int:
        return len(self.ids)

    def begin(self, prompt: Prompt) -> None:
        self.ids = self.chat.opening(prompt)
        self._prompt_length = len(self.ids)

    def write(self, token: int, logprob: float) -> None:
        self._logprobs[len(self.ids)] = logprob
        self.ids.append(token)

    def force(self, text: str) -> None:
        self.ids += self.chat.turn(text)

    def observe(self, messages: abc.Sequence[Message]) -> None:
        self.ids += self.chat.continuation(self.ids[-1], messages)

    def close(self) -> Tokens | None:
        """Ids after the model's last one teach nothing, and are left out."""
        if not self._logprobs:
            return None
        positions = range(self._prompt_length, max(self._logprobs) + 1)
        return Tokens(
            prompt_ids=tuple(self.ids[: positions.start]),
            completion_ids=tuple(self.ids[positions.start : positions.stop]),
            mask=tuple(int(position in self._logprobs) for position in positions),
            logprobs=tuple(self._logprobs.get(position, 0.0) for position in positions),
        )


class Sequence(Transcript):
    """An episode's ids, and how far the decoder has got with them.

    The episode's thread changes it between turns, and the decoder's thread only while it is `waiting`.
    """

    def __init__(self, chat: ChatFormat, sampler: Sampler) -> None:
        super().__init__(chat)
        self.sampler = sampler
        self.stop_texts: tuple[str, ...] = ()
        self.turn = range(0)
        """The positions that the present turn may fill."""
        self.cached = 0
        """Leading ids whose keys and values are in the cache. The model runner keeps this, the scheduler the rest."""
        self.waiting = self.closed = False
        self.expected_by = math.inf
        """Until when the others wait for its next turn. They always wait for its first."""
        self.answer: Reply | Fault | None = None

    def begin(self, prompt: Prompt) -> None:
        super().begin(prompt)
        self.stop_texts = prompt.stop_texts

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


def common_length(a: abc.Sequence[int], b: abc.Sequence[int]) -> int:
    """How many leading ids two sequences share."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
