"""Writes a checkpoint's tensor into a model's, in place and in every layout that TE keeps."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint import flavours
from compat._checkpoint.lazy import Lazy
from compat._checkpoint.quantized import FP8_DTYPES, Encoding, Layout, Quantized, matrix_shape
from compat._checkpoint.te_layouts import SWIZZLED
from compat._checkpoint.te_tensors import as_quantized, dequantize, is_quantized, members_of
from compat._modules import is_packed
from compat._registry.formats import needs_power_of_two_scales
from compat._registry.te_weights import quantized_like, refresh_initial_values
from compat._sharding import copy_into, is_sharded, local_part, share_of

Source = Lazy | Quantized
REQUANTIZED = "quantized again, since TE needs scales that are powers of two here"
_MANTISSA = 2**23 - 1  # of an FP32


def fitted(source: Source, target: Tensor) -> Source:
    """In the target's flavour of FP8, if that is all that keeps its codes from being copied."""
    own = as_quantized(local_part(target))
    if own and isinstance(source, Quantized):
        converted = flavours.in_flavour(source, flavours.is_fnuz(own))
        return converted if converted.encoding == own.encoding else source
    return source


def conversion(source: Source, target: Tensor) -> str | None:
    """What writing it changes about the tensor's form, in words."""
    own = as_quantized(local_part(target))
    before = source.encoding if isinstance(source, Quantized) else source.dtype
    after = own.encoding if own else type(target).__name__ if is_quantized(target) else target.dtype
    if before != after:
        return f"{before} to {after}".replace("torch.", "")
    return REQUANTIZED if needs_new_scales(source, target) else None


def needs_new_scales(source: Source, target: Tensor) -> bool:
    """Whether the source has block scales with a mantissa, which this TE tensor cannot take.

    From sm_100 TE's GEMM keeps only their exponents. A shard is quantized on its own on any GPU.
    """
    if not (isinstance(source, Quantized) and source.encoding.scheme in ("block_1d", "block_2d")):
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
    if isinstance(source, Quantized) and source.encoding.scheme == "per_tensor":
        return float(source.layout.scales.read())
    return None


def recovered(values: Tensor, encoding: Encoding, scale: float | None) -> Quantized | None:
    """The per-tensor codes from which these values were made with that scale, if they were."""
    for each in (scale, 2 * scale) if scale else ():  # doubled, if it was an OCP tensor's
        tensor = _per_tensor(values, encoding, values.new_tensor(each, dtype=torch.float32))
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
    layouts = _layouts(None if needs_new_scales(source, target) else source, own.encoding)
    needed = {way: layout for way in layouts if (layout := getattr(own, way))}
    if not all(_fits(layouts[way], layout) for way, layout in needed.items()):
        anew = _layouts(_quantized(source.read(), target, own, scale), own.encoding)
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


def _layouts(source: Source | None, encoding: Encoding) -> dict[str, Layout | None]:
    if not (isinstance(source, Quantized) and source.encoding == encoding):
        return {"rowwise": None, "columnwise": None}
    if not source.is_transposable:
        return {"rowwise": source.rowwise, "columnwise": source.columnwise}
    codes, scales, _ = source.essential().layout
    rowwise = Layout(replace(codes, read=cache(codes.read)), scales)  # read once for both
    return {"rowwise": rowwise, "columnwise": rowwise.transposed()}


def _quantized(
    values: Tensor, target: Any, own: Quantized, scale: float | None
) -> Quantized | None:
    if own.encoding.scheme != "per_tensor":
        values = values.to(target.device, target.dtype)
        return as_quantized(quantized_like(target, values, bool(own.columnwise)))
    # Not by TE's quantizer: a delayed scale, fitted to other values, could clip these.
    if exact := recovered(values, own.encoding, scale):
        return exact
    amax = values.abs().nan_to_num_(0, 0).max().float()
    fitting = amax / torch.finfo(FP8_DTYPES[own.encoding.element]).max
    return _per_tensor(values, own.encoding, torch.where(fitting > 0, fitting, 1))


def _per_tensor(values: Tensor, encoding: Encoding, scale: Tensor) -> Quantized:
    dtype, shape = FP8_DTYPES[encoding.element], tuple(values.shape)
    limit = torch.finfo(dtype).max
    codes = (values.float() / scale).clamp_(-limit, limit).to(dtype).view(torch.uint8)
    layout = Layout(Lazy.of(codes.reshape(matrix_shape(shape))), Lazy.of(scale.view(1, 1)))
    return Quantized(shape, values.dtype, encoding, layout)
