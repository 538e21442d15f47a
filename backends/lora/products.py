"""The four products of an adapter's step, on our kernels where those are faster, else on torch.

A wide tensor is `[..., width]` and `low` is `[..., rank]`; A is `[rank, width]` and B is
`[width, rank]`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.grouped_gemm.eager import is_plain
from compat._backends.grouped_gemm.kernels import launching
from compat._backends.grouped_gemm.kernels.tiles import Tiles, power_of_two_from
from compat._environment.gpus import torch_gpu
from compat._registry.kernel_support import triton_obstacles

_TIMED_ON = "sm_90"
_LEAST_ROWS = 1024  # fewer leave most of the GPU idle, where a library splits the sums
_MOST_ROWS = 2**24  # which keeps offsets into `low` within int32
_HIGHEST_RANK = 64
_HIGHEST_SWEPT_RANK = 32  # beyond it, partial sums take more traffic than a second pass
_TILES = {
    "project": Tiles(64, 128, 16, warps=4, stages=7, programs_per_unit=2),
    "add": Tiles(64, 128, 16, warps=4, stages=1, programs_per_unit=64),
    "sweep": Tiles(64, 512, 16, warps=8, stages=3),
    "finish": Tiles(8, 256, 16, warps=4, stages=1, programs_per_unit=4),
}


def project(x: Tensor, a: Tensor) -> Tensor:
    """`x @ a.T`."""
    rank, width = a.shape
    if not (plan := _plan_for(x, width, rank, a)):
        return F.linear(x, a)
    low = x.new_empty((*x.shape[:-1], rank))
    plan.run("project", None, (x, a, low, x.numel() // width), width, rank)
    return low


def add_(wide: Tensor, low: Tensor, factor: Tensor, is_b: bool, scale: float) -> None:
    """Into a contiguous `wide`: `scale * low @ B.T`, or `scale * low @ A`."""
    width, rank = wide.shape[-1], low.shape[-1]
    if plan := _plan_for(wide, width, rank, low, factor):
        operands = (wide, low, factor, float(scale), wide.numel() // width)
        plan.run("add", is_b, operands, width, rank, is_b)
    else:
        as_rows(wide).addmm_(as_rows(low), factor.T if is_b else factor, alpha=scale)


def output_gradients(grad: Tensor, low: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Of `low` and of B."""
    width, rank = b.shape
    if rank <= _HIGHEST_SWEPT_RANK and (plan := _plan_for(grad, width, rank, low, b)):
        low_grad, b_grad = torch.empty_like(low), torch.empty_like(b)
        plan.sweep(grad, low, b, b_grad, low_grad, float(scale))
        return low_grad, b_grad
    # With `beta=0` the first operand gives only the shape, and scaling costs no kernel.
    rows, low_rows = as_rows(grad), as_rows(low)
    low_grad = torch.addmm(low_rows, rows, b, beta=0, alpha=scale).view(low.shape)
    return low_grad, torch.addmm(b, rows.T, low_rows, beta=0, alpha=scale)


def a_gradient(x: Tensor, low_grad: Tensor) -> Tensor:
    width, rank = x.shape[-1], low_grad.shape[-1]
    if rank <= _HIGHEST_SWEPT_RANK and (plan := _plan_for(x, width, rank, low_grad)):
        a_grad = x.new_empty((rank, width))
        plan.sweep(x, low_grad, None, a_grad, None, 1.0)
        return a_grad
    return torch.mm(as_rows(low_grad).T, as_rows(x))


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


class Plan:
    """The launches for one width and rank, at any number of rows."""

    def __init__(self, device: torch.device, width: int, rank: int) -> None:
        depth = max(16, power_of_two_from(rank))
        self._tiles = {name: tiles._replace(depth=depth) for name, tiles in _TILES.items()}
        tiles = self._tiles["sweep"]
        tiles = self._tiles["sweep"] = tiles._replace(width=tiles.width * 16 // depth)
        self._device, self._width, self._rank = device, width, rank
        self._strips = -(-width // tiles.width)
        self._bands = max(1, launching.programs(tiles, device) // self._strips)
        self._repeats: dict[tuple[str, bool | None], Callable[..., None]] = {}

    def run(self, name: str, variant: bool | None, operands: tuple[Any, ...], *fixed: Any) -> None:
        if repeat := self._repeats.get((name, variant)):
            repeat(*operands)
            return
        from compat._backends.lora import kernels  # late, since Triton may be missing

        kernel, tiles = getattr(kernels, name), self._tiles[name]
        self._repeats[name, variant] = launching.launch(
            kernel, tiles, self._device, operands, *fixed
        )

    def sweep(
        self,
        wide: Tensor,
        low: Tensor,
        b: Tensor | None,
        factor_grad: Tensor,
        low_grad: Tensor | None,
        scale: float,
    ) -> None:
        width, bands, strips, rank = self._width, self._bands, self._strips, self._rank
        rows, has_b = wide.numel() // width, b is not None
        parts = wide.new_empty((bands * width + strips * rows * has_b) * rank, dtype=torch.float32)
        self.run("sweep", has_b, (wide, low, b, parts, rows), width, bands, rank)
        results = (parts, factor_grad, low_grad, scale, rows)
        self.run("finish", has_b, results, width, bands, strips, rank)


def _plan_for(wide: Tensor, width: int, rank: int, *narrow: Tensor) -> Plan | None:
    plan = _plan(wide.get_device(), wide.dtype, width, rank)
    # A backward pass that is itself differentiated needs torch's operators.
    if plan is None or torch.is_grad_enabled() or not _is_launchable(wide):
        return None
    for each in (wide, *narrow):
        if not each.is_contiguous() or each.data_ptr() % launching.TMA_ALIGNMENT:
            return None
    return plan if _LEAST_ROWS * width <= wide.numel() <= _MOST_ROWS * width else None


def _is_launchable(wide: Tensor) -> bool:
    return wide.get_device() == torch._C._cuda_getDevice() and is_plain(wide)


@functools.cache
def _plan(index: int, dtype: torch.dtype, width: int, rank: int) -> Plan | None:
    if index < 0 or dtype.itemsize != 2 or width % 16 or rank > _HIGHEST_RANK:
        return None
    gpu = torch_gpu(index)
    if gpu.arch != _TIMED_ON or triton_obstacles(gpu):
        return None
    return Plan(torch.device("cuda", index), width, rank)
