"""Our own persistent kernels: with TMA on Hopper, and portable everywhere else."""

from types import ModuleType

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend, Problem, dtype_obstacles
from compat._backends.grouped_gemm.kernels import tiles
from compat._backends.grouped_gemm.layout import is_transposed
from compat._backends.grouped_gemm.offsets import beside
from compat._registry.capabilities import has_ragged_tma, triton_obstacles

TMA_ALIGNMENT = 16
_MOST_ROWS = 2**30  # a ragged descriptor's limit; it also keeps row arithmetic within int32
_MOST_GROUPS = 2**14  # each program holds a tile count for every group in registers


class TritonBackend(Backend):
    name = "triton"

    def obstacles(self, problem: Problem) -> list[str]:
        obstacles = triton_obstacles(problem.gpu)
        obstacles += dtype_obstacles(problem, torch.bfloat16, torch.float16, torch.float32)
        if problem.rows > _MOST_ROWS or problem.groups > _MOST_GROUPS:
            obstacles.append(f"it takes at most {_MOST_ROWS} rows and {_MOST_GROUPS} groups")
        return obstacles

    def syncs(self, problem: Problem) -> bool:
        return False

    def matmul(self, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        problem = Problem.of(x, len(offs), weight.shape[2])
        x, out = _with_dense_rows(x), x.new_empty(problem.rows, problem.n)
        tma = _can_use_tma(problem, x, weight.mT if is_transposed(weight) else weight, out)
        bias = None if bias is None else bias.contiguous()
        chosen = tiles.for_matmul(problem, tma)
        _kernels(tma).matmul(x, weight, beside(x, offs), bias, out, chosen)
        return out

    def outer(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        problem = Problem.of(left, len(offs), right.shape[1])
        left, right = _with_dense_rows(left), _with_dense_rows(right)
        out = left.new_empty(problem.groups, problem.k, problem.n)
        tma = _can_use_tma(problem, left, right, out)
        _kernels(tma).outer(left, right, beside(left, offs), out, tiles.for_outer(problem, tma))
        return out


def _kernels(tma: bool) -> ModuleType:
    # Imported late, so that a missing or broken Triton leaves the other backends working.
    if tma:
        from compat._backends.grouped_gemm.kernels import hopper

        return hopper
    from compat._backends.grouped_gemm.kernels import portable

    return portable


def _with_dense_rows(activations: Tensor) -> Tensor:
    """A copy costs far less than strided loads, and `sum().backward()` gives strides of zero."""
    return activations if activations.stride(1) == 1 else activations.contiguous()


def _can_use_tma(problem: Problem, *operands: Tensor) -> bool:
    if problem.dtype.itemsize != 2 or not has_ragged_tma(problem.gpu):
        return False
    for operand in operands:
        *outer, inner = operand.stride()
        if inner != 1 or operand.data_ptr() % TMA_ALIGNMENT:
            return False
        if any(stride == 0 or stride * operand.itemsize % TMA_ALIGNMENT for stride in outer):
            return False
    return True
