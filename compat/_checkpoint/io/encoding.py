"""Turns one `[N,K]` matrix into the qdata and scales of a published layout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._checkpoint.io.layouts import Form, scale_values
from compat._quant.formats import ELEMENTS
from compat._quant.reference import cast, widen
from compat._quant.tensor import Quantized
from compat._utils.lazy import Lazy

_TINY = 2.0**-126


class Scales(NamedTuple):
    """One matrix's, on the CPU and in the file's dtypes."""

    grid: Tensor
    global_scale: Tensor | None


def encode(form: Form, values: Tensor, scales: Scales) -> Tensor:
    """The bytes of the nearest codes under these scales."""
    scaled = (values / _factors(form, scales, values.device)).nan_to_num_(0)
    scaled = scaled.where(scaled != 0, torch.full_like(scaled, _TINY).copysign(scaled))  # keeps -0
    return cast(scaled, form.format.element).view(torch.uint8)


def is_encoded_exactly(form: Form, values: Tensor, scales: Scales) -> bool:
    """Whether the values are codes times these scales, as a model's dtype has rounded them."""
    exact = _rounded(form, values, scales)
    dtypes = (values.dtype, torch.bfloat16, torch.float16)  # it may have been cast since
    return any(torch.equal(exact.to(dtype).to(values.dtype), values) for dtype in dtypes)


def requantized(form: Form, values: Tensor, old: Scales) -> tuple[Quantized, Scales]:
    """Quantize a changed matrix. A block keeps its scale, unless a new one rounds it better.

    New scales for all would round every value a second time, which costs more than a small update
    is worth. The global scale stays, since inference engines need gate and up to share theirs.
    """
    grid, format = scale_values(old.grid), form.format
    fitted = _blocks(form, values.abs()).amax((1, 3)).float().cpu() / ELEMENTS[format.element].max
    if old.global_scale is not None:
        is_divisor = format.global_kind == "divisor"
        fitted = fitted * old.global_scale if is_divisor else fitted / old.global_scale
        fitted = fitted.nan_to_num(0).clamp(max=format.scale_max)
    elif (grid.frexp().mantissa == 0.5).all():  # as DeepSeek's are, even in FP32
        fitted = fitted.clamp(min=_TINY).log2().ceil().exp2()
    new = old._replace(grid=_as_stored(fitted, old.grid.dtype))
    old_error, new_error = (
        _blocks(form, _rounded(form, values, scales) - values).square().sum((1, 3)).cpu()
        for scales in (old, new)
    )
    best = scale_values(new.grid).where(new_error < old_error, grid)
    scales = old._replace(grid=_as_stored(best, old.grid.dtype))
    parts = {"qdata": encode(form, values, scales).cpu(), "scales": scales.grid}
    parts |= {} if scales.global_scale is None else {"global_scale": scales.global_scale}
    matrix = form._replace(shape=form.shape[-2:])
    layout = matrix.parts({field: Lazy.of(part) for field, part in parts.items()}, "")
    return Quantized(matrix.shape, torch.float32, format, layout), scales


def stored_scales(form: Form, matrix: Quantized, is_transposed: bool) -> Scales | None:
    """The scales of a packed matrix as the file holds them. None if it cannot hold them.

    In memory each row has its own, and a row's blocks may be shorter than the file's.
    """
    format, (n, k), dtype = matrix.format, matrix.shape, form.specs["scales"].dtype
    (rows, columns), size = form.block[:: -1 if is_transposed else 1], format.block_size or k
    scales = matrix.layout.scales.read()
    kinds = [(f.element, f.global_kind, f.scale_dtype == "uint8") for f in (format, form.format)]
    if kinds[0] != kinds[1] or (columns < k and columns % size):
        return None
    if is_transposed and format.elements_per_byte > 1:
        return None
    step = -(-columns // size)
    grid = scales[::rows, ::step]
    spread = grid.repeat_interleave(min(rows, n), 0)[:n].repeat_interleave(step, 1)
    if not torch.equal(spread[:, : scales.shape[1]], scales):
        return None
    grid = (grid.T if is_transposed else grid).contiguous().cpu()
    stored = _as_stored(grid.float(), dtype) if grid.is_floating_point() else grid.view(dtype)
    if grid.is_floating_point() and not torch.equal(scale_values(stored), grid.float()):
        return None
    if not matrix.layout.global_scale:
        return Scales(stored, None)
    by_row = matrix.layout.global_scale.read().cpu()
    single = by_row[0, 0].to(form.specs["global_scale"].dtype)
    return Scales(stored, single) if (by_row == single).all() else None


def _as_stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    is_e8m0 = dtype == torch.uint8
    return values.to(torch.float8_e8m0fnu).view(dtype) if is_e8m0 else values.to(dtype)


def _factors(form: Form, scales: Scales, device: torch.device) -> Tensor:
    """What each element is multiplied by, in FP32."""
    factors, (n, k) = scale_values(scales.grid), form.shape[-2:]
    if (single := scales.global_scale) is not None:
        factors = factors / single if form.format.global_kind == "divisor" else factors * single
    rows, columns = min(form.block[0], n), min(form.block[1], k)
    return factors.to(device).repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)[:, :k]


def _rounded(form: Form, values: Tensor, scales: Scales) -> Tensor:
    elements = widen(encode(form, values, scales), form.format.element)
    return elements.mul_(_factors(form, scales, values.device))


def _blocks(form: Form, matrix: Tensor) -> Tensor:
    """`[grid rows, block rows, grid columns, block columns]`, with zeros beyond a ragged edge."""
    n, k = matrix.shape
    rows, columns = min(form.block[0], n), min(form.block[1], k)
    padded = F.pad(matrix, (0, -k % columns, 0, -n % rows))
    return padded.reshape(len(padded) // rows, rows, -1, columns)
