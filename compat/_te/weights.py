"""Writes values into a weight, quantized or not, and updates all that TE derives from it.

`load_into` serves checkpoints: it keeps the source's qdata wherever it can. `write_weight` serves
merges: it quantizes as the layer would, and `KeptWeight` undoes it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._quant import fnuz
from compat._quant.formats import Format
from compat._quant.reference import cast
from compat._quant.stacks import Stack
from compat._quant.tensor import Layout, Quantized, matrix_shape
from compat._registry.precision import needs_power_of_two_scales
from compat._te.fp8_state import weight_scaling, widen_delayed_scale
from compat._te.objects import forget_cached_weights, is_te
from compat._te.tensors import SWIZZLED, as_quantized, dequantize, is_quantized, members_of
from compat._utils.distributed import (
    copy_into,
    is_sharded,
    is_sharded_by_rows,
    local_rows,
    local_shard,
    shard_of,
    sharded_like,
)
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight

Source = Lazy | Quantized
REQUANTIZED = "quantized again, since TE needs scales that are powers of two here"
_COLUMNWISE_FIELDS = ("_transpose", "_columnwise_data")
_INITIAL_VALUES = "_high_precision_init_val"  # from which optimizers make their master weights
_MANTISSA = 2**23 - 1  # of an FP32


@torch.no_grad()
def load_into(target: Any, source: Source, scale: float | None = None) -> None:
    """Write `source` in place. `scale` is tried first if plain values become per-tensor FP8."""
    if (members := members_of(target)) is not None:
        for member, values in zip(members, source.read(), strict=True):
            load_into(member, Lazy.of(values))
    elif is_quantized_weight(local_shard(target)):
        _load_experts(local_shard(target), share_of(source, target))
    elif not is_quantized(target):
        with torch.inference_mode() if target.is_inference() else nullcontext():
            if (share := share_of(source, target)) is source:
                copy_into(target, source.read())
            else:
                target.copy_(sharded_like(target, share.read()))
    elif is_sharded(target):
        share = Lazy.of(shard_of(target, source.read()))
        load_into(local_shard(target), share, scale_of(source) or scale)
    else:
        _load_quantized(target, source, scale)
        _refresh_initial_values(target, source.read)


def share_of(source: Source, target: Tensor) -> Source:
    """This rank's rows or experts, if the target is sharded by those and they can be read apart."""
    if not (is_sharded(target) and target.ndim and is_sharded_by_rows(target)):
        return source
    if not (isinstance(source, Stack) or is_quantized_weight(local_shard(target))):
        is_plain = isinstance(source, Lazy) and not is_quantized(target)
        return source.rows(local_rows(target)) if is_plain else source  # type: ignore[union-attr]
    stack, own = Stack.of(source), range(len(target))[local_rows(target)]
    return replace(
        stack,
        shape=(len(own), *stack.shape[1:]),
        read=partial(stack.values, own),
        experts=lambda which: stack.experts(own[which.start : which.stop]),
    )


def write_weight(layer: Any, name: str, values: Tensor, requantize: bool) -> None:
    """Set a layer's weight. A quantized one becomes a plain parameter, unless `requantize`."""
    weight = getattr(layer, name)
    widen_delayed_scale(layer, name, values)
    if not _is_te_quantized(weight):
        weight.copy_(values)
    elif requantize:
        # Without AMD's transpose cache an empty buffer means no transpose, and TE asserts on one.
        buffers = map(vars(weight).get, _COLUMNWISE_FIELDS)
        columnwise = any(buffer is not None and buffer.numel() for buffer in buffers)
        weight.data = quantized_like(weight, values, columnwise)  # keeps the parameter's identity
        _refresh_initial_values(weight, lambda: values)
    else:
        plain = nn.Parameter(values, weight.requires_grad)
        # Keep what frameworks put on a parameter, such as how it is split between ranks.
        public = {k: v for k, v in vars(weight).items() if not (k.startswith("_") or callable(v))}
        vars(plain).update(public)
        _set_parameter(layer, name, plain)
    forget_cached_weights(layer)


