"""For each kind of module, its forward pass with updates.

A small layer's step waits for the host, and the general way takes that a tenth longer.

Each takes the layer, its own `forward`, its updates by part, and then the call's arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from compat._backends.expert_modules import run_module
from compat._backends.grouped_gemm.api import grouped_mm
from compat._backends.lora import gemm
from compat._backends.lora.sites import Kind
from compat._backends.lora.subclasses import Forward, Updates, around_te
from compat._backends.lora.update import (
    Projection,
    Update,
    added,
    operands,
    product_dtype,
    projected,
)
from compat._backends.moe.operands import cast, with_padded_rank
from compat._registry.symbols import resolve
from compat._te.mlp import activation_kernels, halves_of
from compat._utils.errors import Unsupported
from compat._utils.torch import is_any_autocast_enabled
from compat._utils.wrapping import has_foreign_forward

_RETURNS_NORMED = "return_layernorm_output"


def linear(
    layer: nn.Module, forward: Forward, updates: Updates, /, *args: Any, **kwargs: Any
) -> Any:
    is_torch = isinstance(layer, nn.Linear)
    is_stock = type(layer).forward is (nn.Linear if is_torch else resolve("Linear")).forward
    if not (is_torch or is_stock):
        return _te_subclass(layer, forward, updates, *args, **kwargs)
    # Other code may keep the base's output, which must then stay as it is.
    owns_output = is_stock and not torch.compiler.is_compiling() and not has_foreign_forward(layer)
    return around_product(forward, updates[""], owns_output, *args, **kwargs)


@around_te("Linear")
def _te_subclass(_: nn.Module, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return around_product(forward, updates[""], True, *args, **kw)


@around_te("LayerNormLinear")
def normed_linear(layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return behind_norm(layer, forward, updates[""], *args, **kw)


def around_product(
    forward: Forward, updates: Sequence[Update], owns_output: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if args and isinstance(args[0], Tensor):
        x, projections = projected(args[0], updates, owns_output, True)
        output = forward(x, *args[1:], **kwargs)
    else:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        projections = projected(x, updates, owns_output, False)[1]
        output = forward(*args, **kwargs)
    return with_updates(output, projections)


def with_updates(output: Any, projections: Sequence[Projection]) -> Any:
    if not isinstance(output, (tuple, list)):
        return added(output, projections)
    rebuild = getattr(output, "_make", type(output))  # a named tuple stays one
    return rebuild((added(output[0], projections), *output[1:]))


def behind_norm(
    layer: nn.Module, forward: Forward, updates: Sequence[Update], /, *args: Any, **kwargs: Any
) -> Any:
    """TE hands out the normalised input on request, and takes its gradient back."""
    if not updates:
        return forward(*args, **kwargs)
    state = vars(layer)
    is_wanted, state[_RETURNS_NORMED] = state[_RETURNS_NORMED], True
    try:
        out, *bias, normed = forward(*args, **kwargs)
    finally:
        state[_RETURNS_NORMED] = is_wanted
    out = added(out, projected(normed, updates, not has_foreign_forward(layer), False)[1])
    others = (*bias, normed) if is_wanted else bias
    return (out, *others) if others else out


def is_direct(layer: nn.Module, forward: Any, x: Any, a: Tensor, b: Tensor) -> bool:
    return (
        isinstance(x, Tensor)
        and gemm.is_possible(x, a, b)
        and x.requires_grad
        and x.dtype == a.dtype == b.dtype
        and not a.is_meta
        and not is_any_autocast_enabled()
        and getattr(forward, "func", None)
        is (nn.Linear if isinstance(layer, nn.Linear) else resolve("Linear")).forward
    )


def direct(
    layer: nn.Module, forward: Any, x: Tensor, a: Tensor, b: Tensor, scale: float, keywords: Any
) -> Any:
    x, low = gemm.project(x, a)
    out = forward(x, **keywords)
    if type(out) is Tensor and out.is_contiguous():
        return gemm.add(out, low, b, scale)
    return with_updates(out, [(Update(layer, a, b, scale), low, True)])


@around_te("LayerNormMLP")
def mlp(layer: Any, _: Forward, updates: Updates, /, inp: Tensor, *args: Any, **kwargs: Any) -> Any:
    with halves_of(layer) as (first, second):
        output = behind_norm(first, first.forward, updates.get("fc1", ()), inp, *args, **kwargs)
        hidden, *normed = output if layer.return_layernorm_output else (output,)
        hidden = _Activation.apply(hidden, *activation_kernels(layer))  # type: ignore[no-untyped-call]
        output = around_product(
            second.forward, updates.get("fc2", ()), True, hidden, *args, **kwargs
        )
    outputs = (*(output if layer.return_bias else (output,)), *normed)
    return outputs if len(outputs) > 1 else outputs[0]


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, gradient: Any) -> Any:
        ctx.save_for_backward(x)
        ctx.gradient = gradient
        return function(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gradient(grad.contiguous(), *ctx.saved_tensors), None, None


# With these, the result goes elsewhere or it and the input have other rows than `m_splits` says.
_REFUSED_KEYWORDS = ("out", "dgrad_out", "unpad_output", "actual_m_splits", "permute_free_metadata")


@around_te("GroupedLinear")
def grouped_linear(
    _: nn.Module,
    forward: Forward,
    updates: Updates,
    /,
    inp: Tensor,
    m_splits: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    for keyword in _REFUSED_KEYWORDS:
        if kw.get(keyword) is not None and kw[keyword] is not False:
            raise Unsupported(f"An adapted GroupedLinear does not take `{keyword}`. Leave it out.")
    output = forward(inp, m_splits, *args, **kw)
    out = output[0] if isinstance(output, tuple) else output
    offs = torch.as_tensor(m_splits).cumsum(0, dtype=torch.int32).to(inp.device, non_blocking=True)
    for update in updates[""]:
        x, a = operands(inp, update)
        a, b = with_padded_rank(a, update.b)
        low = grouped_mm(x.flatten(0, -2), a.mT, offs) * update.scale
        dtype = product_dtype(low, out)
        wide = grouped_mm(cast(low, dtype), cast(b, dtype).mT, offs)
        out = cast(out + wide.view(out.shape), out.dtype)
    return (out, *output[1:]) if isinstance(output, tuple) else out


def transformers_experts(layer: Any, _: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    """The module's own forward has no place for the update, whichever implementation it picks."""
    joined = {part: _as_one(each, layer.is_transposed) for part, each in updates.items()}
    return run_module(layer, *args, **kw, updates=joined)


def _as_one(updates: Sequence[Update], is_transposed: bool) -> tuple[Tensor, Tensor, float]:
    if len(updates) == 1:
        return updates[0].a, updates[0].b, updates[0].scale
    a = torch.cat([each.a for each in updates], 2 if is_transposed else 1)
    return a, torch.cat([each.b * each.scale for each in updates], 1 if is_transposed else 2), 1.0


FORWARDS: dict[Kind | None, Callable[..., Any]] = {
    "nn.Linear": linear,  # one function for both, since `use_te` changes a layer's class
    "te.Linear": linear,
    "te.LayerNormLinear": normed_linear,
    "te.LayerNormMLP": mlp,
    "te.GroupedLinear": grouped_linear,
    "experts": transformers_experts,
}
