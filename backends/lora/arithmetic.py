"""The update `scale * B(A(x))`, in two steps: one before the base product, and one after it.

The adapters' time is all in reading and writing wide tensors. So where nothing else can hold the
base's output or its input's gradient, the update is added into them in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compat._backends.grouped_gemm.eager import is_plain
from compat._backends.lora import products, tensor_parallel
from compat._errors import InvalidValue
from compat._hf.casting import cast_input
from compat._registry.adapting import adapt
from compat._registry.te_objects import is_te


class Update(NamedTuple):
    """One active adapter of one weight, as it stands for this call."""

    owner: nn.Module  # whose switch for input casting applies
    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0  # zero outside training
    split: tensor_parallel.Split | None = None
    on_te: tuple[nn.Module, nn.Module] | None = None  # A and B as `te.Linear`


def operands(x: Tensor, update: Update) -> tuple[Tensor, Tensor]:
    """x and A as they are multiplied."""
    a = update.a
    if a.is_meta and not x.is_meta:  # torch would multiply by it without a word
        raise InvalidValue(
            "An adapter is still on the meta device. Call to_empty on the model, or on its "
            "lora_A and lora_B modules, which starts it."
        )
    if update.on_te is None and a.dtype != torch.float64 and not x.is_meta:
        device = "cuda" if x.is_cuda else x.device.type
        if torch.is_autocast_enabled(device):
            a = cast(a, torch.get_autocast_dtype(device))
    x = cast_input(update.owner, high_precision(x), a.dtype)
    if update.split:
        x, a = tensor_parallel.exchanged_operands(update.split, x, a, bool(update.dropout))
    return F.dropout(x, update.dropout) if update.dropout else x, a


def projected(x: Tensor, updates: Sequence[Update], in_place: bool) -> tuple[Tensor, list[Tensor]]:
    """What the base must get as its input, and `x @ A.T` for each update."""
    lows = []
    for update in updates:
        source, a = operands(x, update)
        if update.on_te:
            low = _outside_fp8(update.on_te[0], source)
        elif (
            in_place and source is x and x.requires_grad and x.dtype == a.dtype and _is_eager(x, a)
        ):
            x, low = _project(x, a)
        else:
            low = F.linear(source, a)
        if update.split:
            low = tensor_parallel.exchanged_product(update.split, low, bool(update.dropout))
        lows.append(low)
    return x, lows


def added(out: Tensor, lows: Sequence[Tensor], updates: Sequence[Update], in_place: bool) -> Tensor:
    out = high_precision(out)
    for low, update in zip(lows, updates, strict=True):
        if update.on_te:
            wide = _outside_fp8(update.on_te[1], low)
            out = torch.add(out, wide, alpha=update.scale).to(out.dtype)
            continue
        b = tensor_parallel.exchanged_b(update.split, update.b) if update.split else update.b
        low, b = cast(low, out.dtype), cast(b, out.dtype)
        if in_place and _is_eager(out, low, b) and out.is_contiguous():
            out = _add(out, low, b, update.scale)
        else:
            total = torch.addmm(
                products.as_rows(out), products.as_rows(low), b.T, alpha=update.scale
            )
            out = total.to(out.dtype).view(out.shape)
    return out


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` alone costs a dispatch


def high_precision(tensor: Tensor) -> Tensor:
    is_quantized = type(tensor) is not Tensor and is_te(tensor, "QuantizedTensor")
    return tensor.dequantize() if is_quantized else tensor


def _outside_fp8(linear: nn.Module, x: Tensor) -> Tensor:
    with adapt("autocast")(enabled=False):  # FP8 would refuse most ranks
        product: Tensor = linear(x)
    return product


def _is_eager(*tensors: Tensor) -> bool:
    return is_plain(*tensors) and torch.autograd.forward_ad._current_level < 0


class _Project(torch.autograd.Function):
    """Also hands x on to the base, so that the base's gradient of x comes back through here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if a.requires_grad else None, a)
        return x, products.project(x, a)

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor, low_grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, a = ctx.saved_tensors
        if torch.is_grad_enabled():
            x_grad = x_grad + low_grad @ a
        else:
            x_grad = high_precision(x_grad).contiguous()
            products.add_(x_grad, low_grad, a, False, 1.0)
        return x_grad, None if x is None else products.a_gradient(x, low_grad)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, low: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(low, b)
        ctx.scale = scale
        # Not `mark_dirty`: the base's output is a view, whose history autograd cannot rewrite.
        total = out.detach()
        products.add_(total, low, b, True, scale)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, b = ctx.saved_tensors
        return grad, *products.output_gradients(grad, low, b, ctx.scale), None


# Past `Function.apply`, which only prepares for the transforms that `_is_eager` has ruled out.
_project: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, _Project).apply
_add: Callable[..., Tensor] = super(torch.autograd.Function, _Add).apply
