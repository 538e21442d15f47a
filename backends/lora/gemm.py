"""An adapter's GEMM under autograd, with a wgrad that keeps every token on a faulty cuBLAS."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from compat._backends.lora.products import as_rows
from compat._backends.wgrad import token_ranges, wgrad


def linear(x: Tensor, weight: Tensor, out: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`x @ weight.T`, or `out + scale * x @ weight.T` for 2-D operands."""
    tokens = x.numel() // x.shape[-1]
    trains = weight.requires_grad and torch.is_grad_enabled() and forward_ad._current_level < 0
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
