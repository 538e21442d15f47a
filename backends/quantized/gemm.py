"""A product with a quantised weight, as one or two launches of our kernels."""

import torch
from torch import Tensor

from compat._backends.kernels import configs
from compat._backends.kernels.configs import has_few_rows
from compat._backends.kernels.dequant_gemm import decoding_product
from compat._backends.kernels.launch import TMA_ALIGNMENT, Run
from compat._backends.kernels.quantize_rows import quantize_rows
from compat._backends.kernels.scaled_gemm import scaled_product
from compat._backends.quantized.weight import QuantizedWeight
from compat._environment.report import Gpu
from compat._registry.kernel_support import converts_ocp_fp8, has_ragged_tma

_LONGEST_ROW = 2**15  # that one program can quantise in its registers


def multiply(
    run: Run,
    gpu: Gpu | None,
    x: Tensor,
    weight: QuantizedWeight,
    offs: Tensor,
    *,
    k_last: bool = False,
    bias: Tensor | None = None,
    low: Tensor | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """`x @ weight + low @ factor + bias`. With `k_last`, the weight and the factor are `[E,N,K]`.

    Every operand is contiguous and aligned, and a rank is a multiple of 16.
    """
    (rows, k), n = x.shape, weight.shape[1 if k_last else 2]
    qdata, scales, amax, _, format = weight._packed
    along_blocks = weight._k_last == k_last
    out = x.new_empty((rows, n))
    operands = (qdata, scales, amax, low, factor, bias, offs, out)
    is_few = has_few_rows(rows, qdata.shape[0])
    has_tma = has_ragged_tma(gpu) and n * x.itemsize % TMA_ALIGNMENT == 0

    if along_blocks and k <= _LONGEST_ROW and format.has_matrix_units(gpu):
        quantized = (
            qdata.new_empty((rows, qdata.shape[2])),
            None if format.has_float_scales else scales.new_empty((rows, scales.shape[1])),
            None if format.scale == "e8m0" else x.new_empty(rows, dtype=torch.float32),
        )
        run(quantize_rows, (x, *quantized), format)
        launch = (configs.for_scaled(has_tma, is_few), has_tma)
        run(scaled_product, (*quantized, *operands), format, k_last, *launch)
    else:
        has_tma = has_tma and k * x.itemsize % TMA_ALIGNMENT == 0
        launch = (configs.for_decoding(has_tma, is_few), has_tma)
        settings = (format, along_blocks, k_last, converts_ocp_fp8(gpu))
        run(decoding_product, (x, *operands), *settings, *launch)
    return out
