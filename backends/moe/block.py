"""The expert block's entries: they check their inputs, and run fused or else on `grouped_mm`."""

import torch
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.grouped_gemm.api import requested_backend
from compat._backends.grouped_gemm.arguments import require_frozen
from compat._backends.grouped_gemm.dispatch import choose
from compat._backends.layout import Weights, is_transposed, tensors_of, transpose
from compat._backends.moe.checks import check_experts, check_input_kind, check_routed, check_sorted
from compat._backends.moe.fused import fused
from compat._backends.moe.operands import (
    MULTIPLE,
    Experts,
    Plan,
    Projection,
    cast,
    with_padded_rank,
)
from compat._backends.moe.unfused import unfused_block, unfused_sorted
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._environment.gpus import torch_gpu
from compat._utils.compiling import constant_when_compiled


def run_block(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts, backend: str
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs: `[T,H]` in x's dtype.

    `x` is `[T,H]`, and the other two are `[T,top_k]`. An id that names no expert adds nothing.
    """
    check_input_kind(x)
    backend = requested_backend(backend)
    plan = plan_for(experts, x.dtype, backend)
    check_routed(x, topk_ids, topk_weights, plan)
    tokens, experts = cast(x, plan.dtype), _prepared(experts, plan.dtype)
    if plan.is_fused and topk_ids.numel():
        assert isinstance(experts.activation, Activation)
        out = fused(tokens, topk_ids, topk_weights, _as_stored(experts), experts.activation)
    else:
        out = unfused_block(tokens, topk_ids, topk_weights, experts, backend)
    return cast(out, x.dtype)


def run_sorted(
    x: Tensor, offs: Tensor, probs: Tensor | None, experts: Experts, backend: str
) -> Tensor:
    """Each row's output from its group's expert, times its `probs`: `[M,H]` in x's dtype.

    `x` is `[M,H]`, `offs` comes from `as_offsets`, and `probs` is `[M]` or `[M,1]`.
    """
    check_input_kind(x)
    backend = requested_backend(backend)
    plan = plan_for(experts, x.dtype, backend)
    check_sorted(x, offs, probs, plan)
    rows, experts = cast(x, plan.dtype), _prepared(experts, plan.dtype)
    probs = probs if probs is None or probs.ndim == 1 else probs.squeeze(1)
    return cast(unfused_sorted(rows, offs, probs, experts, backend), x.dtype)


def plan_for(experts: Experts, x_dtype: torch.dtype, backend: str) -> Plan:
    """Check the parameters and decide how they run. It reads their layouts, and autocast."""
    groups, hidden = check_experts(experts)
    weight = tensors_of(experts.up.weight)[0]
    device, dtype = weight.device, weight.dtype  # transformers casts the input to it too
    if isinstance(weight, QuantizedWeight) and x_dtype.itemsize == 2:
        dtype = x_dtype  # mixed precision casts the input, and leaves such a weight alone
    if not weight.is_meta and dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    return Plan(groups, hidden, device, dtype, why_unfused(experts, dtype, backend) is None)


def why_unfused(experts: Experts, dtype: torch.dtype, backend: str) -> str | None:
    up, weight = experts.up.weight, experts.down.weight
    if not isinstance(experts.activation, Activation):
        return "its activation is none that the kernels have"
    if experts.post_norm:
        return "it normalizes each expert's output"
    if experts.gate is not None or isinstance(up, tuple) or isinstance(weight, tuple):
        return "its weights are not two stacked tensors"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it computes in {dtype}, and the kernels in 16 bits"
    groups, k, n = weight.shape
    if any(size % MULTIPLE for size in (k, n, *up.shape[1:])):
        return f"its sizes are not multiples of {MULTIPLE}"
    if weight.is_meta:
        return "it is on the meta device"
    format = weight.format if isinstance(weight, QuantizedWeight) else None
    name = _chosen(weight.device, dtype, backend, format, groups, k, n)
    return None if name == "triton" else f"its grouped GEMM is {name}"


@constant_when_compiled
def _chosen(
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    format: str | None,
    groups: int,
    k: int,
    n: int,
) -> str:
    """The grouped GEMM backend for these weights, whatever the number of tokens.

    It asks with one row. With many, BLAS may have the faster GEMM, but fusing saves more than that.
    """
    gpu = torch_gpu(device.index) if device.type == "cuda" else None
    return choose(Problem(gpu, dtype, 1, groups, k, n, format), backend).name


def _prepared(experts: Experts, dtype: torch.dtype) -> Experts:
    """Cast to the compute dtype, and with LoRA's ranks padded."""
    up, activation, down, transposed, post_norm, gate = experts
    up = _prepared_projection(up, dtype, transposed)
    down = _prepared_projection(down, dtype, transposed)
    gate = None if gate is None else _prepared_weight(gate, dtype)
    return Experts(up, activation, down, transposed, post_norm, gate)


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


def _as_stored(experts: Experts) -> Experts:
    """Undo the `.mT` of a caller's weights, which the kernels would make contiguous."""
    up, activation, down = experts[:3]
    if isinstance(up.weight, QuantizedWeight) or not is_transposed(up.weight):
        return experts
    return Experts(_flipped(up), activation, _flipped(down), not experts.is_transposed)


def _flipped(projection: Projection) -> Projection:
    weight, bias, a, b, scale = projection
    if a is not None and b is not None:
        a, b = a.mT, b.mT
    return Projection(transpose(weight), bias, a, b, scale)
