"""Launches a kernel, and repeats the launch cheaply on other tensors of the same layout.

Triton's own launch binds, specialises and checks every argument each time. For a small product
that takes longer than the kernel, so the GPU would wait for the host.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from compat._backends.kernels.configs import Tiles

Repeat = Callable[..., None]
Run = Callable[..., None]
TMA_ALIGNMENT = 16  # bytes
_MOST_REPEATS = 4096


class Launcher:
    """Remembers launches by their inputs' layouts, and repeats them when those come again."""

    def __init__(self) -> None:
        self._repeats: dict[Hashable, dict[int, Repeat]] = {}
        self._this_thread = threading.local()

    def sequence(self, inputs: Sequence[Any], *settings: Hashable) -> Run:
        """For launches whose order and operands' layouts follow from these inputs and settings.

        `run(first, tensors, *arguments)` calls `first(*tensors, *arguments)` the first time, which
        launches and returns its `Repeat`. Later sequences call that instead.
        """
        if not hasattr(self._this_thread, "has_context"):
            # TMA descriptors need a current CUDA context, which a thread, such as autograd's,
            # gets only with its first launch.
            inputs[0].new_zeros(1)
            self._this_thread.has_context = True
        layouts = [
            None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % TMA_ALIGNMENT)
            for t in inputs
        ]
        if len(self._repeats) >= _MOST_REPEATS:  # the number of rows can change on each step
            self._repeats.clear()
        repeats = self._repeats.setdefault((inputs[0].get_device(), settings, *layouts), {})
        steps = itertools.count()

        def run(first: Callable[..., Repeat], tensors: Sequence[Any], *arguments: Any) -> None:
            step = next(steps)
            if repeat := repeats.get(step):
                repeat(*tensors)
            else:
                repeats[step] = first(*tensors, *arguments)

        return run


def launch(
    kernel: Any,
    tiles: Tiles,
    device: torch.device,
    operands: Sequence[Any],
    *constants: Any,
) -> Repeat:
    """Call `kernel(*operands, *constants, HEIGHT, WIDTH, DEPTH)` with persistent programs.

    An operand is a tensor, a TMA descriptor of one, None, or a number that the kernel is not
    specialised on. The function returned launches again on new ones, with the same dtypes and
    alignment, and under a descriptor the same sizes and strides.
    """
    grid = (programs(tiles, device), 1, 1)
    rest = (*constants, tiles.height, tiles.width, tiles.depth)
    # Triton 3.9 warns unless it is told about FMAs, which its successor leaves out by default.
    usual = functools.partial(
        kernel[grid], num_warps=tiles.warps, num_stages=tiles.stages, enable_fp_fusion=True
    )
    compiled = usual(*operands, *rest)
    run = usual if compiled is None else _direct(compiled, grid, device)  # None: interpreted
    makers = [_remaker(operand) for operand in operands]

    def repeat(*again: Any) -> None:
        run(*[t if make is None else make(t) for make, t in zip(makers, again, strict=True)], *rest)

    return repeat if any(makers) else lambda *again: run(*again, *rest)


def programs(tiles: Tiles, device: torch.device) -> int:
    # The CPU is Triton's interpreter, where a few programs exercise the schedule as well as many.
    return 3 if device.type == "cpu" else _compute_units(device) * tiles.programs_per_unit


def _direct(compiled: Any, grid: tuple[int, int, int], device: torch.device) -> Callable[..., None]:
    """Calls the kernel's launcher as Inductor does, unless a profiler hooks Triton's own way."""
    import triton

    usual, runtime = compiled[grid], triton.knobs.runtime
    launcher, handles = compiled.run, (compiled.function, compiled.packed_metadata)
    stream_of = triton.runtime.driver.active.get_current_stream

    def run(*arguments: Any) -> None:
        if getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook):
            usual(*arguments)
        else:
            launcher(*grid, stream_of(device.index), *handles, None, None, None, *arguments)

    return run


def _remaker(operand: Any) -> Callable[[Any], Any] | None:
    """For a descriptor, a function that gives its like for another tensor, without the checks."""
    if operand is None or isinstance(operand, Tensor | int | float):
        return None
    kind, fields = type(operand), {**vars(operand), "base": None}  # holds no tensor alive

    def remake(tensor: Tensor) -> Any:
        descriptor = object.__new__(kind)
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return remake


@functools.cache
def _compute_units(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
