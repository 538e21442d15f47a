"""Quantised tensors as codes and scales, free of any release's padding, and their values."""

import math
import re
import sys
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from compat._quant.scale_layouts import BLOCK_LENGTHS
from compat._registry.precision import FP8_DTYPE_NAMES
from compat._utils.lazy import Lazy

FP8_DTYPES = {element: getattr(torch, name) for element, name in FP8_DTYPE_NAMES.items()}
# The rows and columns that share a scale.
BLOCKS = {
    "per_tensor": None,
    "per_row": (1, sys.maxsize),
    "block_1d": (1, 128),
    "block_2d": (128, 128),
    "mxfp8": (1, BLOCK_LENGTHS["mxfp8"]),
    "mxfp4": (1, 32),
    "nvfp4": (1, BLOCK_LENGTHS["nvfp4"]),
}
_ANY_BLOCK = re.compile(r"block_([1-9]\d{0,14})x([1-9]\d{0,14})", re.ASCII)
PICKLE_VERSION = 1  # of a weight from `quantize`
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# What the bytes of a scale stand for. The last is NaN in both.
_SCALE_TABLES = {
    "e8m0": [2.0 ** (code - 127) for code in range(255)],
    "ue5m3": [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 18) for code in range(255)],
}
_SLAB = 2**22  # elements that are dequantised at a time, since each takes FP32 copies


