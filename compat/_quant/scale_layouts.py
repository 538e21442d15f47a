"""Where each vendor's BLAS looks for the one-byte scales of MXFP8 and NVFP4.

A matrix's scales form a grid: a row for each line of elements, and a column for each block along
that line. Row-wise, the lines are the outputs. Column-wise, they are the inputs.
"""

import operator
import sys
import warnings
from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from compat._environment.gpus import current_gpu
from compat._quant.formats import WEIGHT_FORMATS
from compat._utils.errors import InvalidValue, did_you_mean

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK_SIZES = {
    name: format.block_size
    for name, format in WEIGHT_FORMATS.items()
    if format.block_size and format.scale_dtype == "uint8"
}


class ScaleLayout(NamedTuple):
    """Each matrix's grid is padded with zeros to whole tiles of this many rows and columns."""

    rows: int
    columns: int

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        return rows + -rows % self.rows, columns + -columns % self.columns


# hipBLASLt's is that of gfx950, which neither pads nor swizzles.
LAYOUTS = {"cublaslt": ScaleLayout(128, 4), "hipblaslt": ScaleLayout(1, 1)}


def scale_offsets(
    shapes: Iterable[tuple[int, int]],
    format: str,
    *,
    columnwise: bool = False,
    layout: str = "cublaslt",
) -> list[int]:
    """Each expert's first byte in one buffer of all their scales, and then the buffer's size.

    `shapes` are `(out_features, in_features)` pairs. The answer never depends on the machine.
    """
    _require_one_of(_BLOCK_SIZES, "format", format)
    _require_one_of(LAYOUTS, "layout", layout)
    if layout == "hipblaslt" and _runs_on("gfx125"):
        warnings.warn(
            "scale_offsets gives gfx950's layout for 'hipblaslt', and this GPU's hipBLASLt has "
            "another. Leave the scales to Transformer Engine, which swizzles them for it.",
            stacklevel=2,
        )
    sizes = []
    for outputs, inputs in _pairs(shapes):
        lines, length = (inputs, outputs) if columnwise else (outputs, inputs)
        rows, columns = LAYOUTS[layout].padded(lines, -(-length // _BLOCK_SIZES[format]))
        sizes.append(rows * columns)
    return [0, *accumulate(sizes)]


def padded(grids: "Tensor", rows: int, columns: int) -> "Tensor":
    """A contiguous copy of `[..., lines, blocks]`."""
    out = grids.new_zeros(*grids.shape[:-2], rows, columns)
    out[..., : grids.shape[-2], : grids.shape[-1]] = grids
    return out


def swizzled(grids: "Tensor") -> "Tensor":
    """cuBLASLt reads tiles of 128 by 4 scales, each with rows r, r+32, r+64 and r+96 adjacent."""
    *batch, rows, columns = grids.shape
    rows, columns = LAYOUTS["cublaslt"].padded(rows, columns)
    tiles = padded(grids, rows, columns).view(*batch, rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(-4, -2).reshape(*batch, rows, columns)


def unswizzled(scales: "Tensor", lines: int) -> "Tensor":
    """One matrix's grid, still padded."""
    tiles = -(-lines // 128)
    return scales.reshape(tiles, -1, 32, 4, 4).transpose(-4, -2).reshape(tiles * 128, -1)


def _runs_on(arch: str) -> bool:
    """Whether this process already uses such a GPU. It starts neither torch nor a GPU."""
    torch = sys.modules.get("torch")
    gpu = current_gpu() if torch and torch.cuda.is_initialized() else None
    return gpu is not None and gpu.arch.startswith(arch)


def _require_one_of(known: Collection[str], argument: str, given: object) -> None:
    if not (isinstance(given, str) and given in known):
        raise InvalidValue(
            f"scale_offsets: {argument} is {' or '.join(map(repr, known))}; got {given!r}."
            f"{did_you_mean(str(given), known)}"
        )


def _pairs(shapes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    try:
        pairs = [(operator.index(outputs), operator.index(inputs)) for outputs, inputs in shapes]
    except (TypeError, ValueError):
        pairs = None
    if pairs is None or any(min(pair) < 0 for pair in pairs):
        raise InvalidValue(
            "scale_offsets takes a pair of sizes for each expert, such as [(5760, 2880)] * 32; "
            f"got {shapes!r:.80}."
        )
    return pairs
