"""One pass from the activation's gradient to those of the gate's input and the router's weights."""

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.experts.gates import Gate
from compat._backends.experts.kernels.activation import curve, gated
from compat._backends.grouped_gemm.kernels.launching import Repeat, launch
from compat._backends.grouped_gemm.kernels.schedule import span
from compat._backends.grouped_gemm.kernels.tiles import Tiles

_TILES = Tiles(4, 256, 1, warps=4, stages=1, programs_per_unit=12)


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
    return launch(_gate_gradient, _TILES, grad.device, operands, *grad.shape, *gate)
