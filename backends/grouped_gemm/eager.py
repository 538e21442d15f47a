"""The short way for plain eager calls: one choice and at most one sync serve the whole step.

Going through the operators in `ops` takes the host longer than a small product takes the GPU.
"""

from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm import ops, products
from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.dispatch import BUILT_IN, choose
from compat._backends.grouped_gemm.offsets import check_first_call
from compat._backends.quantized.weight import QuantizedWeight

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, QuantizedWeight, type(None)}


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether nothing traces or intercepts a call on these tensors."""
    return (
        not torch.compiler.is_compiling()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not first.is_meta
        and _PLAIN_TYPES.issuperset(map(type, (first, *others)))
    )


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, requested: str
    ) -> Tensor:
        with products.on_device_of(x):
            problem = Problem.of_call(x, weight)
            chosen = choose(problem, requested)
            if chosen.syncs(problem):
                offs = offs.cpu()
            check_first_call(x, weight, offs)
            ctx.requested, ctx.chosen = requested, chosen
            products.save_operands(ctx, x, weight, offs)
            return products.matmul(x, weight, offs, bias, chosen)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # One of ours that can run a product can run its gradients; a third party is asked again.
        chosen = ctx.chosen
        if torch.is_grad_enabled() or chosen.name not in BUILT_IN or not is_plain(grad):
            return ops.matmul_backward(ctx, grad)
        return products.matmul_gradients(ctx, grad, products.matmul, products.outer, chosen, chosen)
