"""Converts quantized experts to TE's tensors, with scales laid out for the installed build."""

import warnings
from typing import Any

import torch
from torch import Tensor

from compat._quant import scale_layouts
from compat._quant.formats import ELEMENTS, FORMATS
from compat._quant.packed import Packed, uses_fnuz
from compat._quant.reference import NAN_SCALES, to_amax
from compat._registry.precision import needs_power_of_two_scales
from compat._te.recipes import rowwise_quantizer
from compat._te.tensors import SWIZZLED
from compat._utils.errors import Unsupported

_SWIZZLED = f"_{SWIZZLED}"
_FNUZ_NAN = 0x80


def to_te(packed: Packed, dtype: torch.dtype, swizzles: bool = False) -> list[Tensor]:
    """One TE tensor an expert. TE has no per-row FP8, so each 1 x 128 block gets its row's scale.

    With `swizzles`, the scales are pre-swizzled for the GEMM, on releases that have a flag for it.
    """
    format, (groups, n, _), k = packed.format, packed.qdata.shape, packed.k
    if not format.te_quantizer:
        raise Unsupported(f"to_te() does not make {format.name}. Leave the weight to grouped_mm.")
    if not packed.qdata.is_cuda:
        raise Unsupported("TE's quantized tensors are made on a GPU. Move the weight to one.")
    if n % (multiple := format.te_multiple) or k % multiple:
        raise Unsupported(
            f"TE holds {format.name} in multiples of {multiple}, and these experts are {n} x {k}. "
            "Pad them before quantizing, or leave them to grouped_mm, which takes any size."
        )
    if packed.global_scale is not None:
        packed = _with_one_amax(packed, packed.global_scale)
    if not format.has_fnuz_variant and uses_fnuz(packed.qdata.device):
        packed = _for_fnuz(packed)
    device = packed.qdata.device
    exponents_only = format.has_fnuz_variant and needs_power_of_two_scales(device)
    if exponents_only:
        packed = _with_power_of_two_scales(packed)
    quantizer = rowwise_quantizer(format, exponents_only)
    tensors: list[Any] = [
        quantizer.make_empty((n, k), dtype=dtype, device=device) for _ in range(groups)
    ]
    if not tensors:
        return tensors
    # Builds differ in their padding, even on one GPU, so TE's own buffer says what it is.
    shape = tensors[0]._rowwise_scale_inv.shape
    swizzles = swizzles and not format.has_fnuz_variant and _SWIZZLED in vars(tensors[0])
    scales = _te_scales(packed, shape, swizzles)
    for expert, tensor in enumerate(tensors):
        qdata = packed.qdata[expert].view(torch.uint8)
        tensor._rowwise_data.copy_(qdata[:, : tensor._rowwise_data.shape[1]])
        tensor._rowwise_scale_inv.view(packed.scales.dtype).copy_(scales[expert].view(shape))
        if swizzles:
            setattr(tensor, _SWIZZLED, True)
        if packed.global_scale is not None:
            tensor._amax_rowwise.copy_(packed.global_scale[expert])
    return tensors


def _with_one_amax(packed: Packed, global_scale: Tensor) -> Packed:
    """Gate and up are rounded again if their global scales differ, since TE has only one."""
    format, (groups, n, _) = FORMATS["nvfp4"], packed.qdata.shape
    if not packed.has_halves or torch.equal(*global_scale.unbind(1)):
        amax = to_amax(packed.format, global_scale[:, :1])
        return packed._replace(global_scale=amax, format=format)
    warnings.warn(
        "TE has one global scale for a matrix, and here gate and up have one each, so to_te() "
        "rounds the weight again. Leave it to grouped_mm to keep its qdata.",
        stacklevel=4,
    )
    joint = Packed.zeros(format, groups, n, packed.k, global_scale.device)
    for one in map(slice, range(groups), range(1, groups + 1)):
        joint.experts(one).quantize_from(packed.experts(one).as_quantized(torch.float32).read())
    return joint


def _with_power_of_two_scales(packed: Packed) -> Packed:
    """Round FP8 scales up to powers of two, and requantize to match."""
    mantissas, exponents = torch.frexp(packed.scales)
    inexact = packed.scales.isfinite() & (mantissas > 0.5)
    if not inexact.any():
        return packed
    warnings.warn(
        "On this GPU, TE keeps only the exponent of each FP8 scale, so to_te() rounds the weight "
        "again, to scales that are powers of two. Quantize to 'mxfp8' to keep its qdata.",
        stacklevel=4,
    )
    scales = torch.ldexp(torch.ones_like(mantissas), exponents).where(inexact, packed.scales)
    ratios, qdata = mantissas.where(inexact, 1).mT, torch.empty_like(packed.qdata)
    for expert, ratio in enumerate(ratios):  # one at a time, since FP32 takes four times the room
        blocks = packed.qdata[expert].float().unflatten(1, (ratio.shape[1], -1))
        qdata[expert].copy_((blocks * ratio[..., None]).flatten(1))
    return packed._replace(qdata=qdata, scales=scales)


def _for_fnuz(packed: Packed) -> Packed:
    """Adjust NVFP4 for an MI300, where TE reads scales as FNUZ: half the value, with max 240."""
    if packed.global_scale is None:
        raise Unsupported(
            "On an MI300, TE would read MXFP8's codes as FNUZ. Leave the weight to grouped_mm."
        )
    scales = packed.scales.where(packed.scales != NAN_SCALES["e4m3"], _FNUZ_NAN)
    ratio = 2 * ELEMENTS["e4m3fnuz"].max / ELEMENTS["e4m3"].max
    return packed._replace(scales=scales, global_scale=packed.global_scale * ratio)


def _te_scales(packed: Packed, shape: torch.Size, swizzles: bool) -> list[Tensor]:
    (groups, n, _), format = packed.qdata.shape, packed.format
    if format.has_fnuz_variant:
        return list(scale_layouts.padded(packed.scales.expand(-1, shape[0], -1), *shape))
    grids = packed.scales[:, : format.grid(n, packed.k)[1]].mT
    if not swizzles:
        return list(scale_layouts.padded(grids, *shape))
    offsets = scale_layouts.scale_offsets([(n, packed.k)] * groups, format.scheme)
    return list(scale_layouts.swizzled(grids).flatten().tensor_split(offsets[1:-1]))
