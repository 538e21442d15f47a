"""What the expert block is given."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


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
