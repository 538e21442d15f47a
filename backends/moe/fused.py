"""The fused block as one autograd function, and as operators for `torch.compile` and modes."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from compat._backends.activations import Gate
from compat._backends.grouped_gemm.autograd import Product, is_plain, on_device_of
from compat._backends.kernels.launch import TMA_ALIGNMENT
from compat._backends.layout import aligned
from compat._backends.moe.operands import Experts
from compat._backends.quantized.weight import QuantizedWeight, take_quantized
from compat._utils.torch import backward_retains_graph

Tensors = Sequence[Tensor | None]
_HELD = 8  # as in `passes.Parameters`


def fused(x: Tensor, index: Tensor, weights: Tensor, experts: Experts, gate: Gate) -> Tensor:
    """Sizes and ranks are multiples of 16."""
    up, down = experts.up, experts.down
    held = (up.weight, up.bias, up.a, up.b, down.weight, down.bias, down.a, down.b)
    numbers = (gate.limit, gate.sharpness, gate.offset, float(up.scale), float(down.scale))
    settings = (gate.function, gate.pairing, numbers, experts.is_transposed)
    inputs = (x, weights, *held)
    keeps = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    block: Product = _Block.apply
    return block(*inputs, index, settings, keeps)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        *held, index, settings, keeps = rest
        if is_plain(x, weights, index, *held):
            out, *made = _forward(x, index, weights, held, *settings, keeps)
        else:
            out, *made = torch.ops.compat.experts(x, index, weights, held, *settings, keeps)
        # x serves only the gradients of the up projection's weight and of its A.
        needs_x = any(each is not None and each.requires_grad for each in (held[0], held[2]))
        ctx.save_for_backward(x if needs_x else None, *held, *made)
        ctx.settings = settings
        assert out is not None
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = list(ctx.saved_tensors), list(ctx.needs_input_grad[: 2 + _HELD])
        if is_plain(grad, *saved):
            # Unless the graph is retained, the gate's gradient can take its input's place.
            is_last = not backward_retains_graph()
            grads = _backward(grad, saved, *ctx.settings, needs, is_last)
        else:
            made = torch.ops.compat.experts_backward(grad, saved, *ctx.settings, needs)
            grads = [each if needed else None for each, needed in zip(made, needs, strict=True)]
        return (*grads, None, None, None)


def _passes() -> ModuleType:
    # Imported late, so that a missing or broken Triton leaves the composed block working.
    from compat._backends.moe import passes

    return passes


def _dense(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or isinstance(tensor, QuantizedWeight):
        return tensor
    return aligned(tensor, TMA_ALIGNMENT)


def _unpacked(
    held: Tensors, function: str, pairing: str, numbers: Sequence[float], is_transposed: bool
) -> tuple[Any, Any]:
    passes = _passes()
    gate = Gate(function, pairing, *numbers[:3])
    return passes.Parameters(*map(_dense, held)), passes.Options(gate, is_transposed, *numbers[3:])


def _forward(x: Tensor, index: Tensor, weights: Tensor, held: Tensors, *rest: Any) -> Tensors:
    *settings, keeps = rest
    with on_device_of(x):
        inputs = map(_dense, (x, index, weights))
        out, route, kept = _passes().forward(*inputs, *_unpacked(held, *settings), keeps)
    return [out, *route, *kept]


def _backward(grad: Tensor, saved: Tensors, *rest: Any) -> Tensors:
    *settings, needs, may_overwrite = rest
    # A saved-tensor hook may have handed any of them back in another layout.
    passes, made = _passes(), list(map(_dense, saved[1 + _HELD :]))
    with on_device_of(grad):
        held, options = _unpacked(saved[1 : 1 + _HELD], *settings)
        route, kept = passes.Routing(*made[:4]), passes.Kept(*made[4:])
        inputs = map(_dense, (grad, saved[0]))
        grads: Tensors = passes.backward(*inputs, held, route, kept, options, needs, may_overwrite)
    return grads


def _or_empty(tensors: Tensors, like: Tensor) -> list[Tensor]:
    """An operator's list of results cannot hold None."""
    return [like.new_empty(0) if each is None else each for each in tensors]


def _fake_forward(x: Tensor, index: Tensor, weights: Tensor, held: Any, *rest: Any) -> list[Tensor]:
    *_settings, is_transposed, keeps = rest
    count, outputs = index.numel(), 2 if is_transposed else 1
    up, _up_bias, up_a, _up_b, down, _down_bias, down_a, _down_b = held
    kept = [up if keeps else None, up_a, down_a]
    return [
        x.new_empty(x.shape[0], down.shape[outputs]),
        *(x.new_empty(size, dtype=torch.int32) for size in (up.shape[0], index.shape, count)),
        weights.new_empty(count),
        *_or_empty([None if m is None else x.new_empty(count, m.shape[outputs]) for m in kept], x),
    ]


def _fake_backward(grad: Tensor, saved: Any, *rest: Any) -> list[Tensor]:
    *_settings, is_transposed, needs = rest
    held, (_, rows, _, weights) = saved[1 : 1 + _HELD], saved[1 + _HELD : 5 + _HELD]
    grads = [
        grad.new_empty(grad.shape[0], held[0].shape[1 if is_transposed else 2]),
        weights.new_empty(rows.shape),
        *(None if each is None else grad.new_empty(each.shape) for each in held),
    ]
    return _or_empty([g if needed else None for g, needed in zip(grads, needs, strict=True)], grad)


_library = torch.library.Library("compat", "FRAGMENT")


def _define(name: str, operands: str, last: str, real: Any, fake: Any) -> None:
    settings = "str function, str pairing, float[] numbers, bool is_transposed"
    _library.define(f"{name}({operands}, {settings}, {last}) -> Tensor[]")

    def run(x: Tensor, *rest: Any) -> list[Tensor]:
        return _or_empty(real(x, *rest), x)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compat::{name}", fake, lib=_library)
    take_quantized(getattr(torch.ops.compat, name).default, run, fake)


_define(
    "experts",
    "Tensor x, Tensor index, Tensor weights, Tensor?[] held",
    "bool keeps",
    _forward,
    _fake_forward,
)
_define(
    "experts_backward",
    "Tensor grad, Tensor?[] saved",
    "bool[] needs",
    lambda *arguments: _backward(*arguments, False),
    _fake_backward,
)
