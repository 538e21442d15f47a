"""Quantised tensors in memory: `is_quantized`, `dequantize`, and their codes and scales."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.lazy import Lazy
from compat._checkpoint.quantized import Quantized
from compat._checkpoint.te_layouts import SWIZZLED, from_fields, is_for_aiter
from compat._errors import InvalidType
from compat._modules import is_packed
from compat._registry.formats import fp8_format, gpu_at
from compat._registry.te_objects import is_te
from compat._sharding import is_sharded, local_part, sharded_like

_KINDS = {
    "Float8Tensor": "Float8",
    "Float8BlockwiseQTensor": "Float8Blockwise",
    "MXFP8Tensor": "MXFP8",
    "MXFP4Tensor": "MXFP4",
    "NVFP4Tensor": "NVFP4",
}


def is_quantized(t: object) -> bool:
    """Whether it is from `quantize`, or one of any TE's, whole, sharded or grouped."""
    local = local_part(t)
    if is_packed(local):
        return True
    if is_te(local, "GroupedTensor"):
        return local.quantizer is not None
    return is_te(local, "QuantizedTensor") or is_te(local, "QuantizedTensorStorage")


def dequantize(t: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """The values of a quantised tensor, in its nominal dtype by default. Others are only cast."""
    if not (isinstance(t, Tensor) or is_quantized(t)):
        raise InvalidType(f"dequantize takes a tensor, not a {type(t).__name__}.")
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise InvalidType(f"`dtype` must be a floating-point torch dtype; got {dtype!r}.")
    tensor: Any = t
    if is_sharded(t) and is_quantized(t):
        return sharded_like(t, dequantize(tensor.to_local(), dtype=dtype))
    if (members := members_of(t)) is not None:
        return torch.stack([dequantize(each, dtype=dtype) for each in members]).view(t.shape)
    if not is_quantized(t):
        return t if dtype is None else t.to(dtype)
    if is_packed(t) and t.is_meta:
        return torch.empty(t.shape, dtype=dtype or t.dtype, device="meta")
    # TE's kernels need a GPU, and most of them the row-wise layout.
    if (own := as_quantized(t)) and (is_packed(t) or not (own.rowwise and t.is_cuda)):
        return own.read(dtype)
    values: Tensor = tensor.dequantize() if dtype is None else tensor.dequantize(dtype=dtype)
    return values


def members_of(tensor: Any) -> list[Tensor] | None:
    """Of a GroupedTensor, as views."""
    return list(tensor.split_into_quantized_tensors()) if is_te(tensor, "GroupedTensor") else None


def gpu_uses_fnuz() -> bool:
    return fp8_format().dtype == torch.float8_e4m3fnuz


def as_quantized(tensor: Any) -> Quantized | None:
    """Views of every layout that it holds. None for a plain tensor, or a form unknown here."""
    if is_packed(tensor):
        own: Quantized = tensor._as_quantized()
        return own
    names = (cls.__name__ for cls in type(tensor).__mro__)
    kind = next((_KINDS[name] for name in names if name in _KINDS), None)
    if kind is None or not is_quantized(tensor):
        return None
    fields = {name.removeprefix("_"): _field(value) for name, value in vars(tensor).items()}
    gpu = gpu_at(tensor.device) if fields.get(SWIZZLED) else None
    if is_for_aiter(kind, fields) or (gpu and gpu.vendor == "rocm"):  # not cuBLAS's swizzle
        return None
    shape = tuple(Tensor.size(tensor))  # some releases' own `shape` is that of the transpose
    found = from_fields(kind, fields, shape, tensor.dtype)
    is_fnuz = found.encoding.could_be_fnuz and gpu_uses_fnuz()
    encoding = found.encoding.as_fnuz() if is_fnuz else found.encoding
    return replace(found, encoding=encoding, identity=id(tensor))


def _field(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Lazy.of(value) if value.numel() else None
    if type(value).__name__ == "Float8BlockScaleTensorFormat":
        return value.name != "GEMM_READY"
    name = getattr(value, "name", None)
    return name.removeprefix("kFloat8").lower() if isinstance(name, str) else value
