"""Writes into a weight, quantized or not, with all that TE derives from it; and puts it back."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from compat._quant import fnuz
from compat._quant.formats import Format
from compat._quant.reference import cast
from compat._quant.tensor import Layout, Quantized, matrix_shape
from compat._registry.precision import needs_power_of_two_scales
from compat._te.objects import SLOTS_PER_PRODUCT, forget_cached_weights, is_te
from compat._te.tensors import SWIZZLED, as_quantized, dequantize, is_quantized, members_of
from compat._utils.distributed import copy_into, is_sharded, local_part, share_of
from compat._utils.lazy import Lazy
from compat._utils.modules import is_packed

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


Source = Lazy | Quantized
REQUANTIZED = "quantized again, since TE needs scales that are powers of two here"
_MANTISSA = 2**23 - 1  # of an FP32


def fitted(source: Source, target: Tensor) -> Source:
    """In the target's flavour of FP8, if that is all that keeps its codes from being copied."""
    own = as_quantized(local_part(target))
    if own and isinstance(source, Quantized):
        converted = fnuz.in_variant(source, own.format.is_fnuz)
        return converted if converted.format == own.format else source
    return source


def conversion(source: Source, target: Tensor) -> str | None:
    """What writing it changes about the tensor's form, in words."""
    own = as_quantized(local_part(target))
    before = source.format if isinstance(source, Quantized) else source.dtype
    after = own.format if own else type(target).__name__ if is_quantized(target) else target.dtype
    if before != after:
        return f"{before} to {after}".replace("torch.", "")
    return REQUANTIZED if needs_new_scales(source, target) else None


def needs_new_scales(source: Source, target: Tensor) -> bool:
    """Whether the source has block scales with a mantissa, which this TE tensor cannot take.

    From sm_100 TE's GEMM keeps only their exponents. A shard is quantized on its own on any GPU.
    """
    if not (isinstance(source, Quantized) and source.format.scheme in ("block_1d", "block_2d")):
        return False
    if is_packed(target) or not is_quantized(target):
        return False
    if not (is_sharded(target) or needs_power_of_two_scales(target.device)):
        return False
    scales = (layout.scales.read() for layout in (source.rowwise, source.columnwise) if layout)
    return any(bool((grid.view(torch.int32) & _MANTISSA).any()) for grid in scales)


def values_off_gpu(weight: Tensor) -> Tensor:
    """The GPU may have no room for the values of all quantised experts."""
    return dequantize(weight).to("meta" if weight.is_meta else "cpu")


def scale_of(source: Source | None) -> float | None:
    """The one scale of a per-tensor FP8 tensor."""
    if isinstance(source, Quantized) and source.format.scheme == "per_tensor":
        return float(source.layout.scales.read())
    return None


def recovered(values: Tensor, format: Format, scale: float | None) -> Quantized | None:
    """The per-tensor codes from which these values were made with that scale, if they were."""
    for each in (scale, 2 * scale) if scale else ():  # doubled, if it was an OCP tensor's
        tensor = _per_tensor(values, format, values.new_tensor(each, dtype=torch.float32))
        if torch.equal(tensor.read(), values):
            return tensor
    return None


@torch.no_grad()
def write(target: Any, source: Source, scale: float | None = None) -> None:
    """`scale` is tried first, if plain values are to become a per-tensor FP8 tensor."""
    if (members := members_of(target)) is not None:
        for member, values in zip(members, source.read(), strict=True):
            write(member, Lazy.of(values))
    elif is_packed(target):
        target._write(source)
    elif not is_quantized(target):
        with torch.inference_mode() if target.is_inference() else nullcontext():
            copy_into(target, source.read())
    elif is_sharded(target):
        share = Lazy.of(share_of(target, source.read()))
        write(local_part(target), share, scale_of(source) or scale)
    else:
        _write_quantized(target, source, scale)
        refresh_initial_values(target, source.read)


def _write_quantized(target: Any, source: Source, scale: float | None) -> None:
    if not target.numel():
        return
    if as_quantized(target) is None:
        target.quantize_(source.read().to(target.device, target.dtype))
        return
    if vars(target).get(f"_{SWIZZLED}"):  # TE swizzles scales again when a product needs it
        vars(target)[f"_{SWIZZLED}"] = False
        for scales in (target._rowwise_scale_inv, target._columnwise_scale_inv):
            if scales is not None:
                scales.zero_()  # the padding must be zero
    own = as_quantized(target)
    assert own
    layouts = _layouts(None if needs_new_scales(source, target) else source, own.format)
    needed = {way: layout for way in layouts if (layout := getattr(own, way))}
    if not all(_fits(layouts[way], layout) for way, layout in needed.items()):
        anew = _layouts(_quantized(source.read(), target, own, scale), own.format)
        layouts = {w: layouts[w] if _fits(layouts[w], needed[w]) else anew[w] for w in needed}
    for way, layout in needed.items():
        for view, part in zip(layout, layouts[way] or (), strict=True):
            if view and part:
                view.read().copy_(part.read())


def _fits(layout: Layout | None, own: Layout) -> bool:
    return bool(layout) and all(
        (theirs and theirs.shape) == (ours and ours.shape)
        for theirs, ours in zip(layout or (), own, strict=True)
    )


def _layouts(source: Source | None, format: Format) -> dict[str, Layout | None]:
    if not (isinstance(source, Quantized) and source.format == format):
        return {"rowwise": None, "columnwise": None}
    if not source.is_transposable:
        return {"rowwise": source.rowwise, "columnwise": source.columnwise}
    qdata, scales, _ = source.essential().layout
    rowwise = Layout(replace(qdata, read=cache(qdata.read)), scales)  # read once for both
    return {"rowwise": rowwise, "columnwise": rowwise.transposed()}


def _quantized(
    values: Tensor, target: Any, own: Quantized, scale: float | None
) -> Quantized | None:
    if own.format.scheme != "per_tensor":
        values = values.to(target.device, target.dtype)
        return as_quantized(quantized_like(target, values, bool(own.columnwise)))
    # Not by TE's quantizer: a delayed scale, fitted to other values, could clip these.
    if exact := recovered(values, own.format, scale):
        return exact
    amax = values.abs().nan_to_num_(0, 0).max().float()
    fitting = amax / own.format.scaled_max
    return _per_tensor(values, own.format, torch.where(fitting > 0, fitting, 1))


def _per_tensor(values: Tensor, format: Format, scale: Tensor) -> Quantized:
    qdata, shape = (
        cast(values.float() / scale, format.element).view(torch.uint8),
        tuple(values.shape),
    )
    layout = Layout(Lazy.of(qdata.reshape(matrix_shape(shape))), Lazy.of(scale.view(1, 1)))
    return Quantized(shape, values.dtype, format, layout)
