"""Notices that FusedAdam has left an FP8 weight's cached transpose behind its values."""

import warnings
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.te_tensors import as_quantized
from compat._sharding import local_part


class TransposeCheck:
    """An optimizer's step pre-hook that looks once, before the second step.

    By then a loop that refreshes the transposes has done so, and one that does not has used them.
    """

    def __init__(self) -> None:
        self._steps = 0

    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._steps += 1
        parameters = (
            parameter for group in optimizer.param_groups for parameter in group["params"]
        )
        if self._steps == 2 and any(map(_has_stale_transpose, parameters)):
            warnings.warn(
                "FusedAdam updates FP8 weights and not their cached transposes, so dgrad uses old "
                "weights, and this resumed run will differ from an uninterrupted one. After each "
                "step, call weight._create_transpose() on every Float8Tensor parameter.",
                stacklevel=3,
            )


def _has_stale_transpose(parameter: Tensor) -> bool:
    local = local_part(parameter)
    weight = None if getattr(local, "_transpose_invalid", True) else as_quantized(local)
    if not (weight and weight.rowwise and weight.columnwise):
        return False
    return not torch.equal(weight.rowwise.codes.read().T, weight.columnwise.codes.read())
