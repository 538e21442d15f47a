"""What the expert block is given, and how it is made fit for the kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MULTIPLE = 16  # of sizes, for whole vector loads, and of ranks, for the matrix instructions


class Projection(NamedTuple):
    """One matrix for each expert, and any low-rank update `scale * B @ A` of it.

    `weight`, `a` and `b` are all `[E, outputs, inputs]`, or if transposed `[E, inputs, outputs]`.
    """

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0


class Experts(NamedTuple):
    up: Projection
    gate: Callable[[Tensor], Tensor]  # fused if it is a `Gate`
    down: Projection
    is_transposed: bool = False
    # Takes each row's output and its expert, before the router's weight is applied.
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` alone costs a dispatch


def with_padded_rank(a: Tensor, b: Tensor, is_transposed: bool = False) -> tuple[Tensor, Tensor]:
    if not (spare := -a.shape[2 if is_transposed else 1] % MULTIPLE):
        return a, b
    last, middle = (0, spare), (0, 0, 0, spare)
    return F.pad(a, last if is_transposed else middle), F.pad(b, middle if is_transposed else last)
