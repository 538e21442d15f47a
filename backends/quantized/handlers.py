"""The operators by which a `QuantizedWeight` is viewed, moved and copied."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compat._quant.packed import variant_for
from compat._te.tensors import as_quantized, dequantize
from compat._utils.errors import InvalidValue
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight

if TYPE_CHECKING:
    from compat._backends.quantized.weight import QuantizedWeight

Handler = Callable[..., Any]  # returns NotImplemented for arguments that it refuses
# By the operator's name, since some exist only once torch.distributed has been imported.
HANDLERS: dict[str, Handler] = {}


def implements(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@implements("aten::detach", "aten::alias")
def _alias(weight: "QuantizedWeight") -> Tensor:
    return weight._map_parts(Tensor.detach)


@implements("aten::clone")
def _clone(weight: "QuantizedWeight", **_: Any) -> Tensor:
    return weight._map_parts(Tensor.clone)


@implements("aten::empty_like")
def _empty_like(
    weight: "QuantizedWeight", *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    return weight._zeros(len(weight), dtype or weight.dtype, device or weight.device)


@implements("aten::_to_copy")
def _to(weight: "QuantizedWeight", *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """Another dtype changes only what `dequantize` returns."""
    if dtype is not None and not (dtype.is_floating_point and dtype.itemsize > 1):
        return NotImplemented
    moved = weight._map_parts(lambda part: part.to(device or weight.device, copy=True), dtype)
    if moved.is_cuda and moved._format != variant_for(moved._format, moved.device):
        return torch.empty_like(moved).copy_(moved)  # in this GPU's FP8
    return moved


@implements("aten::transpose.int")
def _transpose(weight: "QuantizedWeight", first: int, second: int) -> Any:
    if {first % 3, second % 3} != {1, 2}:
        return NotImplemented
    return weight._map_parts(Tensor.detach)._transposed()


@implements("aten::permute")
def _permute(weight: "QuantizedWeight", order: list[int]) -> Any:
    return _transpose(weight, 1, 2) if [dim % 3 for dim in order] == [0, 2, 1] else NotImplemented


@implements("aten::slice.Tensor")
def _slice(
    weight: "QuantizedWeight", dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if (dim % 3, step) != (0, 1):
        return NotImplemented
    return weight._map_parts(lambda part: part[start:end])


@implements("aten::copy_")
def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not is_quantized_weight(target):
        return target.copy_(dequantize(source, dtype=target.dtype))
    if source.shape != target.shape:
        raise InvalidValue(
            f"A quantized weight of {list(target.shape)} cannot take a tensor of "
            f"{list(source.shape)}. Give it one of its own shape."
        )
    if is_quantized_weight(source) and target._is_packed_like(source):
        with torch.inference_mode(target._qdata.is_inference()):
            for part, other in zip(target._packed.tensors, source._packed.tensors, strict=True):
                part.copy_(other)
    elif not target.is_meta:
        target._write(as_quantized(source) or Lazy.of(source))
    return target
