"""The expert block's entries: they check their inputs, and run fused or else on `grouped_mm`."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.grouped_gemm.api import requested_backend
from compat._backends.grouped_gemm.arguments import require_frozen
from compat._backends.grouped_gemm.dispatch import choose_for_block
from compat._backends.kernels.configs import MAX_EXPERTS
from compat._backends.kernels.launch import on_forget
from compat._backends.layout import Weights, shape_of, tensors_of
from compat._backends.moe.checks import check_experts, check_input_kind, check_routed, check_sorted
from compat._backends.moe.fused import fused
from compat._backends.moe.operands import (
    MULTIPLE,
    Checked,
    Experts,
    Projection,
    cast,
    with_padded_rank,
)
from compat._backends.moe.unfused import unfused_block, unfused_sorted
from compat._backends.problem import Problem, gpu_at
from compat._backends.quantized.weight import QuantizedWeight
from compat._utils.compiling import constant_when_compiled

_TYPES = {Tensor, torch.nn.Parameter, QuantizedWeight, type(None)}
# By the parameters' layouts, autocast and the backend asked for.
_checked: dict[Hashable, Checked] = {}
_MAX_CHECKED = 1024
on_forget.append(_checked.clear)


def run_block(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts, backend: str
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs: `[T,H]` in x's dtype.

    `x` is `[T,H]`, and the other two are `[T,top_k]`. An id that names no expert adds nothing.
    """
    backend = requested_backend(backend)
    checked, experts = _check_and_prepare(x, experts, backend)
    check_routed(x, topk_ids, topk_weights, checked)
    tokens, act = cast(x, checked.dtype), experts.activation
    if checked.is_fused and isinstance(act, Activation) and topk_ids.numel():
        return cast(fused(tokens, topk_ids, topk_weights, experts, act), x.dtype)
    return cast(unfused_block(tokens, topk_ids, topk_weights, experts, backend), x.dtype)


def run_sorted(
    x: Tensor, offs: Tensor, probs: Tensor | None, experts: Experts, backend: str
) -> Tensor:
    """Each row's output from its group's expert, times its `probs`: `[M,H]` in x's dtype.

    `x` is `[M,H]`, `offs` comes from `as_offsets`, and `probs` is `[M]` or `[M,1]`.
    """
    backend = requested_backend(backend)
    checked, experts = _check_and_prepare(x, experts, backend)
    check_sorted(x, offs, probs, checked)
    rows, act = cast(x, checked.dtype), experts.activation
    probs = probs if probs is None or probs.ndim == 1 else probs.squeeze(1)
    if checked.is_fused and isinstance(act, Activation) and x.shape[0]:
        return cast(fused(rows, offs, probs, experts, act), x.dtype)
    return cast(unfused_sorted(rows, offs, probs, experts, backend), x.dtype)


def why_unfused(experts: Experts, dtype: torch.dtype, backend: str) -> str | None:
    gate, up, down = experts.gate, experts.up.weight, experts.down.weight
    if not isinstance(experts.activation, Activation):
        return "its activation is none that the kernels have"
    if experts.post_norm:
        return "it normalizes each expert's output"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it computes in {dtype}, and the kernels in 16 bits"
    groups, k, n = shape_of(down)
    if any(size % MULTIPLE for size in (k, n, *shape_of(up)[1:])):
        return f"its sizes are not multiples of {MULTIPLE}"
    if not 0 < groups <= MAX_EXPERTS or not k * n:
        return f"the kernels take 1 to {MAX_EXPERTS} experts that are not empty"
    first = tensors_of(up)[0]
    if first.is_meta:
        return "it is on the meta device"
    if gate is not None and not _are_alike(gate, up):
        return "its gate and up are quantized, or laid out differently"
    if isinstance(up, QuantizedWeight) and up._k_last == experts.is_transposed:
        return "its up weight is quantized in blocks of outputs"
    format = down.format if isinstance(down, QuantizedWeight) else None
    return _other_backend(first.device, dtype, backend, format, groups, k, n)


