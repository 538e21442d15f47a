"""The groups of cases, and what a child process does with one."""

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

from compat._backends.grouped_gemm.backend import TakesQuantized
from compat._backends.grouped_gemm.dispatch import BACKENDS
from compat._environment.gpus import current_gpu
from compat._environment.importing import Failure
from compat._registry import capabilities
from compat._registry.kernel_support import GEMM_LIBRARIES
from compat._registry.precision import recipe_name
from compat._selftest.cases import checkpoints, experts, grouped_gemm, lora, quantized
from compat._selftest.cases.experts import EXPERTS, QUANTIZED_EXPERTS
from compat._selftest.cases.grouped_gemm import GEMMS
from compat._selftest.cases.lora import USUAL
from compat._selftest.cases.quantized import QUANTIZED
from compat._selftest.cases.recipes import (
    IN_RECIPE,
    STATELESS,
    dirty_memory,
    fresh_te,
    recipe_named,
    why_unsupported,
)
from compat._selftest.records import Need, Outcome, Plan
from compat._selftest.suite import Suite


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
    yield Group(f"experts/{backend}", EXPERTS, experts.Runner(*setting), obstacles, needed)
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
