"""Pads groups and matrices with zeros, for libraries whose low-precision GEMMs need round sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.grouped_gemm.layout import aligned
from compat._backends.grouped_gemm.offsets import group_sizes

_ALIGNMENT = 16  # bytes


class PaddedGroups:
    """The groups that have rows. Reads the offsets on the host."""

    def __init__(self, offs: Tensor, rows: int, multiple: int, device: torch.device) -> None:
        *sizes, _ = group_sizes(offs, rows)
        self.experts = [expert for expert, size in enumerate(sizes) if size]
        self.sizes = [size + -size % multiple for size in sizes if size]
        self._rows, self._used, self._multiple = rows, sum(sizes), multiple
        self._places: Tensor | None = None  # of each row, once it is padded
        if sum(self.sizes) != self._used:
            given = torch.tensor(sizes, device="cpu")
            spare = -given % multiple
            shifts = (spare.cumsum(0) - spare).repeat_interleave(given)
            self._places = (shifts + torch.arange(self._used, device="cpu")).to(device)

    def rounded(self, size: int) -> int:
        return size + -size % self._multiple

    def spread(self, x: Tensor) -> Tensor:
        """`[M,K]` with every group's rows, and K, padded."""
        x = x[: self._used]
        if self._places is None:
            return self.matrix(x)
        out = x.new_zeros(sum(self.sizes), self.rounded(x.shape[1]))
        out[self._places, : x.shape[1]] = x
        return out

    def matrix(self, matrix: Tensor) -> Tensor:
        rows, columns = (-size % self._multiple for size in matrix.shape)
        matrix = F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
        return aligned(matrix, _ALIGNMENT)

    def gathered(self, padded: Tensor, n: int) -> Tensor:
        """`[M,N]` again, with zeros in the rows of no group."""
        if self._places is None and padded.shape == (self._rows, n):
            return padded
        out = padded.new_zeros(self._rows, n)
        out[: self._used] = padded[:, :n] if self._places is None else padded[self._places, :n]
        return out
