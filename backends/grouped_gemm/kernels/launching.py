"""Launches a kernel, and repeats the launch cheaply on other tensors of the same layout.

Triton's own launch binds, specialises and checks every argument each time. For a small product
that takes longer than the kernel, so the GPU would wait for the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.kernels.tiles import Tiles

Repeat = Callable[..., None]


def launch(
    kernel: Any,
    tiles: Tiles,
    device: torch.device,
    operands: Sequence[Any],
    *constants: Any,
) -> Repeat:
    """Call `kernel(*operands, *constants, HEIGHT, WIDTH, DEPTH)` with persistent programs.

    An operand is a tensor, a TMA descriptor of one, or None. The function returned launches again
    on new tensors, which must have the same sizes, strides, dtypes and alignment.
    """
    grid = (_compute_units(device) * tiles.programs_per_unit, 1, 1)
    rest = (*constants, tiles.height, tiles.width, tiles.depth)
    compiled = kernel[grid](*operands, *rest, num_warps=tiles.warps, num_stages=tiles.stages)
    run = (compiled or kernel)[grid]  # the interpreter compiles nothing
    makers = [_remaker(operand) for operand in operands]

    def repeat(*tensors: Tensor | None) -> None:
        run(
            *[t if make is None else make(t) for make, t in zip(makers, tensors, strict=True)],
            *rest,
        )

    return repeat


def _remaker(operand: Any) -> Callable[[Any], Any] | None:
    """For a descriptor, a function that gives its like for another tensor, without the checks."""
    if operand is None or isinstance(operand, Tensor):
        return None
    kind, fields = type(operand), {**vars(operand), "base": None}  # holds no tensor alive

    def remake(tensor: Tensor) -> Any:
        descriptor = object.__new__(kind)
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return remake


@functools.cache
def _compute_units(device: torch.device) -> int:
    if device.type == "cpu":  # Triton's interpreter
        return 3
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
