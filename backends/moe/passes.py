"""The fused block's forward and backward passes, as sequences of kernels.

The shapes are in this package's docstring. Every operand but the parameters is dense and aligned.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.operands import Weight, listed
from compat._backends.kernels.permute import Routing
from compat._backends.kernels.skinny import SkinnyGemm, SkinnyWgrad
from compat._backends.kernels.wgrad import Wgrad
from compat._backends.layout import aligned
from compat._backends.moe.operands import (
    MULTIPLE,
    Accumulation,
    Needs,
    Options,
    Params,
    Saved,
    empty_grad,
)
from compat._backends.moe.plan import LoraKernels, Plan, plan_for


def forward(
    x: Tensor, ids: Tensor, probs: Tensor | None, params: Params, opts: Options, trains: bool
) -> tuple[Tensor, Saved]:
    """The output, and what the backward pass needs. `ids` and `probs` are as in `fused`."""
    M, top_k = (x.shape[0], 0) if ids.ndim == 1 else (ids.numel(), ids.shape[1])
    dtypes = (ids.dtype, None if probs is None else probs.dtype)
    plan, up, up2, down = plan_for(x, M, top_k, params, opts, *dtypes)
    routing = plan.sort(ids, probs) if top_k and probs is not None else Routing(ids, probs)
    offs, probs, row_ids, _ = routing

    # The up projection and the activation.
    shrink = plan.up_lora.shrink if plan.up_lora else None
    x, token_ids, up_xa = _rows_for(plan.up, plan, x, routing, shrink, params.up_a, opts.up_scale)
    hidden = x.new_empty(M, plan.inner)
    preact = x.new_empty(M, plan.width) if trains else None
    bias = None if params.up_bias is None else params.up_bias.contiguous()
    plan.up(x, up, offs, hidden, up2, token_ids, up_xa, params.up_b, bias, probs, preact)
    del x

    # The down projection.
    down_xa = bias = bias_probs = None
    if plan.down_lora and params.down_a is not None:
        down_xa = plan.down_lora.shrink(hidden, None, params.down_a, offs, opts.down_scale)
    if params.down_bias is not None:
        bias, bias_probs = params.down_bias.contiguous(), probs
    out = hidden.new_empty(M, plan.hidden)
    plan.down(hidden, down, offs, out, None, None, down_xa, params.down_b, bias, bias_probs)
    del hidden
    if row_ids is not None:
        out = plan.unpermute(out, row_ids)
    return out, Saved(*routing, preact, up_xa, down_xa)


def backward(
    grad: Tensor,
    x: Tensor | None,
    params: Params,
    saved: Saved,
    opts: Options,
    needs: Needs,
    in_place: bool,
    into: Mapping[str, Accumulation],
) -> list[Tensor | None]:
    """The gradients that `needs` asks for, in its order. A sequence's is stacked.

    The wgrads that `into` names are added to its buffers instead.

    A dgrad is a forward GEMM with every matrix transposed, so LoRA's B comes first and A second.
    Gradients are allocated late and wide tensors freed early, to keep the peak low.
    """
    offs, probs, row_ids, token_ids = routing = Routing(*saved[:4])
    preact, top_k = saved.preact, 0 if row_ids is None else row_ids.shape[1]
    assert preact is not None
    M, dtypes = preact.shape[0], (offs.dtype, None if probs is None else probs.dtype)
    plan, up, up2, down = plan_for(grad, M, top_k, params, opts, *dtypes)
    grads: dict[str, Tensor] = {}

    def new_grad(name: str) -> Tensor:
        grads[name] = empty_grad(getattr(params, name), grad)
        return grads[name]

    def wgrad(kernel: Wgrad, name: str, a: Tensor, b: Tensor) -> None:
        if name not in into:
            return kernel(a, b, offs, Weight(new_grad(name)))
        layout, buffers = listed(into[name].buffers)
        return kernel.accumulating(layout if opts.is_transposed else layout.mT)(a, b, offs, buffers)

    # The down projection's dgrad. Its wgrad cannot gather, so for that the rows are permuted.
    dgrad, lora = plan.down_dgrad if needs.down else plan.gathering_down_dgrad, plan.down_lora
    shrink = lora.shrink_grad if lora else None
    rows, ids, dxa = _rows_for(dgrad, plan, grad, routing, shrink, params.down_b, opts.down_scale)
    hidden = grad.new_empty(M, plan.inner)
    dgrad(rows, down, offs, hidden, None, ids, dxa, params.down_a)
    rows = rows if needs.down else grad

    # The activation's gradient. Where a wgrad needs them, `hidden` gets its forward values again.
    dpreact, dprobs = preact if in_place else torch.empty_like(preact), None
    if needs.probs:
        splits = plan.activation_grad.splits + (params.down_bias is not None)
        dprobs = grad.new_empty(splits, M, dtype=torch.float32)
    keeps = needs.down or needs.down_a
    plan.activation_grad(hidden, offs, probs, preact, dpreact, dprobs, hidden if keeps else None)
    if dprobs is not None and probs is not None:
        if params.down_bias is not None:
            bias = aligned(params.down_bias, TMA_ALIGNMENT)
            dprobs[-1] = plan.down_bias_dgrad(grad, token_ids, bias, offs, 1.0)[:, 0]
        grads["probs"] = probs.new_empty(M) if row_ids is None else probs.new_empty(*row_ids.shape)
        plan.sum_dprobs(dprobs, offs, row_ids, grads["probs"])
    del dprobs

    # The down projection's wgrads that take `hidden`.
    if needs.down:
        wgrad(plan.down_wgrad, "down", hidden, rows)
    if needs.down_a and lora and dxa is not None:
        lora.wgrad_a(hidden, None, dxa, offs, new_grad("down_a"))
    del rows, hidden

    # The up projection's dgrad and wgrads.
    lora, dxa = plan.up_lora, None
    if lora and params.up_b is not None and saved.up_xa is not None:
        out = new_grad("up_b") if needs.up_b else None
        dxa = _through_b(lora, dpreact, saved.up_xa, params.up_b, offs, opts.up_scale, out)
    if needs.x:
        rows = grad.new_empty(M, plan.hidden)
        plan.up_dgrad(dpreact, up, offs, rows, up2, None, dxa, params.up_a)
        grads["x"] = rows if row_ids is None else plan.unpermute(rows, row_ids)
        del rows
    if x is not None and (needs.gate or needs.up):
        rows = x if row_ids is None else plan.permute(x, row_ids)
        dgate, dup = (dpreact, dpreact) if up2 is None else dpreact.chunk(2, 1)
        if needs.gate:
            wgrad(plan.up_wgrad, "gate", rows, dgate)
        if needs.up:
            wgrad(plan.up_wgrad, "up", rows, dup)
        del rows
    if needs.up_a and lora and x is not None and dxa is not None:
        lora.wgrad_a(x, token_ids, dxa, offs, new_grad("up_a"))
    if needs.up_bias:
        new_grad("up_bias").copy_(_bias_grad(plan.up_bias_wgrad, dpreact, M, Routing(offs, None)))

    # The down projection's other wgrads.
    if needs.down_b and plan.down_lora and saved.down_xa is not None:
        plan.down_lora.wgrad_b(grad, token_ids, saved.down_xa, offs, new_grad("down_b"))
    if needs.down_bias:
        new_grad("down_bias").copy_(_bias_grad(plan.down_bias_wgrad, grad, M, routing))
    return list(map(grads.get, Needs._fields))


def _through_b(
    lora: LoraKernels,
    grad: Tensor,
    xa: Tensor,
    lora_b: Tensor,
    offs: Tensor,
    scale: float,
    wgrad: Tensor | None,
) -> Tensor:
    """B's dgrad, and into `wgrad` its wgrad. A low rank gets both from one pass over `grad`."""
    if wgrad is not None and lora.takes_one_pass:
        partials = grad.new_empty(lora.wgrad_and_dgrad_b.splits, *xa.shape, dtype=torch.float32)
        lora.wgrad_and_dgrad_b(grad, None, xa, offs, wgrad, lora_b, partials)
        return lora.sum_partials(partials, offs, None, torch.empty_like(xa), scale)
    if wgrad is not None:
        lora.wgrad_b(grad, None, xa, offs, wgrad)
    return lora.shrink_grad(grad, None, lora_b, offs, scale)


