"""Rewrites a weight, quantised or not, with all that TE derives from it; and puts it back."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compat._registry.te_objects import SLOTS_PER_PRODUCT, forget_cached_weights, is_te

_COLUMNWISE_FIELDS = ("_transpose", "_columnwise_data")
_INITIAL_VALUES = "_high_precision_init_val"  # from which optimisers make their master weights


def _is_te_quantized(weight: Tensor) -> bool:
    return is_te(weight, "QuantizedTensor")


def high_precision(tensor: Tensor) -> Tensor:
    return (
        tensor.dequantize() if type(tensor) is not Tensor and _is_te_quantized(tensor) else tensor
    )


def values_of(weight: Any, dtype: torch.dtype) -> Tensor:
    """A plain copy."""
    values: Tensor = weight.dequantize(dtype=dtype) if _is_te_quantized(weight) else weight
    return values.to(dtype, copy=True)


def write_weight(layer: Any, name: str, values: Tensor, requantize: bool) -> None:
    """A quantised weight gives way to a plain parameter, unless it is to be quantised again."""
    weight = getattr(layer, name)
    widen_delayed_scale(layer, name, values)
    if not _is_te_quantized(weight):
        weight.copy_(values)
    elif requantize:
        # Without AMD's transpose cache, an empty tensor may stand for none, and TE asserts on more.
        columns = map(vars(weight).get, _COLUMNWISE_FIELDS)
        has_columns = any(each is not None and each.numel() for each in columns)
        # All layouts anew, in the same parameter.
        weight.data = quantized_like(weight, values, has_columns)
        refresh_initial_values(weight, lambda: values)
    else:
        plain = nn.Parameter(values, weight.requires_grad)
        vars(plain).update(_marks(weight))
        _set_parameter(layer, name, plain)
    forget_cached_weights(layer)


def quantized_like(weight: Any, values: Tensor, columnwise: bool) -> Any:
    quantizer = weight._get_quantizer().copy()
    quantizer.set_usage(rowwise=True, columnwise=columnwise)
    quantizer.internal = False
    return quantizer.quantize(values)


def refresh_initial_values(weight: Tensor, values: Callable[[], Tensor]) -> None:
    if _INITIAL_VALUES in vars(weight):
        vars(weight)[_INITIAL_VALUES] = values().to("cpu", weight.dtype, copy=True)


def product_weights(layer: Any) -> dict[str, Tensor]:
    """The parameters that TE quantises, and not those of its norms or its biases."""
    split = getattr(layer, "weight_names", ())
    named = layer.named_parameters(recurse=False)
    return {k: v for k, v in named if k in split or re.fullmatch(r"(fc\d_)?weight\d*", k)}


class KeptWeight:
    """A weight's bytes, on the CPU."""

    def __init__(self, layer: Any, name: str) -> None:
        self._name, self._weight = name, getattr(layer, name)
        self._scaling = [each.to("cpu", copy=True) for each in _delayed_scaling(layer, name)]
        is_plain = not _is_te_quantized(self._weight)
        self._values = self._weight.detach().to("cpu", copy=True) if is_plain else None
        self._fields = {} if is_plain else _fields(self._weight)
        self._devices = {k: v.device for k, v in self._fields.items() if isinstance(v, Tensor)}
        for field in self._devices:
            self._fields[field] = self._fields[field].to("cpu", copy=True)

    def release(self, layer: Any) -> None:
        """Free the GPU memory of a quantised weight that has been replaced."""
        if self._values is None and getattr(layer, self._name) is not self._weight:
            vars(self._weight).update(self._fields)

    def restore(self, layer: Any) -> None:
        if self._values is None:
            moved = {field: self._fields[field].to(to) for field, to in self._devices.items()}
            vars(self._weight).update(self._fields | moved)
            _set_parameter(layer, self._name, self._weight)
        else:
            getattr(layer, self._name).copy_(self._values)
        with torch.inference_mode():
            scaling = _delayed_scaling(layer, self._name)
            for now, before in zip(scaling, self._scaling, strict=False):
                now.copy_(before)
        forget_cached_weights(layer)


def _fields(weight: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(weight).items() if name.startswith("_")}


def _marks(weight: Tensor) -> dict[str, Any]:
    """What frameworks put on a parameter, such as how it is split between ranks."""
    return {k: v for k, v in vars(weight).items() if not k.startswith("_") and not callable(v)}


def _set_parameter(layer: Any, name: str, parameter: Tensor) -> None:
    layer._parameters[name] = parameter
    note_kind_of_weights(layer)


def note_kind_of_weights(layer: Any) -> None:
    vars(layer)["primary_weights_in_fp8"] = any(map(_is_te_quantized, layer._parameters.values()))


def _delayed_scaling(layer: Any, name: str) -> list[Tensor]:
    """Views of the weight's scale and its latest amax, if the layer keeps them."""
    state: Any = getattr(layer, "fp8_meta", {}).get("scaling_fwd")
    if not hasattr(state, "amax_history"):
        return []
    of_expert = re.fullmatch(r"weight(\d+)", name)
    product = int(of_expert[1]) if of_expert else int(name == "fc2_weight")
    slot = SLOTS_PER_PRODUCT["scaling_fwd"] * product + 1
    return [state.scale[slot], state.amax_history[0, slot]]


@torch.inference_mode()  # under which TE may have made its state
def widen_delayed_scale(layer: Any, name: str, values: Tensor) -> None:
    """The scale was fitted to the old values, and would clip larger ones."""
    if scaling := _delayed_scaling(layer, name):
        (scale, latest), recipe = scaling, layer.fp8_meta["recipe"]
        amax = values.abs().max().float()
        scale.clamp_(max=recipe.fp8_format.value.max_fwd / 2**recipe.margin / amax)
        latest.clamp_(min=amax)
