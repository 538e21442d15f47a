"""Any weight, quantized or not, as the kernels take it."""

from torch import Tensor

from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.kernels.operands import Layout, Packing, Weight, layout_of, listed
from compat._backends.layout import Weights
from compat._backends.quantized.weight import QuantizedWeight


def as_operand(weight: Weights) -> tuple[Layout, Weight]:
    """What a kernel is planned on, and what it is called with."""
    if not isinstance(weight, Tensor):
        return listed(weight)
    if not isinstance(weight, QuantizedWeight):
        return layout_of(weight), Weight(weight)
    qdata, scales, global_scale, k, format = weight._packed
    groups, lines, line_bytes = qdata.shape
    is_aligned = scales.data_ptr() % TMA_ALIGNMENT == 0
    count = 0 if global_scale is None else global_scale.shape[1]
    packing = Packing(format, line_bytes, scales.shape[1], count)
    strides = (lines * line_bytes, 1, line_bytes)
    layout = Layout(groups, k, lines, strides, weight.dtype, is_aligned, packing=packing)
    return layout.mT if weight._k_last else layout, Weight(qdata, None, scales, global_scale)
