"""Training steps through the library's entry points, on inputs that take each of its branches.

No kernel runs, so the values mean nothing.
"""

from itertools import cycle, product
from unittest.mock import patch

import torch
from torch import nn

import compat
from compat._backends.activations import FUNCTIONS, Activation
from compat._backends.kernels.operands import Layout
from compat._backends.kernels.wgrad import Wgrad
from compat._backends.moe.block import run_block
from compat._backends.moe.operands import Experts, Projection
from compat._backends.problem import device_at
from compat._backends.quantized.operand import as_operand
from compat._backends.quantized.weight import quantized_as
from compat._quant.formats import FORMATS, WEIGHT_FORMATS

HALVES = (torch.bfloat16, torch.float16)
FEW_ROWS, SOME_ROWS, MANY_ROWS = 16, 512, 2**15
MANY_GROUPS = 512
# K and N: whole vectors in each size that a tile is cut to; aligned for TMA alone; not aligned.
SIZES = (*product((64, 128, 256), repeat=2), (136, 136), (63, 63), (255, 255), (1, 1))
ACTIVATIONS = (
    *(Activation(function, "halves") for function in FUNCTIONS),
    *(Activation(function, "none") for function in FUNCTIONS),
    Activation("silu", "interleaved", 7.0, 1.702, 1.0),  # gpt-oss's
    Activation("silu", "halves", 7.0),
)


def trained(*shape, dtype):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def step(out, *inputs):
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    torch.autograd.grad(out, wanted, torch.empty_like(out))


def gemm_step(x, weight, bias=None, offs_dtype=torch.int32):
    offs = torch.empty(len(weight), dtype=offs_dtype)
    step(compat.grouped_mm(x, weight, offs, bias=bias, backend="triton"), x, weight, bias)


def gemms(dtypes=(*HALVES, torch.float32)):
    for dtype, rows, (k, n) in product(dtypes, (MANY_ROWS, FEW_ROWS), SIZES):
        x, bias = trained(rows, k, dtype=dtype), trained(4, n, dtype=dtype)
        gemm_step(x, trained(4, n, k, dtype=dtype).mT, bias)
        gemm_step(x, trained(4, k, n, dtype=dtype), offs_dtype=torch.int64)
        gemm_step(x, trained(MANY_GROUPS, n, k, dtype=dtype).mT)


def gemms_in_tf32():
    with patch.object(torch.backends.cuda, "matmul") as matmul:
        matmul.fp32_precision = "tf32"
        gemms([torch.float32])


def gemms_of_views():
    """Strides of zero rule out TMA, and strides of two any vector."""
    for dtype in HALVES:
        x = trained(1, 256, dtype=dtype).expand(MANY_ROWS, -1)
        gemm_step(x, trained(1, 256, 256, dtype=dtype).expand(4, -1, -1))
        gemm_step(x, trained(4, 256, 512, dtype=dtype)[..., ::2])


def quantized(groups, k, n, format, dtype):
    return compat.quantize(torch.zeros(groups, k, n, dtype=dtype), format)


def quantized_gemms():
    for format, dtype, (k, n) in product(WEIGHT_FORMATS, HALVES, [(256, 256), (255, 255)]):
        weight = quantized(4, k, n, format, dtype)
        for rows, bias in product(
            (MANY_ROWS, SOME_ROWS, FEW_ROWS), (None, torch.empty(4, n, dtype=dtype))
        ):
            gemm_step(trained(rows, k, dtype=dtype), weight, bias)


def quantized_variants():
    """Other libraries' scales, and the FP8 dgrad, whose gradient's rows are quantized whole."""
    formats = [FORMATS["nvfp4_factor"], FORMATS["nvfp4_divisor"]]
    formats += [FORMATS["int4"]._replace(scale=scale) for scale in ("float16", "float32")]
    weights = [quantized_as(torch.zeros(4, 256, 256), format, halves=True) for format in formats]
    for n in (128, 4096, 2**15):
        weights.append(compat.quantize(torch.zeros(2, 256, n), "fp8", fp8_dgrad=True))
    for weight, rows in product(weights, (SOME_ROWS * 4, FEW_ROWS)):
        gemm_step(trained(rows, 256, dtype=torch.bfloat16), weight)


