"""What the expert block is given, and what its forward pass leaves for its backward pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.layout import Weights, is_transposed, shape_of

MULTIPLE = 16  # of sizes, for whole vector loads, and of ranks, for the matrix instructions


class Projection(NamedTuple):
    """One linear layer for each expert: `weight + scale * lora_b @ lora_a`, and a bias.

    If the experts are transposed, the three matrices have their last two sizes swapped.
    """

    weight: Weights  # [E,outputs,inputs]
    bias: Tensor | None = None  # [E,outputs]
    lora_a: Tensor | None = None  # [E,R,inputs]
    lora_b: Tensor | None = None  # [E,outputs,R]
    scale: float = 1.0


class Accumulation(NamedTuple):
    """Where the wgrad of a sequence of matrices goes, if not to autograd."""

    buffers: tuple[Tensor, ...]  # that it is added to, in the matrices' shape and any float dtype
    placeholders: Sequence[Tensor | None]  # that autograd gets instead


# Called in the backward pass, with "up" or "down". None leaves that wgrad to autograd.
Accumulator = Callable[[str], Accumulation | None]


class Experts(NamedTuple):
    up: Projection  # with the gate, unless there is none or it is apart
    activation: Activation | Callable[[Tensor], Tensor]  # only the former can be fused
    down: Projection
    is_transposed: bool = False
    # Takes each row's output and its expert, before the router's weight is applied.
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None
    # If set, `up.weight` is the up half alone. Its bias and LoRA still span both, gate first.
    gate: Weights | None = None
    accumulator: Accumulator | None = None  # only the fused block asks it


class Checked(NamedTuple):
    """What follows from the parameters' layouts, whatever the number of tokens."""

    groups: int  # E
    hidden: int  # H
    device: torch.device
    dtype: torch.dtype  # to compute in
    is_fused: bool
    is_prepared: bool = False  # whether no parameter has to be cast, padded or checked again


class Params(NamedTuple):
    """The tensors of `Experts`."""

    gate: Weights | None
    up: Weights
    down: Weights
    up_bias: Tensor | None
    up_a: Tensor | None
    up_b: Tensor | None
    down_bias: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None


class Needs(NamedTuple):
    """Which gradients are wanted: of the inputs, and of `Params`."""

    x: bool
    probs: bool
    gate: bool
    up: bool
    down: bool
    up_bias: bool
    up_a: bool
    up_b: bool
    down_bias: bool
    down_a: bool
    down_b: bool


class Options(NamedTuple):
    """The rest of `Experts`."""

    activation: Activation
    is_transposed: bool
    up_scale: float
    down_scale: float
    lengths: Sequence[int]  # of gate, up and down as sequences, or 0 for one that is none


class Saved(NamedTuple):
    """Of the wide activations only `preact` is saved, since the others cost less to recompute."""

    offs: Tensor  # [E]: where each expert's rows end
    probs: Tensor | None  # [M]: each row's router weight
    row_ids: Tensor | None  # [T,top_k]: the row of each of a token's experts, or -1
    token_ids: Tensor | None  # [M]: each row's token. These two are None for sorted rows
    preact: Tensor | None  # [M,2I]
    up_xa: Tensor | None  # [M,R]: `scale * x @ A.T` of the up projection
    down_xa: Tensor | None  # [M,R]: and of the down projection


def empty_grad(param: Weights, like: Tensor) -> Tensor:
    """In the parameter's own layout, or autograd would copy it. A sequence's is stacked."""
    if isinstance(param, Tensor):
        return torch.empty_like(param)
    E, K, N = shape_of(param)
    strides = (K * N, 1, K) if is_transposed(param) else (K * N, N, 1)
    return like.new_empty_strided((E, K, N), strides)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` alone costs a dispatch


def with_padded_rank(a: Tensor, b: Tensor, is_transposed: bool = False) -> tuple[Tensor, Tensor]:
    if not (padding := -a.shape[2 if is_transposed else 1] % MULTIPLE):
        return a, b
    last, middle = (0, padding), (0, 0, 0, padding)
    return F.pad(a, last if is_transposed else middle), F.pad(b, middle if is_transposed else last)
