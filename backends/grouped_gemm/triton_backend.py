"""Our own persistent kernels: with TMA on Hopper, and portable everywhere else."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import TakesQuantized, dtype_obstacles
from compat._backends.grouped_gemm.groups import beside
from compat._backends.kernels import configs
from compat._backends.kernels.launch import TMA_ALIGNMENT, Launcher, Repeat
from compat._backends.layout import aligned, is_transposed
from compat._backends.problem import Problem, gpu_of
from compat._backends.quantized.weight import QuantizedWeight
from compat._registry.kernel_support import has_ragged_tma, tf32_is_allowed, triton_obstacles

_WIDE_LOAD_MULTIPLE = 16  # elements; Triton vectorises only for sizes and strides that have it
_MOST_ROWS = 2**30  # a ragged descriptor's limit; it also keeps row arithmetic within int32
_MOST_GROUPS = 2**14  # each program holds a tile count for every group in registers


class TritonBackend(TakesQuantized):
    name = "triton"

    def __init__(self) -> None:
        self._launcher = Launcher()

    def obstacles(self, problem: Problem) -> list[str]:
        obstacles = triton_obstacles(problem.gpu)
        wide = () if problem.format else (torch.float32,)
        obstacles += dtype_obstacles(problem, torch.bfloat16, torch.float16, *wide)
        if problem.rows > _MOST_ROWS or problem.groups > _MOST_GROUPS:
            obstacles.append(f"it takes at most {_MOST_ROWS} rows and {_MOST_GROUPS} groups")
        return obstacles

    def syncs(self, problem: Problem) -> bool:
        return False

    def matmul(self, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty((x.shape[0], weight.shape[2]))
        bias = None if bias is None else bias.contiguous()
        operands = (_dense_rows(x), weight, beside(x, offs), bias, out)
        self._run(_launch_matmul, operands)
        return out

    def matmul_quantized(
        self, x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
    ) -> Tensor:
        x, offs = aligned(x, TMA_ALIGNMENT), beside(x, offs)
        bias = None if bias is None else bias.contiguous()
        run = self._launcher.sequence(
            (x, offs, bias, weight, *weight._packed.tensors), weight.format, weight._k_last
        )
        out: Tensor = _quantized().multiply(run, gpu_of(x), x, weight, offs, bias=bias)
        return out

    def outer(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        out = left.new_empty((offs.shape[0], left.shape[1], right.shape[1]))
        operands = (_dense_rows(left), _dense_rows(right), beside(left, offs), out)
        self._run(launch_outer, operands)
        return out

    def _run(self, launch: Callable[..., Repeat], operands: tuple[Any, ...]) -> None:
        uses_tf32 = operands[0].dtype == torch.float32 and tf32_is_allowed()
        self._launcher.sequence(operands, launch, uses_tf32)(launch, operands)


def _launch_matmul(
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, out: Tensor
) -> Repeat:
    problem = Problem.of(x, weight.shape[0], weight.shape[2])
    access = _access(problem, x, weight.mT if is_transposed(weight) else weight, out)
    repeat: Repeat = _kernels(access).matmul(
        x, weight, offs, bias, out, configs.for_matmul(problem, access)
    )
    return repeat


def launch_outer(left: Tensor, right: Tensor, offs: Tensor, out: Tensor) -> Repeat:
    problem = Problem.of(left, offs.shape[0], right.shape[1])
    access = _access(problem, left, right, out)
    repeat: Repeat = _kernels(access).outer(
        left, right, offs, out, configs.for_outer(problem, access)
    )
    return repeat


def _kernels(access: configs.Access) -> ModuleType:
    # Imported late, so that a missing or broken Triton leaves the other backends working.
    if access == "tma":
        from compat._backends.kernels import hopper

        return hopper
    from compat._backends.kernels import portable

    return portable


@functools.cache
def _quantized() -> ModuleType:
    from compat._backends.quantized import gemm

    return gemm


def _dense_rows(activations: Tensor) -> Tensor:
    """A copy costs far less than strided loads, and `sum().backward()` gives strides of zero."""
    return activations if activations.stride(1) == 1 else activations.contiguous()


def _access(problem: Problem, *operands: Tensor) -> configs.Access:
    if any(each.stride(-1) != 1 or each.data_ptr() % TMA_ALIGNMENT for each in operands):
        return "narrow"
    strides = [stride for each in operands for stride in each.stride()[:-1]]
    fits_tma = all(
        stride and stride * problem.dtype.itemsize % TMA_ALIGNMENT == 0 for stride in strides
    )
    if fits_tma and problem.dtype.itemsize == 2 and has_ragged_tma(problem.gpu):
        return "tma"
    is_wide = all(size % _WIDE_LOAD_MULTIPLE == 0 for size in (problem.k, problem.n, *strides))
    return "wide" if is_wide else "narrow"
