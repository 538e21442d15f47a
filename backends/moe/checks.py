"""Checks of the block's parameters, which go by their layouts alone, and of each call's inputs."""

from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.grouped_gemm.arguments import (
    INDEX_DTYPES,
    check_offsets,
    check_rank,
    check_weights,
)
from compat._backends.layout import Weights, shape_of, tensors_of
from compat._backends.moe.operands import Checked, Experts, Projection
from compat._utils.errors import InvalidType, InvalidValue

_CALLER = "The experts"


def check_experts(experts: Experts) -> tuple[int, int]:
    """Check the parameters' shapes, dtypes and devices, and return E and H."""
    up, act, down, is_transposed, _, gate, _ = experts
    weights = {"gate_up": up.weight} if gate is None else {"gate": gate, "up": up.weight}
    weights["down"] = down.weight
    for name, weight in weights.items():
        check_weights(_CALLER, name, weight)
    first = tensors_of(up.weight)[0]
    for name, weight in weights.items():
        _check_kind(name, tensors_of(weight)[0], first)

    E, H, width = _sizes(up.weight, is_transposed)
    if gate is not None:
        if isinstance(act, Activation) and act.pairing != "halves":
            raise InvalidValue(
                f"{_CALLER}: a pair (gate, up) needs a gated activation, and is not interleaved. "
                "Pass one weight, or change the keywords."
            )
        _check_shape("gate", gate, (E, H, width), is_transposed, ", as up has")
        width *= 2
    if not isinstance(act, Activation):
        inner, why = _sizes(down.weight, is_transposed)[1], "an activation of your own"
    elif act.pairing == "none":
        inner, why = width, "an activation with no gate"
    elif width % 2:
        raise InvalidValue(
            f"{_CALLER}: gate_up has {width} outputs, which a gated activation cannot halve. "
            "It must be [E, H, 2I]; for a weight stored as [E, 2I, H], pass its .mT."
        )
    else:
        inner, why = width // 2, "a gated activation"
    why = f", for {H} inputs, {width} pre-activations and {why}"
    _check_shape("down", down.weight, (E, inner, H), is_transposed, why)
    _check_bias_and_lora("gate_up", up, (E, H, width), is_transposed, first)
    _check_bias_and_lora("down", down, (E, inner, H), is_transposed, first)
    return E, H


def check_input_kind(x: object) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InvalidType(f"{_CALLER}: x must be a floating-point tensor, not {got}.")


def check_routed(x: Tensor, ids: Tensor, weights: Tensor, checked: Checked) -> None:
    if not (isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        raise InvalidType(
            "The experts take indices and weights as tensors of [tokens, top_k]; "
            f"got {type(ids).__name__} and {type(weights).__name__}."
        )
    fits = x.ndim == ids.ndim == 2 and x.shape == (ids.shape[0], checked.hidden)
    if not fits or ids.shape != weights.shape:
        raise InvalidValue(
            f"The experts take hidden states of [tokens, {checked.hidden}], and indices and "
            "weights of [tokens, top_k]; "
            f"got {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}."
        )
    if ids.dtype not in INDEX_DTYPES or not weights.is_floating_point():
        raise InvalidType(
            f"The experts take int32 or int64 indices and floating-point weights, in that order; "
            f"got {ids.dtype} and {weights.dtype}."
        )
    if not x.device == ids.device == weights.device == checked.device:
        raise InvalidValue(
            f"The experts are on {checked.device}, and their input, indices and weights on "
            f"{x.device}, {ids.device} and {weights.device}. Move them to one device."
        )


def check_sorted(x: Tensor, offs: Tensor, probs: Tensor | None, checked: Checked) -> None:
    if x.ndim != 2 or x.shape[1] != checked.hidden:
        raise InvalidValue(
            f"grouped_mlp: x must have shape [M, H] = [M, {checked.hidden}], not {list(x.shape)}."
        )
    if x.device != checked.device:
        raise InvalidValue(
            f"grouped_mlp: the weights are on {checked.device} and x on {x.device}. "
            "Move them to one device."
        )
    check_offsets("grouped_mlp", offs, checked.groups, x)
    if probs is None:
        return
    if not isinstance(probs, Tensor) or not probs.is_floating_point():
        got = probs.dtype if isinstance(probs, Tensor) else type(probs).__name__
        raise InvalidType(f"grouped_mlp: probs must be a floating-point tensor, not {got}.")
    M = x.shape[0]
    if probs.shape != ((M,) if probs.ndim == 1 else (M, 1)):
        raise InvalidValue(
            f"grouped_mlp: probs must have shape [{M}] or [{M}, 1], one for each row of x with "
            f"any padding, not {list(probs.shape)}."
        )
    if probs.device != x.device:
        raise InvalidValue(
            f"grouped_mlp: probs is on {probs.device} and x on {x.device}. Move them to one device."
        )


def _sizes(weight: Weights, is_transposed: bool) -> tuple[int, int, int]:
    """The numbers of experts, inputs and outputs."""
    E, rows, columns = shape_of(weight)
    return (E, rows, columns) if is_transposed else (E, columns, rows)


def _check_kind(name: str, tensor: Tensor, weight: Tensor) -> None:
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        raise InvalidType(
            f"{_CALLER}: {name} is {tensor.dtype}, and must be floating-point, of 16 bits or more. "
            "For narrower weights, use compat.quantize."
        )
    if tensor.device != weight.device:
        raise InvalidValue(
            f"{_CALLER}: {name} is on {tensor.device} and gate_up on {weight.device}. "
            "Move them to one device."
        )


def _check_shape(
    name: str, weight: Weights, sizes: tuple[int, int, int], is_transposed: bool, why: str = ""
) -> None:
    if _sizes(weight, is_transposed) != sizes:
        E, K, N = sizes
        expected = [E, K, N] if is_transposed else [E, N, K]
        raise InvalidValue(
            f"{_CALLER}: {name} must have shape {expected}{why}; got {list(shape_of(weight))}. "
            "For matrices that are stored the other way round, pass their .mT."
        )


def _check_bias_and_lora(
    name: str,
    projection: Projection,
    sizes: tuple[int, int, int],
    is_transposed: bool,
    weight: Tensor,
) -> None:
    (E, K, N), (_, bias, a, b, _) = sizes, projection
    if bias is not None:
        check_rank(_CALLER, f"{name}_bias", bias, 2, "[E, N]")
        _check_kind(f"{name}_bias", bias, weight)
        if bias.shape != (E, N):
            raise InvalidValue(
                f"{_CALLER}: {name}_bias must have shape {[E, N]}, not {list(bias.shape)}."
            )
    if a is not None and b is not None:
        check_rank(_CALLER, f"{name}_lora's a", a, 3, "[E, K, R]")
        check_rank(_CALLER, f"{name}_lora's b", b, 3, "[E, R, N]")
        _check_kind(f"{name}_lora's a", a, weight)
        _check_kind(f"{name}_lora's b", b, weight)
        R = _sizes(a, is_transposed)[2]
        if R == 0:
            raise InvalidValue(f"{_CALLER}: {name}_lora has rank 0. Pass None for no LoRA.")
        _check_shape(f"{name}_lora's a", a, (E, K, R), is_transposed)
        _check_shape(f"{name}_lora's b", b, (E, R, N), is_transposed)
