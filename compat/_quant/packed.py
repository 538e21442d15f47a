"""Quantized experts in memory, laid out for the kernels."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._environment.gpus import torch_gpu
from compat._quant.fnuz import has_nan, in_variant
from compat._quant.formats import Format, stored_format
from compat._quant.reference import FP8_DTYPES, encode
from compat._quant.tensor import Layout, Quantized
from compat._registry.precision import fp8_format
from compat._utils.lazy import Lazy

_SLAB = 2**24  # elements that are quantized at a time, since each takes several FP32 copies


class Packed(NamedTuple):
    """`E` matrices of `[N,K]`, blocked along K. Padding is zero, and no element is NaN."""

    qdata: Tensor  # [E, N, padded K] in FP8, or half as many bytes of FP4
    scales: Tensor  # [E, blocks, N], so that a tile's are adjacent: FP32, or a byte a block
    amax: Tensor | None  # [E], where the format has a global scale
    k: int
    format: Format

    @classmethod
    def zeros(cls, format: Format, groups: int, n: int, k: int, device: torch.device) -> "Packed":
        """Weights of zero, in the device's FP8 variant."""
        format, padded_k = variant_for(format, device), k + -k % format.k_multiple
        shape = (groups, n, padded_k // format.elements_per_byte)
        qdata = torch.zeros(shape, dtype=torch.uint8, device=device)
        grid = (groups, padded_k // format.block_size if format.block_size else 1, n)
        has_floats = format.has_float_scales
        scales = qdata.new_ones(grid, dtype=torch.float32) if has_floats else qdata.new_zeros(grid)
        amax = qdata.new_zeros(groups, dtype=torch.float32) if format.has_global_scale else None
        return cls(qdata.view(FP8_DTYPES.get(format.element, torch.uint8)), scales, amax, k, format)

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.qdata, self.scales, self.amax) if part is not None]

    def experts(self, which: slice) -> "Packed":
        amax = None if self.amax is None else self.amax[which]
        return Packed(self.qdata[which], self.scales[which], amax, self.k, self.format)

    def as_quantized(self, dtype: torch.dtype) -> Quantized:
        """A view in the unpadded form that checkpoints store, which can be dequantized."""
        (groups, n, _), format = self.qdata.shape, self.format
        width, blocks = -(-self.k // format.elements_per_byte), format.grid(n, self.k)[1]
        qdata = Lazy.of(self.qdata).viewed(lambda t: t.view(torch.uint8).flatten(0, 1)[:, :width])
        scales = Lazy.of(self.scales).viewed(lambda t: t[:, :blocks].mT.flatten(0, 1))
        amax = None
        if self.amax is not None:
            amax = Lazy.of(self.amax).viewed(lambda t: t.repeat_interleave(n)[:, None])
        return Quantized((groups, n, self.k), dtype, format, Layout(qdata, scales, amax))

    def quantize_from(self, matrices: Tensor) -> None:
        """Overwrites it with `[E,N,K]` values, from any device."""
        groups, n, k = matrices.shape
        if not matrices.numel() or self.qdata.is_meta:
            return
        step = max(_SLAB // (n * k), 1)
        for first in range(0, groups, step):
            slab = self.experts(slice(first, first + step))
            slab._quantize_slab(matrices[first : first + step].detach().to(self.qdata.device))

    def copy_qdata(self, source: Quantized) -> bool:
        """Overwrites it with the source's own bytes, if they mean the same here."""
        (groups, n, _), format = self.qdata.shape, self.format
        source = in_variant(_as_per_row(source), format.is_fnuz)
        layout = source.rowwise
        if layout is None or source.format != format or not self.qdata.numel():
            return False
        qdata, scales = layout.qdata.read(), layout.scales.read()
        if format.element in FP8_DTYPES and has_nan(qdata, format.is_fnuz):
            return False
        if layout.amax and self.amax is not None:
            amax = layout.amax.read().expand(groups * n, 1).reshape(groups, n)
            if (amax != amax[:, :1]).any():
                return False
            self.amax.copy_(amax[:, 0])
        self.qdata.view(torch.uint8)[..., : qdata.shape[1]] = qdata.unflatten(0, (groups, n))
        self.scales[:, : scales.shape[1]] = scales.unflatten(0, (groups, n)).mT
        return True

    def _quantize_slab(self, matrices: Tensor) -> None:
        groups, n, k = matrices.shape
        values, amax = F.pad(matrices.float(), (0, -k % self.format.k_multiple)), None
        if self.amax is not None:
            amax = self.amax.copy_(values.abs().nan_to_num_(0, 0).amax((1, 2))).repeat_interleave(n)
        qdata, scales = encode(self.format, values.flatten(0, 1), amax)
        self.qdata.copy_(qdata.unflatten(0, (groups, n)))
        self.scales.copy_(scales.unflatten(0, (groups, n)).mT)


def uses_fnuz(device: torch.device) -> bool:
    """Whether that GPU's FP8 is FNUZ. Off a GPU, the machine's current one decides."""
    arch = None
    if device.type == "cuda":
        arch = torch_gpu(torch.cuda.current_device() if device.index is None else device.index).arch
    return fp8_format(arch=arch).dtype == torch.float8_e4m3fnuz


def variant_for(format: Format, device: torch.device) -> Format:
    if not format.has_float_scales:
        return format
    return format._replace(element="e4m3fnuz" if uses_fnuz(device) else "e4m3")


def _as_per_row(source: Quantized) -> Quantized:
    """Relabel per-tensor or block FP8 as per-row, if its scales are constant along each row."""
    format, layout = source.format, source.essential().rowwise
    if layout is None or format.scheme not in ("per_tensor", "block_1d"):
        return source
    scales = layout.scales.read().expand(layout.qdata.shape[0], -1)
    if (scales != scales[:, :1]).any():
        return source
    rowwise = Layout(layout.qdata, Lazy.of(scales[:, :1]))
    by_row = stored_format("per_row", format.element)
    return replace(source, format=by_row, rowwise=rowwise, columnwise=None)
