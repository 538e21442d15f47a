"""Quantized experts in memory, laid out for the kernels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._environment.gpus import torch_gpu
from compat._quant.fnuz import exactly_in_variant, has_nan
from compat._quant.formats import Format
from compat._quant.reference import FP8_DTYPES, encode, from_amax, scale_dtype, to_amax
from compat._quant.tensor import Layout, Quantized, matrix_shape
from compat._registry.precision import fp8_format
from compat._utils.lazy import Lazy

_SLAB = 2**24  # elements that are quantized at a time, since each takes several FP32 copies


class Packed(NamedTuple):
    """`E` matrices of `[N,K]`, blocked along K. Padding is zero, and no element is NaN."""

    qdata: Tensor  # [E, N, padded K] in FP8, or half as many bytes of 4-bit elements
    scales: Tensor  # [E, blocks, N], so that a tile's are adjacent
    global_scale: Tensor | None  # [E,1], or [E,2] with one for each half of N
    k: int
    format: Format

    @classmethod
    def zeros(
        cls, format: Format, groups: int, n: int, k: int, device: torch.device, halves: bool = False
    ) -> "Packed":
        """Weights of zero, in the device's FP8 variant. `halves` are gate and up."""
        format, padded_k = variant_for(format, device), k + -k % format.k_multiple
        shape = (groups, n, padded_k // format.elements_per_byte)
        zero = 0x88 if format.element == "int4" else 0
        qdata = torch.full(shape, zero, dtype=torch.uint8, device=device)
        grid = (groups, padded_k // format.block_size if format.block_size else 1, n)
        scales = qdata.new_full(grid, format.has_fnuz_variant, dtype=scale_dtype(format))
        global_scale = None
        if format.has_global_scale:
            amax = qdata.new_zeros((groups, 1 + halves), dtype=torch.float32)
            global_scale = amax.copy_(from_amax(format, amax))  # with strides even if it is empty
        qdata = qdata.view(FP8_DTYPES.get(format.element, torch.uint8))
        return cls(qdata, scales, global_scale, k, format)

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.qdata, self.scales, self.global_scale) if part is not None]

    @property
    def has_halves(self) -> bool:
        return self.global_scale is not None and self.global_scale.shape[1] == 2

    def experts(self, which: slice) -> "Packed":
        global_scale = None if self.global_scale is None else self.global_scale[which]
        return Packed(self.qdata[which], self.scales[which], global_scale, self.k, self.format)

    def half(self, index: int) -> "Packed":
        """A view of gate's lines or of up's. With a global scale, it needs one for each."""
        n, global_scale = self.qdata.shape[1] // 2, self.global_scale
        qdata, scales = self.qdata.narrow(1, index * n, n), self.scales.narrow(2, index * n, n)
        if global_scale is not None:
            assert self.has_halves
            global_scale = global_scale.narrow(1, index, 1)
        return Packed(qdata, scales, global_scale, self.k, self.format)

    def as_quantized(self, dtype: torch.dtype) -> Quantized:
        """A view in the unpadded form that checkpoints store, which can be dequantized."""
        (groups, n, _), format = self.qdata.shape, self.format._replace(fp8_dgrad=False)
        width, blocks = -(-self.k // format.elements_per_byte), format.grid(n, self.k)[1]
        qdata = Lazy.of(self.qdata).viewed(lambda t: t.view(torch.uint8).flatten(0, 1)[:, :width])
        scales = Lazy.of(self.scales).viewed(lambda t: t[:, :blocks].mT.flatten(0, 1))
        by_row = None
        if self.global_scale is not None:
            rows = n // self.global_scale.shape[1]
            by_row = Lazy.of(self.global_scale).viewed(lambda t: t.repeat_interleave(rows)[:, None])
        return Quantized((groups, n, self.k), dtype, format, Layout(qdata, scales, by_row))

    def holds(self, matrices: Tensor) -> bool:
        """Whether these `[E,N,K]` values are its own, as their dtype rounds them."""
        experts = (self.experts(slice(e, e + 1)) for e in range(len(matrices)))
        values = (expert.as_quantized(matrices.dtype).read()[0] for expert in experts)
        return all(a.equal(b.to(a.device)) for a, b in zip(values, matrices, strict=True))

    def quantize_from(self, matrices: Tensor) -> None:
        """Overwrites it with `[E,N,K]` values, from any device."""
        groups, n, k = matrices.shape
        if not matrices.numel() or self.qdata.is_meta:
            return
        step = 1 if n % self.format.tile_rows else max(_SLAB // (n * k), 1)
        for first in range(0, groups, step):
            slab = self.experts(slice(first, first + step))
            slab._quantize_slab(matrices[first : first + step].detach().to(self.qdata.device))

    def copy_qdata(self, source: Quantized) -> bool:
        """Overwrites it with the source's own codes and scales, if they mean the same here.

        A global scale of another kind is converted, which may change its last bit.
        """
        (groups, n, _), format = self.qdata.shape, self.format
        if source.format.has_fnuz_variant and format.has_fnuz_variant:
            source = exactly_in_variant(source.essential(), format.is_fnuz)
        layout = source.rowwise
        if layout is None or source.format.element != format.element or not self.qdata.numel():
            return False
        if (scales := _scales_for(format, source, layout)) is None:
            return False
        qdata = layout.qdata.read()
        if format.element in FP8_DTYPES and has_nan(qdata, format.is_fnuz):
            return False
        if layout.global_scale and self.global_scale is not None:
            by_row = layout.global_scale.read().expand(groups * n, 1)
            by_row = by_row.reshape(*self.global_scale.shape, -1)
            if (by_row != by_row[..., :1]).any():
                return False
            found, is_alike = by_row[..., 0], source.format.global_kind == format.global_kind
            self.global_scale.copy_(
                found if is_alike else from_amax(format, to_amax(source.format, found))
            )
        self.qdata.view(torch.uint8)[..., : qdata.shape[1]] = qdata.unflatten(0, (groups, n))
        self.scales[:, : scales.shape[1]] = scales.unflatten(0, (groups, n)).mT
        self._cap_scales_of_zeros()
        return True

    def _quantize_slab(self, matrices: Tensor) -> None:
        groups, n, k = matrices.shape
        values, amax = F.pad(matrices.float(), (0, -k % self.format.k_multiple)), None
        if self.global_scale is not None:
            parts = self.global_scale.shape[1]
            amax = values.abs().nan_to_num_(0, 0).unflatten(1, (parts, -1)).amax((2, 3))
            self.global_scale.copy_(from_amax(self.format, amax))
            amax = amax.repeat_interleave(n // parts)
        qdata, scales = encode(self.format, values.flatten(0, 1), amax)
        self.qdata.copy_(qdata.unflatten(0, (groups, n)))
        self.scales.copy_(scales.unflatten(0, (groups, n)).mT)
        self._cap_scales_of_zeros()

    def _cap_scales_of_zeros(self) -> None:
        """An FP8 dgrad scales the gradient, where a zero line's 1 would drown the other lines."""
        if self.format.fp8_dgrad:
            is_zero = (self.qdata.view(torch.uint8) & 0x7F).amax(2)[:, None] == 0
            largest = self.scales.masked_fill(is_zero, 0).amax(2, keepdim=True)
            self.scales.copy_(largest.where(is_zero & (self.scales > largest), self.scales))


def uses_fnuz(device: torch.device) -> bool:
    """Whether that GPU's FP8 is FNUZ. Off a GPU, the machine's current one decides."""
    arch = None
    if device.type == "cuda":
        arch = torch_gpu(torch.cuda.current_device() if device.index is None else device.index).arch
    return fp8_format(arch=arch).dtype == torch.float8_e4m3fnuz


def variant_for(format: Format, device: torch.device) -> Format:
    if not format.has_fnuz_variant:
        return format
    return format._replace(element="e4m3fnuz" if uses_fnuz(device) else "e4m3")


def _scales_for(format: Format, source: Quantized, layout: Layout) -> Tensor | None:
    """The source's scales on this format's grid, if that gives each element the same one."""
    stored, (rows, k) = source.format, matrix_shape(source.stored_shape)
    if not (stored.has_fnuz_variant and format.has_fnuz_variant):
        if (stored.block, stored.scale_max) != (format.block, format.scale_max):
            return None
        scales = layout.scales.read()
        if stored.scale == format.scale:
            return scales
        cast = scales.to(scale_dtype(format))
        return cast if format.element == "int4" and torch.equal(cast, scales) else None
    scales, (block_rows, block_k) = layout.scales.read(), stored.block or (rows, k)
    scales = scales.repeat_interleave(min(block_rows, rows), 0)[:rows]
    if block_k >= k or (format.block_size is None and (scales == scales[:, :1]).all()):
        return scales[:, :1].expand(format.grid(rows, k))
    if format.block_size is None or block_k % format.block_size:
        return None
    return scales.repeat_interleave(block_k // format.block_size, 1)[:, : format.grid(rows, k)[1]]
