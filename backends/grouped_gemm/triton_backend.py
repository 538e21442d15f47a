"""Our own persistent kernels: with TMA on Hopper, and with masked loads everywhere else."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import TakesQuantized, dtype_obstacles
from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.layout import Weights, aligned
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._registry.kernel_support import triton_obstacles

_MAX_ROWS = 2**30  # a ragged descriptor's limit; it also keeps row arithmetic within int32
_MAX_GROUPS = 2**14  # each program holds a tile count for every group in registers


class TritonBackend(TakesQuantized):
    name = "triton"
    takes_sequences = True

    def obstacles(self, problem: Problem) -> list[str]:
        obstacles = triton_obstacles(problem.gpu)
        float32 = () if problem.format else (torch.float32,)
        obstacles += dtype_obstacles(problem, torch.bfloat16, torch.float16, *float32)
        if problem.rows > _MAX_ROWS or problem.groups > _MAX_GROUPS:
            obstacles.append(f"it takes at most {_MAX_ROWS} rows and {_MAX_GROUPS} groups")
        return obstacles

    def syncs(self, problem: Problem) -> bool:
        return False

    def matmul(self, x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None) -> Tensor:
        out: Tensor = _calls().matmul(x, weight, offs, bias)
        return out

    def matmul_quantized(
        self, x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
    ) -> Tensor:
        return self.matmul(aligned(x, TMA_ALIGNMENT), weight, offs, bias)

    def wgrad(self, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        out: Tensor = _calls().wgrad(a, b, offs)
        return out


@functools.cache
def _calls() -> ModuleType:
    # Imported late, so that a missing or broken Triton leaves the other backends working.
    from compat._backends.grouped_gemm import triton_calls

    return triton_calls
