"""The block as calls of `grouped_mm`: for any backend, dtype, size and gate."""

import torch
from torch import Tensor

from compat._backends.experts.gates import Gate
from compat._backends.experts.operands import Experts, Projection
from compat._backends.grouped_gemm.api import grouped_mm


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
