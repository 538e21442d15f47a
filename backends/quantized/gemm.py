"""A grouped GEMM with a quantized weight, as one or two launches of our kernels."""

import torch
from torch import Tensor

from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.kernels.dequant_gemm import DequantGemm
from compat._backends.kernels.launch import Run
from compat._backends.kernels.quantize import QuantizeRows
from compat._backends.kernels.scaled_gemm import ScaledGemm
from compat._backends.quantized.weight import QuantizedWeight
from compat._environment.report import Gpu
from compat._registry.kernel_support import has_ragged_tma

_MAX_ROW_LENGTH = 2**15  # that one program can quantize in its registers


def quantized_gemm(
    run: Run,
    gpu: Gpu | None,
    x: Tensor,
    weight: QuantizedWeight,
    offs: Tensor,
    *,
    k_last: bool = False,
    bias: Tensor | None = None,
    xa: Tensor | None = None,
    lora_b: Tensor | None = None,
) -> Tensor:
    """`x @ weight + xa @ lora_b + bias`. With `k_last`, `weight` and `lora_b` are `[E,N,*]`.

    Where the matrix units take the format, x is quantized too; elsewhere the weight is decoded.
    Every operand is contiguous and aligned, and a rank is a multiple of 16.
    """
    (M, K), N = x.shape, weight.shape[1 if k_last else 2]
    qdata, scales, amax, _, format = weight._packed
    k_blocked = weight._k_last == k_last
    out = x.new_empty((M, N))
    shared = (qdata, scales, amax, xa, lora_b, bias, offs, out)
    tma = has_ragged_tma(gpu) and N * x.itemsize % TMA_ALIGNMENT == 0

    if k_blocked and K <= _MAX_ROW_LENGTH and format.has_matrix_units(gpu):
        x_qdata = qdata.new_empty((M, qdata.shape[2]))
        block_scales = None if format.has_float_scales else scales.new_empty((M, scales.shape[1]))
        row_scales = None if format.scale == "e8m0" else x.new_empty(M, dtype=torch.float32)
        run(QuantizeRows(x, x_qdata, block_scales, row_scales), format=format)
        op = ScaledGemm(x_qdata, block_scales, row_scales, *shared)
        run(op, format=format, rank_last=k_last, tma=tma)
    else:
        tma = tma and K * x.itemsize % TMA_ALIGNMENT == 0
        run(DequantGemm(x, *shared), format=format, k_blocked=k_blocked, rank_last=k_last, tma=tma)
    return out
