"""What the workers do. They replace parts of the kernels' host code, so no other process may."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
import triton
from torch import Tensor

from compat._backends import problem
from compat._backends.grouped_gemm import dispatch
from compat._backends.kernels import configs, scheduler, tuned
from compat._backends.kernels.configs import FEW_ROWS, TileConfig, Variant
from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.launch import Launch, forget_plans
from compat._backends.kernels.wgrad import Wgrad
from compat._backends.tuning.candidates import Limits
from compat._backends.tuning.steps import Step
from compat._backends.tuning.workloads import Workload
from compat._environment.report import Gpu
from compat._registry.kernel_support import triton_obstacles
from compat._utils.errors import Unsupported
from compat._utils.memory import dirty_memory

STAND_IN_EXPERTS = 2
_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_SECONDS = 3, 15, 1.5
_FLUSH_BYTES = 2**28  # more than any L2
_Name = TypeVar("_Name")


class Machine(NamedTuple):
    gpu: Gpu | None
    names: tuned.Entry  # as the file has them
    limits: Limits
    free_memory: int


def synchronize() -> None:
    """Raises if a kernel has faulted, after which the process cannot use the GPU."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def survey() -> Machine:
    gpu = problem.gpu_at(_device())
    if obstacles := triton_obstacles(gpu):
        raise Unsupported(f"Triton cannot run here: {'; '.join(obstacles)}")
    if _device().type == "cpu":  # the interpreter has no limits, and any will do
        return Machine(gpu, tuned.machine_of(gpu), Limits(2**17, 32), 2**40)
    driver = triton.runtime.driver.active
    shared_memory = driver.utils.get_device_properties(0)["max_shared_mem"]
    limits = Limits(shared_memory, driver.get_current_target().warp_size)
    return Machine(gpu, tuned.machine_of(gpu), limits, torch.cuda.mem_get_info()[0])


def launched(workload: Workload) -> list[Variant]:
    """The variants that a step launches, which are fewer than its plan asks for."""
    found: list[Variant] = []
    with _intercepting({}, lambda variant, *_: found.append(variant)), _no_launches():
        _stand_in(workload)()
    return list(dict.fromkeys(found))


def compile_kernel(workload: Workload, variant: Variant, config: TileConfig) -> None:
    """Fills Triton's cache on disk, by launching only that kernel, on empty groups."""
    calls = []

    def keep(called: Variant, call: "functools.partial[Any]") -> None:
        if called == variant:
            calls.append(call)

    def emptied(value: Any) -> Any:
        is_index = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
        return torch.zeros_like(value) if is_index else value

    with (
        patch.object(scheduler, "_MIN_BLOCK_E", scheduler.block_e(workload.experts)),
        _intercepting({variant: config}, keep),
        _no_launches(),
    ):
        _stand_in(workload)()
    for call in calls:
        call.func(*map(emptied, call.args), **{k: emptied(v) for k, v in call.keywords.items()})
    synchronize()


@functools.lru_cache(maxsize=1)
def _step(workload: Workload) -> Step:
    step = Step(workload, _device())
    with _intercepting({}, lambda *_: None), dirty_memory():
        step()  # compiles the kernels that are not tuned
    assert step.expected
    return step


def load(workload: Workload) -> None:
    """Does the slow part of the calls that follow, so that they can have a short timeout."""
    _step(workload)


def check_config(workload: Workload, variant: Variant, config: TileConfig) -> None:
    step = _step(workload)
    with _intercepting({variant: config}, lambda _, call: call()):
        _check(step, "triton")


def time_configs(
    workload: Workload, variant: Variant, candidates: Sequence[TileConfig]
) -> dict[TileConfig, float]:
    """Replays the variant's launch alone, on the operands that it gets in a step."""
    runs: dict[TileConfig, Callable[[], object]] = {}
    operands: dict[Hashable, Any] = {}  # shared, unless a config changes a buffer's shape

    def keep(config: TileConfig, called: Variant, call: "functools.partial[Any]") -> None:
        call()
        if called == variant and config not in runs:
            values = (*call.args, *call.keywords.values())
            shapes = tuple(getattr(value, "shape", None) for value in values)
            args, keywords = operands.setdefault(shapes, (call.args, call.keywords))
            runs[config] = functools.partial(call.func, *args, **keywords)

    step = _step(workload)
    for config in candidates:
        with _intercepting({variant: config}, functools.partial(keep, config)):
            step()
    with torch.no_grad():
        return interleaved(runs, _device())


