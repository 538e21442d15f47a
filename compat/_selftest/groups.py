"""The child's side: the groups of cases, and running a case or timing a backend."""

import functools
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple
from unittest import SkipTest

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import compat
from compat._backends.grouped_gemm.backend import TakesQuantized
from compat._backends.grouped_gemm.dispatch import BACKENDS
from compat._environment.gpus import current_gpu
from compat._environment.importing import Failure
from compat._quant.formats import WEIGHT_FORMATS
from compat._registry import capabilities
from compat._registry.kernel_support import GEMM_LIBRARIES
from compat._registry.precision import recipe_name
from compat._selftest.cases import checkpoints, expert_block, grouped_gemm, lora, quantized
from compat._selftest.cases.experts import EXPERTS, QUANTIZED_EXPERTS
from compat._selftest.cases.grouped_gemm import GEMMS, GRADIENTS, reference
from compat._selftest.cases.lora import USUAL
from compat._selftest.cases.quantized import FORMATS, QUANTIZED
from compat._selftest.cases.recipes import (
    IN_RECIPE,
    STATELESS,
    fresh_te,
    recipe_named,
    why_unsupported,
)
from compat._selftest.running import Need, Outcome, Plan, Shape, Timing
from compat._selftest.suite import Suite, assert_within, error
from compat._utils.memory import dirty_memory

_SECONDS = 0.15  # for one measurement
# A backend may quantize x as well.
_LIMITS = {
    name: 0.06 if format.elements_per_byte == 1 else 0.2 for name, format in WEIGHT_FORMATS.items()
}


class Group(NamedTuple):
    name: str
    suite: Suite
    subject: object  # what each case is given
    obstacles: Callable[[], list[str]] = list
    needed: Need = None
    context: Callable[[], AbstractContextManager[None]] = dirty_memory


def plan() -> list[Plan]:
    return [
        Plan(name, tuple(group.suite), "; ".join(group.obstacles()), group.needed)
        for name, group in _groups().items()
    ]


def run_case(name: str, case: str) -> Outcome:
    group, start = _groups()[name], time.perf_counter()
    try:
        with group.context():
            group.suite[case](group.subject)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # or the next case would be blamed for its fault
    except SkipTest as skip:
        return Outcome(case, "skipped", str(skip))
    except Exception as error:
        reason = str(error) if type(error) is AssertionError else Failure.of(error).description
        return Outcome(case, "failed", reason, time.perf_counter() - start, traceback.format_exc())
    return Outcome(case, "passed", seconds=time.perf_counter() - start)


@functools.cache
def _groups() -> dict[str, Group]:
    gpu = current_gpu()
    device = "cuda" if gpu else "cpu"
    blas = next(
        n for n, library in GEMM_LIBRARIES.items() if not gpu or library.vendor == gpu.vendor
    )
    groups = [
        *(group for backend in BACKENDS for group in _of_backend(backend, device, blas)),
        *(
            _of_recipe(name, grouped_gemm.Runner(blas, device, torch.bfloat16))
            for name in STATELESS
        ),
        Group("lora/torch", lora.ON_TORCH, device, needed="always"),
        *(_on_te(f"lora/{kind}", lora.ON_TE, kind) for kind in USUAL),
        Group("checkpoint/torch", checkpoints.OF_TORCH, device, needed="always"),
        _on_te("checkpoint/te", checkpoints.OF_TE, None),
    ]
    return {group.name: group for group in groups}


def _of_backend(backend: str, device: str, blas: str) -> Iterator[Group]:
    needs: dict[str, Need] = {"triton": "always", "torch": "always", blas: "with TE"}
    needed, setting = needs.get(backend), (backend, device, torch.bfloat16)
    obstacles = partial(_gemm_obstacles, run := grouped_gemm.Runner(*setting))
    yield Group(f"grouped_mm/{backend}", GEMMS, run, obstacles, needed)
    yield Group(f"experts/{backend}", EXPERTS, expert_block.Runner(*setting), obstacles, needed)
    needed = None if backend == blas else needed  # whose formats depend on the GPU
    for format in quantized.FORMATS if isinstance(BACKENDS[backend], TakesQuantized) else ():
        in_format, suite = quantized.Runner(*setting, format), Suite(QUANTIZED | QUANTIZED_EXPERTS)
        obstacles = partial(_gemm_obstacles, in_format)
        yield Group(f"{format}/{backend}", suite, in_format, obstacles, needed)


