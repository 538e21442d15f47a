"""Launches a kernel, cheaply once Triton has compiled it.

Triton's public launch binds, specializes and checks every argument each time. For a small GEMM that
takes longer than the kernel, so the GPU would wait for the host. Later launches therefore take the
lowest entry that this Triton has in a form that we know, and the public one if it has none.
"""

import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from compat._backends.kernels.configs import TileConfig
from compat._utils.torch import current_device

_Arguments = ParamSpec("_Arguments")
_Plan = TypeVar("_Plan")
_Entry = Callable[[Sequence[Any]], object]  # takes the operands
_MAX_PLANS = 1024
_MAX_TENSOR_MAPS = 512  # of one operand
_C_ARGUMENTS = "iiiKKppOOOOOO"  # before the kernel's own, in Triton 3.6 for NVIDIA
# What clears each cache that rests on a choice of backend or config.
on_forget: list[Callable[[], object]] = []
_this_thread = threading.local()


def planned(make: Callable[_Arguments, _Plan]) -> Callable[_Arguments, _Plan]:
    """Cache a function that chooses configs and sets up launches, until `forget_plans`."""
    cached = functools.lru_cache(_MAX_PLANS)(make)
    on_forget.append(cached.cache_clear)
    return cast(Callable[_Arguments, _Plan], cached)


def forget_plans() -> None:
    for clear in on_forget:
        clear()


def programs(config: TileConfig, device: torch.device) -> int:
    # The CPU is Triton's interpreter, where a few programs exercise the schedule as well as many.
    return 3 if device.type == "cpu" else _compute_units(device) * config.programs_per_unit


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
        import triton  # late, since it may be missing

        names = list(kernel.arg_names)
        blocks = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k}
        constants = blocks | constants
        self.programs = programs(config, device)
        self._kernel, self._config, self._index = kernel, config, device.index
        self._is_gpu = device.type == "cuda"
        self._constants = [constants[name] for name in names if name in constants]
        self._descriptors = {names.index(name): d for name, d in (descriptors or {}).items()}
        self._kind_of = _hip_kind if torch.version.hip else type
        self._knobs, self._driver = triton.knobs.runtime, triton.runtime.driver
        self._entries: dict[Hashable, _Entry] = {}  # by specialization

    def __call__(self, *operands: Any) -> None:
        specialization = tuple(map(self._kind_of, operands))
        entry, hook = self._entries.get(specialization), self._knobs.launch_enter_hook
        is_profiled = getattr(hook, "calls", hook)
        if entry is None or is_profiled or (self._is_gpu and self._index != current_device()):
            compiled = self._public(operands)  # None under the interpreter
            if compiled is not None and entry is None:
                self._entries[specialization] = self._lowest_entry(compiled, operands)
            return
        try:
            entry(operands)
        except TypeError:  # it takes other arguments, and has launched nothing
            self._entries[specialization] = self._public
            self._public(operands)

    def _public(self, operands: Sequence[Any]) -> Any:
        arguments = list(operands)
        # Triton launches on the current device, wherever the operands are.
        with torch.cuda.device(self._index) if self._is_gpu else nullcontext():
            for at, descriptor in self._descriptors.items():
                if operands[at] is not None:
                    _ensure_context(operands[at])
                    arguments[at] = dataclasses.replace(descriptor, base=operands[at])
            return self._kernel[(self.programs,)](
                *arguments,
                *self._constants,
                num_warps=self._config.num_warps,
                num_stages=self._config.num_stages,
                enable_fp_fusion=True,  # Triton 3.9 warns unless told, and 3.10 leaves it off
            )

    def _lowest_entry(self, compiled: Any, operands: Sequence[Any]) -> _Entry:
        for find in (self._c_function, self._launcher):
            try:
                return find(compiled, operands)
            except (AttributeError, LookupError):
                continue
        return self._public

    def _launcher(self, compiled: Any, operands: Sequence[Any]) -> _Entry:
        """The compiled kernel's launcher, as Inductor calls it."""
        run, handles = compiled.run, (compiled.function, compiled.packed_metadata)
        given = {at: d for at, d in self._descriptors.items() if operands[at] is not None}
        makers = [(at, _unchecked(descriptor)) for at, descriptor in given.items()]
        grid, constants, index = self.programs, self._constants, self._index
        stream_of = self._driver.active.get_current_stream

        def entry(operands: Sequence[Any]) -> None:
            arguments = [*operands, *constants]
            for at, make in makers:
                arguments[at] = make(operands[at])
            run(grid, 1, 1, stream_of(index), *handles, None, None, None, *arguments)

        return entry

    def _c_function(self, compiled: Any, operands: Sequence[Any]) -> _Entry:
        """What that launcher ends in. Its Python, which encodes each descriptor anew, is slow."""
        run, metadata = compiled.run, compiled.metadata
        driver, launch = sys.modules[type(run).__module__], run.launch
        needs_scratch = run.global_scratch_size or run.profile_scratch_size
        if driver._BASE_ARGS_FORMAT != _C_ARGUMENTS or needs_scratch:
            raise LookupError
        if inspect.isfunction(launch):
            launch = inspect.getclosurevars(launch).nonlocals["launcher"]
        template = [self.programs, 1, 1, 0, compiled.function, run.launch_cooperative_grid]
        template += [run.launch_pdl, None, None, compiled.packed_metadata, None, None, None]
        layouts, mapped = list(metadata.tensordesc_meta or ()), []
        numbers: list[tuple[int, int]] = []  # each operand's place, and its place in `template`
        pointers: list[tuple[int, int]] = []
        for at, operand in enumerate(operands):
            if operand is not None and at in self._descriptors:
                maps = _TensorMaps(
                    driver.make_tensordesc_arg, self._descriptors[at], layouts.pop(0)
                )
                mapped.append((at, len(template), maps))
                template += maps.encode(operand)  # a tensor map, and then sizes and strides
                continue
            if operand is not None:
                (pointers if isinstance(operand, Tensor) else numbers).append((at, len(template)))
            template.append(None)
        template += self._constants
        stream_of, index = self._driver.active.get_current_stream, self._index

        def entry(operands: Sequence[Any]) -> None:
            arguments = template.copy()
            arguments[3] = stream_of(index)
            for at, to in numbers:
                arguments[to] = operands[at]
            for at, to in pointers:  # given a tensor, Triton would ask the driver about it
                arguments[to] = operands[at].data_ptr()
            for at, to, maps in mapped:
                arguments[to] = maps.get(operands[at].data_ptr()) or maps.encode(operands[at])[0]
            launch(*arguments)

        return entry


