"""A quantized tensor as any file or library may hold it: qdata and scales with no padding."""

import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from compat._quant.formats import Format
from compat._quant.reference import decode, scale_dtype, widen
from compat._utils.lazy import Lazy

PICKLE_VERSION = 1  # of a weight from `quantize`
_SLAB = 2**22  # elements that are dequantized at a time, since each takes FP32 copies


class Layout(NamedTuple):
    """One matrix, quantized along its rows. Of two 4-bit elements, the first is the low one."""

    qdata: Lazy
    scales: Lazy
    global_scale: Lazy | None = None  # NVFP4's: one, or one a row

    def transposed(self) -> "Layout":
        return Layout(self.qdata.viewed(torch.t), self.scales.viewed(torch.t))


@dataclass(frozen=True, eq=False)
class Quantized:
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the values
    format: Format
    rowwise: Layout | None
    columnwise: Layout | None = None  # of the transpose
    identity: Hashable = None
    is_variant_known: bool = True  # TE's pickles give OCP and FNUZ one name
    is_swapped: bool = False  # the layouts are those of the tensor's `mT`
    key: str | None = None  # if it is in a file

    def __post_init__(self) -> None:
        format, (rows, columns) = self.format, matrix_shape(self.stored_shape)
        if not (self.rowwise or self.columnwise) or not self.dtype.is_floating_point:
            raise ValueError("a quantized tensor holds no values")
        for layout, sizes in ((self.rowwise, (rows, columns)), (self.columnwise, (columns, rows))):
            if layout and not _fits(layout, format, *sizes):
                raise ValueError(f"a quantized tensor's parts do not fit its shape {self.shape}")

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if not self.is_swapped:
            return self.shape
        *batch, rows, columns = self.shape
        return (*batch, columns, rows)

    @property
    def is_transposable(self) -> bool:
        """Whether the transpose has the same qdata and scales, or is quantized on its own."""
        return self.format.scheme in ("per_tensor", "block_2d")

    @property
    def layout(self) -> Layout:
        """The layout that its values are read from."""
        layout = self.rowwise or self.columnwise
        assert layout
        return layout

    @property
    def parts(self) -> list[Lazy]:
        return [part for part in (*(self.rowwise or ()), *(self.columnwise or ())) if part]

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
        values = _dequantized(self.layout, self.format, dtype or self.dtype, length, self.key)
        values = (values if self.rowwise else values.T).reshape(self.stored_shape)
        return (values.mT if self.is_swapped else values).contiguous()


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def _fits(layout: Layout, format: Format, rows: int, columns: int) -> bool:
    qdata, scales, global_scale = (part and (part.dtype, part.shape) for part in layout)
    allowed = [(torch.float32, (count, 1)) for count in (1, rows)]
    return (
        qdata == (torch.uint8, (rows, -(-columns // format.elements_per_byte)))
        and scales == (scale_dtype(format), format.grid(rows, columns))
        and (global_scale in allowed if format.has_global_scale else global_scale is None)
    )


def _dequantized(
    layout: Layout, format: Format, dtype: torch.dtype, columns: int, key: str | None
) -> Tensor:
    """With a key, it warns of values that overflow the dtype."""
    qdata, scales = layout.qdata.read(), layout.scales.read()
    rows = len(qdata)
    values = qdata.new_empty((rows, columns), dtype=dtype)
    if not values.numel():
        return values
    global_scale = layout.global_scale.read().expand(rows, 1) if layout.global_scale else None
    block_rows, overflowed = min(format.block[0], rows) if format.block else 1, 0
    step = max(_SLAB // columns // block_rows, 1) * block_rows
    for start in range(0, rows, step):
        slab = slice(start, start + step)
        grid = (
            scales[start // block_rows : (start + step) // block_rows] if format.block else scales
        )
        of_slab = None if global_scale is None else global_scale[slab]
        values[slab] = decode(format, qdata[slab], grid, of_slab, columns)
        if key is not None and dtype.itemsize > 1 and not values[slab].sum().isfinite():
            was_finite = widen(qdata[slab], format.element)[:, :columns].isfinite()
            overflowed += int((values[slab].isinf() & was_finite).sum())
    if overflowed:
        warnings.warn(
            f"{overflowed:,} values of {key!r} overflow {dtype}, and are read as infinite. Save "
            "the weight with a dtype of a wider range, such as bfloat16.",
            RuntimeWarning,
            stacklevel=2,
        )
    return values
