"""The bytes of quantised experts, as the kernels read them."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._environment.gpus import torch_gpu
from compat._quant import fnuz as flavours
from compat._quant import reference
from compat._quant.scale_layouts import BLOCK_LENGTHS
from compat._quant.tensor import FP8_DTYPES, Encoding, Layout, Quantized, has_nan
from compat._registry.precision import fp8_format
from compat._utils.lazy import Lazy

# What K is padded to: whole blocks in rows of 16 bytes, and for FP8, whole cache lines.
MULTIPLES = {"fp8": 128, "mxfp8": 32, "nvfp4": 32}
ENCODINGS = {
    "mxfp8": Encoding("mxfp8", "e4m3", "e8m0"),
    "nvfp4": Encoding("nvfp4", "e2m1", "e4m3", int(reference.E4M3_MAX)),
}
_SLAB = 2**24  # elements that are rounded at a time, since each takes several FP32 copies


class Packed(NamedTuple):
    """`E` matrices of `[N,K]`, blocked along K. Padding is zero, and no code is NaN."""

    codes: Tensor  # [E, N, padded K] in FP8, or half as many bytes, the first code in the low half
    scales: Tensor  # [E, blocks, N], so that a tile's are adjacent: FP32, or a byte a block
    amax: Tensor | None  # [E], NVFP4's
    k: int

    @classmethod
    def zeros(cls, format: str, groups: int, n: int, k: int, device: torch.device) -> "Packed":
        length = k + -k % MULTIPLES[format]
        codes = torch.zeros(
            (groups, n, length // 2 if format == "nvfp4" else length),
            dtype=torch.uint8,
            device=device,
        )
        if format == "fp8":
            scales = codes.new_ones((groups, 1, n), dtype=torch.float32)
            return cls(codes.view(own_fp8(device)), scales, None, k)
        scales = codes.new_zeros((groups, length // BLOCK_LENGTHS[format], n))
        if format == "mxfp8":
            return cls(codes.view(torch.float8_e4m3fn), scales, None, k)
        return cls(codes, scales, codes.new_zeros(groups, dtype=torch.float32), k)

    @property
    def format(self) -> str:
        if self.amax is not None:
            return "nvfp4"
        return "fp8" if self.scales.dtype == torch.float32 else "mxfp8"

    @property
    def encoding(self) -> Encoding:
        if self.format != "fp8":
            return ENCODINGS[self.format]
        return Encoding("per_row", next(k for k, v in FP8_DTYPES.items() if v == self.codes.dtype))

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.codes, self.scales, self.amax) if each is not None]

    def experts(self, which: slice) -> "Packed":
        amax = None if self.amax is None else self.amax[which]
        return Packed(self.codes[which], self.scales[which], amax, self.k)

    def as_quantized(self, dtype: torch.dtype) -> Quantized:
        """In the form of checkpoints, which has no padding and gives the values."""
        (groups, n, _), encoding = self.codes.shape, self.encoding
        width, blocks = -(-self.k // encoding.codes_per_byte), encoding.grid(n, self.k)[1]
        codes = Lazy.of(self.codes).viewed(lambda t: t.view(torch.uint8).flatten(0, 1)[:, :width])
        scales = Lazy.of(self.scales).viewed(lambda t: t[:, :blocks].mT.flatten(0, 1))
        amax = None
        if self.amax is not None:
            amax = Lazy.of(self.amax).viewed(lambda t: t.repeat_interleave(n)[:, None])
        return Quantized((groups, n, self.k), dtype, encoding, Layout(codes, scales, amax))

    def round_from(self, matrices: Tensor) -> None:
        """Overwrites it with `[E,N,K]` values, from any device."""
        groups, n, k = matrices.shape
        if not matrices.numel() or self.codes.is_meta:
            return
        step = max(_SLAB // (n * k), 1)
        for first in range(0, groups, step):
            own = self.experts(slice(first, first + step))
            own._round_slab(matrices[first : first + step].detach().to(self.codes.device))

    def copy_codes(self, source: Quantized) -> bool:
        """Overwrites it with the source's own codes, if they mean the same here."""
        groups, n, _ = self.codes.shape
        fnuz = self.encoding.element.endswith("fnuz")
        source = flavours.in_flavour(_with_a_scale_a_row(source), fnuz)
        layout = source.rowwise
        if layout is None or source.encoding != self.encoding or not self.codes.numel():
            return False
        codes, scales = layout.codes.read(), layout.scales.read()
        if self.format != "nvfp4" and has_nan(codes, fnuz):
            return False
        if layout.amax and self.amax is not None:
            amax = layout.amax.read().expand(groups * n, 1).reshape(groups, n)
            if (amax != amax[:, :1]).any():
                return False
            self.amax.copy_(amax[:, 0])
        self.codes.view(torch.uint8)[..., : codes.shape[1]] = codes.unflatten(0, (groups, n))
        self.scales[:, : scales.shape[1]] = scales.unflatten(0, (groups, n)).mT
        return True

    def _round_slab(self, matrices: Tensor) -> None:
        groups, n, k = matrices.shape
        values = F.pad(matrices.float(), (0, -k % MULTIPLES[self.format]))
        if self.amax is not None:
            self.amax.copy_(reference.finite_amax(values))
            codes, scales = reference.nvfp4(values.flatten(0, 1), self.amax.repeat_interleave(n))
        elif self.format == "mxfp8":
            codes, scales = reference.mxfp8(values.flatten(0, 1))
        else:
            codes, scales = reference.fp8(values.flatten(0, 1), self.codes.dtype)
        self.codes.copy_(codes.unflatten(0, (groups, n)))
        self.scales.copy_(scales.unflatten(0, (groups, n)).mT)


def own_fp8(device: torch.device) -> torch.dtype:
    """The E4M3 of that GPU. Off a GPU, that of the machine's current one, where it is bound."""
    if device.type != "cuda":
        return fp8_format().dtype
    index = torch.cuda.current_device() if device.index is None else device.index
    return fp8_format(arch=torch_gpu(index).arch).dtype


def _with_a_scale_a_row(source: Quantized) -> Quantized:
    """FP8 whose coarser or finer scales happen to be the same all along each row."""
    encoding, layout = source.encoding, source.essential().rowwise
    if layout is None or encoding.scheme not in ("per_tensor", "block_1d"):
        return source
    scales = layout.scales.read().expand(layout.codes.shape[0], -1)
    if (scales != scales[:, :1]).any():
        return source
    rowwise = Layout(layout.codes, Lazy.of(scales[:, :1]))
    by_row = encoding._replace(scheme="per_row")
    return replace(source, encoding=by_row, rowwise=rowwise, columnwise=None)
