"""Offsets in the form that each kind of backend needs, and what they imply for an output."""

import warnings
from itertools import pairwise

import torch
from torch import Tensor

from compat._errors import InvalidValue, Unsupported

_checked_shapes: set[torch.Size] = set()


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
        f"grouped_mm: {fault}. `offs` holds each group's end, as `sizes.cumsum(0)` gives."
    )


def check_first_call(x: Tensor, weight: Tensor, offs: Tensor) -> None:
    """Warn of wrong offsets on the GPU, which kernels clamp, once for each shape of weight.

    That call compiles kernels anyway, and mistakes such as passing counts show on every call.
    """
    if weight.shape in _checked_shapes or not offs.is_cuda:
        return
    if torch.cuda.is_current_stream_capturing():
        return
    _checked_shapes.add(weight.shape)
    try:
        group_sizes(offs, len(x))
    except InvalidValue as error:
        warnings.warn(f"{error} With these offsets the result is wrong.", stacklevel=2)


def beside(x: Tensor, offs: Tensor) -> Tensor:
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
    return beside(x, offs).clamp(0, x.shape[0]).cummax(0).values.int()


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
