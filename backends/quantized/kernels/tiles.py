"""Tile sizes for quantised weights. Those with TMA were timed on an H100; the others only fit."""

from compat._backends.grouped_gemm.kernels.tiles import Tiles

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
