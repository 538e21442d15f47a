"""TE's quantized tensors: `is_quantized`, `dequantize`, and their layouts as a `Quantized`.

`fields` are a tensor's attributes without the leading underscore, from a pickle or from memory.
For a tensor in memory the layouts are writable views, unless its scales are swizzled.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compat._quant.formats import FORMATS, SCALE_MAX, Format, stored_format
from compat._quant.scale_layouts import unswizzled
from compat._quant.tensor import Layout, Quantized, matrix_shape
from compat._registry.precision import fp8_format, gpu_at
from compat._te.objects import is_te
from compat._utils.distributed import is_sharded, local_shard, sharded_like
from compat._utils.errors import InvalidType, Refusal
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight

Fields = Mapping[str, Any]
_KINDS = {
    format.te_tensor: format.te_tensor.removesuffix("Tensor").removesuffix("Q")
    for format in FORMATS.values()
    if format.te_tensor
}
SWIZZLED = "with_gemm_swizzled_scales"


def is_quantized(t: object) -> bool:
    """Whether it is quantized, by `quantize` or by TE. It may be sharded or grouped."""
    local = local_shard(t)
    if is_quantized_weight(local):
        return True
    if is_te(local, "GroupedTensor"):
        return local.quantizer is not None
    return is_te(local, "QuantizedTensor") or is_te(local, "QuantizedTensorStorage")


def dequantize(t: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """The values of a quantized tensor, in its nominal dtype by default. Others are only cast."""
    if not (isinstance(t, Tensor) or is_quantized(t)):
        raise InvalidType(f"dequantize takes a tensor, not a {type(t).__name__}.")
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise InvalidType(f"`dtype` must be a floating-point torch dtype; got {dtype!r}.")
    tensor: Any = t
    if is_sharded(t) and is_quantized(t):
        return sharded_like(t, dequantize(tensor.to_local(), dtype=dtype))
    if (members := members_of(t)) is not None:
        return torch.stack([dequantize(member, dtype=dtype) for member in members]).view(t.shape)
    if not is_quantized(t):
        return t if dtype is None else t.to(dtype)
    if is_quantized_weight(t) and t.is_meta:
        return torch.empty(t.shape, dtype=dtype or t.dtype, device="meta")
    # TE's kernels need a GPU, and most of them the row-wise layout.
    if (quantized := as_quantized(t)) and (
        is_quantized_weight(t) or not (quantized.rowwise and t.is_cuda)
    ):
        return quantized.read(dtype)
    values: Tensor = tensor.dequantize() if dtype is None else tensor.dequantize(dtype=dtype)
    return values


def members_of(tensor: Any) -> list[Tensor] | None:
    """Views of a GroupedTensor's members, or None for any other tensor."""
    return list(tensor.split_into_quantized_tensors()) if is_te(tensor, "GroupedTensor") else None


def gpu_uses_fnuz() -> bool:
    return fp8_format().dtype == torch.float8_e4m3fnuz


def as_quantized(tensor: Any) -> Quantized | None:
    """A `Quantized` that views the tensor's buffers. None if it is plain or of an unknown form."""
    if is_quantized_weight(tensor):
        quantized: Quantized = tensor._as_quantized()
        return quantized
    names = (cls.__name__ for cls in type(tensor).__mro__)
    kind = next((_KINDS[name] for name in names if name in _KINDS), None)
    if kind is None or not is_quantized(tensor):
        return None
    fields = {name.removeprefix("_"): _field(value) for name, value in vars(tensor).items()}
    gpu = gpu_at(tensor.device) if fields.get(SWIZZLED) else None
    if _is_for_aiter(kind, fields) or (gpu and gpu.vendor == "rocm"):  # not cuBLAS's swizzle
        return None
    shape = tuple(Tensor.size(tensor))  # some releases' own `shape` is that of the transpose
    found = from_fields(kind, fields, shape, tensor.dtype)
    is_fnuz = found.format.could_be_fnuz and gpu_uses_fnuz()
    format = found.format.as_fnuz() if is_fnuz else found.format
    return replace(found, format=format, identity=id(tensor))


