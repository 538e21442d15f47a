"""The activation and its gradient as kernels of their own."""

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.activations import Gate
from compat._backends.kernels.configs import Tiles
from compat._backends.kernels.epilogues import curve, gated
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.scheduler import span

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


_BWD_TILES = Tiles(4, 256, 1, warps=4, stages=1, programs_per_unit=12)


@triton.jit(do_not_specialize=["choices"])
def _gate_gradient(
    kept: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    from_bias: tl.tensor,
    kept_grad: tl.tensor,
    weights_grad: tl.tensor,
    choices: tl.int32,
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
    for tile in range(tl.program_id(0), tl.cdiv(choices, HEIGHT), tl.num_programs(0)):
        choice = span(tile * HEIGHT, HEIGHT)
        row = tl.load(rows + choice, choice < choices, -1).to(tl.int64)[:, None]
        weight = tl.load(row_weights + row, row >= 0, 0).to(tl.float32)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for column in range(0, n, WIDTH):
            columns = span(column, WIDTH)[None, :]
            at, exists = row * n + columns, (row >= 0) & (columns < n)
            incoming = tl.load(grad + at, exists, 0).to(tl.float32)
            scaled = incoming * weight
            if PAIRING == "none":
                x = tl.load(kept + at, exists, 0).to(tl.float32)
                value, slope = curve(x, FUNCTION, SHARPNESS)
                tl.store(kept_grad + at, scaled * slope, exists)
            elif PAIRING == "halves":
                gate = tl.load(kept + at + row * n, exists, 0).to(tl.float32)
                up = tl.load(kept + at + row * n + n, exists, 0).to(tl.float32)
                value, by_gate, by_up = gated(gate, up, FUNCTION, LIMIT, SHARPNESS, OFFSET)
                tl.store(kept_grad + at + row * n, scaled * by_gate, exists)
                tl.store(kept_grad + at + row * n + n, scaled * by_up, exists)
            else:
                both = span(2 * column, 2 * WIDTH)[None, :]
                pair_at, pair_exists = row * 2 * n + both, (row >= 0) & (both < 2 * n)
                pairs = tl.load(kept + pair_at, pair_exists, 0).to(tl.float32)
                gate, up = tl.split(pairs.reshape(HEIGHT, WIDTH, 2))
                value, by_gate, by_up = gated(gate, up, FUNCTION, LIMIT, SHARPNESS, OFFSET)
                pairs = tl.join(scaled * by_gate, scaled * by_up).reshape(HEIGHT, 2 * WIDTH)
                tl.store(kept_grad + pair_at, pairs, pair_exists)
            total += incoming * value
            tl.store(grad + at, value * weight, exists)
        weight_grad = tl.sum(total, 1)
        if from_bias is not None:
            weight_grad += tl.sum(tl.load(from_bias + row, row >= 0, 0).to(tl.float32), 1)
        tl.store(weights_grad + choice, weight_grad, choice < choices)


def gate_gradient(
    kept: Tensor,
    grad: Tensor,
    rows: Tensor,
    row_weights: Tensor,
    from_bias: Tensor | None,
    kept_grad: Tensor,
    weights_grad: Tensor,
    gate: Gate,
) -> Repeat:
    """`grad` is overwritten with the weighted activation. `kept_grad` may be `kept` itself.

    `from_bias` is what the down bias adds to the gradient of each row's weight.
    """
    operands = (kept, grad, rows, row_weights, from_bias, kept_grad, weights_grad)
    return launch(_gate_gradient, _BWD_TILES, grad.device, operands, *grad.shape, *gate)
