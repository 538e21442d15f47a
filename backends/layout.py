"""Gives libraries the dense, aligned operands that they need, copying only those that are not."""

import torch
from torch import Tensor


def is_transposed(weight: Tensor) -> bool:
    """Whether an `[E,K,N]` weight is stored as `[E,N,K]`, as `nn.Linear` and TE store theirs."""
    return weight.stride(1) == 1 and weight.stride(2) != 1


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


def unpadded(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape == shape:
        return tensor
    # Never a view, which autograd would not let the caller change in place.
    return tensor.new_empty(shape).copy_(tensor[tuple(map(slice, shape))])
