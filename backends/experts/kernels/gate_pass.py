"""The gate as a pass of its own, after a product whose kernel has no place for it."""

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.experts.gates import Gate
from compat._backends.experts.kernels.activation import curve, gated
from compat._backends.grouped_gemm.kernels.launching import Repeat, launch
from compat._backends.grouped_gemm.kernels.schedule import span
from compat._backends.grouped_gemm.kernels.tiles import Tiles

_TILES = Tiles(8, 256, 1, warps=4, stages=1, programs_per_unit=12)


@triton.jit(do_not_specialize=["rows"])
def _gate_pass(
    x: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    n: tl.int32,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
    OFFSET: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(n, WIDTH)
    for tile in range(tl.program_id(0), tl.cdiv(rows, HEIGHT) * across, tl.num_programs(0)):
        row, column = span(tile // across * HEIGHT, HEIGHT)[:, None], tile % across * WIDTH
        columns = span(column, WIDTH)[None, :]
        at, exists = row * n + columns, (row < rows) & (columns < n)
        if PAIRING == "none":
            value = curve(tl.load(x + at, exists, 0).to(tl.float32), FUNCTION, SHARPNESS)[0]
        else:
            if PAIRING == "halves":
                gate = tl.load(x + at + row * n, exists, 0).to(tl.float32)
                up = tl.load(x + at + row * n + n, exists, 0).to(tl.float32)
            else:
                both = span(2 * column, 2 * WIDTH)[None, :]
                pairs = tl.load(x + row * 2 * n + both, (row < rows) & (both < 2 * n), 0)
                gate, up = tl.split(pairs.to(tl.float32).reshape(HEIGHT, WIDTH, 2))
            value = gated(gate, up, FUNCTION, LIMIT, SHARPNESS, OFFSET)[0]
        tl.store(out + at, value * tl.load(row_weights + row, row < rows, 0).to(tl.float32), exists)


def gate_pass(x: Tensor, row_weights: Tensor, out: Tensor, gate: Gate) -> Repeat:
    return launch(_gate_pass, _TILES, x.device, (x, row_weights, out), *out.shape, *gate)