def from_fields(kind: str, fields: Fields, shape: tuple[int, ...], dtype: torch.dtype) -> Quantized:
    """Build a `Quantized`. `kind` is Float8, Float8Blockwise, MXFP8, MXFP4 or NVFP4."""
    if _is_for_aiter(kind, fields):
        raise Refusal(
            "holds an MXFP4 tensor that is shuffled or rotated for AMD's kernels. "
            "Save the weights in high precision."
        )
    rows, columns = matrix_shape(shape)
    format = _format(kind, fields)
    rowwise = _layout(format, fields, "rowwise", rows, columns)
    columnwise = _layout(format, fields, "columnwise", columns, rows)
    return Quantized(shape, dtype, format, rowwise, columnwise)


def _is_for_aiter(kind: str, fields: Fields) -> bool:
    """Whether AMD's MXFP4 is in an order, or a basis, that only its own kernels read."""
    if kind != "MXFP4":
        return False
    quantizer = fields.get("quantizer")  # a pickle's record, or the object
    options = getattr(quantizer, "fields", None) or getattr(quantizer, "__dict__", {})
    return any(
        value is True and str(name).startswith(("shuffle", "use_hadamard", SWIZZLED))
        for name, value in (*options.items(), *fields.items())
    )


def _format(kind: str, fields: Fields) -> Format:
    if kind == "Float8":
        return stored_format("per_tensor", fields["fp8_dtype"])
    if kind == "Float8Blockwise":
        scheme = "block_2d" if fields["is_2D_scaled"] else "block_1d"
        return stored_format(scheme, fields["fp8_dtype"])
    if kind == "MXFP8":
        return stored_format("mxfp8", fields["fp8_dtype"], "e8m0")
    if kind == "MXFP4":
        return stored_format("mxfp4", "e2m1", "e8m0")
    scale = fields.get("scale_dtype") or "e4m3"
    return stored_format("nvfp4", "e2m1", scale, fields.get("nvfp4_e4m3_max") or SCALE_MAX[scale])


def _layout(format: Format, fields: Fields, usage: str, rows: int, columns: int) -> Layout | None:
    scheme, is_rowwise = format.scheme, usage == "rowwise"
    if scheme == "per_tensor":
        qdata, scales = fields.get("data" if is_rowwise else "transpose"), fields["scale_inv"]
    else:
        qdata, scales = fields.get(f"{usage}_data"), fields.get(f"{usage}_scale_inv")
    if qdata is None:
        return None
    is_compact = bool(fields.get("data_format"))  # as block-scaled tensors are for an all-gather
    # Column-wise data is usually the transpose. These keep the matrix, quantized by columns.
    is_untransposed = not is_rowwise and (scheme == "mxfp8" or is_compact)
    has_transposed_scales = is_untransposed or (scheme == "block_1d" and not is_compact)
    scale_rows, scale_columns = format.grid(rows, columns)

    def unpacked(data: Tensor) -> Tensor:
        data = data.view(torch.uint8)
        if is_untransposed:
            return data.reshape(columns, rows).T
        return data.reshape(rows, columns // format.elements_per_byte)

    def unpadded(grid: Tensor) -> Tensor:
        if scheme == "per_tensor":
            return grid.reshape(1, 1)
        grid = grid if format.has_fnuz_variant else grid.view(torch.uint8)
        if fields.get(SWIZZLED):
            grid = unswizzled(grid, scale_rows)
        elif grid.dim() == 1:  # a member's share of a GroupedTensor's scales
            step = 1 if len(grid) == scale_rows * scale_columns else 4  # AMD's builds may not pad
            length = scale_rows if has_transposed_scales else scale_columns
            grid = grid.view(-1, -(-length // step) * step)
            grid = grid.T if has_transposed_scales else grid
        elif has_transposed_scales:
            grid = grid.T
        return grid[:scale_rows, :scale_columns]

    amax = None
    if format.has_global_scale:
        amax = fields[f"amax_{usage}"].viewed(lambda x: x.reshape(-1, 1))
    if not isinstance(scales, Lazy):
        raise TypeError("a quantized tensor has no scales")
    return Layout(qdata.viewed(unpacked), scales.viewed(unpadded), amax)


def _field(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Lazy.of(value) if value.numel() else None
    if type(value).__name__ == "Float8BlockScaleTensorFormat":
        return value.name != "GEMM_READY"
    name = getattr(value, "name", None)
    return name.removeprefix("kFloat8").lower() if isinstance(name, str) else value
