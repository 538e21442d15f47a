"""Launches a kernel, and repeats the launch cheaply on other tensors of the same layout.

Triton's own launch binds, specializes and checks every argument each time. For a small GEMM that
takes longer than the kernel, so the GPU would wait for the host.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compat._backends.kernels.configs import TMA_ALIGNMENT as TMA_ALIGNMENT
from compat._backends.kernels.configs import TileConfig
from compat._utils.torch import current_device

Repeat = Callable[..., None]
Run = Callable[..., None]
_MAX_REPEATS = 4096
_this_thread = threading.local()


class Launch:
    """A persistent kernel with its config and constants, which is called with its operands.

    Operands are the kernel's first arguments: tensors, None, and numbers that it is not specialized
    on, such as the number of rows. Their dtypes and alignment must be the same in every call.
    `descriptors` has, by name, a TMA descriptor whose layout that operand takes.
    """

    def __init__(
        self,
        kernel: Any,
        config: TileConfig,
        device: torch.device,
        descriptors: Mapping[str, Any] | None = None,
        **constants: Any,
    ) -> None:
        names = list(kernel.arg_names)
        blocks = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k}
        constants = blocks | constants
        self.programs = programs(config, device)
        self._kernel, self._config, self._index = kernel, config, device.index
        self._constants = [constants[name] for name in names if name in constants]
        self._descriptors = [(names.index(name), d) for name, d in (descriptors or {}).items()]
        self._is_hip = bool(torch.version.hip)
        self._compiled: dict[Hashable, Callable[[Sequence[Any]], None]] = {}

    def __call__(self, *operands: Any) -> None:
        if self._index is not None and self._index != current_device():
            with torch.cuda.device(self._index):  # Triton launches on the current device
                return self(*operands)
        if self._descriptors and not hasattr(_this_thread, "has_context"):
            # Descriptors need a CUDA context, which autograd's threads get only with a launch.
            _this_thread.has_context = operands[0].new_zeros(1) is not None
        specialization = tuple(map(_hip_kind if self._is_hip else type, operands))
        if direct := self._compiled.get(specialization):
            return direct(operands)
        if (compiled := self._public(operands)) is not None:  # None under the interpreter
            self._compiled[specialization] = self._direct(compiled, specialization)
        return None

    def _public(self, operands: Sequence[Any]) -> Any:
        arguments = list(operands)
        for at, descriptor in self._descriptors:
            if operands[at] is not None:
                arguments[at] = dataclasses.replace(descriptor, base=operands[at])
        return self._kernel[(self.programs,)](
            *arguments,
            *self._constants,
            num_warps=self._config.num_warps,
            num_stages=self._config.num_stages,
            enable_fp_fusion=True,  # Triton 3.9 warns unless told, and 3.10 leaves it off
        )

    def _direct(self, compiled: Any, specialization: Hashable) -> Callable[[Sequence[Any]], None]:
        """Calls the compiled kernel's launcher as Inductor does, where this Triton has it so."""
        import triton

        try:
            launcher, handles = compiled.run, (compiled.function, compiled.packed_metadata)
            stream_of = triton.runtime.driver.active.get_current_stream
            knobs = triton.knobs.runtime
        except AttributeError:
            return self._public
        makers = [(at, _unchecked(descriptor)) for at, descriptor in self._descriptors]
        grid, index, constants = self.programs, self._index, self._constants

        def direct(operands: Sequence[Any]) -> None:
            if getattr(knobs.launch_enter_hook, "calls", knobs.launch_enter_hook):  # a profiler
                self._public(operands)
                return
            arguments = [*operands, *constants]
            for at, make in makers:
                if operands[at] is not None:
                    arguments[at] = make(operands[at])
            try:
                launcher(grid, 1, 1, stream_of(index), *handles, None, None, None, *arguments)
            except TypeError:  # it takes other arguments, and has launched nothing
                self._compiled[specialization] = self._public
                self._public(operands)

        return direct


def _hip_kind(operand: Any) -> Hashable:
    """AMD's backend compiles 32-bit addressing for a tensor whose storage allows it."""
    is_tensor = isinstance(operand, Tensor)
    return operand.untyped_storage().nbytes() < 2**31 if is_tensor else type(operand)


def _unchecked(descriptor: Any) -> Callable[[Tensor], Any]:
    """A class of descriptors that are like this one but for their tensor, and skip its checks."""

    def set_base(self: Any, base: Tensor) -> None:
        self.base = base

    return type("Descriptor", (type(descriptor),), {**vars(descriptor), "__init__": set_base})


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
