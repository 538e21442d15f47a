"""Adds an update into the base's own output, and its gradient into the base's own input gradient.

An adapter's time is all in reading and writing those wide tensors, and this spares two passes over
each. It is only for results that nothing else holds, in a call that nothing traces.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from compat._backends.grouped_gemm.eager import is_plain
from compat._backends.lora.products import add_, as_rows, gradients, plan_for
from compat._backends.wgrad import wgrad
from compat._registry.te_weights import high_precision


def is_possible(x: Tensor, a: Tensor, b: Tensor) -> bool:
    return is_plain(x, a, b) and forward_ad._current_level < 0 and not torch._C._is_tracing()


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