def quantized_rows():
    """A program quantizes whole rows, so each length has a tile of its own."""
    for format, power in product(WEIGHT_FORMATS, range(5, 17)):
        x = torch.empty(MANY_ROWS // 32, 2**power, dtype=torch.bfloat16)
        weight = quantized(1, 2**power, 16, format, x.dtype)
        compat.grouped_mm(x, weight, torch.empty(1, dtype=torch.int32), backend="triton")


def block_step(act, dtype, rank, is_transposed, *, format=None, tokens=1024, groups=4, size=256):
    def projection(outputs, has_bias):
        def matrices(*shape):
            return trained(groups, *(shape[::-1] if is_transposed else shape), dtype=dtype)

        weight = matrices(outputs, size)
        if format:
            weight = quantized(groups, size, outputs, format, dtype)
            weight = weight if is_transposed else weight.mT
        bias = trained(groups, outputs, dtype=dtype) if has_bias else None
        lora = (matrices(rank, size), matrices(outputs, rank)) if rank else ()
        return Projection(weight, bias, *lora)

    # As in transformers, where the experts that are transposed have a bias.
    up = projection(size if act.pairing == "none" else 2 * size, is_transposed)
    experts = Experts(up, act, projection(size, is_transposed), is_transposed)
    x, topk_ids = trained(tokens, size, dtype=dtype), torch.zeros(tokens, 8, dtype=torch.int64)
    topk_weights = trained(tokens, 8, dtype=torch.float32 if is_transposed else dtype)
    with torch.no_grad():
        run_block(x, topk_ids, topk_weights, experts, "triton")
    out = run_block(x, topk_ids, topk_weights, experts, "triton")
    step(out, x, topk_weights, *up[:4], *experts.down[:4])


def blocks():
    for act, dtype, rank, is_transposed in product(ACTIVATIONS, HALVES, (16, 0), (False, True)):
        block_step(act, dtype, rank, is_transposed)
    for rank, is_transposed in product((3, 32, 64, 128), (False, True)):
        block_step(ACTIVATIONS[0], torch.bfloat16, rank, is_transposed, groups=MANY_GROUPS)


def public_ops():
    """Rows that come sorted, and each form of weight in both orientations."""
    dtype, offs = torch.bfloat16, torch.empty(4, dtype=torch.int32)
    x, probs = trained(1024, 256, dtype=dtype), trained(1024, dtype=torch.float32)
    for k_last, is_listed, is_pair, rank in product(
        (True, False), (True, False), (True, False), (16, 0)
    ):

        def weight(k, n, k_last=k_last):
            return trained(4, n, k, dtype=dtype).mT if k_last else trained(4, k, n, dtype=dtype)

        weights = [weight(256, 256), weight(256, 256 if is_pair else 512), weight(256, 256)]
        gate, up, down = (list(w) if is_listed else w for w in weights)
        lora = (weight(256, rank), weight(rank, 512), 1.0) if rank else None
        gate_up = (gate, up) if is_pair else up
        out = compat.grouped_mlp(
            x, gate_up, down, offs, probs=probs if rank else None, gate_up_lora=lora
        )
        step(out, x, *weights[not is_pair :])


def accumulating_wgrads():
    x, offs = torch.empty(1024, 256, dtype=torch.bfloat16), torch.empty(4, dtype=torch.int32)
    rows, buffers = Layout.of_rows(256, x.dtype), torch.empty(4, 256, 256)
    for layout, out in map(as_operand, (buffers, buffers.unbind())):
        Wgrad(device_at(x.get_device()), rows, rows, layout, accumulates=True)(x, x, offs, out)


def quantized_blocks():
    for act, dtype in zip(ACTIVATIONS, cycle(HALVES)):
        block_step(act, dtype, 0, False, format="fp8")
    for format, tokens, is_transposed in product(WEIGHT_FORMATS, (1024, 64, 2), (False, True)):
        block_step(ACTIVATIONS[0], torch.bfloat16, 16, is_transposed, format=format, tokens=tokens)


def adapters():
    for dtype, rank, rows in product(HALVES, (3, 16, 32, 64), (FEW_ROWS, MANY_ROWS)):
        for lora_dtype, dropout, needs_dgrad in product((dtype, torch.float32), (0, 0.1), (1, 0)):
            model = nn.Sequential(nn.Linear(64, 64, dtype=dtype))
            compat.apply_lora(model, ["0"], r=rank, dtype=lora_dtype, dropout=dropout)
            x = trained(rows, 64, dtype=dtype).requires_grad_(bool(needs_dgrad))
            with patch.multiple(
                torch, is_autocast_enabled=lambda _: True, get_autocast_dtype=lambda _, d=dtype: d
            ):
                out = model(x)
            step(out, x, *model.parameters())


CASES = (
    gemms,
    gemms_in_tf32,
    gemms_of_views,
    quantized_gemms,
    quantized_variants,
    quantized_rows,
    blocks,
    public_ops,
    accumulating_wgrads,
    quantized_blocks,
    adapters,
)
