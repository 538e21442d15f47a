"""What follows a GEMM's main loop: activations and their derivatives, LoRA and bias."""

import triton
import triton.language as tl

from compat._backends.kernels.loaders import load_weight

_NO_LIMIT = tl.constexpr(float("inf"))
_BLOCK_R = tl.constexpr(16)


@triton.jit
def activate(x: tl.tensor, ACT: tl.constexpr, ALPHA: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`act(x)` and its derivative, with one branch for each row of `activations.FUNCTIONS`.

    The compiler drops whichever result is not used.
    """
    if ACT == "silu":
        sig = _sigmoid(ALPHA * x)
        act, dact = x * sig, sig * (1 + ALPHA * x * (1 - sig))
    elif ACT == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        act, dact = x * cdf, cdf + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif ACT == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        sig = _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        dz = 1.5957691216057308 * (1 + 0.134145 * x * x)
        act, dact = x * sig, sig * (1 + x * (1 - sig) * dz)
    elif ACT == "relu":
        act, dact = tl.where(x < 0, 0.0, x), (x > 0).to(tl.float32)
    else:
        tl.static_assert(ACT == "relu2")
        relu = tl.where(x < 0, 0.0, x)
        act, dact = relu * relu, 2 * relu
    return act, dact


@triton.jit
def glu(
    gate: tl.tensor,
    up: tl.tensor,
    ACT: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gated activation, and its derivatives by `gate` and `up`. NaN stays NaN, as in torch."""
    if LIMIT == _NO_LIMIT:
        act, dact = activate(gate, ACT, ALPHA)
        linear, dup = up, act
    else:
        act, dact = activate(tl.where(gate > LIMIT, LIMIT, gate), ACT, ALPHA)
        linear = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        dact, dup = tl.where(gate > LIMIT, 0.0, dact), tl.where(linear == up, act, 0.0)
    if OFFSET != 0:
        linear += OFFSET
    return act * linear, dact * linear, dup


@triton.jit
def add_lora(
    acc: tl.tensor,
    xa_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    group: tl.tensor,
    offs_m: tl.tensor,
    mask_m: tl.tensor,
    offs_n: tl.tensor,
    R: tl.tensor,
    N: tl.tensor,
    RANK_LAST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Adds `xa[offs_m] @ lora_b[group][:, offs_n]` to a tile, or to a tile's transpose."""
    if xa_ptr is not None:
        for off_r in tl.range(0, R, _BLOCK_R, num_stages=1):
            offs_r = off_r + tl.arange(0, _BLOCK_R)
            a = tl.load(xa_ptr + offs_m[:, None] * R + offs_r[None, :], mask_m[:, None], 0)
            b = load_weight(lora_b_ptr, group, offs_r, offs_n, offs_n < N, R, N, RANK_LAST)
            acc = tl.dot(b.T, a.T, acc) if TRANSPOSED else tl.dot(a, b, acc)
    return acc


@triton.jit
def add_bias(
    acc: tl.tensor, bias_ptr: tl.tensor, group: tl.tensor, off_n: tl.tensor, N: tl.tensor
) -> tl.tensor:
    if bias_ptr is not None:
        offs_n = off_n + tl.arange(0, acc.shape[1])
        acc += tl.load(bias_ptr + group.to(tl.int64) * N + offs_n, offs_n < N, 0)[None, :]
    return acc


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-x), ieee_rounding=False)
