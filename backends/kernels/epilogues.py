"""What follows a GEMM's main loop: activations and their derivatives, LoRA and bias."""

import triton
import triton.language as tl

from compat._backends.kernels.loaders import weight_block

_NO_LIMIT = tl.constexpr(float("inf"))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-x), ieee_rounding=False)


@triton.jit
def curve(
    x: tl.tensor, FUNCTION: tl.constexpr, SHARPNESS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The function's value and its slope. The compiler drops what is not used."""
    if FUNCTION == "silu":
        share = _sigmoid(SHARPNESS * x)
        value, slope = x * share, share * (1 + SHARPNESS * x * (1 - share))
    elif FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * share, share + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        share = _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        steepness = 1.5957691216057308 * (1 + 0.134145 * x * x)
        value, slope = x * share, share * (1 + x * (1 - share) * steepness)
    elif FUNCTION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), (x > 0).to(tl.float32)
    else:
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The value, and its slopes by `gate` and by `up`. A NaN stays one, as in torch."""
    if LIMIT == _NO_LIMIT:
        value, slope = curve(gate, FUNCTION, SHARPNESS)
        factor, by_up = up, value
    else:
        value, slope = curve(tl.where(gate > LIMIT, LIMIT, gate), FUNCTION, SHARPNESS)
        factor = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        slope, by_up = tl.where(gate > LIMIT, 0.0, slope), tl.where(factor == up, value, 0.0)
    if OFFSET != 0:
        factor += OFFSET
    return value * factor, slope * factor, by_up


_RANKS_AT_ONCE = tl.constexpr(16)


@triton.jit
def add_low_rank(
    total: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    group: tl.tensor,
    down: tl.tensor,
    in_group: tl.tensor,
    columns: tl.tensor,
    rank: tl.tensor,
    n: tl.tensor,
    RANK_LAST: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Adds `low[down] @ factor[group][:, columns]` to a tile, or to a tile's transpose."""
    if low is not None:
        for first in tl.range(0, rank, _RANKS_AT_ONCE, num_stages=1):
            terms = first + tl.arange(0, _RANKS_AT_ONCE)
            a = tl.load(low + down[:, None] * rank + terms[None, :], in_group[:, None], 0)
            b = weight_block(factor, group, terms, columns, columns < n, rank, n, RANK_LAST)
            total = tl.dot(b.T, a.T, total) if IS_TRANSPOSED else tl.dot(a, b, total)
    return total
