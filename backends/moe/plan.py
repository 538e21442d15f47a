"""The fused block's kernels, set up once for its parameters' layouts.

Layers of one shape share a plan, and the number of tokens is only an argument.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.kernels.activation_grad import ActivationGrad
from compat._backends.kernels.configs import (
    FEW_ROWS,
    MAX_ONE_PASS_RANK,
    TMA_ALIGNMENT,
    has_many_rows,
)
from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.launch import planned
from compat._backends.kernels.operands import Layout, Weight
from compat._backends.kernels.permute import Permute, Sort, SumPartials
from compat._backends.kernels.skinny import SkinnyGemm, SkinnyWgrad
from compat._backends.kernels.wgrad import Wgrad
from compat._backends.layout import Weights
from compat._backends.moe.operands import MULTIPLE, Options, Params, empty_grad
from compat._backends.problem import device_at
from compat._backends.quantized.operand import as_operand


class Matrices(NamedTuple):
    """The layouts of a parameter and of its gradient, as `[E,K,N]`."""

    param: Layout
    grad: Layout


class LoraKernels:
    """For A of `[E,K,R]` and B of `[E,R,N]`."""

    def __init__(self, device: torch.device, a: Matrices, b: Matrices) -> None:
        E, _, R = a.param[:3]
        self.shrink, self.shrink_grad = SkinnyGemm(device, a.param), SkinnyGemm(device, b.param.mT)
        self.wgrad_a, self.wgrad_b = SkinnyWgrad(device, a.grad), SkinnyWgrad(device, b.grad.mT)
        self.takes_one_pass = R <= MAX_ONE_PASS_RANK and b.param.strides == b.grad.strides
        self.wgrad_and_dgrad_b = SkinnyWgrad(device, b.grad.mT, with_dgrad=True)
        self.sum_partials = SumPartials(device, E, R)


class Plan:
    """`top_k` is 0 for rows that come sorted. With `is_pair`, `up` is gate's layout and up's."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        weights: Sequence[Matrices],
        lora: Sequence[Matrices | None],
        activation: Activation,
        top_k: int,
        is_pair: bool,
        few_rows: bool,
        many_rows: bool,
    ) -> None:
        (up, up_grad), (down, down_grad) = weights
        up_a, up_b, down_a, down_b = (factor and factor.param for factor in lora)
        E, H, routes = up.groups, up.k, top_k > 0
        self.hidden, self.inner, self.width = H, down.k, up.n * (2 if is_pair else 1)
        x, hidden, preact = (Layout.of_rows(n, dtype) for n in (H, self.inner, self.width))

        gemm = partial(Gemm, device, few_rows=few_rows, many_rows=many_rows)
        self.up = gemm(x, up, up_b, activation, is_pair=is_pair, may_gather=routes)
        self.down = gemm(hidden, down, down_b, zeroes_unused=not routes)
        self.down_dgrad = gemm(x, down.mT, down_a and down_a.mT)
        self.gathering_down_dgrad = gemm(x, down.mT, down_a and down_a.mT, may_gather=routes)
        self.up_dgrad = gemm(
            preact, up.mT, up_a and up_a.mT, is_pair=is_pair, zeroes_unused=not routes
        )
        self.up_wgrad = Wgrad(device, x, preact._replace(n=up.n), up_grad)
        self.down_wgrad = Wgrad(device, hidden, x, down_grad)
        self.activation_grad = ActivationGrad(device, E, self.inner, activation)
        self.sum_dprobs = SumPartials(device, E, 1)
        self.up_lora, self.down_lora = (
            LoraKernels(device, a, b) if a and b else None for a, b in (lora[:2], lora[2:])
        )

        # A bias is like LoRA's B, with ones or the router's weights for `xa`.
        up_bias, down_bias = (Layout.stacked(E, MULTIPLE, n, dtype).mT for n in (self.width, H))
        self.up_bias_wgrad = SkinnyWgrad(device, up_bias)
        self.down_bias_wgrad = SkinnyWgrad(device, down_bias)
        self.down_bias_dgrad = SkinnyGemm(device, down_bias._replace(strides=(H, 1, 0)))
        if routes:
            self.sort = Sort(device, E, top_k)
            self.permute = Permute(device, H, top_k, unpermute=False)
            self.unpermute = Permute(device, H, top_k, unpermute=True)


def plan_for(
    x: Tensor, rows: int, top_k: int, params: Params, opts: Options, *specialization: Hashable
) -> tuple[Plan, Weight, Weight | None, Weight]:
    """The plan, and as the kernels take them: the first up weight, any second, and down."""
    gate, up, down, _, up_a, up_b, _, down_a, down_b = params
    # The fields of `layout_of`, in less time.
    lora = [
        t if t is None else (*t.shape, t.stride(), t.dtype, not t.data_ptr() % TMA_ALIGNMENT)
        for t in (up_a, up_b, down_a, down_b)
    ]
    (up_layout, first), (down_layout, last), second = as_operand(up), as_operand(down), None
    if gate is not None:
        (gate_layout, first), second = as_operand(gate), first
        if gate_layout != up_layout:  # in alignment, which no check of a traced call can see
            copies = (empty_grad(half, x).copy_(_stacked(half)) for half in (gate, up))
            (gate_layout, first), (up_layout, second) = map(as_operand, copies)
        assert gate_layout == up_layout
    # A plain weight has one config for any number of tokens, so that a new one compiles nothing.
    few_rows = many_rows = False
    if packing := up_layout.packing or down_layout.packing:
        few_rows = rows <= FEW_ROWS * up_layout.groups
        many_rows = has_many_rows(packing.format, rows, up_layout.groups)
    plan = _plan(
        x.get_device(), x.dtype, (up_layout, down_layout, *lora), opts.is_transposed,
        opts.activation, top_k, gate is not None, few_rows, many_rows, *specialization,
    )  # fmt: skip
    return plan, first, second, last


def _stacked(weight: Weights) -> Tensor:
    return weight if isinstance(weight, Tensor) else torch.stack(weight)


@planned
def _plan(
    index: int,
    dtype: torch.dtype,
    layouts: Sequence[Any],
    is_transposed: bool,
    activation: Activation,
    top_k: int,
    is_pair: bool,
    few_rows: bool,
    many_rows: bool,
    *_specialization: Hashable,
) -> Plan:
    def matrices(fields: Sequence[Any]) -> Matrices:
        param = Layout(*fields)
        grad = param.of_grad()._replace(dtype=dtype)
        return Matrices(param, grad) if is_transposed else Matrices(param.mT, grad.mT)

    weights, lora = list(map(matrices, layouts[:2])), [f and matrices(f) for f in layouts[2:]]
    return Plan(
        device_at(index), dtype, weights, lora, activation, top_k, is_pair, few_rows, many_rows
    )
