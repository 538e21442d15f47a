"""Any weight, quantized or not, as the kernels take it."""

from functools import lru_cache

import torch
from torch import Tensor

from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.kernels.operands import Layout, Packing, Weight, layout_of, listed
from compat._backends.layout import Weights
from compat._backends.quantized.weight import QuantizedWeight
from compat._quant.formats import Format


def as_operand(weight: Weights) -> tuple[Layout, Weight]:
    """What a kernel is planned on, and what it is called with."""
    if not isinstance(weight, Tensor):
        return listed(weight)
    if not isinstance(weight, QuantizedWeight):
        return layout_of(weight), Weight(weight)
    qdata, scales, global_scale = weight._qdata, weight._scales, weight._global_scale
    is_aligned = scales.data_ptr() % TMA_ALIGNMENT == 0
    count = 0 if global_scale is None else global_scale.shape[1]
    layout = _packed_layout(
        weight._format, qdata.shape, weight._k, weight._k_last, weight.dtype, is_aligned, count
    )
    return layout, Weight(qdata, None, scales, global_scale)


@lru_cache(maxsize=256)
def _packed_layout(
    format: Format,
    shape: torch.Size,
    k: int,
    k_last: bool,
    dtype: torch.dtype,
    is_aligned: bool,
    global_scales: int,
) -> Layout:
    groups, lines, line_bytes = shape
    blocks = format.grid(1, line_bytes * format.elements_per_byte)[1]
    packing = Packing(format, line_bytes, blocks, global_scales)
    strides = (lines * line_bytes, 1, line_bytes)
    layout = Layout(groups, k, lines, strides, dtype, is_aligned, packing=packing)
    return layout.mT if k_last else layout
