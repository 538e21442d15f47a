"""The expert block's entry: checks its inputs, and runs it fused or else on `grouped_mm`."""

import torch
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.grouped_gemm.api import grouped_mm, requested_backend, require_frozen
from compat._backends.grouped_gemm.dispatch import choose
from compat._backends.moe.fused import fused
from compat._backends.moe.operands import MULTIPLE, Experts, Projection, cast, with_padded_rank
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._environment.gpus import torch_gpu
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidType, InvalidValue


def run_block(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts, backend: str
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs: `[T,H]` in x's dtype.

    `x` is `[T,H]`, and the other two are `[T,top_k]`. An id that names no expert adds nothing.
    """
    _check(x, topk_ids, topk_weights, experts)
    out_dtype, dtype = x.dtype, experts.up.weight.dtype  # transformers casts the input too
    if isinstance(experts.up.weight, QuantizedWeight) and x.itemsize == 2:
        dtype = out_dtype  # mixed precision casts the input, and leaves such a weight alone
    if not x.is_meta and dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    x, backend = cast(x, dtype), requested_backend(backend)
    up = _prepared(experts.up, dtype, experts.is_transposed)
    down = _prepared(experts.down, dtype, experts.is_transposed)
    experts = Experts(up, experts.activation, down, experts.is_transposed, experts.post_norm)

    act, rows = experts.activation, topk_ids.numel()
    if isinstance(act, Activation) and rows and not why_unfused(experts, dtype, backend):
        out = fused(x, topk_ids, topk_weights, experts, act)
    else:
        out = unfused(x, topk_ids, topk_weights, experts, backend)
    return cast(out, out_dtype)


def unfused(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts, backend: str
) -> Tensor:
    """The block in torch and `grouped_mm`, for any activation, dtype and backend."""
    (T, top_k), E = topk_ids.shape, len(experts.up.weight)

    # Sort by expert. An id that names no expert sorts last, where `grouped_mm` gives zeros.
    is_valid = (topk_ids >= 0) & (topk_ids < E)
    expert_ids, order = topk_ids.masked_fill(~is_valid, E).flatten().sort(stable=True)
    offs = torch.searchsorted(expert_ids, torch.arange(E, device=x.device), right=True)

    # Quoted, since torch 2.8 cannot trace a union.
    def gemm(rows: Tensor, weight: Tensor, bias: "Tensor | None" = None) -> Tensor:
        weight = weight if experts.is_transposed else weight.mT
        return grouped_mm(rows, weight, offs, bias=bias, backend=backend)

    def linear(rows: Tensor, projection: Projection) -> Tensor:
        weight, bias, a, b, scale = projection
        out = gemm(rows, weight, bias)
        return out if a is None or b is None else out + gemm(gemm(rows, a) * scale, b)

    # Permute. Each copy has a place of its own, so the gradient is a plain sum, with no atomics.
    rows = x[:, None].expand(-1, top_k, -1)[order // top_k, order % top_k]
    probs = topk_weights.masked_fill(~is_valid, 0).flatten()[order, None]

    # Up GEMM and activation. torch 2.8 cannot trace a call of a named tuple.
    act, preact = experts.activation, linear(rows, experts.up)
    hidden = Activation.__call__(act, preact) if isinstance(act, Activation) else act(preact)

    # Down GEMM. The router's weight can come before it only if it is linear.
    if experts.post_norm:
        out = experts.post_norm(linear(hidden, experts.down), expert_ids.clamp(max=E - 1))
        # An unused row borrows the last expert's norm, and a zero weight would not hide its NaN.
        out = out.masked_fill(expert_ids[:, None] == E, 0) * probs
    elif experts.down.bias is not None:
        out = linear(hidden.to(rows.dtype), experts.down) * probs.to(rows.dtype)
    else:
        out = linear((hidden * probs).to(rows.dtype), experts.down)

    # Unpermute.
    return out[order.argsort()].view(T, top_k, out.shape[1]).sum(1)


def why_unfused(experts: Experts, dtype: torch.dtype, backend: str) -> str | None:
    weight = experts.down.weight
    if not isinstance(experts.activation, Activation):
        return "its activation is none that the kernels have"
    if experts.post_norm:
        return "it normalizes each expert's output"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it computes in {dtype}, and the kernels in 16 bits"
    groups, k, n = weight.shape
    if any(size % MULTIPLE for size in (k, n, *experts.up.weight.shape[1:])):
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


def _prepared(projection: Projection, dtype: torch.dtype, is_transposed: bool) -> Projection:
    """Cast to the compute dtype, and with its rank padded."""
    weight, bias, a, b, scale = projection
    if a is not None and b is not None:
        a, b = with_padded_rank(cast(a, dtype), cast(b, dtype), is_transposed)
    if isinstance(weight, QuantizedWeight):
        require_frozen(weight)
    else:
        weight = cast(weight, dtype)
    return Projection(weight, None if bias is None else cast(bias, dtype), a, b, scale)


def _check(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> None:
    up = experts.up.weight
    hidden = up.shape[1 if experts.is_transposed else 2]
    fits = x.ndim == ids.ndim == 2 and x.shape == (ids.shape[0], hidden)
    if not fits or ids.shape != weights.shape:
        raise InvalidValue(
            f"The experts take hidden states of [tokens, {hidden}], and indices and weights of "
            f"[tokens, top_k]; got {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}."
        )
    if not (x.is_floating_point() and up.is_floating_point() and up.itemsize > 1):
        raise InvalidType(
            f"The experts' weights are {up.dtype} and their input is {x.dtype}. "
            "Both must be floating-point, of 16 bits or more."
        )
    if ids.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise InvalidType(
            f"The experts take int32 or int64 indices and floating-point weights, in that order; "
            f"got {ids.dtype} and {weights.dtype}."
        )
    if not x.device == ids.device == weights.device == up.device:
        raise InvalidValue(
            f"The experts are on {up.device}, and their input, indices and weights on "
            f"{x.device}, {ids.device} and {weights.device}. Move them to one device."
        )
