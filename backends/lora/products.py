"""The products in which our kernels beat the library's, with torch's for where they cannot run.

A wide tensor is `[..., width]` and `low` is `[..., rank]`; A is `[rank, width]` and B is
`[width, rank]`. Small layers wait for the host, so these functions ask as little as they can.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.kernels import launching
from compat._backends.grouped_gemm.kernels.tiles import Tiles, power_of_two_from
from compat._backends.wgrad import token_ranges, wgrad
from compat._environment.gpus import torch_gpu
from compat._registry.kernel_support import adapter_kernels_are_faster, triton_obstacles

_LEAST_ROWS = 1024  # with fewer there is too little to gain to be worth a compile
_MOST_ROWS = 2**24  # which keeps offsets into `low` within int32
_HIGHEST_RANK = 64
_HIGHEST_SWEPT_RANK = 32  # beyond it, partial sums take more traffic than a second pass
_TILES = {
    "add": Tiles(64, 128, 16, warps=4, stages=1, programs_per_unit=64),
    "sweep": Tiles(64, 512, 16, warps=8, stages=3),
    "finish": Tiles(8, 256, 16, warps=4, stages=1, programs_per_unit=4),
}


class Plan:
    """The launches for one width and rank, at any number of rows."""

    def __init__(self, device: torch.device, width: int, rank: int) -> None:
        depth = max(16, power_of_two_from(rank))
        self._tiles = {name: tiles._replace(depth=depth) for name, tiles in _TILES.items()}
        tiles = self._tiles["sweep"]
        tiles = self._tiles["sweep"] = tiles._replace(width=tiles.width * 16 // depth)
        self._device, self.width, self.rank = device, width, rank
        self.strips = -(-width // tiles.width)
        self.bands = max(1, launching.programs(tiles, device) // self.strips)
        self._repeats: dict[tuple[str, tuple[Any, ...]], Callable[..., None]] = {}

    def run(self, name: str, operands: tuple[Any, ...], *fixed: Any) -> None:
        if repeat := self._repeats.get((name, fixed)):
            repeat(*operands)
            return
        from compat._backends.lora import kernels  # late, since Triton may be missing

        kernel, tiles = getattr(kernels, name), self._tiles[name]
        self._repeats[name, fixed] = launching.launch(kernel, tiles, self._device, operands, *fixed)


def plan_for(wide: Tensor, rank: int) -> Plan | None:
    """For a plain tensor in a forward pass, and for its gradient."""
    width, index = wide.shape[-1], wide.get_device()
    if index < 0 or not _LEAST_ROWS * width <= wide.numel() <= _MOST_ROWS * width:
        return None
    return _plan(index, wide.dtype, width, rank) if index == torch._C._cuda_getDevice() else None


def add_(
    plan: Plan | None, wide: Tensor, low: Tensor, factor: Tensor, is_b: bool, scale: float
) -> None:
    """Into a contiguous `wide`: `scale * low @ B.T`, or `scale * low @ A`."""
    if plan and _are_dense(wide, low, factor):
        operands = (wide, low, factor, float(scale), wide.numel() // plan.width)
        plan.run("add", operands, plan.width, plan.rank, is_b)
    else:
        as_rows(wide).addmm_(as_rows(low), factor.T if is_b else factor, alpha=scale)


def gradients(
    plan: Plan | None, grad: Tensor, low: Tensor, b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Of `low` and of B, from the output's."""
    if plan and plan.rank <= _HIGHEST_SWEPT_RANK and _are_dense(grad, low, b):
        width, bands, strips, rank = plan.width, plan.bands, plan.strips, plan.rank
        rows, low_grad, b_grad = grad.numel() // width, torch.empty_like(low), torch.empty_like(b)
        parts = grad.new_empty((bands * width + strips * rows) * rank, dtype=torch.float32)
        plan.run("sweep", (grad, low, b, parts, rows), width, bands, rank)
        plan.run(
            "finish", (parts, b_grad, low_grad, float(scale), rows), width, bands, strips, rank
        )
        return low_grad, b_grad
    # With `beta=0` the first operand gives only the shape, and scaling costs no kernel.
    grad, low_rows = as_rows(grad), as_rows(low)
    low_grad = torch.addmm(low_rows, grad, b, beta=0, alpha=scale).view(low.shape)
    if len(token_ranges(len(grad), grad.device)) > 1:
        return low_grad, wgrad(grad, low_rows) * scale
    return low_grad, torch.addmm(b, grad.T, low_rows, beta=0, alpha=scale)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def _are_dense(wide: Tensor, low: Tensor, factor: Tensor) -> bool:
    """A gradient may be traced or batched, and a saved tensor may come back in another layout."""
    return (
        type(wide) is Tensor
        and torch._C._has_storage(wide)
        and wide.is_contiguous()
        and low.is_contiguous()
        and factor.is_contiguous()
        and not (wide.data_ptr() | low.data_ptr() | factor.data_ptr()) % launching.TMA_ALIGNMENT
    )


@functools.cache
def _plan(index: int, dtype: torch.dtype, width: int, rank: int) -> Plan | None:
    if dtype.itemsize != 2 or width % 16 or rank > _HIGHEST_RANK:
        return None
    gpu = torch_gpu(index)
    if not adapter_kernels_are_faster(gpu) or triton_obstacles(gpu):
        return None
    return Plan(torch.device("cuda", index), width, rank)