def _gemm_obstacles(run: grouped_gemm.Runner | quantized.Runner) -> list[str]:
    if run.backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return ["TRITON_INTERPRET=1 keeps its kernels off the GPU"]
    return grouped_gemm.obstacles_of(run.backend, run.operands([1], 128, 128))


def _of_recipe(name: str, run: grouped_gemm.Runner) -> Group:
    def obstacles() -> list[str]:
        operands = run.operands([1], 128, 128)
        return why_unsupported(name) or grouped_gemm.obstacles_of(
            run.backend, operands, recipe_named(name)
        )

    return Group(f"recipe/{recipe_name(name)}", IN_RECIPE, (run, name), obstacles)


def _on_te(name: str, suite: Suite, subject: object) -> Group:
    def obstacles() -> list[str]:
        return capabilities.obstacles("grouped_linear", current_gpu())  # which every TE 2.x has

    return Group(name, suite, subject, obstacles, "with TE", fresh_te)


def explain(shape: Shape) -> tuple[str | None, dict[str, tuple[str, ...]]]:
    """What `auto` takes, and each backend's obstacles."""
    explanation = compat.explain_grouped_mm(*_operands(shape)[:3])
    return explanation.backend, dict(explanation.obstacles)


def measure(shape: Shape, backend: str) -> Timing:
    """Check the backend's result, and time it only if that is right."""
    x, weight, offs, grad = _operands(shape)

    def forward() -> Tensor:
        return compat.grouped_mm(x, weight, offs, backend=backend)

    def training() -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), [t for t in (x, weight) if t.requires_grad], grad)

    with torch.no_grad():
        values = compat.dequantize(weight)
        errors = {"the result": _error_by_rows(forward(), reference(x, values, offs))}
        expected = reference(grad, values.mT, offs)
    errors[GRADIENTS[0]] = _error_by_rows(training()[0], expected)
    assert_within(errors, _LIMITS.get(shape.precision, 0.01))
    return Timing("passed", forward_ms=_milliseconds(forward), training_ms=_milliseconds(training))


def _error_by_rows(actual: Tensor, expected: Tensor) -> float:
    """In pieces, since a whole result may not fit in float64."""
    pieces = zip(actual.split(4096), expected.split(4096), strict=True)
    return float(torch.tensor([error(*pair) for pair in pieces]).max())  # which keeps a NaN


@functools.lru_cache(maxsize=1)
def _operands(shape: Shape) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With uneven routing, and the weight stored as models store it."""
    is_quantized, device = shape.precision in FORMATS, "cuda" if current_gpu() else "cpu"
    dtype = torch.bfloat16 if is_quantized else getattr(torch, shape.precision)
    torch.manual_seed(0)
    popularity = (0.5 * torch.randn(shape.experts)).exp()
    offs = (popularity.cumsum(0) / popularity.sum() * shape.rows).int().clamp(max=shape.rows)
    offs[-1] = shape.rows
    x, stored, grad = (
        torch.randn(size, device=device, dtype=dtype)
        for size in (
            (shape.rows, shape.k),
            (shape.experts, shape.n, shape.k),
            (shape.rows, shape.n),
        )
    )
    weight = stored.mul_(0.02).mT
    weight = compat.quantize(weight, shape.precision) if is_quantized else weight.requires_grad_()
    return x.requires_grad_(), weight, offs.to(device), grad


def _milliseconds(function: Callable[[], object]) -> float:
    timer = Timer("function()", globals={"function": function}, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange(min_run_time=_SECONDS).median
