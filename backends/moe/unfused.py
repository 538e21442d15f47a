"""The block in torch and `grouped_mm`, for any activation, dtype and backend."""

import torch
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.grouped_gemm.api import grouped_mm
from compat._backends.layout import Weights, shape_of, transpose
from compat._backends.moe.operands import Experts, Projection
from compat._utils.errors import InvalidValue


def unfused_block(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts, backend: str
) -> Tensor:
    (T, top_k), E = topk_ids.shape, len(experts.up.weight)

    # Sort by expert. An id that names no expert sorts last, and so becomes padding.
    is_valid = (topk_ids >= 0) & (topk_ids < E)
    expert_ids, order = topk_ids.masked_fill(~is_valid, E).flatten().sort(stable=True)
    offs = torch.searchsorted(expert_ids, torch.arange(E, device=x.device), right=True)

    # Permute. Each copy has a place of its own, so the gradient is a plain sum, with no atomics.
    rows = x[:, None].expand(-1, top_k, -1)[order // top_k, order % top_k]
    out = unfused_sorted(rows, offs, topk_weights.flatten()[order], experts, backend)

    # Unpermute.
    return out[order.argsort()].view(T, top_k, out.shape[1]).sum(1)


def unfused_sorted(
    x: Tensor, offs: Tensor, probs: Tensor | None, experts: Experts, backend: str
) -> Tensor:
    """`x` is `[M,H]`, in the compute dtype, and `probs` is `[M]`."""
    E = offs.shape[0]

    # Annotations are quoted, since torch 2.8 cannot trace a union.
    def gemm(rows: Tensor, weight: "Weights", bias: "Tensor | None" = None) -> Tensor:
        weight = weight if experts.is_transposed else transpose(weight)
        return grouped_mm(rows, weight, offs, bias=bias, backend=backend)

    def linear(rows: Tensor, projection: Projection, gate: "Weights | None" = None) -> Tensor:
        weight, bias, a, b, scale = projection
        if gate is None:
            out = gemm(rows, weight, bias)
        else:
            gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2, 1)
            out = torch.cat([gemm(rows, gate, gate_bias), gemm(rows, weight, up_bias)], 1)
        return out if a is None or b is None else out + gemm(gemm(rows, a) * scale, b)

    # Up GEMM and activation. torch 2.8 cannot trace a call of a named tuple.
    act, preact = experts.activation, linear(x, experts.up, experts.gate)
    hidden = Activation.__call__(act, preact) if isinstance(act, Activation) else act(preact)
    _check_activated(hidden, preact, experts)

    # `grouped_mm` ignores the padding, but a NaN in its probs would spread.
    if probs is not None or experts.post_norm:
        row_ids = torch.arange(x.shape[0], device=x.device)
        is_padding = (row_ids >= (offs[-1] if E else 0))[:, None]
        probs = None if probs is None else probs[:, None].masked_fill(is_padding, 0)

    # Down GEMM. The router's weight can come before it only if it is linear.
    if probs is not None and experts.down.bias is None and not experts.post_norm:
        return linear((hidden * probs).to(x.dtype), experts.down)
    out = linear(hidden.to(x.dtype), experts.down)
    if not experts.post_norm:
        return out if probs is None else out * probs.to(x.dtype)
    # The padding borrows the last expert's norm, and a zero weight would not hide its NaN.
    expert_ids = torch.searchsorted(offs.to(x.device), row_ids, right=True).clamp(max=E - 1)
    out = experts.post_norm(out, expert_ids).masked_fill(is_padding, 0)
    return out if probs is None else out * probs


def _check_activated(hidden: object, preact: Tensor, experts: Experts) -> None:
    """Only running a caller's own activation shows whether it fits the down projection."""
    shape = (preact.shape[0], shape_of(experts.down.weight)[1 if experts.is_transposed else 2])
    if not isinstance(hidden, Tensor) or hidden.shape != shape:
        got = list(hidden.shape) if isinstance(hidden, Tensor) else type(hidden).__name__
        raise InvalidValue(
            f"The activation must turn {list(preact.shape)} into the {list(shape)} that `down` "
            f"takes, and gave {got}. A gated one has to split its input into gate and up."
        )