class _TensorMaps(dict[int, Any]):
    """One descriptor's encodings by address. A training loop's tensors return to the same ones."""

    def __init__(self, encode: Callable[[Any, Any], Any], descriptor: Any, layout: Any) -> None:
        self._encode, self._make, self._layout = encode, _unchecked(descriptor), layout

    def encode(self, tensor: Tensor) -> list[Any]:
        if len(self) >= _MAX_TENSOR_MAPS:
            self.clear()
        arguments: list[Any] = self._encode(self._make(tensor), self._layout)
        self[tensor.data_ptr()] = arguments[0]
        return arguments


def _hip_kind(operand: Any) -> Any:
    """AMD's backend compiles 32-bit addressing for a tensor whose storage allows it."""
    is_tensor = isinstance(operand, Tensor)
    return operand.untyped_storage().nbytes() < 2**31 if is_tensor else type(operand)


def _ensure_context(tensor: Tensor) -> None:
    """Descriptors need a CUDA context, which autograd's threads get only with a launch."""
    if not hasattr(_this_thread, "has_context"):
        _this_thread.has_context = tensor.new_zeros(1, dtype=torch.uint8) is not None


def _unchecked(descriptor: Any) -> Callable[[Tensor], Any]:
    """A class of descriptors that are like this one but for their tensor, and skip its checks."""

    def set_base(self: Any, base: Tensor) -> None:
        _ensure_context(base)
        self.base = base

    return type("Descriptor", (type(descriptor),), {**vars(descriptor), "__init__": set_base})


@functools.cache
def _compute_units(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
