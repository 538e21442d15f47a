"""The forms that weights and group offsets come in, for `grouped_mm` and the expert MLP.

`caller` is the public function that an error names.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from compat._backends.layout import Weights
from compat._backends.quantized.weight import QuantizedWeight
from compat._te.tensors import is_quantized
from compat._utils.errors import InvalidType, InvalidValue, Unsupported

WeightsLike: TypeAlias = Tensor | Sequence[Tensor] | nn.ParameterList
Integers: TypeAlias = Tensor | Sequence[int]
SEQUENCES = (list, tuple, nn.ParameterList)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_rank(caller: str, name: str, tensor: object, rank: int, shape: str) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidType(
            f"{caller}: {name} must be a tensor of shape {shape}, not {type(tensor).__name__}."
        )
    if tensor.ndim != rank:
        raise InvalidValue(f"{caller}: {name} must have shape {shape}, not {list(tensor.shape)}.")


def as_weights(caller: str, name: str, weight: object) -> Weights:
    """The tensor, or the sequence as a tuple. `check_weights` looks at what they hold."""
    if isinstance(weight, Tensor):
        return weight
    if isinstance(weight, SEQUENCES):
        return tuple(weight)
    raise InvalidType(
        f"{caller}: {name} must be a tensor of shape [E, K, N] or a list of [K, N] matrices, "
        f"not {type(weight).__name__}."
    )


def check_weights(caller: str, name: str, weight: Weights) -> None:
    """A stacked weight has three dimensions, and the matrices of a sequence are alike."""
    if isinstance(weight, Tensor):
        check_rank(caller, name, weight, 3, "[E, K, N]")
        return
    if not weight:
        raise InvalidValue(f"{caller}: {name} is empty. Give one [K, N] matrix for each group.")
    first = weight[0]
    for index, matrix in enumerate(weight):
        if type(matrix) not in (Tensor, nn.Parameter) or matrix.ndim != 2:
            _check_matrix(caller, f"{name}[{index}]", matrix)
        if matrix.shape != first.shape or matrix.device != first.device:
            raise InvalidValue(
                f"{caller}: {name}[{index}] is {list(matrix.shape)} on {matrix.device}, and "
                f"{name}[0] is {list(first.shape)} on {first.device}. "
                "Give matrices of one shape, on one device."
            )
        if matrix.dtype != first.dtype:
            raise InvalidType(
                f"{caller}: {name}[{index}] is {matrix.dtype} and {name}[0] is {first.dtype}. "
                "Cast the matrices to one dtype."
            )


def _check_matrix(caller: str, name: str, matrix: object) -> None:
    if is_quantized(matrix) and not isinstance(matrix, QuantizedWeight):
        raise InvalidType(
            f"{caller}: {name} is one of Transformer Engine's quantized tensors. Give the list of "
            "[N, K] tensors to compat.quantize once, and pass its result."
        )
    check_rank(caller, name, matrix, 2, "[K, N]")


def require_frozen(weight: QuantizedWeight) -> None:
    if weight.requires_grad and torch.is_grad_enabled():
        raise Unsupported(
            "A quantized weight gets no gradient. Call its requires_grad_(False); or to train in "
            "low precision, give grouped_mm the values and a `recipe`."
        )


def as_offsets(caller: str, offs: Integers | None, counts: Integers | None) -> Tensor:
    """Each group's end row. It stays on the device that it came on, and a list's is the CPU."""
    if (offs is None) == (counts is None):
        raise InvalidType(
            f"{caller}: give exactly one of `offs`, each group's end row, and `counts`, each "
            f"group's number of rows. It got {'neither' if offs is None else 'both'}."
        )
    name, given = ("offs", offs) if counts is None else ("counts", counts)
    tensor = given if isinstance(given, Tensor) else _from_list(caller, name, given)
    if tensor.ndim != 1:
        raise InvalidValue(f"{caller}: {name} must have shape [E], not {list(tensor.shape)}.")
    if tensor.dtype not in INDEX_DTYPES:
        raise InvalidType(f"{caller}: {name} is {tensor.dtype}. Cast it to torch.int32 or int64.")
    return tensor if counts is None else tensor.cumsum(0, dtype=tensor.dtype)


def _from_list(caller: str, name: str, values: Any) -> Tensor:
    if not isinstance(values, (list, tuple)):
        raise InvalidType(
            f"{caller}: {name} must be a tensor or a list of ints, not {type(values).__name__}."
        )
    for value in values:
        if not isinstance(value, int):
            raise InvalidType(f"{caller}: {name} must hold ints, not {type(value).__name__}.")
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def check_offsets(caller: str, offs: Tensor, groups: int, x: Tensor) -> None:
    """Their number and device. `groups.py` checks their values, where that costs no sync."""
    if offs.shape[0] != groups:
        raise InvalidValue(
            f"{caller}: counts or offs has {offs.shape[0]} entries, and the weights have {groups} "
            "groups. Give each group's size or end, with no leading zero."
        )
    if offs.device != x.device and offs.device.type != "cpu":
        raise InvalidValue(
            f"{caller}: counts or offs is on {offs.device} and x on {x.device}. "
            "Move it to x's device or to the CPU."
        )
