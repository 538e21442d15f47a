"""Tile configurations for each GPU and kind of GEMM. Nothing is tuned at run time.

The TMA and narrow tiles were timed on an H100. The others are conventional sizes, checked only to
fit each GPU's registers and shared memory. `benchmarks/tune_tiles.py` compares candidates.
"""

from typing import Literal, NamedTuple

import torch

from compat._backends.problem import Problem

# How operands are read: by the copy engine, in 16-byte vectors, or element by element.
Access = Literal["tma", "wide", "narrow"]


class Tiles(NamedTuple):
    """An output tile of `height` x `width`, summed `depth` terms at a time."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int
    programs_per_unit: int = 1


_TMA = Tiles(128, 256, 64, warps=8, stages=4)
# With so few rows, reading the weights is the whole cost, and more tiles keep more loads going.
_TMA_FEW_ROWS = Tiles(64, 128, 128, warps=4, stages=4)
_FEW_ROWS = 32

_PORTABLE = {
    "sm_90": Tiles(128, 256, 64, warps=8, stages=3),
    "gfx950": Tiles(256, 128, 64, warps=8, stages=2),
    "gfx942": Tiles(128, 128, 64, warps=4, stages=2),
}
_PORTABLE_ELSEWHERE = Tiles(128, 128, 32, warps=8, stages=3, programs_per_unit=2)
# Each element then has an address of its own, and larger tiles run out of registers.
_NARROW = Tiles(128, 64, 32, warps=8, stages=3, programs_per_unit=2)
_FLOAT32 = Tiles(64, 64, 16, warps=4, stages=3, programs_per_unit=3)

_SMALLEST_SIDE = 64  # of Hopper's matrix instruction


def has_few_rows(rows: int, groups: int) -> bool:
    return rows <= _FEW_ROWS * groups


def for_matmul(problem: Problem, access: Access) -> Tiles:
    few_rows = has_few_rows(problem.rows, problem.groups)
    tiles = _TMA_FEW_ROWS if access == "tma" and few_rows else usual(problem, access)
    return _cut(tiles, _SMALLEST_SIDE if few_rows else tiles.height, problem.n)


def for_outer(problem: Problem, access: Access) -> Tiles:
    return _cut(usual(problem, access), problem.k, problem.n)


def for_interleaved_gate(tiles: Tiles) -> Tiles:
    """On pointers, parting the columns leaves too few registers for a larger tile."""
    return _cut(tiles, 128, 128)


def usual(problem: Problem, access: Access) -> Tiles:
    """Whatever the number of rows."""
    if problem.dtype == torch.float32:
        return _FLOAT32
    if access != "wide":
        return _TMA if access == "tma" else _NARROW
    return _PORTABLE.get(problem.gpu.arch if problem.gpu else "", _PORTABLE_ELSEWHERE)


def _cut(tiles: Tiles, height: int, width: int) -> Tiles:
    """No larger than a narrow output needs, such as a low-rank adapter's."""
    height = min(tiles.height, max(_SMALLEST_SIDE, power_of_two_from(height)))
    width = min(tiles.width, max(_SMALLEST_SIDE, power_of_two_from(width)))
    warps = 4 if height == _SMALLEST_SIDE else tiles.warps
    return tiles._replace(height=height, width=width, warps=warps)


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


# Two programs on a multiprocessor take turns: one decodes while the other multiplies.
_DECODING = Tiles(128, 128, 64, warps=4, stages=3, programs_per_unit=2)
_DECODING_FEW_ROWS = Tiles(64, 128, 128, warps=4, stages=3, programs_per_unit=2)
_DECODING_BY_POINTERS = Tiles(64, 128, 64, warps=8, stages=2, programs_per_unit=2)

_SCALED = Tiles(128, 256, 128, warps=8, stages=4)
_SCALED_FEW_ROWS = Tiles(64, 128, 256, warps=4, stages=4)
_SCALED_BY_POINTERS = Tiles(128, 128, 128, warps=8, stages=2)


def for_decoding(has_tma: bool, has_few_rows: bool) -> Tiles:
    if not has_tma:
        return _DECODING_BY_POINTERS
    return _DECODING_FEW_ROWS if has_few_rows else _DECODING


def for_scaled(has_tma: bool, has_few_rows: bool) -> Tiles:
    if not has_tma:
        return _SCALED_BY_POINTERS
    return _SCALED_FEW_ROWS if has_few_rows else _SCALED
