"""`quantize`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compat._backends.quantized.packed import MULTIPLES, Packed
from compat._backends.quantized.weight import QuantizedWeight
from compat._checkpoint.te_tensors import as_quantized, dequantize, is_quantized
from compat._errors import InvalidType, InvalidValue, Unsupported, did_you_mean
from compat._sharding import is_sharded

_EXPECTED = "a tensor of [E, K, N], or a list with TE's quantised [N, K] tensor of each expert"


@torch.no_grad()
def quantize(weight: Tensor | Sequence[Tensor], format: str) -> QuantizedWeight:
    """Frozen `[E,K,N]` weights for `grouped_mm` in "fp8", "mxfp8" or "nvfp4", blocked along K.

    It also takes a list of TE's quantised `[N,K]` tensors. Those in that format keep their codes.
    """
    require_format(format)
    if isinstance(weight, list | tuple):
        return _from_members(list(weight), format)
    source = _checked(weight, 3)
    groups, k, n = source.shape
    result = QuantizedWeight(Packed.zeros(format, groups, n, k, source.device), source.dtype, False)
    if not isinstance(source, QuantizedWeight):
        result._packed.round_from(dequantize(source).mT)
        return result
    for expert in range(groups):
        result[expert : expert + 1].copy_(source[expert : expert + 1])
    return result


def require_format(format: object) -> None:
    if not (isinstance(format, str) and format in MULTIPLES):
        raise InvalidValue(
            f"Experts are quantised to {', '.join(map(repr, MULTIPLES))}; got {format!r}."
            f"{did_you_mean(str(format), MULTIPLES)}"
        )


def _from_members(members: list[Any], format: str) -> QuantizedWeight:
    if not (members and all(map(is_quantized, members))):
        raise InvalidType(f"quantize takes {_EXPECTED}. Stack plain matrices into one tensor.")
    if len(shapes := {Tensor.size(_checked(each, 2)) for each in members}) != 1:
        raise InvalidValue(
            f"quantize takes experts of one shape, and got {sorted(map(list, shapes))}. "
            "Pad them to one, or quantise each shape on its own."
        )
    first, (n, k) = members[0], shapes.pop()
    packed = Packed.zeros(format, len(members), n, k, first.device)
    for expert, member in enumerate(members):
        own, source = packed.experts(slice(expert, expert + 1)), as_quantized(member)
        if not (source and own.copy_codes(source)):
            own.round_from(dequantize(member)[None])
    return QuantizedWeight(packed, first.dtype, False)


def _checked(tensor: object, rank: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InvalidType(f"quantize takes {_EXPECTED}; got a {type(tensor).__name__}.")
    if tensor.ndim != rank:
        raise InvalidValue(f"quantize takes {_EXPECTED}; got a tensor of {list(tensor.shape)}.")
    if not is_quantized(tensor) and not (tensor.is_floating_point() and tensor.itemsize > 1):
        raise InvalidType(
            f"quantize got {tensor.dtype}. Give it the values, as floats of 16 bits or more."
        )
    if is_sharded(tensor):
        raise Unsupported("quantize got a sharded tensor. Quantise it before it is sharded.")
    return tensor
