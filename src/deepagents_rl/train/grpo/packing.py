"""The training pass: log-probabilities with gradients, with no padding and no token computed twice.

Sequences that share a prompt are run in two stages. The prompt goes forward once. The rest goes forward and backward
in packs, which leave their gradients on the prompt's keys and values. Then the prompt goes backward, once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepagents_rl.model.attention import Causal, Layer, hidden_states, logits_of, own_attention
from deepagents_rl.model.decode.sequence import common_length
from deepagents_rl.model.load import LocalModel
from deepagents_rl.model.memory import LOGIT_CHUNK
from deepagents_rl.model.projections import fused_adapters
from deepagents_rl.records import Tokens

_HEADROOM = 256.0
"""Keeps small probabilities above float16's underflow in the product with the output weights."""


class Example(NamedTuple):
    """Token ids, and the positions of those that are trained on."""

    ids: tuple[int, ...]
    trained: tuple[int, ...]

    @classmethod
    def of(cls, tokens: Tokens) -> "Example":
        trained = tuple(place for place, mask in enumerate(tokens.mask, len(tokens.prompt_ids)) if mask)
        return cls((tokens.prompt_ids + tokens.completion_ids)[: trained[-1] + 1], trained)


class TokenScores(NamedTuple):
    """One example's log-probability and entropy at each trained position."""

    logprobs: Tensor
    entropies: Tensor


Loss = Callable[[list[int], list[TokenScores]], Tensor]
"""From the indexes of some examples and their scores, those examples' share of the loss."""


def backpropagate(
    local: LocalModel,
    examples: Sequence[Example],
    loss: Loss,
    *,
    temperature: float,
    pack_tokens: int,
    checkpointing: bool,
) -> None:
    """Add the gradient of `loss` over all examples to the adapter's gradients."""
    order = sorted(range(len(examples)), key=lambda index: examples[index].ids)
    shared = common_length(examples[order[0]].ids, examples[order[-1]].ids)
    shared = min(shared, *(example.trained[0] - 1 for example in examples))
    with own_attention(local.model), fused_adapters(local.model), _checkpointing(local.model, checkpointing):
        prefix = _Prefix()
        if shared:
            with local.autocast():
                hidden_states(local.model, list(examples[0].ids[:shared]), list(range(shared)), prefix)
        for pack in _packs(examples, order, shared, pack_tokens):
            with local.autocast():
                hidden = hidden_states(local.model, pack.ids, pack.positions, pack.attention(prefix, local.device))
                logprobs, entropies = _score(local.model, hidden[pack.sources], pack.targets, temperature)
            del hidden
            sizes = [len(examples[index].trained) for index in pack.members]
            loss(pack.members, list(map(TokenScores, logprobs.split(sizes), entropies.split(sizes)))).backward()
        prefix.backward()


class _Prefix:
    """Attention over the shared prompt, which keeps each layer's keys and values for the packs."""

    def __init__(self) -> None:
        self._causal = Causal()
        self._computed: dict[int, tuple[Tensor, Tensor]] = {}
        self.leaves: dict[int, list[Tensor]] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.number not in self.leaves:  # checkpointing calls again on the way back
            self._computed[layer.number] = (key, value)
            self.leaves[layer.number] = [x.detach().requires_grad_(x.requires_grad) for x in (key, value)]
        return self._causal(layer, query, key, value)

    def backward(self) -> None:
        pairs = [
            (computed, leaf.grad)
            for index, leaves in self.leaves.items()
            for computed, leaf in zip(self._computed.pop(index), leaves, strict=True)
            if leaf.grad is not None
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))


class _Pack:
    """Sorted examples laid end to end, each without the ids that it shares with the one before."""

    def __init__(self, shared: int) -> None:
        self.shared = shared
        self.members: list[int] = []
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.sources: list[int] = []
        """For each trained token, the slot whose output predicts it."""
        self.targets: list[int] = []
        self._last: Sequence[int] = ()
        self._slots: list[int] = []
        self._runs: list[tuple[int, list[int]]] = []
        """Each run of new tokens: its length, and the slots that it attends to."""

    def cost(self, example: Example) -> int:
        rest = example.ids[self.shared : -1]
        return len(rest) - common_length(self._last, rest)

    def add(self, index: int, example: Example) -> None:
        rest, new = example.ids[self.shared : -1], self.cost(example)
        known = len(rest) - new
        self._last, self._slots = rest, self._slots[:known] + list(range(len(self.ids), len(self.ids) + new))
        if new:
            self._runs.append((new, self._slots))
        self.members.append(index)
        self.ids += rest[known:]
        self.positions += range(self.shared + known, self.shared + len(rest))
        self.sources += [self._slots[place - 1 - self.shared] for place in example.trained]
        self.targets += [example.ids[place] for place in example.trained]

    def attention(self, prefix: _Prefix, device: torch.device) -> Any:
        causal = Causal()
        sizes = [size for size, _ in self._runs]
        visible = [torch.tensor(slots, device=device) for _, slots in self._runs]

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            outputs = []
            for queries, slots in zip(query.split(sizes, dim=1), visible, strict=True):
                seen = [x.index_select(1, slots) if len(sizes) > 1 else x for x in (key, value)]
                if self.shared:
                    seen = [torch.cat(pair, dim=1) for pair in zip(prefix.leaves[layer.number], seen, strict=True)]
                outputs.append(causal(layer, queries, *seen))
            return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

        return attend


def _packs(examples: Sequence[Example], order: list[int], shared: int, budget: int) -> Iterator[_Pack]:
    pack = _Pack(shared)
    for index in order:
        cost = pack.cost(examples[index])
        if pack.members and cost and len(pack.ids) + cost > budget:
            yield pack
            pack = _Pack(shared)
        pack.add(index, examples[index])
    yield pack


def _score(model: Any, hidden: Tensor, targets: list[int], temperature: float) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies, with full-vocabulary logits for only a chunk at a time.

    The output layer is frozen, so each token's gradient with respect to its hidden state is taken at once and the
    logits are dropped. The returned log-probabilities carry that gradient.
    """
    values, entropies, slopes = [], [], []
    wanted = torch.tensor(targets, device=hidden.device)[:, None]
    for chunk, ids in zip(hidden.detach().split(LOGIT_CHUNK), wanted.split(LOGIT_CHUNK), strict=True):
        logprobs = (logits_of(model, chunk.requires_grad_()) / temperature).log_softmax(-1)
        chosen = logprobs.gather(1, ids)[:, 0]
        slopes.append(torch.autograd.grad(chosen.sum() * _HEADROOM, chunk)[0].float() / _HEADROOM)
        values.append(chosen.detach())
        entropies.append(-logprobs.detach().exp().mul_(logprobs.detach()).sum(-1))
    change = ((hidden - hidden.detach()).float() * torch.cat(slopes)).sum(-1)
    return torch.cat(values) + change, torch.cat(entropies)


@contextmanager
def _checkpointing(model: Any, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    try:
        yield
    finally:
        model.activation_checkpointing_disable()
