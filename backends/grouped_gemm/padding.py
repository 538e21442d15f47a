"""Pads groups and matrices with zeros, for libraries whose GEMMs need round sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.grouped_gemm.layout import aligned
from compat._backends.grouped_gemm.offsets import group_sizes
from compat._backends.wgrad import LARGEST_BLOCK_K, is_at_risk

_ALIGNMENT = 16  # bytes


class PaddedGroups:
    """The groups that have rows. Reads the offsets on the host.

    With `drops_tail`, a group whose wgrad cuBLAS could cut short is padded to whole K blocks.
    """

    def __init__(
        self, offs: Tensor, rows: int, multiple: int, device: torch.device, drops_tail: bool = False
    ) -> None:
        *sizes, _ = group_sizes(offs, rows)
        padded = [size + -size % multiple for size in sizes]
        if drops_tail:
            padded = [
                size + -size % LARGEST_BLOCK_K if is_at_risk(size) else size for size in padded
            ]
        self.experts = [expert for expert, size in enumerate(sizes) if size]
        self.sizes = [size for size in padded if size]
        self._rows, self._used, self._multiple = rows, sum(sizes), multiple
        self._places: Tensor | None = None  # of each row, once it is padded
        if sum(self.sizes) != self._used:
            given = torch.tensor(sizes, device="cpu")
            spare = torch.tensor(padded, device="cpu") - given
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


def whole_block_ends(ends: Tensor) -> Tensor:
    """The groups' ends once each is padded to whole K blocks."""
    return ends + _padding_before(ends)[1:]


def in_whole_blocks(ends: Tensor, *matrices: Tensor) -> list[Tensor]:
    """Copies of `[M, *]` matrices, with their groups at `whole_block_ends`. It does not sync."""
    rows = torch.arange(len(matrices[0]), device=ends.device, dtype=ends.dtype)
    places = (rows + _padding_before(ends)[torch.searchsorted(ends, rows, right=True)]).long()
    most = len(rows) + len(ends) * LARGEST_BLOCK_K
    return [
        matrix.new_zeros(most, matrix.shape[1]).index_copy_(0, places, matrix)
        for matrix in matrices
    ]


def _padding_before(ends: Tensor) -> Tensor:
    """The rows of padding before each group, and last before the rows of no group."""
    spare = -ends.diff(prepend=ends.new_zeros(1)) % LARGEST_BLOCK_K
    return F.pad(spare.cumsum(0, dtype=ends.dtype), (1, 0))