def check_backend(workload: Workload, name: str) -> bool | None:
    """Whether it syncs, or None if it has an obstacle. Ours runs on the tiles in the file."""
    tuned.for_gpu.cache_clear()
    forget_plans()
    step = _step(workload)
    asked = problem.Problem.of_call(step.x, step.weights[0])
    if dispatch.obstacles_of(name, asked):
        return None
    _check(step, name)
    return dispatch.BACKENDS[name].syncs(asked)


def time_backends(workload: Workload, names: Sequence[str]) -> dict[str, float]:
    step = _step(workload)
    return interleaved({name: functools.partial(step, name) for name in names}, _device())


def default_backend(workload: Workload) -> str | None:
    step = _step(workload)
    return dispatch.untuned_choice(problem.Problem.of_call(step.x, step.weights[0]))


def interleaved(
    runs: Mapping[_Name, Callable[[], object]], device: torch.device
) -> dict[_Name, float]:
    """Median milliseconds. They take shuffled turns, because a GPU's clock drifts with its heat."""
    flush = torch.empty(_FLUSH_BYTES * (device.type == "cuda"), dtype=torch.uint8, device=device)

    def timed(run: Callable[[], object]) -> Callable[[], float]:
        if device.type == "cpu":
            began = time.perf_counter()
            run()
            return functools.partial(float, 1e3 * (time.perf_counter() - began))
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        run()
        end.record()
        return functools.partial(start.elapsed_time, end)

    samples: dict[_Name, list[float]] = {name: [] for name in runs}
    enough = time.monotonic() + _ENOUGH_SECONDS
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and time.monotonic() > enough:
            break
        order = random.sample(list(runs), len(runs))
        if device.type == "cuda":  # so that the first turn does not find the GPU idle
            runs[order[-1]]()
        readings = {name: timed(runs[name]) for name in order}
        synchronize()
        for name, read in readings.items():
            samples[name].append(read())
    return {name: statistics.median(times) for name, times in samples.items()}


def _check(step: Step, backend: str) -> None:
    with dirty_memory():
        results = step(backend)
    try:
        step.check(results)
    except ValueError:
        _step.cache_clear()  # a kernel that is wrong may have written anywhere
        raise


def _device() -> torch.device:
    return problem.device_at(0 if torch.cuda.is_available() else -1)


def _stand_in(workload: Workload) -> Step:
    """A step with the same kernels, so small that every worker can hold one."""
    experts = min(workload.experts, STAND_IN_EXPERTS)
    tokens = FEW_ROWS * experts // workload.top_k + (workload.rows > FEW_ROWS * workload.experts)
    return Step(workload._replace(experts=experts, tokens=max(tokens, 1)), _device())


def _no_launches() -> Any:
    return patch.object(Launch, "__call__", lambda *_: None)


@contextmanager
def _intercepting(
    trial: Mapping[Variant, TileConfig],
    on_call: Callable[[Variant, "functools.partial[Any]"], object],
) -> Iterator[None]:
    """Plans on `trial` and the defaults, and hands each GEMM's and wgrad's call to `on_call`."""
    asked: list[Variant] = []
    variants: dict[object, Variant] = {}

    def choose(gpu: Gpu | None, variant: Variant) -> TileConfig:
        asked.append(variant)
        return trial.get(variant) or configs.default(gpu, variant)

    def init(op: object, original: Any, /, *args: Any, **keywords: Any) -> None:
        original(op, *args, **keywords)
        variants[op] = asked[-1]

    def call(op: object, original: Any, /, *args: Any, **keywords: Any) -> None:
        on_call(variants[op], functools.partial(original.__get__(op), *args, **keywords))

    with ExitStack() as stack:
        stack.enter_context(patch.object(configs, "choose", choose))
        for kind in (Gemm, Wgrad):
            for name, wrapper in (("__init__", init), ("__call__", call)):
                method = functools.partialmethod(wrapper, getattr(kind, name))
                stack.enter_context(patch.object(kind, name, method))
        stack.callback(forget_plans)
        forget_plans()
        yield
