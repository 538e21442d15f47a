"""Group offsets in the form that each backend needs, and groups padded to round sizes."""

import warnings
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.layout import Weights, aligned, shape_of
from compat._backends.split_k import LARGEST_BLOCK_K, is_at_risk
from compat._utils.errors import InvalidValue, Unsupported

_ALIGNMENT = 16  # bytes
_checked_shapes: set[tuple[int, ...]] = set()


def group_sizes(offs: Tensor, rows: int) -> list[int]:
    """Each group's size and, last, the number of rows in no group. Reads `offs` on the host."""
    ends = offs.tolist()
    sizes = [end - start for start, end in pairwise([0, *ends, rows])]
    if min(sizes) >= 0:
        return sizes
    at = next(at for at, size in enumerate(sizes) if size < 0)
    if at == len(ends):
        fault = f"offs[{at - 1}] is {ends[-1]}, but x has {rows} rows"
    else:
        fault = f"offs[{at}] is {ends[at]}, below {ends[at - 1] if at else 0}"
    raise InvalidValue(
        f"grouped_mm: {fault}. `offs` holds each group's end, as `counts.cumsum(0)` gives. "
        "No count may be negative, and their sum may not exceed x's rows."
    )


def check_first_call(x: Tensor, weight: Weights, offs: Tensor) -> None:
    """Warn of wrong offsets on the GPU, which kernels clamp, once for each shape of weight.

    That call compiles kernels anyway, and mistakes such as passing counts show on every call.
    """
    if not offs.is_cuda or (shape := shape_of(weight)) in _checked_shapes:
        return
    if torch.cuda.is_current_stream_capturing():
        return
    _checked_shapes.add(shape)
    try:
        group_sizes(offs, len(x))
    except InvalidValue as error:
        warnings.warn(f"{error} With these offsets the result is wrong.", stacklevel=2)


def offs_on_device(x: Tensor, offs: Tensor) -> Tensor:
    """Contiguous offsets on x's device, checked if that costs no sync."""
    if not offs.is_cpu:
        return offs.contiguous()
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported(
            "grouped_mm: a CUDA graph cannot replay offsets that are on the CPU. "
            "Move `offs` to the GPU before the capture."
        )
    group_sizes(offs, x.shape[0])
    # A pageable copy is staged before `to` returns; a caller's pinned buffer could change later.
    return offs.clone(memory_format=torch.contiguous_format).to(x.device, non_blocking=True)


def safe_ends(x: Tensor, offs: Tensor) -> Tensor:
    """Ascending int32 offsets within x's rows, for a kernel that trusts them."""
    return offs_on_device(x, offs).clamp(0, x.shape[0]).cummax(0).values.int()


def finish_rows(out: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    """Add each group's bias and zero the rows in no group, in place and without a sync."""
    rows = torch.arange(out.shape[0], device=out.device, dtype=ends.dtype)
    if bias is not None:
        groups = torch.searchsorted(ends, rows, right=True)
        out += bias[groups.clamp_(max=len(ends) - 1)]
    return out.masked_fill_((rows >= ends[-1])[:, None], 0)


def zero_empty_groups(out: Tensor, ends: Tensor) -> Tensor:
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    return out.masked_fill_(is_empty[:, None, None], 0)


class PaddedGroups:
    """The groups that have rows, each padded to a multiple. It reads the offsets on the host.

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
        self._positions: Tensor | None = None  # each row's index after padding
        if sum(self.sizes) != self._used:
            unpadded = torch.tensor(sizes, device="cpu")
            padding = torch.tensor(padded, device="cpu") - unpadded
            shifts = (padding.cumsum(0) - padding).repeat_interleave(unpadded)
            self._positions = (shifts + torch.arange(self._used, device="cpu")).to(device)

    def round_up(self, size: int) -> int:
        return size + -size % self._multiple

    def pad(self, x: Tensor) -> Tensor:
        """`[M,K]` with every group's rows, and K, padded."""
        x = x[: self._used]
        if self._positions is None:
            return self.pad_matrix(x)
        out = x.new_zeros(sum(self.sizes), self.round_up(x.shape[1]))
        out[self._positions, : x.shape[1]] = x
        return out

    def pad_matrix(self, matrix: Tensor) -> Tensor:
        rows, columns = (-size % self._multiple for size in matrix.shape)
        matrix = F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
        return aligned(matrix, _ALIGNMENT)

    def unpad(self, padded: Tensor, n: int) -> Tensor:
        """`[M,N]` again, with zeros in the rows of no group."""
        if self._positions is None and padded.shape == (self._rows, n):
            return padded
        out = padded.new_zeros(self._rows, n)
        out[: self._used] = padded[slice(None) if self._positions is None else self._positions, :n]
        return out


def whole_block_ends(ends: Tensor) -> Tensor:
    """The groups' ends once each is padded to whole K blocks."""
    return ends + _padding_before(ends)[1:]


def in_whole_blocks(ends: Tensor, *matrices: Tensor) -> list[Tensor]:
    """Copies of `[M, *]` matrices, with their groups at `whole_block_ends`. It does not sync."""
    rows = torch.arange(len(matrices[0]), device=ends.device, dtype=ends.dtype)
    positions = (rows + _padding_before(ends)[torch.searchsorted(ends, rows, right=True)]).long()
    max_rows = len(rows) + len(ends) * LARGEST_BLOCK_K
    return [
        matrix.new_zeros(max_rows, matrix.shape[1]).index_copy_(0, positions, matrix)
        for matrix in matrices
    ]


def _padding_before(ends: Tensor) -> Tensor:
    """The rows of padding before each group, and last before the rows of no group."""
    padding = -ends.diff(prepend=ends.new_zeros(1)) % LARGEST_BLOCK_K
    return F.pad(padding.cumsum(0, dtype=ends.dtype), (1, 0))
