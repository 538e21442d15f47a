"""The two products on a given backend, and the gradients that are made of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend, TakesQuantized
from compat._backends.grouped_gemm.layout import is_transposed
from compat._backends.grouped_gemm.offsets import finish_rows, safe_ends
from compat._backends.quantized.weight import QuantizedWeight

Product = Callable[..., Tensor]
_ALIGNED_WIDTH = 8


def matmul(
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, backend: Backend
) -> Tensor:
    if x.numel() and weight.numel():
        if isinstance(weight, QuantizedWeight):
            assert isinstance(backend, TakesQuantized)
            return backend.matmul_quantized(x, weight, offs, bias)
        return backend.matmul(x, weight, offs, bias)
    out = x.new_zeros(x.shape[0], weight.shape[2])
    return finish_rows(out, safe_ends(x, offs), bias) if offs.numel() else out


def outer(left: Tensor, right: Tensor, offs: Tensor, backend: Backend) -> Tensor:
    if left.numel() and right.numel() and offs.numel():
        return backend.outer(left, right, offs)
    return left.new_zeros(offs.shape[0], left.shape[1], right.shape[1])


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Triton and TE launch on the current device, wherever their operands are."""
    return torch.cuda.device(x.get_device()) if x.is_cuda else nullcontext()


def save_operands(ctx: Any, first: Tensor, second: Tensor, offs: Tensor) -> None:
    """Each operand serves only the other's gradient, so a frozen weight keeps no activations."""
    ctx.transposed = second.ndim == 3 and is_transposed(second)
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None, offs
    )


def matmul_gradients(
    ctx: Any, grad: Tensor, matmul: Product, outer: Product, backend: Any, backend_for_bias: Any
) -> tuple[Tensor | None, ...]:
    """For each of `matmul`'s arguments, through the given form of the two products."""
    x, weight, offs = ctx.saved_tensors
    needs = ctx.needs_input_grad
    x_grad = weight_grad = bias_grad = None
    if needs[0]:
        flipped = weight._flipped() if isinstance(weight, QuantizedWeight) else weight.mT
        x_grad = matmul(grad, flipped, offs, None, backend)
    if needs[1] and ctx.transposed:  # in the weight's own layout, or autograd would copy it
        weight_grad = outer(grad, x, offs, backend).mT
    elif needs[1]:
        weight_grad = outer(x, grad, offs, backend)
    if needs[3]:
        bias_grad = bias_gradient(grad, offs, outer, backend_for_bias)
    return x_grad, weight_grad, None, bias_grad, None


def bias_gradient(grad: Tensor, offs: Tensor, outer: Product, backend: Any) -> Tensor:
    """Each group's sum of rows. As a product it is deterministic, and summed in FP32."""
    return outer(grad.new_ones(grad.shape[0], _ALIGNED_WIDTH), grad, offs, backend)[:, 0]
