"""How each of TE's quantised tensors lays out its codes and scales.

The fields are named as TE's attributes are, less the underscore. They come from a pickle or from a
tensor in memory. Of the latter the layouts are views, unless its scales are swizzled.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.files.limits import Refusal
from compat._checkpoint.lazy import Lazy
from compat._checkpoint.quantized import Encoding, Layout, Quantized, matrix_shape
from compat._registry.scale_layouts import unswizzled

Fields = Mapping[str, Any]
SWIZZLED = "with_gemm_swizzled_scales"
_NVFP4_SCALE_MAX = {"e4m3": 448, "ue5m3": 114688}


def from_fields(kind: str, fields: Fields, shape: tuple[int, ...], dtype: torch.dtype) -> Quantized:
    """The kind is Float8, Float8Blockwise, MXFP8, MXFP4 or NVFP4."""
    if is_for_aiter(kind, fields):
        raise Refusal(
            "holds an MXFP4 tensor that is shuffled or rotated for AMD's kernels. "
            "Save the weights in high precision."
        )
    rows, columns = matrix_shape(shape)
    encoding = _encoding(kind, fields)
    rowwise = _layout(encoding, fields, "rowwise", rows, columns)
    columnwise = _layout(encoding, fields, "columnwise", columns, rows)
    return Quantized(shape, dtype, encoding, rowwise, columnwise)


def is_for_aiter(kind: str, fields: Fields) -> bool:
    """Whether AMD's MXFP4 is in an order, or a basis, that only its own kernels read."""
    if kind != "MXFP4":
        return False
    quantizer = fields.get("quantizer")  # a pickle's record, or the object
    options = getattr(quantizer, "fields", None) or getattr(quantizer, "__dict__", {})
    return any(
        value is True and str(name).startswith(("shuffle", "use_hadamard", SWIZZLED))
        for name, value in (*options.items(), *fields.items())
    )


def _encoding(kind: str, fields: Fields) -> Encoding:
    if kind == "Float8":
        return Encoding("per_tensor", fields["fp8_dtype"])
    if kind == "Float8Blockwise":
        return Encoding("block_2d" if fields["is_2D_scaled"] else "block_1d", fields["fp8_dtype"])
    if kind == "MXFP8":
        return Encoding("mxfp8", fields["fp8_dtype"], "e8m0")
    if kind == "MXFP4":
        return Encoding("mxfp4", "e2m1", "e8m0")
    scale = fields.get("scale_dtype") or "e4m3"
    return Encoding("nvfp4", "e2m1", scale, fields.get("nvfp4_e4m3_max") or _NVFP4_SCALE_MAX[scale])


def _layout(encoding: Encoding, fields: Fields, way: str, rows: int, columns: int) -> Layout | None:
    scheme, is_rowwise = encoding.scheme, way == "rowwise"
    if scheme == "per_tensor":
        codes, scales = fields.get("data" if is_rowwise else "transpose"), fields["scale_inv"]
    else:
        codes, scales = fields.get(f"{way}_data"), fields.get(f"{way}_scale_inv")
    if codes is None:
        return None
    is_compact = bool(fields.get("data_format"))  # as block-scaled tensors are for an all-gather
    # Most keep the transpose, quantised by rows. These keep the matrix, quantised by columns.
    is_upright = not is_rowwise and (scheme == "mxfp8" or is_compact)
    has_transposed_scales = is_upright or (scheme == "block_1d" and not is_compact)
    height, width = encoding.grid(rows, columns)

    def unpacked(data: Tensor) -> Tensor:
        data = data.view(torch.uint8)
        if is_upright:
            return data.reshape(columns, rows).T
        return data.reshape(rows, columns // encoding.codes_per_byte)

    def unpadded(grid: Tensor) -> Tensor:
        if scheme == "per_tensor":
            return grid.reshape(1, 1)
        grid = grid if encoding.scale == "float32" else grid.view(torch.uint8)
        if fields.get(SWIZZLED):
            grid = unswizzled(grid, height)
        elif grid.dim() == 1:  # a member's share of a GroupedTensor's scales
            step = 1 if len(grid) == height * width else 4  # AMD's builds may not pad
            grid = grid.view(-1, -(-(height if has_transposed_scales else width) // step) * step)
            grid = grid.T if has_transposed_scales else grid
        elif has_transposed_scales:
            grid = grid.T
        return grid[:height, :width]

    amax = fields[f"amax_{way}"].viewed(lambda x: x.reshape(-1, 1)) if scheme == "nvfp4" else None
    if not isinstance(scales, Lazy):
        raise TypeError("a quantised tensor has no scales")
    return Layout(codes.viewed(unpacked), scales.viewed(unpadded), amax)
