"""`te.LayerNormMLP`, whose own `forward` hides the activation inside one autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from compat._backends.lora.forwards.linear import around_product, behind_norm
from compat._backends.lora.forwards.subclasses import Forward, Updates, around_te
from compat._registry.te_mlp import activation_kernels, halves_of


@around_te("LayerNormMLP")
def mlp(layer: Any, _: Forward, updates: Updates, /, inp: Tensor, *args: Any, **kwargs: Any) -> Any:
    with halves_of(layer) as (first, second):
        output = behind_norm(first, first.forward, updates.get("fc1", ()), inp, *args, **kwargs)
        hidden, *normed = output if layer.return_layernorm_output else (output,)
        hidden = _Activation.apply(hidden, *activation_kernels(layer))  # type: ignore[no-untyped-call]
        output = around_product(
            second.forward, updates.get("fc2", ()), True, hidden, *args, **kwargs
        )
    outputs = (*(output if layer.return_bias else (output,)), *normed)
    return outputs if len(outputs) > 1 else outputs[0]


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, gradient: Any) -> Any:
        ctx.save_for_backward(x)
        ctx.gradient = gradient
        return function(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gradient(grad.contiguous(), *ctx.saved_tensors), None, None
