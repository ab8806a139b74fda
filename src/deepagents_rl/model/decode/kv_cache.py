"""Keys and values for a batch of episodes: one copy of the prefix that all share, and a slot each for the rest."""

from typing import Any

import torch
from torch import Tensor

from deepagents_rl.model.attention import Attend, Causal, Layer, soften

_GROWTH = 512


class KVCache:
    """The keys and values that a `ModelRunner` has computed, and attention over them.

    Positions count from the start of the episode. Slots grow a block at a time, not with every token.
    """

    def __init__(self, model: Any, slots: int, shared_length: int) -> None:
        config = model.config
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        like = {"dtype": model.dtype, "device": model.device}
        layers = range(config.num_hidden_layers)
        self.shared_length = shared_length
        self._shared = [torch.zeros(2, heads, shared_length, size, **like) for _ in layers]
        self._own = [torch.zeros(2, slots, heads, 0, size, **like) for _ in layers]

    def reserve(self, slots: int, length: int) -> None:
        """Make room for `length` positions in the first `slots` slots. Later slots may be dropped."""
        missing = length - self.shared_length - self._own[0].shape[3]
        if missing > 0:
            for index, own in enumerate(self._own):
                self._own[index] = torch.nn.functional.pad(own[:, :slots], (0, 0, 0, missing + _GROWTH))

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        span = slice(max(start - self.shared_length, 0), stop - self.shared_length)
        for own in self._own:
            own[:, target, :, span] = own[:, source, :, span]

    def wipe(self, slot: int) -> None:
        """Masked positions still enter a product, so an overflow must not outlive its episode."""
        for own in self._own:
            own[:, slot] = 0

    def prefill(self, slot: int | None, start: int) -> Attend:
        """Attention for tokens that go on from `start` in one slot, or in the shared prefix."""
        causal = Causal()

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            shared = self._shared[layer.number]
            store = shared if slot is None else self._own[layer.number][:, slot]
            first = start if slot is None else start - self.shared_length
            stop = first + key.shape[1]
            store[0, :, first:stop], store[1, :, first:stop] = key, value
            seen = store[:, :, :stop] if slot is None else torch.cat([shared, store[:, :, :stop]], dim=2)
            return causal(layer, query, seen[0], seen[1])

        return attend

    def decode(self, slots: list[int], positions: list[int]) -> Attend:
        """Attention for one new token in each of `slots`, which ascend. The shared prefix is read once for all."""
        device = self._shared[0].device
        active, places = torch.tensor([slots, positions], device=device)
        own_places = places - self.shared_length
        height, width = slots[-1] + 1, max(positions) + 1 - self.shared_length
        newest = places.new_zeros(height).index_copy(0, active, places)
        age = (newest[:, None] - torch.arange(self.shared_length + width, device=device))[:, None, None]
        masks: dict[int | None, Tensor] = {}

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            shared, own = self._shared[layer.number], self._own[layer.number]
            own[0][active, :, own_places], own[1][active, :, own_places] = key.transpose(0, 1), value.transpose(0, 1)
            keys, values = own[:, :height, :, :width].flatten(1, 2)
            heads, _, size = key.shape
            query = query.transpose(0, 1)
            if len(slots) < height:  # some slots are away at their tools
                query = query.new_zeros(height, *query.shape[1:]).index_copy(0, active, query)
            query = query.reshape(height, heads, -1, size)

            def by_head(x: Tensor) -> Tensor:
                return x.transpose(0, 1).flatten(1, 2)

            def by_slot(x: Tensor) -> Tensor:
                return x.unflatten(1, (height, query.shape[2])).transpose(0, 1)

            on_shared = by_slot(_scores(by_head(query), shared[0]))
            on_own = _scores(query.flatten(0, 1), keys).unflatten(0, (height, heads))
            if layer.window not in masks:
                hidden = (age < 0) | (age >= (layer.window or age.shape[-1]))
                masks[layer.window] = torch.where(hidden, -torch.inf, 0.0)
            scores = torch.cat([on_shared, on_own], dim=-1).mul_(layer.scale)  # scaling the query would round it
            scores = soften(scores, layer.softcap).add_(masks[layer.window])
            on_shared, on_own = scores.softmax(-1).to(value.dtype).split([self.shared_length, width], dim=-1)
            output = torch.bmm(on_own.flatten(0, 1), values).unflatten(0, (height, heads))
            output = (output + by_slot(torch.bmm(by_head(on_shared), shared[1]))).flatten(1, 2)
            return (output[active] if len(slots) < height else output).transpose(0, 1)

        return attend


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """In float32: Qwen's attention scores are too large for float16 to tell apart."""
    if query.is_cuda and query.dtype != torch.float32:
        return torch.bmm(query, key.mT, out_dtype=torch.float32)
    return torch.bmm(query.float(), key.float().mT)
