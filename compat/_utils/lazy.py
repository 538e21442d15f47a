"""A tensor whose shape and dtype are known before its values are fetched."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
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
        """Apply `view` on reading. It is tried on a meta tensor now, so a bad view fails early."""
        like = view(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        return Lazy(tuple(like.shape), like.dtype, lambda: view(self.read()))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Lazy":
        """Apply `change` on reading. It must keep the shape and dtype."""
        return Lazy(self.shape, self.dtype, lambda: change(self.read()))

    def reinterpreted(self, shape: tuple[int, ...], dtype: torch.dtype) -> "Lazy":
        """The same bytes, with another shape and dtype."""
        return Lazy(shape, dtype, lambda: self.read().contiguous().view(dtype).reshape(shape))

    def rows(self, which: slice) -> "Lazy":
        """A range of the first axis. If it is one of equal parts, a file's tensor reads only it."""
        start, stop, step = which.indices(count := self.shape[0])
        if step == 1 and (size := stop - start) > 0 and not (count % size or start % size):
            return next(self.slabs(count // size, [start // size]))
        return self.viewed(lambda tensor: tensor[which])

    def slabs(self, count: int, which: Iterable[int]) -> Iterator["Lazy"]:
        """Some of `count` equal parts of the first axis. A file's tensor reads only those."""
        whole = self.read().unflatten(0, (count, -1))
        return (Lazy.of(whole[index]) for index in which)


def bytes_of(tensor: Tensor) -> memoryview:
    """The tensor's bytes, with no copy if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # A single element is contiguous at any stride, but `view(dtype)` needs a stride of 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
