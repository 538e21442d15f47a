"""The expert block: checks its inputs, and runs it fused, or else as calls of `grouped_mm`."""

import torch
from torch import Tensor

from compat._backends.activations import Gate
from compat._backends.grouped_gemm.api import grouped_mm, requested_backend, require_frozen
from compat._backends.grouped_gemm.dispatch import choose
from compat._backends.moe.fused import fused
from compat._backends.moe.operands import MULTIPLE, Experts, Projection, cast, with_padded_rank
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._environment.gpus import torch_gpu
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidType, InvalidValue


def composed(x: Tensor, index: Tensor, weights: Tensor, experts: Experts, backend: str) -> Tensor:
    (tokens, top_k), count = index.shape, len(experts.up.weight)
    # A choice of an expert that is not held here sorts last, where `grouped_mm` gives zeros.
    is_held = (index >= 0) & (index < count)
    chosen, order = index.masked_fill(~is_held, count).flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(count, device=x.device), right=True)

    def project(rows: Tensor, projection: Projection) -> Tensor:
        # Quoted, since torch 2.8 cannot trace a union.
        def times(rows: Tensor, matrix: Tensor, bias: "Tensor | None" = None) -> Tensor:
            matrix = matrix if experts.is_transposed else matrix.mT
            return grouped_mm(rows, matrix, ends, bias=bias, backend=backend)

        weight, bias, a, b, scale = projection
        out = times(rows, weight, bias)
        return out if a is None or b is None else out + times(times(rows, a) * scale, b)

    # Each copy has a place of its own, so the gradient is a plain sum and needs no atomics.
    rows = x[:, None].expand(-1, top_k, -1)[order // top_k, order % top_k]
    shares = weights.masked_fill(~is_held, 0).flatten()[order, None]
    gate, inner = experts.gate, project(rows, experts.up)
    # torch 2.8 cannot trace a call of a named tuple.
    hidden = Gate.__call__(gate, inner) if isinstance(gate, Gate) else gate(inner)
    if experts.post_norm:
        out = experts.post_norm(project(hidden, experts.down), chosen.clamp(max=count - 1))
        # An unused row borrows the last expert's norm, and a zero weight would not hide its NaN.
        out = out.masked_fill(chosen[:, None] == count, 0) * shares
    elif experts.down.bias is not None:
        out = project(hidden.to(rows.dtype), experts.down) * shares.to(rows.dtype)
    else:
        out = project((hidden * shares).to(rows.dtype), experts.down)
    return out[order.argsort()].view(tokens, top_k, out.shape[1]).sum(1)


def run_block(x: Tensor, index: Tensor, weights: Tensor, experts: Experts, backend: str) -> Tensor:
    """For each token, the weighted sum of its chosen experts' outputs, in x's dtype.

    `x` is `[T,H]`; `index` and `weights` are `[T,k]`. An index that names no expert adds nothing.
    """
    _check(x, index, weights, experts)
    given, dtype = x.dtype, experts.up.weight.dtype  # transformers' own cast their input too
    if isinstance(experts.up.weight, QuantizedWeight) and x.itemsize == 2:
        dtype = given  # mixed precision casts the input, and leaves such a weight alone
    if not x.is_meta and dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    x, backend = cast(x, dtype), requested_backend(backend)
    up, down = (
        _prepared(each, dtype, experts.is_transposed) for each in (experts.up, experts.down)
    )
    experts = Experts(up, experts.gate, down, experts.is_transposed, experts.post_norm)

    gate = experts.gate
    if isinstance(gate, Gate) and index.numel() and not why_unfused(experts, dtype, backend):
        out = fused(x, index, weights, experts, gate)
    else:
        out = composed(x, index, weights, experts, backend)
    return cast(out, given)


def why_unfused(experts: Experts, dtype: torch.dtype, backend: str) -> str | None:
    weight = experts.down.weight
    if not isinstance(experts.gate, Gate):
        return "its activation is none that the kernels have"
    if experts.post_norm:
        return "it normalises each expert's output"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it computes in {dtype}, and the kernels in 16 bits"
    count, *sizes = weight.shape
    if any(size % MULTIPLE for size in (*sizes, *experts.up.weight.shape[1:])):
        return f"its sizes are not multiples of {MULTIPLE}"
    if weight.is_meta:
        return "it is on the meta device"
    format = weight.format if isinstance(weight, QuantizedWeight) else None
    name = _chosen(weight.device, dtype, backend, format, count, *sizes)
    return None if name == "triton" else f"its grouped GEMM is {name}"


@constant_when_compiled
def _chosen(
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    format: str | None,
    count: int,
    k: int,
    n: int,
) -> str:
    """Asked about one row: where a library's bare product leads, fusing gains more than that."""
    gpu = torch_gpu(device.index) if device.type == "cuda" else None
    return choose(Problem(gpu, dtype, 1, count, k, n, format), backend).name


def _prepared(projection: Projection, dtype: torch.dtype, is_transposed: bool) -> Projection:
    weight, bias, a, b, scale = projection
    if a is not None and b is not None:
        a, b = with_padded_rank(cast(a, dtype), cast(b, dtype), is_transposed)
    if isinstance(weight, QuantizedWeight):
        require_frozen(weight)
    else:
        weight = cast(weight, dtype)
    return Projection(weight, None if bias is None else cast(bias, dtype), a, b, scale)


def _check(x: Tensor, index: Tensor, weights: Tensor, experts: Experts) -> None:
    weight = experts.up.weight
    width = weight.shape[1 if experts.is_transposed else 2]
    fits = x.ndim == index.ndim == 2 and x.shape == (index.shape[0], width)
    if not fits or index.shape != weights.shape:
        raise InvalidValue(
            f"The experts take hidden states of [tokens, {width}], and indices and weights of "
            f"[tokens, top_k]; got {list(x.shape)}, {list(index.shape)} and {list(weights.shape)}."
        )
    if not (x.is_floating_point() and weight.is_floating_point() and weight.itemsize > 1):
        raise InvalidType(
            f"The experts' weights are {weight.dtype} and their input is {x.dtype}. "
            "Both must be floating-point, of 16 bits or more."
        )
    if index.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise InvalidType(
            f"The experts take int32 or int64 indices and floating-point weights, in that order; "
            f"got {index.dtype} and {weights.dtype}."
        )
    if not x.device == index.device == weights.device == weight.device:
        raise InvalidValue(
            f"The experts are on {weight.device}, and their input, indices and weights on "
            f"{x.device}, {index.device} and {weights.device}. Move them to one device."
        )
