"""A tensor whose shape and dtype are known before its values are fetched."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Lazy:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    identity: Hashable = None  # equal for tied tensors

    @classmethod
    def of(cls, tensor: Tensor) -> "Lazy":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach, id(tensor))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Lazy":
        """A view that does not fit this shape fails now, and not when it is read."""
        like = view(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        return Lazy(tuple(like.shape), like.dtype, lambda: view(self.read()))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Lazy":
        """With other values, in the same shape and dtype."""
        return Lazy(self.shape, self.dtype, lambda: change(self.read()))


def bytes_of(tensor: Tensor) -> memoryview:
    """With no copy, if the tensor is contiguous and on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # One element counts as contiguous at any stride, but is not reinterpreted then.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
