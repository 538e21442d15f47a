"""`grouped_mlp` and `moe_mlp`, which describe their arguments to the block as `Experts`."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from compat._backends.activations import FUNCTIONS, GATED, Activation
from compat._backends.grouped_gemm.arguments import (
    SEQUENCES,
    Integers,
    WeightsLike,
    as_offsets,
    as_weights,
)
from compat._backends.moe.block import run_block, run_sorted
from compat._backends.moe.operands import Experts, Projection
from compat._utils.errors import InvalidType, InvalidValue

Function: TypeAlias = Callable[[Tensor], Tensor]
Lora: TypeAlias = tuple[Tensor, Tensor, float]  # a [E,K,R], b [E,R,N] and their scale
_NUMBERS = (int, float)


def grouped_mlp(
    x: Tensor,
    gate_up: WeightsLike | tuple[WeightsLike, WeightsLike],
    down: WeightsLike,
    offs: Integers | None = None,
    *,
    counts: Integers | None = None,
    probs: Tensor | None = None,
    activation: str | Function = "swiglu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    offset: float = 0.0,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: Lora | None = None,
    down_lora: Lora | None = None,
    backend: str = "auto",
) -> Tensor:
    """Run each expert's MLP on its own rows, which are sorted by expert. Differentiable.

    `x` and the result are `[M,H]`. `offs` or `counts` gives the groups, and the weights take the
    forms of `grouped_mm`'s: `gate_up` is `[E,H,2I]` with the gate first, or a pair `(gate, up)` of
    `[E,H,I]`, and `down` is `[E,I,H]`. `probs`, `[M]` or `[M,1]`, scales each row's result. Rows
    after the last group give zeros. The other keywords are as in `moe_mlp`.
    """
    caller = "grouped_mlp"
    act = _activation(caller, activation, interleaved, limit, alpha, offset)
    experts = _experts(caller, gate_up, down, act, gate_up_bias, down_bias, gate_up_lora, down_lora)
    return run_sorted(x, as_offsets(caller, offs, counts), probs, experts, backend)


def moe_mlp(
    x: Tensor,
    gate_up: WeightsLike | tuple[WeightsLike, WeightsLike],
    down: WeightsLike,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str | Function = "swiglu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    offset: float = 0.0,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: Lora | None = None,
    down_lora: Lora | None = None,
    backend: str = "auto",
) -> Tensor:
    """For each token, the weighted sum of its experts' MLPs. Differentiable.

    `x` and the result are `[T,H]`, `topk_ids` and `topk_weights` are `[T,top_k]`, and the weights
    are as in `grouped_mlp`. An id that names no expert adds nothing.

    `activation` is a name, or a function of the pre-activation, which runs unfused. A gated one
    computes `act(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`, with SiLU as
    `gate * sigmoid(alpha * gate)`. With `interleaved`, gate and up alternate in `gate_up`. The
    biases are `[E,2I]` and `[E,H]`. A LoRA `(a, b, scale)` adds `scale * a @ b` to its weight.
    """
    caller = "moe_mlp"
    act = _activation(caller, activation, interleaved, limit, alpha, offset)
    experts = _experts(caller, gate_up, down, act, gate_up_bias, down_bias, gate_up_lora, down_lora)
    return run_block(x, topk_ids, topk_weights, experts, backend)


def _activation(
    caller: str, activation: Any, interleaved: bool, limit: Any, alpha: Any, offset: Any
) -> Activation | Function:
    is_name = isinstance(activation, str)
    if is_name and activation in GATED:
        limit = math.inf if limit is None else limit
        for number in (limit, alpha, offset):
            if not isinstance(number, _NUMBERS):
                raise InvalidType(
                    f"{caller}: limit, alpha and offset must be Python numbers, not "
                    f"{type(number).__name__}. To learn one, pass a function as the activation."
                )
        if not (limit > 0 and 0 < alpha < math.inf and -math.inf < offset < math.inf):
            raise InvalidValue(
                f"{caller}: limit and alpha must be positive, and alpha and offset finite; "
                f"got {limit}, {alpha} and {offset}. For no clamp, pass limit=None."
            )
        if alpha != 1 and activation != "swiglu":
            raise InvalidValue(f"{caller}: alpha is for swiglu, not {activation}. Leave it out.")
        pairing = "interleaved" if interleaved else "halves"
        return Activation(GATED[activation], pairing, float(limit), float(alpha), float(offset))

    if not (activation in FUNCTIONS if is_name else callable(activation)):
        raise (InvalidValue if is_name else InvalidType)(
            f"{caller}: activation={activation!r} is unknown. Use {', '.join(GATED)} with a gate, "
            f"{', '.join(FUNCTIONS)} without one, or a function of the pre-activation."
        )
    if interleaved or limit is not None or alpha != 1 or offset != 0:
        raise InvalidValue(
            f"{caller}: interleaved, limit, alpha and offset are for {', '.join(GATED)}, and "
            f"activation={activation!r} would ignore them. Leave them out."
        )
    return Activation(activation, "none") if is_name else activation


def _experts(
    caller: str,
    gate_up: Any,
    down: Any,
    activation: Activation | Function,
    up_bias: Any,
    down_bias: Any,
    up_lora: Any,
    down_lora: Any,
) -> Experts:
    gate, up = None, as_weights(caller, "gate_up", gate_up)
    # Two matrices are two experts' weights, and two of anything larger are the gate and up.
    if isinstance(up, tuple) and len(up) == 2 and _holds_all_experts(up[0]):
        gate, up = as_weights(caller, "gate", up[0]), as_weights(caller, "up", up[1])
    down = as_weights(caller, "down", down)
    up_lora = () if up_lora is None else _checked_lora(caller, "gate_up_lora", up_lora)
    down_lora = () if down_lora is None else _checked_lora(caller, "down_lora", down_lora)
    return Experts(
        Projection(up, up_bias, *up_lora),
        activation,
        Projection(down, down_bias, *down_lora),
        is_transposed=True,
        gate=gate,
    )


def _holds_all_experts(member: object) -> bool:
    return member.ndim == 3 if isinstance(member, Tensor) else isinstance(member, SEQUENCES)


def _checked_lora(caller: str, name: str, lora: Any) -> Lora:
    if isinstance(lora, (tuple, list)) and len(lora) == 3:
        a, b, scale = lora
        if isinstance(a, Tensor) and isinstance(b, Tensor) and isinstance(scale, _NUMBERS):
            return a, b, scale
    raise InvalidType(
        f"{caller}: {name} must be (a, b, scale): tensors of [E, K, R] and [E, R, N], and a "
        "Python number."
    )
