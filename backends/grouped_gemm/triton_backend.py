"""Our own persistent kernels: with TMA on Hopper, and with masked loads everywhere else."""

import functools
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import TakesQuantized, dtype_obstacles
from compat._backends.grouped_gemm.groups import offs_on_device
from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.kernels.launch import Launcher
from compat._backends.layout import aligned
from compat._backends.problem import Problem, gpu_of
from compat._backends.quantized.weight import QuantizedWeight
from compat._registry.kernel_support import tf32_is_allowed, triton_obstacles

_MAX_ROWS = 2**30  # a ragged descriptor's limit; it also keeps row arithmetic within int32
_MAX_GROUPS = 2**14  # each program holds a tile count for every group in registers


class TritonBackend(TakesQuantized):
    name = "triton"

    def __init__(self) -> None:
        self._launcher = Launcher()

    def obstacles(self, problem: Problem) -> list[str]:
        obstacles = triton_obstacles(problem.gpu)
        float32 = () if problem.format else (torch.float32,)
        obstacles += dtype_obstacles(problem, torch.bfloat16, torch.float16, *float32)
        if problem.rows > _MAX_ROWS or problem.groups > _MAX_GROUPS:
            obstacles.append(f"it takes at most {_MAX_ROWS} rows and {_MAX_GROUPS} groups")
        return obstacles

    def syncs(self, problem: Problem) -> bool:
        return False

    def matmul(self, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty((x.shape[0], weight.shape[2]))
        bias = None if bias is None else bias.contiguous()
        op = _load("kernels.gemm").Gemm(_dense_rows(x), weight, offs_on_device(x, offs), bias, out)
        self._launcher.sequence(op, "gemm", x.dtype == torch.float32 and tf32_is_allowed())(op)
        return out

    def matmul_quantized(
        self, x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
    ) -> Tensor:
        x, offs = aligned(x, TMA_ALIGNMENT), offs_on_device(x, offs)
        bias = None if bias is None else bias.contiguous()
        inputs = (x, offs, bias, weight, *weight._packed.tensors)
        run = self._launcher.sequence(inputs, weight.format, weight._k_last)
        gemm = _load("quantized.gemm").quantized_gemm
        out: Tensor = gemm(run, gpu_of(x), x, weight, offs, bias=bias)
        return out

    def wgrad(self, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        out, offs = a.new_empty((offs.shape[0], a.shape[1], b.shape[1])), offs_on_device(a, offs)
        op = _load("kernels.wgrad").Wgrad(_dense_rows(a), _dense_rows(b), offs, out)
        self._launcher.sequence(op, "wgrad", a.dtype == torch.float32 and tf32_is_allowed())(op)
        return out


@functools.cache
def _load(module: str) -> ModuleType:
    # Imported late, so that a missing or broken Triton leaves the other backends working.
    return import_module(f"compat._backends.{module}")


def _dense_rows(activations: Tensor) -> Tensor:
    """A copy costs far less than strided loads, and `sum().backward()` gives strides of zero."""
    return activations if activations.stride(1) == 1 else activations.contiguous()
