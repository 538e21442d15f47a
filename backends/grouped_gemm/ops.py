"""The two products as torch operators, with their gradients.

Dispatch happens inside the operators, so `torch.compile` sees one opaque call, and a graph that is
captured later gets a backend that suits the capture.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.dispatch import BUILT_IN, choose
from compat._backends.grouped_gemm.layout import is_transposed
from compat._backends.grouped_gemm.offsets import finish_rows, safe_ends

# `torch.library.custom_op` would import Dynamo, which takes seconds, on the first eager call.
_library = torch.library.Library("compat", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(
    "grouped_mm(Tensor x, Tensor weight, Tensor offs, Tensor? bias, str backend) -> Tensor",
    tags=_TAGS,
)
_library.define(
    "grouped_outer(Tensor left, Tensor right, Tensor offs, str backend) -> Tensor", tags=_TAGS
)
matmul = torch.ops.compat.grouped_mm.default
outer = torch.ops.compat.grouped_outer.default

_ALIGNED_WIDTH = 8


def _matmul(x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    groups, _, n = weight.shape
    with _on_device_of(x):
        chosen = choose(Problem.of(x, groups, n), backend)
        if x.numel() and weight.numel():
            return chosen.matmul(x, weight, offs, bias)
        out = x.new_zeros(x.shape[0], n)
        return finish_rows(out, safe_ends(x, offs), bias) if groups else out


def _outer(left: Tensor, right: Tensor, offs: Tensor, backend: str) -> Tensor:
    with _on_device_of(left):
        chosen = choose(Problem.of(left, offs.shape[0], right.shape[1]), backend)
        if left.numel() and right.numel() and offs.numel():
            return chosen.outer(left, right, offs)
        return _fake_outer(left, right, offs, backend).zero_()


def _on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Triton and TE launch on the current device, wherever their operands are."""
    return torch.cuda.device(x.get_device()) if x.is_cuda else nullcontext()


def _fake_matmul(
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


def _fake_outer(left: Tensor, right: Tensor, offs: Tensor, backend: str) -> Tensor:
    return left.new_empty(offs.shape[0], left.shape[1], right.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each operand serves only the other's gradient, so a frozen weight keeps no activations."""
    first, second, offs, *_, ctx.backend = inputs
    ctx.transposed = second.ndim == 3 and is_transposed(second)
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None, offs
    )


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, offs = ctx.saved_tensors
    needs = ctx.needs_input_grad
    x_grad = weight_grad = bias_grad = None
    if needs[0]:
        x_grad = matmul(grad, weight.mT, offs, None, ctx.backend)
    if needs[1] and ctx.transposed:  # in the weight's own layout, or autograd would copy it
        weight_grad = outer(grad, x, offs, ctx.backend).mT
    elif needs[1]:
        weight_grad = outer(x, grad, offs, ctx.backend)
    if needs[3]:
        # Each group's sum of rows, deterministic and in FP32. A third party may refuse this shape.
        ones = grad.new_ones(grad.shape[0], _ALIGNED_WIDTH)
        bias_grad = outer(ones, grad, offs, ctx.backend if ctx.backend in BUILT_IN else "auto")[
            :, 0
        ]
    return x_grad, weight_grad, None, bias_grad, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offs = ctx.saved_tensors
    needs = ctx.needs_input_grad
    left_grad = matmul(right, grad.mT, offs, None, ctx.backend) if needs[0] else None
    right_grad = matmul(left, grad, offs, None, ctx.backend) if needs[1] else None
    return left_grad, right_grad, None, None


for _op, _real, _fake, _backward in (
    (matmul, _matmul, _fake_matmul, _matmul_backward),
    (outer, _outer, _fake_outer, _outer_backward),
):
    _library.impl(_op, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_library)
    torch.library.register_autograd(_op, _backward, setup_context=_save_operands, lib=_library)
