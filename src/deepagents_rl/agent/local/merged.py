"""Decoding from dense weights with the adapter folded in: one product for each projection, and no NF4 to unpack."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn


class _Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.matrix, self.offset = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.matrix, self.offset)


@contextmanager
def merged_weights(model: Any) -> Iterator[None]:
    """Swap each adapted or quantised projection for a dense copy, and swap it back unchanged.

    The copy is made from the weights that training sees (dequantised NF4), never from the original checkpoint.
    """
    with ExitStack() as undo, torch.no_grad():
        for parent, name, module in list(_projections(model)):
            base = module.get_base_layer() if isinstance(module, LoraLayer) else module
            weight = dequantize_module_weight(base).float()
            for adapter in module.active_adapters if isinstance(module, LoraLayer) else ():
                down, up = module.lora_A[adapter].weight, module.lora_B[adapter].weight
                weight = torch.addmm(weight, up, down, alpha=module.scaling[adapter])
            bias = None if base.bias is None else base.bias.to(model.dtype)
            undo.callback(setattr, parent, name, module)
            setattr(parent, name, _Dense(weight.to(model.dtype), bias))
        yield


def _projections(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, module in parent.named_children():
        if isinstance(module, LoraLayer) or type(module).__name__ == "Linear4bit":
            yield parent, name, module
        else:
            yield from _projections(module)
