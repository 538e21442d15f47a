"""Launches a kernel, and repeats the launch cheaply on other tensors of the same layout.

Triton's own launch binds, specializes and checks every argument each time. For a small GEMM that
takes longer than the kernel, so the GPU would wait for the host.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from compat._backends.kernels.configs import TMA_ALIGNMENT as TMA_ALIGNMENT
from compat._backends.kernels.configs import TileConfig

Repeat = Callable[..., None]
Run = Callable[..., None]
_MAX_REPEATS = 4096


class Launcher:
    """Caches sequences of launches by their inputs' layouts, and replays them."""

    def __init__(self) -> None:
        self._repeats: dict[Hashable, dict[int, Repeat]] = {}
        self._this_thread = threading.local()

    def sequence(self, inputs: Sequence[Any], *key: Hashable) -> Run:
        """Start a sequence of ops, all of which follow from the layouts of `inputs` and from `key`.

        In the first such sequence `run(op, **options)` calls `op.launch(**options)`, which returns
        a `Repeat`. Later sequences call that on the op's tensors instead.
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
        if len(self._repeats) >= _MAX_REPEATS:  # the number of rows can change on each step
            self._repeats.clear()
        repeats = self._repeats.setdefault((inputs[0].get_device(), key, *layouts), {})
        steps = itertools.count()

        def run(op: Any, **options: Any) -> None:
            step = next(steps)
            if repeat := repeats.get(step):
                repeat(*op)
            else:
                repeats[step] = op.launch(**options)

        return run


def launch(
    kernel: Any,
    config: TileConfig,
    device: torch.device,
    operands: Sequence[Any],
    *constants: Any,
) -> Repeat:
    """Call `kernel(*operands, *constants, BLOCK_M, BLOCK_N, BLOCK_K)` with persistent programs.

    An operand is a tensor, a TMA descriptor of one, None, or a number that the kernel is not
    specialized on. The function returned launches again on new operands, which must have the same
    dtypes and alignment, and under a descriptor the same sizes and strides.
    """
    block_m, block_n, block_k, num_warps, num_stages, _ = config
    grid = (programs(config, device), 1, 1)
    constants = (*constants, block_m, block_n, block_k)
    # Triton 3.9 warns unless it is told about FMAs, which its successor leaves out by default.
    jit_launch = functools.partial(
        kernel[grid], num_warps=num_warps, num_stages=num_stages, enable_fp_fusion=True
    )
    compiled = jit_launch(*operands, *constants)  # None under the interpreter
    run = jit_launch if compiled is None else _direct_launch(compiled, grid, device)
    makers = [_descriptor_maker(operand) for operand in operands]

    def repeat(*tensors: Any) -> None:
        pairs = zip(makers, tensors, strict=True)
        run(*[tensor if make is None else make(tensor) for make, tensor in pairs], *constants)

    return repeat if any(makers) else lambda *tensors: run(*tensors, *constants)


def programs(config: TileConfig, device: torch.device) -> int:
    # The CPU is Triton's interpreter, where a few programs exercise the schedule as well as many.
    return 3 if device.type == "cpu" else _compute_units(device) * config.programs_per_unit


def _direct_launch(compiled: Any, grid: tuple[int, int, int], device: torch.device) -> Run:
    """Calls the kernel's launcher as Inductor does, unless a profiler hooks Triton's own launch."""
    import triton

    hooked_launch, runtime = compiled[grid], triton.knobs.runtime
    launcher, handles = compiled.run, (compiled.function, compiled.packed_metadata)
    stream_of = triton.runtime.driver.active.get_current_stream

    def run(*arguments: Any) -> None:
        if getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook):
            hooked_launch(*arguments)
        else:
            launcher(*grid, stream_of(device.index), *handles, None, None, None, *arguments)

    return run


def _descriptor_maker(operand: Any) -> Callable[[Any], Any] | None:
    """For a TMA descriptor, a function that copies it onto another tensor, skipping its checks."""
    if operand is None or isinstance(operand, Tensor | int | float):
        return None
    kind, fields = type(operand), {**vars(operand), "base": None}  # holds no tensor alive

    def make(tensor: Tensor) -> Any:
        descriptor = object.__new__(kind)
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return make


@functools.cache
def _compute_units(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
