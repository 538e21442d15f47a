"""The activations and their derivatives, on tiles. `ACTIVATION` has an `Activation`'s fields."""

from typing import Any

import triton
import triton.language as tl

from compat._backends.activations import Activation

_NO_LIMIT = tl.constexpr(float("inf"))


def as_constants(activation: Activation | None) -> dict[str, Any]:
    """As a kernel's arguments."""
    fields = activation or (None,) * len(Activation._fields)
    return dict(zip(("ACT", "PAIRING", "LIMIT", "ALPHA", "OFFSET"), fields, strict=True))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """`act(x)` and its derivative, with one branch for each row of `activations.FUNCTIONS`.

    The compiler drops whichever result is not used.
    """
    ACT: tl.constexpr = ACTIVATION[0]
    ALPHA: tl.constexpr = ACTIVATION[3]
    if ACT == "silu":
        sig = _sigmoid(ALPHA * x)
        act = x * sig
        dact = sig + ALPHA * act * (1 - sig)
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
    ACTIVATION: tl.tuple,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gated activation, and its derivatives by `gate` and `up`. NaN stays NaN, as in torch."""
    LIMIT: tl.constexpr = ACTIVATION[2]
    OFFSET: tl.constexpr = ACTIVATION[4]
    if LIMIT == _NO_LIMIT:
        act, dact = activate(gate, ACTIVATION)
        linear, dup = up, act
    else:
        act, dact = activate(tl.where(gate > LIMIT, LIMIT, gate), ACTIVATION)
        linear = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        dact, dup = tl.where(gate > LIMIT, 0.0, dact), tl.where(linear == up, act, 0.0)
    if OFFSET != 0:
        linear += OFFSET
    return act * linear, dact * linear, dup


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """`exp` and a division would spend as many instructions again on subnormal numbers."""
    root = tl.rsqrt(1.0 + tl.exp2(-1.4426950408889634 * x))
    return root * root
