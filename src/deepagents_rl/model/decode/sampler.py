"""Choosing the next token of each episode."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Sampler:
    """One episode's randomness. Temperature 0 is greedy.

    Tokens are drawn by adding Gumbel noise from the episode's own generator. The draw is then the same whatever else
    is in the batch, and rounding changes it only when the best two tokens all but tie.
    """

    def __init__(self, device: torch.device, seed: int = 0, temperature: float = 0.0, top_p: float = 1.0) -> None:
        self.temperature, self.top_p = temperature, top_p
        self._generator = torch.Generator(device).manual_seed(seed)

    def choose(self, logprobs: Tensor) -> Tensor:
        if self.temperature == 0:
            return logprobs.argmax()
        if self.top_p < 1:
            ordered, order = logprobs.exp().sort(descending=True)
            outside = (ordered.cumsum(0) - ordered) >= self.top_p
            logprobs = logprobs.masked_fill(outside.scatter(0, order, outside), -torch.inf)
        uniform = torch.rand(logprobs.shape, generator=self._generator, device=logprobs.device)
        return (logprobs - uniform.log_().neg_().log_()).argmax()


def sample(logits: Tensor, samplers: Sequence[Sampler]) -> list[tuple[int, float]]:
    """A token for each row, with its log-probability at the row's temperature and before any top-p cut."""
    temperatures = logits.new_tensor([sampler.temperature or 1.0 for sampler in samplers])
    logprobs = (logits / temperatures[:, None]).log_softmax(-1)
    tokens = torch.stack([sampler.choose(row) for sampler, row in zip(samplers, logprobs, strict=True)])
    return list(zip(tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist(), strict=True))
