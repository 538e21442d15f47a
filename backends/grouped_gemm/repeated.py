"""The shortest way through `grouped_mm`: a call like an earlier one that ran on our kernels.

The earlier call was checked and dispatched, so this one goes straight to its launches. That halves
its host time. It takes a stacked 16-bit weight, offsets on the GPU, and no bias.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.autograd import TensorFunction, gradients_by_operators, is_plain
from compat._backends.grouped_gemm.dispatch import holds_for_octave
from compat._backends.kernels.configs import FEW_ROWS, TMA_ALIGNMENT
from compat._backends.kernels.launch import on_forget
from compat._backends.layout import Weight, aligned
from compat._utils.torch import direct_apply, dispatch_mode_count, in_functorch_transform

if TYPE_CHECKING:
    from compat._backends.grouped_gemm.triton_calls import Step

_MAX_STEPS = 1024
_TYPES = {Tensor, torch.nn.Parameter}
steps: "dict[Hashable, Step]" = {}
on_forget.append(steps.clear)


def key_of(x: Any, weight: Any, offs: Any, backend: str) -> Hashable:
    """All that the checks, dispatch and the kernels' plans read. None if the call is not plain."""
    if (
        torch.compiler.is_compiling()
        or not _TYPES.issuperset((type(x), type(weight), type(offs)))
        or not (x.is_cuda and x.ndim == 2 and offs.ndim == 1 and weight.is_cuda)
        or dispatch_mode_count()
        or in_functorch_transform()
    ):
        return None
    (rows, k), (groups,) = x.shape, offs.shape
    return (
        (rows.bit_length(), rows <= FEW_ROWS * groups, k, x.dtype, x.get_device()),
        (weight.shape, weight.stride(), weight.dtype, weight.get_device()),
        (groups, offs.stride(), offs.dtype, offs.get_device()),
        weight.data_ptr() % TMA_ALIGNMENT,
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        backend,
    )


def remember(key: Hashable, x: Tensor, weight: Tensor, offs: Tensor, backend: str) -> None:
    """Let later calls with this key repeat one that has run, if they can."""
    is_usual = x.itemsize == 2 and x.numel() and weight.numel() and offs.is_cuda
    if is_usual and offs.is_contiguous() and holds_for_octave(x, weight, backend, "triton"):
        from compat._backends.grouped_gemm.triton_calls import Step  # which needs Triton

        if len(steps) >= _MAX_STEPS:
            steps.clear()
        steps[key] = Step(weight, few_rows=x.shape[0] <= FEW_ROWS * offs.shape[0])


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offs: Tensor, step: "Step") -> Tensor:
        ctx.step = step
        ctx.save_for_backward(
            x if weight.requires_grad else None, offs, weight if x.requires_grad else None
        )
        out = x.new_empty(x.shape[0], step.n)
        step.fprop(aligned(x, TMA_ALIGNMENT), Weight(weight), offs, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, offs, weight), step = ctx.saved_tensors, ctx.step
        needs_x, needs_weight, _, _ = ctx.needs_input_grad
        x_grad = weight_grad = None
        # This pass may be traced or differentiated, or a hook may have changed a saved layout.
        if (
            torch.is_grad_enabled()
            or not is_plain(grad, x, offs, weight)
            or not (offs.is_contiguous() and (weight is None or step.takes(weight)))
        ):
            ctx.is_sequence, ctx.transposed, ctx.requested = False, step.k_last, "triton"
            needs = (needs_x, [needs_weight], False)
            x_grad, (weight_grad,), _ = gradients_by_operators(ctx, grad, needs, (x, offs, weight))
            return x_grad, weight_grad, None, None
        grad = aligned(grad, TMA_ALIGNMENT)
        if needs_x:
            x_grad = grad.new_empty(grad.shape[0], step.k)
            step.dgrad(grad, Weight(weight), offs, x_grad)
        if needs_weight:
            weight_grad = grad.new_empty_strided(step.shape, step.grad_strides)
            step.wgrad(aligned(x, TMA_ALIGNMENT), grad, offs, Weight(weight_grad))
        return x_grad, weight_grad, None, None


repeat: TensorFunction = direct_apply(_Repeated)
