"""The `triton` backend's calls. Each is planned once for its layouts, whatever its rows."""

from collections.abc import Hashable

import torch
from torch import Tensor

from compat._backends.grouped_gemm.groups import offs_on_device
from compat._backends.kernels.configs import FEW_ROWS, TMA_ALIGNMENT, has_many_rows
from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.launch import planned
from compat._backends.kernels.operands import Layout, Weight, layout_of
from compat._backends.kernels.wgrad import Wgrad
from compat._backends.layout import Weights
from compat._backends.problem import device_at
from compat._backends.quantized.operand import as_operand
from compat._registry.kernel_support import tf32_is_allowed

_Rows = tuple[int, torch.dtype, int, bool]  # the arguments of `Layout.of_rows`


class Step:
    """The three kernels of a training step on one stacked weight, for dense and aligned rows."""

    def __init__(self, weight: Tensor, few_rows: bool) -> None:
        layout, device = layout_of(weight), device_at(weight.get_device())
        x, grad = Layout.of_rows(layout.k, layout.dtype), Layout.of_rows(layout.n, layout.dtype)
        self.shape, self.k, self.n, self.k_last = weight.shape, layout.k, layout.n, layout.k_last
        self._layout, self.grad_strides = layout, layout.dense(layout.k_last).strides
        self.fprop = Gemm(device, x, layout, few_rows=few_rows, zeroes_unused=True)
        self.dgrad = Gemm(device, grad, layout.mT, few_rows=few_rows, zeroes_unused=True)
        self.wgrad = Wgrad(device, x, grad, layout.dense(layout.k_last))

    def takes(self, weight: Tensor) -> bool:
        is_aligned = weight.data_ptr() % TMA_ALIGNMENT == 0
        return weight.stride() == self._layout.strides and is_aligned == self._layout.is_aligned


def matmul(x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None) -> Tensor:
    (x, rows), (layout, operand), offs = _rows(x), as_operand(weight), offs_on_device(x, offs)
    M, tf32 = x.shape[0], x.dtype is torch.float32 and tf32_is_allowed()
    few_rows = FEW_ROWS * layout.groups >= M
    many_rows = layout.packing is not None and has_many_rows(
        layout.packing.format, M, layout.groups
    )
    gemm = _gemm(x.get_device(), rows, layout, few_rows, many_rows, offs.dtype, tf32)
    out = x.new_empty(M, layout.n)
    gemm(x, operand, offs, out, bias=None if bias is None else bias.contiguous())
    return out


def wgrad(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    (a, a_rows), (b, b_rows), offs = _rows(a), _rows(b), offs_on_device(a, offs)
    groups, tf32 = offs.shape[0], a.dtype is torch.float32 and tf32_is_allowed()
    out = a.new_empty(groups, a_rows[0], b_rows[0])
    _wgrad(a.get_device(), a_rows, b_rows, groups, offs.dtype, tf32)(a, b, offs, Weight(out))
    return out


def _rows(x: Tensor) -> tuple[Tensor, _Rows]:
    """A copy costs far less than strided loads, and `sum().backward()` gives strides of zero."""
    stride, step = x.stride()
    if step != 1:
        x, stride = x.contiguous(), x.shape[1]
    return x, (x.shape[1], x.dtype, stride, x.data_ptr() % TMA_ALIGNMENT == 0)


@planned
def _gemm(
    index: int,
    x: _Rows,
    weight: Layout,
    few_rows: bool,
    many_rows: bool,
    *_specialization: Hashable,
) -> Gemm:
    device, rows = device_at(index), Layout.of_rows(*x)
    return Gemm(device, rows, weight, few_rows=few_rows, many_rows=many_rows, zeroes_unused=True)


@planned
def _wgrad(index: int, a: _Rows, b: _Rows, groups: int, *_specialization: Hashable) -> Wgrad:
    out = Layout.stacked(groups, a[0], b[0], a[1])
    return Wgrad(device_at(index), Layout.of_rows(*a), Layout.of_rows(*b), out)
