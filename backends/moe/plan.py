"""The fused block's kernels, set up once for its parameters' layouts.

Layers of one shape share a plan, and the number of tokens is only an argument.
"""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.kernels.activation_grad import ActivationGrad
from compat._backends.kernels.configs import FEW_ROWS, MAX_ONE_PASS_RANK
from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.launch import planned
from compat._backends.kernels.operands import Layout, Weight, layout_of
from compat._backends.kernels.permute import Permute, Sort, SumPartials
from compat._backends.kernels.skinny import SkinnyGemm, SkinnyWgrad
from compat._backends.kernels.wgrad import Wgrad
from compat._backends.layout import Weights
from compat._backends.moe.operands import MULTIPLE, Options, Params, empty_grad
from compat._backends.problem import device_at
from compat._backends.quantized.operand import as_operand


class LoraKernels:
    """For A of `[E,K,R]` and B of `[E,R,N]`."""

    def __init__(self, device: torch.device, a: Layout, b: Layout) -> None:
        self.shrink, self.shrink_grad = SkinnyGemm(device, a), SkinnyGemm(device, b.mT)
        self.wgrad_a, self.wgrad_b = SkinnyWgrad(device, a), SkinnyWgrad(device, b.mT)
        self.takes_one_pass = a.n <= MAX_ONE_PASS_RANK
        self.wgrad_and_dgrad_b = SkinnyWgrad(device, b.mT, with_dgrad=True)
        self.sum_partials = SumPartials(device, a.groups, a.n)


class Plan:
    """`top_k` is 0 for rows that come sorted. With `is_pair`, `up` is gate's layout and up's."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        weights: Sequence[Layout],
        lora: Sequence[Layout | None],
        activation: Activation,
        top_k: int,
        is_pair: bool,
        few_rows: bool,
    ) -> None:
        (up, down, up_grad, down_grad), (up_a, up_b, down_a, down_b) = weights, lora
        E, H, routes = up.groups, up.k, top_k > 0
        self.hidden, self.inner, self.width = H, down.k, up.n * (2 if is_pair else 1)
        x, hidden, preact = (Layout.of_rows(n, dtype) for n in (H, self.inner, self.width))

        gemm = partial(Gemm, device, few_rows=few_rows)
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
        self.up_lora = LoraKernels(device, up_a, up_b) if up_a and up_b else None
        self.down_lora = LoraKernels(device, down_a, down_b) if down_a and down_b else None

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
    (up_layout, up), (down_layout, down) = as_operand(params.up), as_operand(params.down)
    second = None
    if params.gate is not None:
        (gate_layout, up), second = as_operand(params.gate), up
        if gate_layout != up_layout:  # in alignment, which no check of a traced call can see
            (gate_layout, up), (up_layout, second) = (
                as_operand(empty_grad(half, x).copy_(_stacked(half)))
                for half in (params.gate, params.up)
            )
        assert gate_layout == up_layout
    factors = (params.up_a, params.up_b, params.down_a, params.down_b)
    lora = tuple([None if factor is None else layout_of(factor) for factor in factors])
    # A plain weight has one config for any number of tokens, so that a new one compiles nothing.
    few_rows = up_layout.packing is not None and rows <= FEW_ROWS * up_layout.groups
    layouts = (x.get_device(), x.dtype, (up_layout, down_layout), lora, opts.is_transposed)
    plan = _plan(*layouts, opts.activation, top_k, second is not None, few_rows, *specialization)
    return plan, up, second, down


def _stacked(weight: Weights) -> Tensor:
    return weight if isinstance(weight, Tensor) else torch.stack(weight)


@planned
def _plan(
    index: int,
    dtype: torch.dtype,
    weights: Sequence[Layout],
    lora: Sequence[Layout | None],
    is_transposed: bool,
    activation: Activation,
    top_k: int,
    is_pair: bool,
    few_rows: bool,
    *_specialization: Hashable,
) -> Plan:
    weights = [*weights, *(w._replace(dtype=dtype).dense(w.k_last) for w in weights)]  # and wgrads
    if not is_transposed:
        weights, lora = [weight.mT for weight in weights], [f and f.mT for f in lora]
    return Plan(device_at(index), dtype, weights, lora, activation, top_k, is_pair, few_rows)
