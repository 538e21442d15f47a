"""The grouped GEMM under autograd: as `torch.library` operators, and on a faster eager path.

Eager calls skip the operators, whose dispatch takes the host longer than a small GEMM takes the
GPU. Each operator chooses its backend when it runs, so a CUDA graph gets one that it can capture.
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
from compat._backends.quantized.operators import LIBRARY, define_operator
from compat._backends.quantized.weight import QuantizedWeight
from compat._utils.torch import dispatch_mode_count, in_functorch_transform

TensorFunction = Callable[..., Tensor]
_ALIGNED_WIDTH = 8
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, QuantizedWeight, type(None)}


class GroupedMm(torch.autograd.Function):
    """The eager path, for calls that are `is_plain`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, requested: str
    ) -> Tensor:
        with on_device_of(x):
            problem = Problem.of_call(x, weight)
            backend = choose(problem, requested)
            if backend.syncs(problem):
                offs = offs.cpu()
            check_first_call(x, weight, offs)
            ctx.requested, ctx.backend = requested, backend
            save_operands(ctx, x, weight, offs)
            return _matmul(x, weight, offs, bias, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A backend of ours that can run a GEMM can run its gradients; a third party is asked again.
        backend = ctx.backend
        if torch.is_grad_enabled() or backend.name not in BUILT_IN or not is_plain(grad):
            return _matmul_op_backward(ctx, grad)
        return _gradients(ctx, grad, _matmul, _wgrad, backend, backend)


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether nothing traces or intercepts a call on these tensors."""
    return (
        not torch.compiler.is_compiling()
        and not dispatch_mode_count()
        and not in_functorch_transform()
        and not first.is_meta
        and _PLAIN_TYPES.issuperset(map(type, (first, *others)))
    )


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Triton and TE launch on the current device, wherever their operands are."""
    return torch.cuda.device(x.get_device()) if x.is_cuda else nullcontext()


def save_operands(ctx: Any, first: Tensor, second: Tensor, offs: Tensor) -> None:
    """Each operand serves only the other's gradient, so a frozen weight keeps no activations."""
    ctx.transposed = second.ndim == 3 and is_transposed(second)
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None, offs
    )


def bias_gradient(grad: Tensor, offs: Tensor, wgrad: TensorFunction, backend: Any) -> Tensor:
    """Each group's sum of rows. As a wgrad it is deterministic, and summed in FP32."""
    return wgrad(grad.new_ones(grad.shape[0], _ALIGNED_WIDTH), grad, offs, backend)[:, 0]


def _matmul(
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, backend: Backend
) -> Tensor:
    if x.numel() and weight.numel():
        if isinstance(weight, QuantizedWeight):
            assert isinstance(backend, TakesQuantized)
            return backend.matmul_quantized(x, weight, offs, bias)
        return backend.matmul(x, weight, offs, bias)
    out = x.new_zeros(x.shape[0], weight.shape[2])
    return finish_rows(out, safe_ends(x, offs), bias) if offs.numel() else out


def _wgrad(a: Tensor, b: Tensor, offs: Tensor, backend: Backend) -> Tensor:
    if a.numel() and b.numel() and offs.numel():
        return backend.wgrad(a, b, offs)
    return a.new_zeros(offs.shape[0], a.shape[1], b.shape[1])


def _gradients(
    ctx: Any,
    grad: Tensor,
    matmul: TensorFunction,
    wgrad: TensorFunction,
    backend: Any,
    bias_backend: Any,
) -> tuple[Tensor | None, ...]:
    """The GEMM's backward pass, through either the eager functions or the operators."""
    x, weight, offs = ctx.saved_tensors
    needs_x, needs_weight, _, needs_bias = ctx.needs_input_grad[:4]
    x_grad = weight_grad = bias_grad = None
    if needs_x:
        transposed = weight._transposed() if isinstance(weight, QuantizedWeight) else weight.mT
        x_grad = matmul(grad, transposed, offs, None, backend)
    if needs_weight and ctx.transposed:  # in the weight's own layout, or autograd would copy it
        weight_grad = wgrad(grad, x, offs, backend).mT
    elif needs_weight:
        weight_grad = wgrad(x, grad, offs, backend)
    if needs_bias:
        bias_grad = bias_gradient(grad, offs, wgrad, bias_backend)
    return x_grad, weight_grad, None, bias_grad, None


def _matmul_op(x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, name: str) -> Tensor:
    with on_device_of(x):
        problem = Problem.of_call(x, weight)
        backend = choose(problem, name)
        if not backend.syncs(problem):
            check_first_call(x, weight, offs)
        return _matmul(x, weight, offs, bias, backend)


def _wgrad_op(a: Tensor, b: Tensor, offs: Tensor, name: str) -> Tensor:
    with on_device_of(a):
        return _wgrad(a, b, offs, choose(Problem.of(a, offs.shape[0], b.shape[1]), name))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, offs, *_bias, ctx.requested = inputs
    save_operands(ctx, first, second, offs)


def _matmul_op_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # A third party may well refuse the narrow wgrad that gives the bias its gradient.
    bias_backend = ctx.requested if ctx.requested in BUILT_IN else "auto"
    return _gradients(ctx, grad, grouped_mm_op, wgrad_op, ctx.requested, bias_backend)


def _wgrad_op_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, offs), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    a_grad = grouped_mm_op(b, grad.mT, offs, None, ctx.requested) if needs_a else None
    b_grad = grouped_mm_op(a, grad, offs, None, ctx.requested) if needs_b else None
    return a_grad, b_grad, None, None


grouped_mm_op: TensorFunction = define_operator(
    "grouped_mm(Tensor x, Tensor weight, Tensor offs, Tensor? bias, str backend) -> Tensor",
    _matmul_op,
    fake=lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[2]),
    tags=[torch.Tag.pt2_compliant_tag],
)
wgrad_op: TensorFunction = define_operator(
    "grouped_outer(Tensor left, Tensor right, Tensor offs, str backend) -> Tensor",
    _wgrad_op,
    fake=lambda a, b, offs, _: a.new_empty(offs.shape[0], a.shape[1], b.shape[1]),
    tags=[torch.Tag.pt2_compliant_tag],
    takes_quantized=False,
)
for name, backward in (("grouped_mm", _matmul_op_backward), ("grouped_outer", _wgrad_op_backward)):
    torch.library.register_autograd(
        f"compat::{name}", backward, setup_context=_setup_context, lib=LIBRARY
    )