def _rows_for(
    gemm: Gemm,
    plan: Plan,
    x: Tensor,
    routing: Routing,
    shrink: SkinnyGemm | None,
    lora_a: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A GEMM's `x`, `token_ids` and `xa`. Unless it gathers, x is permuted, in `xa`'s pass."""
    offs, _, row_ids, token_ids = routing
    must_permute = token_ids is not None and not gemm.gathers
    if shrink and lora_a is not None:
        rows = (
            x.new_empty(token_ids.shape[0], plan.hidden)
            if token_ids is not None and must_permute
            else None
        )
        xa = shrink(x, token_ids, lora_a, offs, scale, rows)
        return (x, token_ids, xa) if rows is None else (rows, None, xa)
    if row_ids is not None and must_permute:
        return plan.permute(x, row_ids), None, None
    return x, token_ids, None


def _bias_grad(wgrad: SkinnyWgrad, grad: Tensor, rows: int, routing: Routing) -> Tensor:
    """Each group's sum of rows, weighted by any `probs`."""
    offs, probs, _, token_ids = routing
    weights = grad.new_ones(rows, MULTIPLE)
    if probs is not None:
        weights *= probs[:, None]
    sums = grad.new_empty(offs.shape[0], MULTIPLE, grad.shape[1])
    return wgrad(grad, token_ids, weights, offs, sums)[:, 0]
