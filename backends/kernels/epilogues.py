"""What becomes of a tile after its main loop, whichever that was.

An epilogue goes through the tile in subtiles of `EPILOGUE_N` columns. A TMA store passes through
shared memory, and a narrow one leaves room for one more stage of the main loop.

`tile` is `(group, rows, off_n)`, with `rows` as in `loaders`.
"""

import triton
import triton.language as tl

from compat._backends.kernels.activations import activate, glu
from compat._backends.kernels.loaders import (
    load_row_factors,
    open_rows,
    split_halves,
    store_rows,
    subtile,
)


@triton.jit
def store_linear(
    acc: tl.tensor,
    tile: tl.tuple,
    bias_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    EPILOGUE_N: tl.constexpr,
) -> None:
    """`out = acc + bias * probs`. The rows of the GEMM's input have had their `probs` already."""
    group, rows, off_n = tile
    out_rows = open_rows(out, None, rows, N, acc.shape[0])
    probs = load_row_factors(probs_ptr, rows, acc.shape[0])
    for first in tl.static_range(0, acc.shape[1], EPILOGUE_N):
        y = subtile(acc, first, EPILOGUE_N)
        if bias_ptr is not None:
            y += _load_bias(bias_ptr, group, off_n + first, N, EPILOGUE_N) * probs
        store_rows(out_rows, y, off_n + first, N)


@triton.jit
def store_activation(
    acc: tl.tensor,
    acc2: tl.tensor,
    tile: tl.tuple,
    bias_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    preact: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.tuple,
    EPILOGUE_N: tl.constexpr,
) -> None:
    """`preact = acc + bias`, and `out = activation(preact) * probs`.

    With halves, `acc` is gate's and `acc2` is up's, and each has N columns in all.
    """
    PAIRING: tl.constexpr = ACTIVATION[1]
    BLOCK_M: tl.constexpr = acc.shape[0]
    WIDTH: tl.constexpr = 2 * EPILOGUE_N if PAIRING == "interleaved" else EPILOGUE_N
    group, rows, off_n = tile
    out_n = tl.multiple_of(N // 2, 16) if PAIRING == "interleaved" else N
    out_rows = open_rows(out, None, rows, out_n, BLOCK_M)
    if preact is not None:
        preact_rows = open_rows(preact, None, rows, 2 * N if PAIRING == "halves" else N, BLOCK_M)
    probs = load_row_factors(probs_ptr, rows, BLOCK_M)
    for first in tl.static_range(0, acc.shape[1], WIDTH):
        y, at = subtile(acc, first, WIDTH), off_n + first
        if bias_ptr is not None:
            y += _load_bias(bias_ptr, 2 * group if PAIRING == "halves" else group, at, N, WIDTH)
        if PAIRING == "halves":
            up = subtile(acc2, first, WIDTH)
            if bias_ptr is not None:
                up += _load_bias(bias_ptr, 2 * group + 1, at, N, WIDTH)
            if preact is not None:
                store_rows(preact_rows, y, at, N, 0)
                store_rows(preact_rows, up, at, N, 1)
            act = glu(y, up, ACTIVATION)[0]
        elif PAIRING == "interleaved":
            if preact is not None:
                left, right = split_halves(y)
                store_rows(preact_rows, left, at, N)
                store_rows(preact_rows, right, at + EPILOGUE_N, N)
            gate, up = tl.split(y.reshape(BLOCK_M, EPILOGUE_N, 2))
            act, at = glu(gate, up, ACTIVATION)[0], tl.multiple_of(at // 2, EPILOGUE_N)
        else:
            if preact is not None:
                store_rows(preact_rows, y, at, N)
            act = activate(y, ACTIVATION)[0]
        store_rows(out_rows, act * probs, at, out_n)


@triton.jit
def _load_bias(
    bias_ptr: tl.tensor, row: tl.tensor, off_n: tl.tensor, N: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    offs_n = off_n + tl.arange(0, WIDTH)
    return tl.load(bias_ptr + row.to(tl.int64) * N + offs_n, offs_n < N, 0)[None, :]
