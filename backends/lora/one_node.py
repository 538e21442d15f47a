"""A dense adapter as one autograd node, for sizes at which the host is slower than the GPU.

    x [M, K]    lora_a [R, K]    xa [M, R]    lora_b [N, R]    out [M, N]    (M may be several dims)

On our kernels a step is three launches. It reads the output's gradient twice, and unless the node
also runs the base GEMM, autograd has two dgrads to add. Larger calls take `gemm`'s two nodes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.kernels.configs import DENSE_LORA
from compat._backends.kernels.launch import Launch
from compat._backends.lora import gemm
from compat._backends.lora.gemm import as_rows, fit_kernels
from compat._backends.moe.operands import cast
from compat._backends.split_k import wgrad
from compat._utils.torch import direct_apply

_MAX_ELEMENTS = 2**25  # of x and out together, from which the two nodes' fewer passes count
_MIN_WIDTH = 2048  # a narrower layer is no faster, since `wgrads` has a program for some columns
# One program sums over all of K. With few rows and a larger A, cuBLAS's split-K is faster.
_FEW_ROWS = 256
_MAX_A_FOR_FEW_ROWS = 16 * 2048


def is_small(x: Tensor, lora_a: Tensor, lora_b: Tensor) -> bool:
    """Whether the call is for one node. That saves `x`, which a frozen A would not need."""
    k, n = lora_a.shape[1], lora_b.shape[0]
    return (
        0 < x.numel() * max(k + n, _MIN_WIDTH) < _MAX_ELEMENTS * k
        and lora_a.dtype == lora_b.dtype
        and (lora_a.requires_grad or not torch.is_grad_enabled())
    )


class _Plan:
    """The launches for one layer shape, at any M."""

    def __init__(
        self, device: torch.device, lora_dtype: torch.dtype, k: int, n: int, rank: int
    ) -> None:
        from compat._backends.kernels import dense_lora  # late, since Triton may be missing

        block_r = gemm.block_rank(rank)
        config, wgrads = DENSE_LORA["shrink_expand"], DENSE_LORA["wgrads"]._replace(block_k=block_r)
        wider = block_r // gemm.MIN_BLOCK_RANK  # the tiles give way, to fit the registers
        config = config._replace(
            block_k=max(config.block_k * 2 // lora_dtype.itemsize // wider, 64)
        )
        wgrads = wgrads._replace(block_m=max(wgrads.block_m // wider, 64))
        launch = functools.partial(
            Launch, dense_lora.shrink_expand, config, device, R=rank, BLOCK_R=block_r
        )
        self.forward = launch(K=k, N=n, IS_FORWARD=True, ACCUMULATE=True)
        self.dgrad = launch(K=n, N=k, IS_FORWARD=False, ACCUMULATE=False)
        self.add_dgrad = launch(K=n, N=k, IS_FORWARD=False, ACCUMULATE=True)
        self.wgrads = Launch(dense_lora.wgrads, wgrads, device, K=k, N=n, R=rank)
        self.min_forward_rows = _FEW_ROWS if block_r * k > _MAX_A_FOR_FEW_ROWS else 0


@functools.cache
def _plan(
    index: int, dtype: torch.dtype, lora_dtype: torch.dtype, k: int, n: int, rank: int
) -> _Plan | None:
    device = gemm.kernel_device(index, dtype, rank, k, n)
    return _Plan(device, lora_dtype, k, n, rank) if device else None


class _Adapter(torch.autograd.Function):
    """`base + scaling * x @ lora_a.T @ lora_b.T` in x's dtype, to which A and B are rounded.

    `base` is `out`, which is contiguous and which nothing else refers to. If that is None, it is
    `F.linear(x, weight, bias)`, for a frozen weight and bias.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        lora_a: Tensor,
        lora_b: Tensor,
        scaling: float,
        out: Tensor | None,
        weight: Any = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        # Not `mark_dirty`: the base's output is a view, whose history autograd cannot rewrite.
        out = (F.linear(x, weight, bias) if out is None else out).detach()
        (rank, k), n, index = lora_a.shape, out.shape[-1], x.get_device()
        rows, plan = out.numel() // n, None
        is_matching = x.numel() == rows * k and lora_b.shape == (n, rank)  # or torch raises
        if is_matching and index == lora_a.get_device() == lora_b.get_device():
            plan = _plan(index, x.dtype, lora_a.dtype, k, n, rank)
        if plan and rows >= plan.min_forward_rows and fit_kernels(out, x, lora_a, lora_b):
            xa = x.new_empty(rows, rank)
            plan.forward(out, x, lora_a, lora_b, xa, float(scaling), rows)
        else:
            xa = F.linear(as_rows(x), cast(lora_a, x.dtype))
            out.view(rows, n).addmm_(xa, cast(lora_b, x.dtype).T, alpha=scaling)
        ctx.save_for_backward(x, lora_a, lora_b, xa, weight)
        ctx.plan, ctx.scaling = plan, float(scaling)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, lora_a, lora_b, xa, weight = saved = ctx.saved_tensors
        plan, scaling, needs_dgrad = ctx.plan, ctx.scaling, ctx.needs_input_grad[0]
        grad = grad.contiguous()
        out_grad = grad if weight is None else None
        # The kernels have no double backward.
        if not plan or torch.is_grad_enabled() or not fit_kernels(grad, x, lora_a, lora_b, xa):
            grads = _with_torch(grad, scaling, needs_dgrad, *saved)
            return *grads, None, out_grad, None, None
        x_grad, dgrad = None, plan.dgrad if weight is None else plan.add_dgrad
        if needs_dgrad:
            x_grad = torch.empty_like(x) if weight is None else cast(grad @ weight, x.dtype)
        xa_grad, rows = torch.empty_like(xa), xa.shape[0]
        a_grad, b_grad = torch.empty_like(lora_a), torch.empty_like(lora_b)
        dgrad(x_grad, grad, lora_b, lora_a, xa_grad, scaling, rows)
        plan.wgrads(a_grad, b_grad, x, grad, xa, xa_grad, scaling, rows)
        return x_grad, a_grad, b_grad, None, out_grad, None, None


def _with_torch(
    grad: Tensor,
    scaling: float,
    needs_dgrad: bool,
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    xa: Tensor,
    weight: Tensor | None,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of `x`, `lora_a` and `lora_b`, on torch's GEMMs."""
    grad, x_rows, x_grad = as_rows(grad), as_rows(x), None
    if torch.is_grad_enabled():  # the saved one has no history
        xa = F.linear(x_rows, cast(lora_a, x.dtype))
    xa_grad, b_grad = gemm.dgrad_and_wgrad(None, grad, xa, cast(lora_b, x.dtype), scaling)
    if needs_dgrad:
        lora_a = cast(lora_a, xa_grad.dtype)
        x_grad = xa_grad @ lora_a if weight is None else (grad @ weight).addmm_(xa_grad, lora_a)
        x_grad = x_grad.view(x.shape)
    return x_grad, wgrad(xa_grad, x_rows), b_grad


apply: Callable[..., Tensor] = direct_apply(_Adapter)  # `can_fuse` has ruled transforms out
