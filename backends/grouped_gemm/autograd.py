"""The grouped GEMM under autograd: as `torch.library` operators, and on a faster eager path.

Eager calls skip the operators, whose dispatch takes the host longer than a small GEMM takes the
GPU. Each operator chooses its backend when it runs, so a CUDA graph gets one that it can capture.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend, TakesQuantized
from compat._backends.grouped_gemm.dispatch import BUILT_IN, choose_for_call
from compat._backends.grouped_gemm.groups import check_first_call, finish_rows, safe_ends
from compat._backends.layout import Weights, is_transposed, shape_of, transpose
from compat._backends.quantized.operators import LIBRARY, define_operator
from compat._backends.quantized.weight import QuantizedWeight
from compat._utils.torch import current_device, dispatch_mode_count, in_functorch_transform

TensorFunction = Callable[..., Tensor]
_Needs = tuple[bool, Sequence[bool], bool]  # of x, each of the weight's tensors, and the bias
_Gradients = tuple[Tensor | None, Sequence[Tensor | None], Tensor | None]
_ALIGNED_WIDTH = 8
_NO_CHANGE = nullcontext()
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, QuantizedWeight, type(None)}


class GroupedMm(torch.autograd.Function):
    """The eager path, for calls that are `is_plain`. `tensors` is the weight, or its matrices."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, offs: Tensor, bias: Tensor | None, requested: str, *tensors: Tensor
    ) -> Tensor:
        weight = tensors[0] if tensors[0].ndim == 3 else tensors
        with on_device_of(x):
            backend, syncs = choose_for_call(x, weight, requested)
            if syncs:
                offs = offs.cpu()
            check_first_call(x, weight, offs)
            ctx.requested, ctx.backend = requested, backend
            save_operands(ctx, x, weight, offs)
            return _matmul(x, weight, offs, bias, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, (needs_x, _, needs_bias, _, *needs_weights) = ctx.backend, ctx.needs_input_grad
        needs = (needs_x, needs_weights, needs_bias)
        # A backend of ours that can run a GEMM can run its gradients; a third party is asked again.
        if torch.is_grad_enabled() or backend.name not in BUILT_IN or not is_plain(grad):
            grads = gradients_by_operators(ctx, grad, needs, ctx.saved_tensors)
        else:
            grads = _gradients(
                ctx, grad, needs, ctx.saved_tensors, _matmul, _wgrad, backend, backend
            )
        x_grad, weight_grads, bias_grad = grads
        return (x_grad, None, bias_grad, None, *weight_grads)


def matmul_op(x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None, name: str) -> Tensor:
    """The traced path. An operator's schema takes either a tensor or a list, so there are two."""
    if isinstance(weight, Tensor):
        return _stacked_op(x, weight, offs, bias, name)
    return _sequence_op(x, list(weight), offs, bias, name)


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
    """TE launches on the current device, wherever its operands are."""
    index = x.get_device() if x.is_cuda else -1
    return torch.cuda.device(index) if index >= 0 and index != current_device() else _NO_CHANGE


def save_operands(ctx: Any, first: Tensor, second: Weights, offs: Tensor) -> None:
    """Each operand serves only the other's gradient, so a frozen weight keeps no activations."""
    tensors: tuple[Tensor, ...]
    if isinstance(second, Tensor):
        ctx.is_sequence, tensors, trains = False, (second,), second.requires_grad
    else:
        ctx.is_sequence, tensors, trains = True, second, any(m.requires_grad for m in second)
    ctx.transposed = is_transposed(second)
    ctx.save_for_backward(
        first if trains else None, offs, *(tensors if first.requires_grad else (None,))
    )


def split_gradient(ctx: Any, stacked: Tensor | None, needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradient of each of the weight's tensors. A sequence's are slices of the one wgrad."""
    if stacked is None or not ctx.is_sequence:
        return [stacked] * len(needs)
    return [grad if needed else None for grad, needed in zip(stacked.unbind(), needs, strict=True)]


def bias_gradient(grad: Tensor, offs: Tensor, wgrad: TensorFunction, backend: Any) -> Tensor:
    """Each group's sum of rows. As a wgrad it is deterministic, and summed in FP32."""
    return wgrad(grad.new_ones(grad.shape[0], _ALIGNED_WIDTH), grad, offs, backend)[:, 0]


def _matmul(
    x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None, backend: Backend
) -> Tensor:
    if x.numel() and (weight if isinstance(weight, Tensor) else weight[0]).numel():
        if isinstance(weight, QuantizedWeight):
            assert isinstance(backend, TakesQuantized)
            return backend.matmul_quantized(x, weight, offs, bias)
        return backend.matmul(x, weight, offs, bias)
    out = x.new_zeros(x.shape[0], shape_of(weight)[2])
    return finish_rows(out, safe_ends(x, offs), bias) if offs.numel() else out


def _wgrad(a: Tensor, b: Tensor, offs: Tensor, backend: Backend) -> Tensor:
    if a.numel() and b.numel() and offs.numel():
        return backend.wgrad(a, b, offs)
    return a.new_zeros(offs.shape[0], a.shape[1], b.shape[1])


def _gradients(
    ctx: Any,
    grad: Tensor,
    needs: _Needs,
    saved: Sequence[Any],
    matmul: TensorFunction,
    wgrad: TensorFunction,
    backend: Any,
    bias_backend: Any,
) -> _Gradients:
    """The GEMM's backward pass, through either the eager functions or the operators."""
    (x, offs, *tensors), (needs_x, needs_weights, needs_bias) = saved, needs
    x_grad = stacked = bias_grad = None
    if needs_x:
        weight: Weights = tuple(tensors) if ctx.is_sequence else tensors[0]
        weight = weight._transposed() if isinstance(weight, QuantizedWeight) else transpose(weight)
        x_grad = matmul(grad, weight, offs, None, backend)
    if any(needs_weights) and ctx.transposed:  # in the weight's layout, or autograd would copy it
        stacked = wgrad(grad, x, offs, backend).mT
    elif any(needs_weights):
        stacked = wgrad(x, grad, offs, backend)
    if needs_bias:
        bias_grad = bias_gradient(grad, offs, wgrad, bias_backend)
    return x_grad, split_gradient(ctx, stacked, needs_weights), bias_grad


def gradients_by_operators(
    ctx: Any, grad: Tensor, needs: _Needs, saved: Sequence[Any]
) -> _Gradients:
    # A third party may well refuse the narrow wgrad that gives the bias its gradient.
    bias_backend = ctx.requested if ctx.requested in BUILT_IN else "auto"
    return _gradients(ctx, grad, needs, saved, matmul_op, wgrad_op, ctx.requested, bias_backend)


def _run_matmul(x: Tensor, weight: Any, offs: Tensor, bias: Tensor | None, name: str) -> Tensor:
    weight = weight if isinstance(weight, Tensor) else tuple(weight)
    with on_device_of(x):
        backend, syncs = choose_for_call(x, weight, name)
        if not syncs:
            check_first_call(x, weight, offs)
        return _matmul(x, weight, offs, bias, backend)


def _fake_matmul(x: Tensor, weight: Any, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], shape_of(weight)[2])


def _run_wgrad(a: Tensor, b: Tensor, offs: Tensor, name: str) -> Tensor:
    with on_device_of(a):
        like = a.new_empty((offs.shape[0], a.shape[1], b.shape[1]), device="meta")
        return _wgrad(a, b, offs, choose_for_call(a, like, name)[0])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, offs, *_bias, ctx.requested = inputs
    save_operands(ctx, first, second, offs)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    needs_x, needs_weight, _, needs_bias = ctx.needs_input_grad[:4]
    needs = (needs_x, needs_weight if ctx.is_sequence else [needs_weight], needs_bias)
    x_grad, weight_grads, bias_grad = gradients_by_operators(ctx, grad, needs, ctx.saved_tensors)
    return x_grad, weight_grads if ctx.is_sequence else weight_grads[0], None, bias_grad, None


def _wgrad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, offs, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    a_grad = _stacked_op(b, grad.mT, offs, None, ctx.requested) if needs_a else None
    b_grad = _stacked_op(a, grad, offs, None, ctx.requested) if needs_b else None
    return a_grad, b_grad, None, None


_stacked_op: TensorFunction = define_operator(
    "grouped_mm(Tensor x, Tensor weight, Tensor offs, Tensor? bias, str backend) -> Tensor",
    _run_matmul,
    _fake_matmul,
    tags=[torch.Tag.pt2_compliant_tag],
)
_sequence_op: TensorFunction = define_operator(
    "grouped_mm_list(Tensor x, Tensor[] weight, Tensor offs, Tensor? bias, str backend) -> Tensor",
    _run_matmul,
    _fake_matmul,
    tags=[torch.Tag.pt2_compliant_tag],
    takes_quantized=False,
)
wgrad_op: TensorFunction = define_operator(
    "grouped_outer(Tensor left, Tensor right, Tensor offs, str backend) -> Tensor",
    _run_wgrad,
    fake=lambda a, b, offs, _: a.new_empty(offs.shape[0], a.shape[1], b.shape[1]),
    tags=[torch.Tag.pt2_compliant_tag],
    takes_quantized=False,
)
for name, backward in (
    ("grouped_mm", _matmul_backward),
    ("grouped_mm_list", _matmul_backward),
    ("grouped_outer", _wgrad_backward),
):
    torch.library.register_autograd(
        f"compat::{name}", backward, setup_context=_setup_context, lib=LIBRARY
    )
