"""The kernels' operands on the host: their layouts, TMA descriptors and tables of addresses."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import ADDRESSES, TMA_ALIGNMENT, Access
from compat._backends.kernels.launch import Launch, planned
from compat._backends.layout import Weight as Weight
from compat._backends.layout import is_transposed
from compat._backends.problem import device_at
from compat._environment.report import Gpu
from compat._quant.formats import Format
from compat._registry.kernel_support import has_ragged_tma

_VECTOR_MULTIPLE = 16  # elements; Triton vectorizes only for sizes and strides that have it
# An address is `high * 2^34 + low * 16` past the first matrix's, modulo 2^64, and TMA takes those
# two as coordinates. So one descriptor reaches matrices that were allocated apart.
HIGH_BITS, LOW_BITS = tl.constexpr(34), tl.constexpr(4)


class Packing(NamedTuple):
    """How a quantized weight is stored: in lines, along which its scales' blocks run."""

    format: Format
    line_bytes: int
    blocks: int  # scales in a line
    global_scales: int = 0  # of a matrix: two if gate's and up's are apart


class Layout(NamedTuple):
    """`groups` matrices of `[k,n]`, but for their address: all that a kernel is planned on."""

    groups: int
    k: int
    n: int
    strides: tuple[int, ...]  # of a quantized weight's qdata, in bytes
    dtype: torch.dtype
    is_aligned: bool = True  # to 16 bytes
    is_listed: bool = False  # each matrix is a tensor of its own
    packing: Packing | None = None

    @classmethod
    def stacked(cls, groups: int, k: int, n: int, dtype: torch.dtype) -> "Layout":
        return cls(groups, k, n, (k * n, n, 1), dtype)

    @classmethod
    def of_rows(
        cls, n: int, dtype: torch.dtype, stride: int | None = None, is_aligned: bool = True
    ) -> "Layout":
        """Any number of rows of `n`."""
        stride = n if stride is None else stride
        return cls(1, 1, n, (stride, stride, 1), dtype, is_aligned)

    @property
    def k_last(self) -> bool:
        return self.strides[1] == 1 and self.strides[2] != 1

    @property
    def mT(self) -> "Layout":
        stride_e, stride_k, stride_n = self.strides
        return self._replace(k=self.n, n=self.k, strides=(stride_e, stride_n, stride_k))

    @property
    def packed_sizes(self) -> tuple[int, ...]:
        """A kernel's `packing`: the number of lines, and then the sizes in `Packing`."""
        assert self.packing
        return (self.n if self.k_last else self.k, *self.packing[1:])

    @property
    def is_dense(self) -> bool:
        return self.strides == self.dense(self.k_last).strides

    def of_grad(self) -> "Layout":
        """As `torch.empty_like` gives it, or stacked for a sequence."""
        if self.is_listed or self.packing:
            return self.dense(self.k_last)
        like = torch.empty_like(_meta(self[:3], self.strides, self.dtype))
        return Layout(*self[:3], like.stride(), self.dtype)

    def dense(self, k_last: bool) -> "Layout":
        """These sizes, stacked in new memory."""
        if k_last:
            return Layout.stacked(self.groups, self.n, self.k, self.dtype).mT
        return Layout.stacked(self.groups, self.k, self.n, self.dtype)


def layout_of(stacked: Tensor) -> Layout:
    groups, k, n = stacked.shape
    is_aligned = stacked.data_ptr() % TMA_ALIGNMENT == 0
    return Layout(groups, k, n, stacked.stride(), stacked.dtype, is_aligned)