class KeptWeight:
    """A copy on the CPU of a weight and its delayed scale, to restore bit for bit."""

    def __init__(self, layer: Any, name: str) -> None:
        self._name, self._weight = name, getattr(layer, name)
        self._scaling = [view.to("cpu", copy=True) for view in weight_scaling(layer, name)]
        is_plain = not _is_te_quantized(self._weight)
        self._values = self._weight.detach().to("cpu", copy=True) if is_plain else None
        attributes = {} if is_plain else vars(self._weight)
        self._fields = {k: v for k, v in attributes.items() if k.startswith("_")}  # TE's own
        self._devices = {k: v.device for k, v in self._fields.items() if isinstance(v, Tensor)}
        for field in self._devices:
            self._fields[field] = self._fields[field].to("cpu", copy=True)

    def release(self, layer: Any) -> None:
        """Free the GPU memory of a quantized weight that has been replaced."""
        if self._values is None and getattr(layer, self._name) is not self._weight:
            vars(self._weight).update(self._fields)

    def restore(self, layer: Any) -> None:
        if self._values is None:
            moved = {name: self._fields[name].to(device) for name, device in self._devices.items()}
            vars(self._weight).update(self._fields | moved)
            _set_parameter(layer, self._name, self._weight)
        else:
            getattr(layer, self._name).copy_(self._values)
        with torch.inference_mode():
            scaling = weight_scaling(layer, self._name)
            for now, before in zip(scaling, self._scaling, strict=False):
                now.copy_(before)
        forget_cached_weights(layer)


def high_precision(tensor: Tensor) -> Tensor:
    """Dequantize a TE tensor. Unlike `dequantize`, this is cheap enough for a forward pass."""
    is_te_quantized = type(tensor) is not Tensor and _is_te_quantized(tensor)
    return tensor.dequantize() if is_te_quantized else tensor


def values_of(weight: Any, dtype: torch.dtype) -> Tensor:
    """A plain copy of the weight, in `dtype`."""
    values: Tensor = weight.dequantize(dtype=dtype) if _is_te_quantized(weight) else weight
    return values.to(dtype, copy=True)


def dequantize_to_cpu(weight: Tensor) -> Tensor:
    """Dequantize to the CPU, since the GPU may have no room for all experts' values."""
    return dequantize(weight).to("meta" if weight.is_meta else "cpu")


def in_target_variant(source: Source, target: Tensor) -> Source:
    """Convert to the target's FP8 variant, if the qdata can then be copied as it is."""
    current = as_quantized(local := local_shard(target))
    if current and isinstance(source, Quantized):
        if is_quantized_weight(local) and not current.format.is_fnuz and fnuz.fits_ocp(source):
            return source  # it takes these with no rounding
        converted = fnuz.in_variant(source, current.format.is_fnuz)
        return converted if converted.format == current.format else source
    return source


def describe_conversion(source: Source, target: Tensor) -> str | None:
    """How loading changes the dtype or format, in words. None if it does not."""
    current = as_quantized(local_shard(target))
    before = source.format if isinstance(source, Quantized) else source.dtype
    if isinstance(source, Stack):
        before = source.stored_format or before
    fallback = type(target).__name__ if is_quantized(target) else target.dtype
    after = current.format if current else fallback
    if before != after:
        return f"{before} to {after}".replace("torch.", "")
    return REQUANTIZED if needs_new_scales(source, target) else None


def needs_new_scales(source: Source, target: Tensor) -> bool:
    """Whether the source has block scales with a mantissa, which this TE tensor cannot take.

    From sm_100 TE's GEMM keeps only their exponents. A shard is quantized on its own on any GPU.
    """
    if not (isinstance(source, Quantized) and source.format.scheme in ("block_1d", "block_2d")):
        return False
    if is_quantized_weight(local_shard(target)) or not is_quantized(target):
        return False
    if not (is_sharded(target) or needs_power_of_two_scales(target.device)):
        return False
    scales = (layout.scales.read() for layout in (source.rowwise, source.columnwise) if layout)
    return any(bool((grid.view(torch.int32) & _MANTISSA).any()) for grid in scales)


def scale_of(source: Source | None) -> float | None:
    """The one scale of a per-tensor FP8 tensor."""
    if isinstance(source, Quantized) and source.format.scheme == "per_tensor":
        return float(source.layout.scales.read())
    return None


