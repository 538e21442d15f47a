"""The layouts of weights, and the dense, aligned operands that libraries need.

Only an operand that is not dense and aligned already is copied.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# Stacked as `[E,K,N]`, or one `[K,N]` matrix for each expert. Those are never empty, and have one
# shape, dtype and device, but each has its own address and strides.
Weights: TypeAlias = Tensor | tuple[Tensor, ...]


class Weight(NamedTuple):
    """E matrices, as a kernel takes them."""

    data: Tensor  # the stacked matrices, their qdata, or the first of a sequence
    table: Tensor | None = None  # [E]: the address of each matrix in a sequence
    scales: Tensor | None = None  # [E,blocks,lines]
    global_scale: Tensor | None = None  # [E,1] or [E,2]
    matrices: Sequence[Tensor] = ()  # that the table points to, kept alive


def shape_of(weight: Weights) -> tuple[int, ...]:
    """`[E,K,N]`."""
    return weight.shape if isinstance(weight, Tensor) else (len(weight), *weight[0].shape)


def tensors_of(weight: Weights) -> tuple[Tensor, ...]:
    """Flat, as autograd needs them."""
    return (weight,) if isinstance(weight, Tensor) else weight


def transpose(weight: Weights) -> Weights:
    return weight.mT if isinstance(weight, Tensor) else tuple([matrix.mT for matrix in weight])


def is_transposed(weight: Weights) -> bool:
    """Whether an `[E,K,N]` weight is stored as `[E,N,K]`, as `nn.Linear` and TE store theirs.

    A sequence goes by its first matrix.
    """
    strides = (weight if isinstance(weight, Tensor) else weight[0]).stride()
    return strides[-2] == 1 and strides[-1] != 1


def padded_size(size: int, like: Tensor, alignment: int) -> int:
    step = alignment // like.itemsize
    return -(-size // step) * step


def aligned(tensor: Tensor, alignment: int) -> Tensor:
    """Contiguous, from an address that is a multiple of `alignment`."""
    if tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense(tensor: Tensor, alignment: int) -> Tensor:
    """Contiguous, with every dimension after the first zero-padded to `alignment` bytes."""
    shape = (tensor.shape[0], *(padded_size(size, tensor, alignment) for size in tensor.shape[1:]))
    if tensor.shape == shape and tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
        return tensor
    copy = tensor.new_empty(shape) if tensor.shape == shape else tensor.new_zeros(shape)
    copy[tuple(map(slice, tensor.shape))] = tensor
    return copy


def dense_weight(weight: Tensor, alignment: int) -> tuple[Tensor, bool]:
    """The weight, dense in the order in which it is stored, and whether that is `[E,N,K]`."""
    transposed = is_transposed(weight)
    return dense(weight.mT if transposed else weight, alignment), transposed


def dense_matrices(weight: Weights, alignment: int) -> tuple[Sequence[Tensor], bool]:
    """As `dense_weight`, for a library that takes each expert's matrix on its own."""
    if isinstance(weight, Tensor):
        stored, transposed = dense_weight(weight, alignment)
        return stored.unbind(), transposed
    transposed = is_transposed(weight)
    matrices = transpose(weight) if transposed else weight
    return [dense(matrix[None], alignment)[0] for matrix in matrices], transposed


def unpadded(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape == shape:
        return tensor
    # Never a view, which autograd would not let the caller change in place.
    return tensor.new_empty(shape).copy_(tensor[tuple(map(slice, shape))])