def listed(matrices: Sequence[Tensor]) -> tuple[Layout, Weight]:
    """Matrices where they are. If their strides differ, those that must be are copied."""
    if len(set(map(Tensor.stride, matrices))) > 1:
        k_last = is_transposed(tuple(matrices))
        matrices = [m.T.contiguous().T if k_last else m.contiguous() for m in matrices]
    first, count, size = matrices[0], len(matrices), ADDRESSES.block_n
    is_aligned = reduce(or_, map(Tensor.data_ptr, matrices)) % TMA_ALIGNMENT == 0
    (k, n), strides = first.shape, (0, *first.stride())

    # A kernel writes the addresses, since a CUDA graph cannot capture a copy from the host.
    padded = (*matrices, *[first] * (-count % size))
    table, launch = first.new_empty(len(padded), dtype=torch.int64), _addresses(first.get_device())
    for begin in range(0, count, size):
        launch(table, begin, padded[begin : begin + size])
    layout = Layout(count, k, n, strides, first.dtype, is_aligned, is_listed=True)
    return layout, Weight(first, table, matrices=matrices)


def access_for(gpu: Gpu | None, *layouts: Layout) -> Access:
    """The fastest way to load and store that the GPU and all these layouts allow."""
    if not all(layout.is_aligned and 1 in layout.strides[1:] for layout in layouts):
        return "narrow"
    stored = [layout.mT if layout.k_last else layout for layout in layouts]
    strides = [stride for layout in stored for stride in layout.strides[layout.is_listed : 2]]
    itemsize = layouts[0].dtype.itemsize
    fits_tma = all(stride and stride * itemsize % TMA_ALIGNMENT == 0 for stride in strides)
    if fits_tma and itemsize == 2 and has_ragged_tma(gpu):
        return "tma"
    sizes = (*strides, *(layout.n for layout in stored))
    return "narrow" if any(size % _VECTOR_MULTIPLE for size in sizes) else "wide"


def rows_descriptor(rows: Layout, block_m: int, block_n: int, parts: int | None = None) -> Any:
    """For any number of rows, whole or cut into `parts`. TMA keeps within a group and a part."""
    from triton.tools.ragged_tma import create_ragged_descriptor

    if parts is None:
        like = _meta((1, rows.n), rows.strides[1:], rows.dtype)
        return create_ragged_descriptor(like, [block_m, block_n])
    width = rows.n // parts
    like = _meta((parts, 1, width), (width if parts > 1 else 16, rows.strides[1], 1), rows.dtype)
    return create_ragged_descriptor(like, [1, block_m, block_n], ragged_dim=1)


def weight_descriptor(
    weight: Layout, block_k: int, block_n: int, halves: bool = False, has_high: bool = False
) -> Any:
    """With `halves`, one load takes `block_n` columns of gate and the same columns of up.

    `has_high` gives stacked matrices the rank of a sequence's descriptor, to share a loop with one.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    # Each dimension is a size, a stride and a block's size.
    stride_e, stride_k, stride_n = weight.strides
    if weight.is_listed:
        units = [2**bits.value // weight.dtype.itemsize for bits in (HIGH_BITS, LOW_BITS)]
        dims = [(2**30, stride, 1) for stride in units]
    else:
        dims = [(1, stride_e, 1)] * has_high + [(weight.groups, stride_e, 1)]
    n = weight.n // 2 if halves else weight.n
    k_dim = [(weight.k, stride_k, block_k)]
    n_dims = [(2, n * stride_n, 2)] * halves + [(n, stride_n, block_n)]
    dims += n_dims + k_dim if weight.k_last else k_dim + n_dims
    shape, strides, block = map(list, zip(*dims, strict=True))
    return TensorDescriptor(_meta((1,), (1,), weight.dtype), shape, strides, block)


def _meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


@planned
def _addresses(index: int) -> Launch:
    return Launch(_addresses_kernel, ADDRESSES, device_at(index))


@triton.jit(do_not_specialize=["begin"])
def _addresses_kernel(table_ptr: tl.tensor, begin: tl.int32, matrices: tl.tuple) -> None:
    if tl.program_id(0) == 0:
        for index in tl.static_range(len(matrices)):
            tl.store(table_ptr + begin + index, matrices[index].to(tl.int64))