class Encoding(NamedTuple):
    scheme: str
    element: str
    scale: str = "float32"
    scale_max: float | None = None  # NVFP4's block scale for the tensor's amax

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.element == "e2m1" else 1

    @property
    def block(self) -> tuple[int, int] | None:
        """The rows and columns that share a scale. None if all do."""
        found = _ANY_BLOCK.fullmatch(self.scheme)
        return (int(found[1]), int(found[2])) if found else BLOCKS[self.scheme]

    @property
    def is_known(self) -> bool:
        scheme, element, scale, scale_max = self
        if scheme == "nvfp4":
            has_max = isinstance(scale_max, int | float) and 0 < scale_max < 2**32
            return has_max and element == "e2m1" and scale in ("e4m3", "ue5m3")
        elements = {"mxfp8": ["e4m3", "e5m2"], "mxfp4": ["e2m1"]}.get(scheme, FP8_DTYPES)
        own_scale = "e8m0" if scheme.startswith("mx") else "float32"
        has_block = scheme in BLOCKS or bool(_ANY_BLOCK.fullmatch(scheme))
        return has_block and element in elements and (scale, scale_max) == (own_scale, None)

    @property
    def could_be_fnuz(self) -> bool:
        """Whether TE on an MI300 gives other values this encoding's name."""
        return self.scale == "e4m3" or (self.scale == "float32" and "fnuz" not in self.element)

    def as_fnuz(self) -> "Encoding":
        """What that TE means by it."""
        if self.scheme == "nvfp4":  # scales go up to 240; as UE5M3 each is worth 128 times less
            return self._replace(scale="ue5m3", scale_max=240 / 128)
        return self._replace(element=f"{self.element}fnuz")

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        block = self.block
        return (-(-rows // block[0]), -(-columns // block[1])) if block else (1, 1)

    def __str__(self) -> str:
        return f"{self.scheme} {self.element}"


class Layout(NamedTuple):
    """One matrix, quantised along its rows. Of two FP4 codes, the first is the low half-byte."""

    codes: Lazy
    scales: Lazy
    amax: Lazy | None = None  # NVFP4's: one, or one a row

    def transposed(self) -> "Layout":
        return Layout(self.codes.viewed(torch.t), self.scales.viewed(torch.t))


@dataclass(frozen=True, eq=False)
class Quantized:
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the values
    encoding: Encoding
    rowwise: Layout | None
    columnwise: Layout | None = None  # of the transpose
    identity: Hashable = None
    is_flavour_known: bool = True  # TE's pickles give OCP and FNUZ codes one name
    is_swapped: bool = False  # the layouts are those of the tensor's `mT`
    key: str | None = None  # if it is in a file

    def __post_init__(self) -> None:
        encoding, (rows, columns) = self.encoding, matrix_shape(self.stored_shape)
        if not encoding.is_known:
            raise ValueError("a quantised tensor has an unknown encoding")
        if not (self.rowwise or self.columnwise) or not self.dtype.is_floating_point:
            raise ValueError("a quantised tensor holds no values")
        for layout, sizes in ((self.rowwise, (rows, columns)), (self.columnwise, (columns, rows))):
            if layout and not _fits(layout, encoding, *sizes):
                raise ValueError(f"a quantised tensor's parts do not fit its shape {self.shape}")

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if not self.is_swapped:
            return self.shape
        *batch, rows, columns = self.shape
        return (*batch, columns, rows)

    @property
    def is_transposable(self) -> bool:
        """Whether the transpose has the same codes and scales, or is quantised on its own."""
        return self.encoding.scheme in ("per_tensor", "block_2d")

    @property
    def layout(self) -> Layout:
        """The one that gives its values."""
        layout = self.rowwise or self.columnwise
        assert layout
        return layout

    @property
    def parts(self) -> list[Lazy]:
        return [part for each in (self.rowwise, self.columnwise) for part in each or () if part]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def essential(self) -> "Quantized":
        """Without a transpose that follows from the rest. TE's cached one may even be stale."""
        if not (self.is_transposable and self.columnwise):
            return self
        return replace(self, rowwise=self.rowwise or self.columnwise.transposed(), columnwise=None)

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, computed in FP32 as TE's kernels do."""
        length = matrix_shape(self.stored_shape)[1 if self.rowwise else 0]
        values = _dequantized(self.layout, self.encoding, dtype or self.dtype, length, self.key)
        values = (values if self.rowwise else values.T).reshape(self.stored_shape)
        return (values.mT if self.is_swapped else values).contiguous()


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def block_scheme(rows: int, columns: int) -> str:
    """The scheme of FP8 with an FP32 scale for each such block."""
    names = {BLOCKS[scheme]: scheme for scheme in ("block_1d", "block_2d")}
    return names.get((rows, columns), f"block_{rows}x{columns}")


def has_nan(codes: Tensor, fnuz: bool) -> bool:
    """Whether any of these bytes is NaN as E4M3 of that flavour."""
    if not codes.numel():
        return False
    signed = codes.view(torch.int8)
    return bool(signed.min() == -0x80 if fnuz else codes.max() == 0xFF or signed.max() == 0x7F)


def _fits(layout: Layout, encoding: Encoding, rows: int, columns: int) -> bool:
    codes, scales, amax = (part and (part.dtype, part.shape) for part in layout)
    scale_dtype = torch.float32 if encoding.scale == "float32" else torch.uint8
    amaxes = [(torch.float32, (count, 1)) for count in (1, rows)]
    return (
        codes == (torch.uint8, (rows, -(-columns // encoding.codes_per_byte)))
        and scales == (scale_dtype, encoding.grid(rows, columns))
        and (amax in amaxes if encoding.scheme == "nvfp4" else amax is None)
    )


def _dequantized(
    layout: Layout, encoding: Encoding, dtype: torch.dtype, columns: int, key: str | None
) -> Tensor:
    """With a key, it warns of values that overflow the dtype."""
    codes, scales = layout.codes.read(), layout.scales.read()
    rows = len(codes)
    values = codes.new_empty((rows, columns), dtype=dtype)
    if not values.numel():
        return values
    amax = layout.amax.read().expand(rows, 1) if layout.amax else None
    block, overflowed = encoding.block, 0
    height = min(block[0], rows) if block else 1
    step = max(_SLAB // columns // height, 1) * height
    for start in range(0, rows, step):
        slab = slice(start, start + step)
        elements, factors = _decoded(codes[slab], encoding.element)[:, :columns], scales
        if block:
            factors = _decoded(scales[start // height : (start + step) // height], encoding.scale)
            if amax is not None and encoding.scale_max:
                factors = factors * amax[slab] * (1 / (_E2M1[-1] * encoding.scale_max))
            factors = factors.repeat_interleave(height, 0)[: len(elements)]
            if block[1] < columns:
                factors = factors.repeat_interleave(block[1], 1)[:, :columns]
        values[slab] = elements.mul_(factors)
        if key is not None and dtype.itemsize > 1 and not values[slab].sum().isfinite():
            was_finite = _decoded(codes[slab], encoding.element)[:, :columns].isfinite()
            overflowed += int((values[slab].isinf() & was_finite).sum())
    if overflowed:
        warnings.warn(
            f"{overflowed:,} values of {key!r} overflow {dtype}, and are read as infinite. Save "
            "the weight with a dtype of a wider range, such as bfloat16.",
            RuntimeWarning,
            stacklevel=2,
        )
    return values


def _decoded(codes: Tensor, kind: str) -> Tensor:
    if kind == "float32":
        return codes
    if kind in FP8_DTYPES:
        table = torch.arange(256, device=codes.device).byte().view(FP8_DTYPES[kind]).float()
    elif kind == "e2m1":
        signed = [*_E2M1, *(-each for each in _E2M1)]
        pairs = [(low, high) for high in signed for low in signed]
        table = codes.new_tensor(pairs, dtype=torch.float32)
    else:
        table = codes.new_tensor([*_SCALE_TABLES[kind], math.nan], dtype=torch.float32)
    return table.index_select(0, codes.flatten().int()).view(len(codes), -1)
