"""The adapted forward of each kind of layer, listed in `FORWARDS` at the end.

Each takes the layer, the layer's own `forward`, its updates by part, and the call's arguments.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import has_torch_function

from compat._backends.expert_modules import (
    Lora,
    cat_ranks,
    has_parallel_forward,
    is_transposed,
    run_inside,
    run_module,
)
from compat._backends.grouped_gemm.api import grouped_mm
from compat._backends.lora import gemm, one_node
from compat._backends.lora.sites import Kind, Site
from compat._backends.lora.subclasses import (
    Forward,
    around_te,
    is_known_plain,
    require_plain_gemm,
)
from compat._backends.lora.update import (
    Pending,
    Update,
    Updates,
    expand,
    expand_dtype,
    shrink,
    shrink_dtype,
    shrink_operands,
)
from compat._backends.moe.operands import cast, with_padded_rank
from compat._registry.symbols import resolve
from compat._te.mlp import activation_kernels, halves_of
from compat._utils.errors import Unsupported
from compat._utils.wrapping import replaced_forward

_TORCH_FORWARD = nn.Linear.forward  # before any later patch of the class
_RETURNS_NORMED = "return_layernorm_output"
# With these, GroupedLinear writes its output elsewhere, or its rows do not follow `m_splits`.
_REFUSED_KEYWORDS = ("out", "dgrad_out", "unpad_output", "actual_m_splits", "permute_free_metadata")


def _linear(layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    is_torch = isinstance(layer, nn.Linear)
    is_stock = type(layer).forward is (nn.Linear if is_torch else resolve("Linear")).forward
    if not (is_torch or is_stock):
        return _te_subclass(layer, forward, updates, *args, **kw)
    # A subclass or a wrapper may keep the base's output, which must then stay unchanged.
    owns_output = is_stock and not torch.compiler.is_compiling() and not replaced_forward(layer)
    return around_gemm(forward, updates[""], owns_output, *args, **kw)


def _after_own_gemm(layer: Any, output: Any, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    """For a subclass of Linear or LayerNormLinear that has run its own GEMM, and any norm."""
    x = next(value for value in (*args, *kw.values()) if isinstance(value, Tensor))
    x = _normalized(layer, x) if hasattr(layer, "layer_norm_weight") else x
    if not (is_known_plain(layer) or updates[""][0].split):  # a rank has only part of that GEMM
        out = output[0] if isinstance(output, (tuple, list)) else output
        require_plain_gemm(layer, x, Site(layer).weights, out)
    _, pending = shrink(x, updates[""], owns_output=False, feeds_base=False)
    return _expand_first(output, pending)


def _normalized(layer: Any, x: Tensor) -> Tensor:
    gamma = cast(layer.layer_norm_weight, x.dtype)
    gamma = gamma + 1 if layer.zero_centered_gamma else gamma
    if layer.normalization == "RMSNorm":
        return F.rms_norm(x, gamma.shape, gamma, layer.eps)
    return F.layer_norm(x, gamma.shape, gamma, cast(layer.layer_norm_bias, x.dtype), layer.eps)


@around_te("Linear", _after_own_gemm)
def _te_subclass(_: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return around_gemm(forward, updates[""], True, *args, **kw)


@around_te("LayerNormLinear", _after_own_gemm)
def _norm_linear(layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return _after_norm(layer, forward, updates[""], *args, **kw)


@around_te("LayerNormMLP")
def _mlp(layer: Any, _: Forward, updates: Updates, /, inp: Tensor, *args: Any, **kw: Any) -> Any:
    """Runs as LayerNormLinear, activation and Linear: fc1's update precedes the activation."""
    with halves_of(layer) as (fc1, fc2):
        output = _after_norm(fc1, fc1.forward, updates.get("fc1", ()), inp, *args, **kw)
        preact, *normed = output if layer.return_layernorm_output else (output,)
        hidden = _Activation.apply(preact, *activation_kernels(layer))  # type: ignore[no-untyped-call]
        output = around_gemm(fc2.forward, updates.get("fc2", ()), True, hidden, *args, **kw)
    outputs = (*(output if layer.return_bias else (output,)), *normed)
    return outputs if len(outputs) > 1 else outputs[0]


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, preact: Tensor, act: Any, dact: Any) -> Any:
        ctx.save_for_backward(preact)
        ctx.dact = dact
        return act(preact)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.dact(grad.contiguous(), *ctx.saved_tensors), None, None


def _after_own_grouped_gemm(
    layer: Any, output: Any, updates: Updates, /, inp: Tensor, m_splits: Any, *_: Any, **__: Any
) -> Any:
    if not is_known_plain(layer):
        counts, out = torch.as_tensor(m_splits), output[0] if isinstance(output, tuple) else output
        busiest, weights = int(counts.argmax()), Site(layer).weights
        rows = slice(start := int(counts[:busiest].sum()), start + int(counts[busiest]))
        weight = weights[0][busiest] if weights[0].ndim == 3 else weights[busiest]
        out = out.flatten(0, -2)[rows] if isinstance(out, Tensor) else out
        require_plain_gemm(layer, inp.flatten(0, -2)[rows], [weight], out)
    return _add_grouped(output, updates[""], inp, m_splits)