def _are_alike(gate: Weights, up: Weights) -> bool:
    tensors = (*tensors_of(gate), *tensors_of(up))
    strides = tensors[0].stride()
    return all(not isinstance(t, QuantizedWeight) and t.stride() == strides for t in tensors)


@constant_when_compiled
def _other_backend(
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    format: str | None,
    groups: int,
    k: int,
    n: int,
) -> str | None:
    name = choose_for_block(Problem(gpu_at(device), dtype, 1, groups, k, n, format), backend)
    return None if name == "triton" else f"its grouped GEMM is {name}"


def _check_and_prepare(x: Tensor, experts: Experts, backend: str) -> tuple[Checked, Experts]:
    """Parameters are checked once for each layout. Under tracing, the graph is that cache."""
    check_input_kind(x)
    key = None if torch.compiler.is_compiling() else _key(x, experts, backend)
    if key is not None and (checked := _checked.get(key)):
        return checked, experts if checked.is_prepared else _prepared(experts, checked.dtype)
    checked = _check(experts, x.dtype, backend)
    prepared = _prepared(experts, checked.dtype)
    if key is not None:
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        pairs = zip(_tensors(experts), _tensors(prepared), strict=True)
        _checked[key] = checked._replace(is_prepared=all(old is new for old, new in pairs))
    return checked, prepared


def _tensors(experts: Experts) -> list[Any]:
    up, down = experts.up, experts.down
    tensors: list[Any] = [*up[1:4], *down[1:4]]
    for weight in (experts.gate, up.weight, down.weight):
        tensors += [*weight, None] if type(weight) is tuple else [weight]
    return tensors


def _key(x: Tensor, experts: Experts, backend: str) -> Hashable:
    """All that `_check` reads, or None if there is more to it, as with a tensor subclass."""
    act, tensors = experts.activation, _tensors(experts)
    types = tuple(map(type, tensors))
    if type(act) is not Activation or experts.post_norm or not _TYPES.issuperset(types):
        return None
    layouts: list[Hashable] = [
        t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors
    ]
    if QuantizedWeight in types:
        layouts += [
            type(t) is QuantizedWeight and (t._format, t._k_last, t.requires_grad) for t in tensors
        ]
    kind = "cuda" if x.is_cuda else x.device.type
    autocast = not x.is_meta and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return (act.pairing, experts.is_transposed, backend, x.dtype, kind, autocast, *layouts)


def _check(experts: Experts, x_dtype: torch.dtype, backend: str) -> Checked:
    groups, hidden = check_experts(experts)
    weight = tensors_of(experts.up.weight)[0]
    device, dtype = weight.device, weight.dtype  # transformers casts the input to it too
    if isinstance(weight, QuantizedWeight) and x_dtype.itemsize == 2:
        dtype = x_dtype  # mixed precision casts the input, and leaves such a weight alone
    if not weight.is_meta and dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    is_fused = why_unfused(experts, dtype, backend) is None
    return Checked(groups, hidden, device, dtype, is_fused)


def _prepared(experts: Experts, dtype: torch.dtype) -> Experts:
    """Cast to the compute dtype, and with LoRA's ranks padded."""
    up, activation, down, transposed, post_norm, gate, accumulator = experts
    up = _prepared_projection(up, dtype, transposed)
    down = _prepared_projection(down, dtype, transposed)
    gate = None if gate is None else _prepared_weight(gate, dtype)
    return Experts(up, activation, down, transposed, post_norm, gate, accumulator)


def _prepared_projection(
    projection: Projection, dtype: torch.dtype, transposed: bool
) -> Projection:
    weight, bias, a, b, scale = projection
    if a is not None and b is not None:
        a, b = with_padded_rank(cast(a, dtype), cast(b, dtype), transposed)
    bias = None if bias is None else cast(bias, dtype)
    return Projection(_prepared_weight(weight, dtype), bias, a, b, scale)


def _prepared_weight(weight: Weights, dtype: torch.dtype) -> Weights:
    if isinstance(weight, QuantizedWeight):
        require_frozen(weight)
        return weight
    if isinstance(weight, Tensor):
        return cast(weight, dtype)
    return weight if weight[0].dtype == dtype else tuple([matrix.to(dtype) for matrix in weight])
