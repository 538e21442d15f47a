"""Autograd, masking and reduction around a kernel that computes cross entropy's gradient early."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compat._utils.errors import InvalidValue

# From contiguous logits and targets to each token's loss and the logits' gradient. It may write
# the gradient over the logits.
Kernel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def cross_entropy(
    kernel: Kernel,
    logits: Tensor,
    target: Tensor,
    *,
    ignore_idx: int,
    reduce_loss: bool,
    overwrite_input: bool,
    is_gradient_of_mean: bool,
) -> Tensor:
    """`is_gradient_of_mean` says that the kernel divides its gradient by the number of tokens."""
    if logits.ndim != 3 or target.numel() != logits.shape[0] * logits.shape[1]:
        raise InvalidValue(
            "Cross entropy takes 3D logits and one target for each of their rows; "
            f"got shapes {tuple(logits.shape)} and {tuple(target.shape)}."
        )
    target = target.reshape(logits.shape[:2]).contiguous()
    scale = target.numel() if is_gradient_of_mean else 1
    is_kept = target != ignore_idx
    loss: Tensor = _TokenLosses.apply(logits, target, kernel, overwrite_input, scale)  # type: ignore[no-untyped-call]
    loss = loss.where(is_kept, 0.0)
    return loss.sum() / is_kept.sum().clamp(min=1).view(1) if reduce_loss else loss


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, kernel: Kernel, overwrite: bool, scale: int
    ) -> Tensor:
        if overwrite and logits.is_contiguous():
            torch.autograd.graph.increment_version(logits)  # so that whatever saved them raises
            scratch = logits.detach()
        else:
            scratch = logits.clone(memory_format=torch.contiguous_format)
        loss, gradient = kernel(scratch, target)
        ctx.save_for_backward(gradient)
        ctx.scale = scale
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return gradient.mul_(grad_loss[..., None] * ctx.scale), None, None, None, None
