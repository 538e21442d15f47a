"""Rewrites experts that `use_experts` has quantised, and puts them back."""

from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.quantized.weight import QuantizedWeight
from compat._checkpoint.te_tensors import dequantize
from compat._modules import FROZEN_BY_QUANTIZING


def successor(weight: QuantizedWeight, requantize: bool) -> Tensor:
    """Empty, to be filled an expert at a time."""
    if requantize:
        return torch.empty_like(weight)
    return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)


def replace_weight(layer: Any, name: str, weight: Tensor) -> None:
    layer._parameters[name] = nn.Parameter(weight, requires_grad=False)


class KeptPacked:
    """A weight's codes and scales, on the CPU. As `KeptWeight` is for TE's."""

    def __init__(self, layer: Any, name: str) -> None:
        self._name, self._weight = name, getattr(layer, name).to("cpu")

    def release(self, layer: Any) -> None:
        """The layer alone held the one on the GPU."""

    def restore(self, layer: Any) -> None:
        now = getattr(layer, self._name)
        weight = self._weight.to(now.device, now.dtype, copy=True)
        is_undone = FROZEN_BY_QUANTIZING not in vars(layer)  # and nothing would run it any more
        replace_weight(layer, self._name, dequantize(weight) if is_undone else weight)