def recover_qdata(values: Tensor, format: Format, scale: float | None) -> Quantized | None:
    """The per-tensor FP8 tensor that dequantizes to exactly `values` with `scale`, if any."""
    for candidate in (scale, 2 * scale) if scale else ():  # doubled, if it was an OCP tensor's
        tensor = _per_tensor(values, format, values.new_tensor(candidate, dtype=torch.float32))
        if torch.equal(tensor.read(), values):
            return tensor
    return None


def quantized_like(weight: Any, values: Tensor, columnwise: bool) -> Any:
    quantizer = weight._get_quantizer().copy()
    quantizer.set_usage(rowwise=True, columnwise=columnwise)
    quantizer.internal = False
    return quantizer.quantize(values)


def update_fp8_flag(layer: Any) -> None:
    vars(layer)["primary_weights_in_fp8"] = any(map(_is_te_quantized, layer._parameters.values()))


def _load_experts(weight: Any, source: Source) -> None:
    """One expert at a time, so that a layer's values are never in memory."""
    if not isinstance(source, Stack):
        weight._write(source)
    elif source.is_quantized:
        with torch.inference_mode(weight.is_inference()):
            source.fill(weight._packed, weight._k_last)
    else:
        for index, matrices in enumerate(source.experts(range(len(weight)))):
            weight[index : index + 1].copy_(torch.cat([matrix.read() for matrix in matrices])[None])


def _is_te_quantized(weight: Tensor) -> bool:
    return is_te(weight, "QuantizedTensor")


def _load_quantized(target: Any, source: Source, scale: float | None) -> None:
    if not target.numel():
        return
    if as_quantized(target) is None:
        target.quantize_(source.read().to(target.device, target.dtype))
        return
    if vars(target).get(f"_{SWIZZLED}"):  # TE swizzles scales again when a GEMM needs it
        vars(target)[f"_{SWIZZLED}"] = False
        for scales in (target._rowwise_scale_inv, target._columnwise_scale_inv):
            if scales is not None:
                scales.zero_()  # the padding must be zero
    current = as_quantized(target)
    assert current
    layouts = _layouts(None if needs_new_scales(source, target) else source, current.format)
    needed = {usage: layout for usage in layouts if (layout := getattr(current, usage))}
    if not all(_fits(layouts[usage], layout) for usage, layout in needed.items()):
        fresh = _layouts(_requantize(source.read(), target, current, scale), current.format)
        layouts |= {u: fresh[u] for u, layout in needed.items() if not _fits(layouts[u], layout)}
    for usage, layout in needed.items():
        for view, part in zip(layout, layouts[usage] or (), strict=True):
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
    layout = source.essential().layout
    qdata = replace(layout.qdata, read=cache(layout.qdata.read))  # read once for both usages
    rowwise = Layout(qdata, layout.scales)
    return {"rowwise": rowwise, "columnwise": rowwise.transposed()}


def _requantize(
    values: Tensor, target: Any, current: Quantized, scale: float | None
) -> Quantized | None:
    if current.format.scheme != "per_tensor":
        values = values.to(target.device, target.dtype)
        return as_quantized(quantized_like(target, values, bool(current.columnwise)))
    # Not by TE's quantizer: a delayed scale, fitted to other values, could clip these.
    if exact := recover_qdata(values, current.format, scale):
        return exact
    amax = values.abs().nan_to_num_(0, 0).max().float()
    fitting = amax / current.format.scaled_max
    return _per_tensor(values, current.format, torch.where(fitting > 0, fitting, 1))


def _per_tensor(values: Tensor, format: Format, scale: Tensor) -> Quantized:
    qdata = cast(values.float() / scale, format.element).view(torch.uint8)
    shape = tuple(values.shape)
    layout = Layout(Lazy.of(qdata.reshape(matrix_shape(shape))), Lazy.of(scale.view(1, 1)))
    return Quantized(shape, values.dtype, format, layout)


def _refresh_initial_values(weight: Tensor, values: Callable[[], Tensor]) -> None:
    if _INITIAL_VALUES in vars(weight):
        vars(weight)[_INITIAL_VALUES] = values().to("cpu", weight.dtype, copy=True)


def _set_parameter(layer: Any, name: str, parameter: Tensor) -> None:
    layer._parameters[name] = parameter
    update_fp8_flag(layer)
