"""The grouped GEMM under autograd: as `torch.library` operators, and on a faster eager path.

The backend is chosen inside each, so a graph that is captured later gets one that suits a capture.

Going through the operators in `ops` takes the host longer than a small product takes the GPU.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend, TakesQuantized
from compat._backends.grouped_gemm.dispatch import BUILT_IN, choose
from compat._backends.grouped_gemm.groups import check_first_call, finish_rows, safe_ends
from compat._backends.layout import is_transposed
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight, take_quantized
from compat._utils.torch import dispatch_mode_count, in_functorch_transform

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


def _matmul(x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    with on_device_of(x):
        problem = Problem.of_call(x, weight)
        chosen = choose(problem, backend)
        if not chosen.syncs(problem):
            check_first_call(x, weight, offs)
        return matmul(x, weight, offs, bias, chosen)


def _outer(left: Tensor, right: Tensor, offs: Tensor, backend: str) -> Tensor:
    with on_device_of(left):
        chosen = choose(Problem.of(left, offs.shape[0], right.shape[1]), backend)
        return outer(left, right, offs, chosen)


def _fake_matmul(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


def _fake_outer(left: Tensor, right: Tensor, offs: Tensor, _: str) -> Tensor:
    return left.new_empty(offs.shape[0], left.shape[1], right.shape[1])


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_operands(ctx, *inputs[:3])
    ctx.requested = inputs[-1]


def matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # A third party may well refuse the narrow product that gives the bias its gradient.
    for_bias = ctx.requested if ctx.requested in BUILT_IN else "auto"
    return matmul_gradients(ctx, grad, grouped_mm_op, wgrad_op, ctx.requested, for_bias)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offs = ctx.saved_tensors
    needs = ctx.needs_input_grad
    left_grad = grouped_mm_op(right, grad.mT, offs, None, ctx.requested) if needs[0] else None
    right_grad = grouped_mm_op(left, grad, offs, None, ctx.requested) if needs[1] else None
    return left_grad, right_grad, None, None


# `torch.library.custom_op` would import Dynamo, which takes seconds, on the first call.
_library = torch.library.Library("compat", "DEF")


def _define(name: str, operands: str, real: Any, fake: Any, backward: Any) -> Product:
    schema = f"{name}({operands}, str backend) -> Tensor"
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compat::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"compat::{name}", backward, setup_context=_set_up, lib=_library
    )
    operator: Product = getattr(torch.ops.compat, name).default
    return operator


grouped_mm_op = _define(
    "grouped_mm",
    "Tensor x, Tensor weight, Tensor offs, Tensor? bias",
    _matmul,
    _fake_matmul,
    matmul_backward,
)
take_quantized(grouped_mm_op, _matmul, _fake_matmul)
wgrad_op = _define(
    "grouped_outer", "Tensor left, Tensor right, Tensor offs", _outer, _fake_outer, _outer_backward
)


_PLAIN_TYPES = {Tensor, torch.nn.Parameter, QuantizedWeight, type(None)}


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether nothing traces or intercepts a call on these tensors."""
    return (
        not torch.compiler.is_compiling()
        and not dispatch_mode_count()
        and not in_functorch_transform()
        and not first.is_meta
        and _PLAIN_TYPES.issuperset(map(type, (first, *others)))
    )


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, requested: str
    ) -> Tensor:
        with on_device_of(x):
            problem = Problem.of_call(x, weight)
            chosen = choose(problem, requested)
            if chosen.syncs(problem):
                offs = offs.cpu()
            check_first_call(x, weight, offs)
            ctx.requested, ctx.chosen = requested, chosen
            save_operands(ctx, x, weight, offs)
            return matmul(x, weight, offs, bias, chosen)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # One of ours that can run a product can run its gradients; a third party is asked again.
        chosen = ctx.chosen
        if torch.is_grad_enabled() or chosen.name not in BUILT_IN or not is_plain(grad):
            return matmul_backward(ctx, grad)
        return matmul_gradients(ctx, grad, matmul, outer, chosen, chosen)
