"""The fused block's forward and backward passes, as sequences of kernels.

The shapes are in this package's docstring. Every operand but the weights is dense and aligned.
"""

import torch
from torch import Tensor

from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.operands import Weight
from compat._backends.kernels.permute import Routing
from compat._backends.kernels.skinny import SkinnyGemm, SkinnyWgrad
from compat._backends.moe.operands import MULTIPLE, Needs, Options, Params, Saved, empty_grad
from compat._backends.moe.plan import Plan, plan_for


def forward(
    x: Tensor, ids: Tensor, probs: Tensor | None, params: Params, opts: Options, trains: bool
) -> tuple[Tensor, Saved]:
    """`ids` and `probs` are `topk_ids` and `topk_weights`, or for sorted rows `offs` and `probs`."""
    M, top_k = (x.shape[0], 0) if ids.ndim == 1 else (ids.numel(), ids.shape[1])
    dtypes = (ids.dtype, None if probs is None else probs.dtype)
    plan, up, up2, down = plan_for(x, M, top_k, params, opts, *dtypes)
    routing = plan.sort(ids, probs) if top_k and probs is not None else Routing(ids, probs)
    offs, probs, row_ids, _ = routing

    shrink = plan.up_lora and plan.up_lora.shrink
    x, token_ids, up_xa = _rows_for(plan.up, plan, x, routing, shrink, params.up_a, opts.up_scale)
    hidden = x.new_empty((M, plan.inner))
    preact = x.new_empty((M, plan.width)) if trains else None
    plan.up(x, up, offs, hidden, up2, token_ids, up_xa, params.up_b, params.up_bias, probs, preact)
    del x

    down_xa = None
    if plan.down_lora and params.down_a is not None:
        down_xa = plan.down_lora.shrink(hidden, None, params.down_a, offs, opts.down_scale)
    out, bias = hidden.new_empty((M, plan.hidden)), params.down_bias
    bias_scales = None if bias is None else probs
    plan.down(hidden, down, offs, out, None, None, down_xa, params.down_b, bias, bias_scales)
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
) -> list[Tensor | None]:
    """The gradients that `needs` asks for, in its order. A sequence's is stacked.

    A dgrad is a forward GEMM with every matrix transposed, so LoRA's B comes first and A second.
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

    # The down projection's dgrad, and the activation's. A wgrad needs the rows permuted anyway.
    dgrad, lora = plan.down_dgrad if needs.down else plan.gathering_down_dgrad, plan.down_lora
    shrink = lora and lora.shrink_grad
    rows, ids, dxa = _rows_for(dgrad, plan, grad, routing, shrink, params.down_b, opts.down_scale)
    hidden, dprobs = grad.new_empty((M, plan.inner)), None
    dpreact = preact if in_place else torch.empty_like(preact)
    if needs.probs:
        splits = plan.activation_grad.splits + (params.down_bias is not None)
        dprobs = grad.new_empty((splits, M), dtype=torch.float32)
    again = hidden if needs.down or needs.down_a else None  # gets the forward pass's values
    dgrad(rows, down, offs, hidden, None, ids, dxa, params.down_a)
    plan.activation_grad(hidden, offs, probs, preact, dpreact, dprobs, again)
    if dprobs is not None and probs is not None:
        if params.down_bias is not None:
            dprobs[-1] = plan.down_bias_dgrad(grad, token_ids, params.down_bias, offs, 1.0)[:, 0]
        unpermuted = probs.new_empty(M if row_ids is None else row_ids.shape)
        grads["probs"] = plan.sum_dprobs(dprobs, offs, row_ids, unpermuted)

    # The down projection's wgrads.
    if needs.down:
        plan.down_wgrad(hidden, rows, offs, Weight(new_grad("down")))
    if needs.down_a and lora and dxa is not None:
        lora.wgrad_a(hidden, None, dxa, offs, new_grad("down_a"))
    del rows, hidden, again, dprobs
    if needs.down_b and lora and saved.down_xa is not None:
        lora.wgrad_b(grad, token_ids, saved.down_xa, offs, new_grad("down_b"))
    if needs.down_bias:
        grads["down_bias"] = _bias_grad(plan.down_bias_wgrad, grad, M, routing)

    # The up projection's dgrad and wgrads.
    lora, dxa = plan.up_lora, None
    if lora and params.up_b is not None and saved.up_xa is not None:
        if needs.up_b and lora.takes_one_pass:
            both = lora.wgrad_and_dgrad_b
            partials = grad.new_empty((both.splits, *saved.up_xa.shape), dtype=torch.float32)
            both(dpreact, None, saved.up_xa, offs, new_grad("up_b"), params.up_b, partials)
            dxa = lora.sum_partials(
                partials, offs, None, torch.empty_like(saved.up_xa), opts.up_scale
            )
            del partials
        else:
            dxa = lora.shrink_grad(dpreact, None, params.up_b, offs, opts.up_scale)
            if needs.up_b:
                lora.wgrad_b(dpreact, None, saved.up_xa, offs, new_grad("up_b"))
    if needs.x:
        rows = grad.new_empty((M, plan.hidden))
        plan.up_dgrad(dpreact, up, offs, rows, up2, None, dxa, params.up_a)
        grads["x"] = rows if row_ids is None else plan.unpermute(rows, row_ids)
        del rows
    if x is not None and (needs.gate or needs.up):
        rows = x if row_ids is None else plan.permute(x, row_ids)
        dgate, dup = (dpreact, dpreact) if up2 is None else dpreact.chunk(2, 1)
        if needs.gate:
            plan.up_wgrad(rows, dgate, offs, Weight(new_grad("gate")))
        if needs.up:
            plan.up_wgrad(rows, dup, offs, Weight(new_grad("up")))
    if needs.up_a and lora and x is not None and dxa is not None:
        lora.wgrad_a(x, token_ids, dxa, offs, new_grad("up_a"))
    if needs.up_bias:
        grads["up_bias"] = _bias_grad(plan.up_bias_wgrad, dpreact, M, Routing(offs, None))
    return list(map(grads.get, Needs._fields))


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
    permutes = row_ids is not None and not gemm.gathers
    if shrink and lora_a is not None:
        rows = (
            x.new_empty((token_ids.shape[0], x.shape[1]))
            if permutes and token_ids is not None
            else None
        )
        xa = shrink(x, token_ids, lora_a, offs, scale, rows)
        return (x, token_ids, xa) if rows is None else (rows, None, xa)
    if permutes and row_ids is not None:
        return plan.permute(x, row_ids), None, None
    return x, token_ids, None


def _bias_grad(wgrad: SkinnyWgrad, grad: Tensor, rows: int, routing: Routing) -> Tensor:
    """Each group's sum of rows, weighted by any `probs`."""
    offs, probs, _, token_ids = routing
    weights = grad.new_ones((rows, MULTIPLE))
    if probs is not None:
        weights *= probs[:, None]
    sums = grad.new_empty((offs.shape[0], MULTIPLE, grad.shape[1]))
    return wgrad(grad, token_ids, weights, offs, sums)[:, 0].clone()