@around_te("GroupedLinear", _after_own_grouped_gemm)
def _grouped_linear(
    _: Any, forward: Forward, updates: Updates, /, inp: Tensor, m_splits: Any, *args: Any, **kw: Any
) -> Any:
    for keyword in _REFUSED_KEYWORDS:
        if kw.get(keyword) is not None and kw[keyword] is not False:
            raise Unsupported(f"An adapted GroupedLinear does not take `{keyword}`. Leave it out.")
    return _add_grouped(forward(inp, m_splits, *args, **kw), updates[""], inp, m_splits)


def _add_grouped(output: Any, updates: Sequence[Update], inp: Tensor, m_splits: Any) -> Any:
    """inp [M, K], sorted by expert; lora_a [E, R, K]; lora_b [E, N, R]; out [M, N]."""
    out = output[0] if isinstance(output, tuple) else output
    offs = torch.as_tensor(m_splits).cumsum(0, dtype=torch.int32).to(inp.device, non_blocking=True)
    for update in updates:
        x, lora_a = shrink_operands(inp, update)
        lora_a, lora_b = with_padded_rank(lora_a, update.lora_b)
        xa = grouped_mm(x.flatten(0, -2), lora_a.mT, offs) * update.scaling
        dtype = expand_dtype(xa, out)
        delta = grouped_mm(cast(xa, dtype), cast(lora_b, dtype).mT, offs)
        out = cast(out + delta.view(out.shape), out.dtype)
    return (out, *output[1:]) if isinstance(output, tuple) else out


def _experts(layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    """Runs our MoE block, since no forward of transformers' experts has a place for an update."""
    joined = {part: as_one_lora(active, is_transposed(layer)) for part, active in updates.items()}
    if has_parallel_forward(layer):
        return run_inside(layer, partial(forward, *args, **kw), joined)
    return run_module(layer, *args, **kw, updates=joined)


def as_one_lora(updates: Sequence[Update], is_transposed: bool) -> Lora:
    return cat_ranks([(u.lora_a, u.lora_b, u.scaling) for u in updates], is_transposed)


def around_gemm(
    forward: Forward, updates: Sequence[Update], owns_output: bool, /, *args: Any, **kw: Any
) -> Any:
    """Shrink the first tensor argument, call `forward`, and expand into its first result."""
    if args and isinstance(args[0], Tensor):
        x, pending = shrink(args[0], updates, owns_output=owns_output, feeds_base=True)
        return _expand_first(forward(x, *args[1:], **kw), pending)
    x = next(value for value in (*args, *kw.values()) if isinstance(value, Tensor))
    _, pending = shrink(x, updates, owns_output=owns_output, feeds_base=False)
    return _expand_first(forward(*args, **kw), pending)


def _expand_first(output: Any, pending: Sequence[Pending]) -> Any:
    if not isinstance(output, (tuple, list)):
        return expand(output, pending)
    rebuild = getattr(output, "_make", type(output))  # a named tuple stays one
    return rebuild((expand(output[0], pending), *output[1:]))


def _after_norm(
    layer: nn.Module, forward: Forward, updates: Sequence[Update], /, *args: Any, **kw: Any
) -> Any:
    """Feed the adapters the normalized input, which TE returns, differentiably, on request."""
    if not updates:
        return forward(*args, **kw)
    state = vars(layer)
    wants_normed, state[_RETURNS_NORMED] = state[_RETURNS_NORMED], True
    try:
        out, *bias, normed = forward(*args, **kw)
    finally:
        state[_RETURNS_NORMED] = wants_normed
    owns_output = not replaced_forward(layer)
    _, pending = shrink(normed, updates, owns_output=owns_output, feeds_base=False)
    out = expand(out, pending)
    others = (*bias, normed) if wants_normed else bias
    return (out, *others) if others else out


def has_fast_path(layer: nn.Module, forward: Any, x: Any, lora_a: Tensor, lora_b: Tensor) -> bool:
    return (
        isinstance(x, Tensor)
        and gemm.can_fuse(x, lora_a, lora_b)
        and getattr(forward, "func", None)
        is (_TORCH_FORWARD if isinstance(layer, nn.Linear) else resolve("Linear").forward)
        and x.dtype == shrink_dtype(x, lora_a)
        and not lora_a.is_meta
        and one_node.is_small(x, lora_a, lora_b)
    )


def fast_path(
    layer: Any, forward: Forward, x: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float, kw: Any
) -> Any:
    """One plain adapter on a small stock Linear, whose time is the host's."""
    if type(layer) is nn.Linear and not kw:
        weight, bias = layer.weight, layer.bias
        is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
        is_plain = type(weight) is nn.Parameter and not has_torch_function((x, bias))
        if is_frozen and is_plain and weight.dtype == x.dtype:
            return one_node.apply(x, lora_a, lora_b, scaling, None, weight, bias)
    out = forward(x, **kw)
    if type(out) is Tensor and out.dtype == x.dtype and out.is_contiguous():
        return one_node.apply(x, lora_a, lora_b, scaling, out)
    update = Update(layer, lora_a, lora_b, scaling)
    return _expand_first(out, [Pending(update, x, in_place=True, is_deferred=True)])


FORWARDS: dict[Kind | None, Forward] = {
    "nn.Linear": _linear,  # one function for both, since `use_te` changes a layer's class
    "te.Linear": _linear,
    "te.LayerNormLinear": _norm_linear,
    "te.LayerNormMLP": _mlp,
    "te.GroupedLinear": _grouped_linear,
    "experts": _experts,
}
