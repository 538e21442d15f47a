"""A dense adapter's GEMMs and their gradients, on our kernels where those beat torch's.

A wide tensor is `[..., width]` and `low` is `[..., rank]`; A is `[rank, width]` and B is
`[width, rank]`. Small layers wait for the host, so these functions ask as little as they can.

An adapter's time is all in reading and writing those wide tensors, and this spares two passes over
each. It is only for results that nothing else holds, in a call that nothing traces.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.grouped_gemm.autograd import is_plain
from compat._backends.kernels import launch
from compat._backends.kernels.configs import Tiles, power_of_two_from
from compat._backends.split_k import token_ranges, wgrad
from compat._environment.gpus import torch_gpu
from compat._registry.kernel_support import adapter_kernels_are_faster, triton_obstacles
from compat._te.weights import high_precision
from compat._utils.torch import current_device, has_storage, in_forward_ad, is_jit_tracing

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
        self.bands = max(1, launch.programs(tiles, device) // self.strips)
        self._repeats: dict[tuple[str, tuple[Any, ...]], Callable[..., None]] = {}

    def run(self, name: str, operands: tuple[Any, ...], *fixed: Any) -> None:
        if repeat := self._repeats.get((name, fixed)):
            repeat(*operands)
            return
        from compat._backends.kernels import dense_lora  # late, since Triton may be missing

        kernel, tiles = getattr(dense_lora, name), self._tiles[name]
        self._repeats[name, fixed] = launch.launch(kernel, tiles, self._device, operands, *fixed)


def plan_for(wide: Tensor, rank: int) -> Plan | None:
    """For a plain tensor in a forward pass, and for its gradient."""
    width, index = wide.shape[-1], wide.get_device()
    if index < 0 or not _LEAST_ROWS * width <= wide.numel() <= _MOST_ROWS * width:
        return None
    return _plan(index, wide.dtype, width, rank) if index == current_device() else None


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
        and has_storage(wide)
        and wide.is_contiguous()
        and low.is_contiguous()
        and factor.is_contiguous()
        and not (wide.data_ptr() | low.data_ptr() | factor.data_ptr()) % launch.TMA_ALIGNMENT
    )


@functools.cache
def _plan(index: int, dtype: torch.dtype, width: int, rank: int) -> Plan | None:
    if dtype.itemsize != 2 or width % 16 or rank > _HIGHEST_RANK:
        return None
    gpu = torch_gpu(index)
    if not adapter_kernels_are_faster(gpu) or triton_obstacles(gpu):
        return None
    return Plan(torch.device("cuda", index), width, rank)


def linear(x: Tensor, weight: Tensor, out: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`x @ weight.T`, or `out + scale * x @ weight.T` for 2-D operands."""
    tokens = x.numel() // x.shape[-1]
    trains = weight.requires_grad and torch.is_grad_enabled() and not in_forward_ad()
    if trains and len(token_ranges(tokens, x.device)) > 1:
        result: Tensor = _Linear.apply(x, weight, out, scale)  # type: ignore[no-untyped-call]
        return result
    return _Linear.forward(x, weight, out, scale)


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, out: Tensor | None, scale: float) -> Tensor:
        return F.linear(x, weight) if out is None else torch.addmm(out, x, weight.T, alpha=scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, ctx.scale = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Autocast may have cast the operands.
        x, weight = (operand.to(grad.dtype) for operand in ctx.saved_tensors)
        x_grad = grad @ (weight * ctx.scale) if ctx.needs_input_grad[0] else None
        weight_grad = wgrad(as_rows(grad), as_rows(x)) * ctx.scale
        return x_grad, weight_grad, grad if ctx.needs_input_grad[2] else None, None


def is_possible(x: Tensor, a: Tensor, b: Tensor) -> bool:
    return is_plain(x, a, b) and not in_forward_ad() and not is_jit_tracing()


class _Project(torch.autograd.Function):
    """Also hands x on to the base, so that the base's gradient of x comes back through here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if a.requires_grad else None, a)
        ctx.plan = plan_for(x, a.shape[0])
        return x, F.linear(x, a)

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor, low_grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, a = ctx.saved_tensors
        if torch.is_grad_enabled():
            x_grad = x_grad + low_grad @ a
        else:
            x_grad = high_precision(x_grad).contiguous()
            add_(ctx.plan, x_grad, low_grad, a, False, 1.0)
        return x_grad, None if x is None else wgrad(as_rows(low_grad), as_rows(x))


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, low: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(low, b)
        plan = plan_for(out, b.shape[1])
        ctx.settings = plan, scale
        # Not `mark_dirty`: the base's output is a view, whose history autograd cannot rewrite.
        total = out.detach()
        add_(plan, total, low, b, True, scale)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (low, b), (plan, scale) = ctx.saved_tensors, ctx.settings
        return (
            grad,
            *gradients(None if torch.is_grad_enabled() else plan, grad, low, b, scale),
            None,
        )


# Past `Function.apply`, which only prepares for the transforms that `is_possible` rules out.
project: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, _Project).apply
add: Callable[..., Tensor] = super(torch.autograd.Function, _Add).apply
