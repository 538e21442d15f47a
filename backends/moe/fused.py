"""Connects `passes` to autograd: directly in eager mode, and as operators under tracing."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from compat._backends.activations import Activation
from compat._backends.grouped_gemm.autograd import TensorFunction, is_plain
from compat._backends.grouped_gemm.groups import check_first_call, offs_on_device
from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.layout import aligned, shape_of
from compat._backends.moe.operands import (
    Accumulation,
    Experts,
    Needs,
    Options,
    Params,
    Saved,
    empty_grad,
)
from compat._backends.quantized.operators import define_operator
from compat._utils.torch import backward_retains_graph, direct_apply

Tensors = Sequence[Tensor | None]
# `Options` in the types that an operator can take.
_OPTIONS_SCHEMA = "str function, str pairing, float[] scalars, bool is_transposed, int[] lengths"
_STACKED = (0, 0, 0)  # `Options.lengths` if no weight is a sequence
_NUM_SAVED = len(Saved._fields)


def fused(
    x: Tensor, ids: Tensor, probs: Tensor | None, experts: Experts, act: Activation
) -> Tensor:
    """The block in our kernels. There are rows, and sizes and ranks are multiples of 16.

    `ids` and `probs` are `topk_ids` and `topk_weights`, or for sorted rows `offs` and `probs`.
    """
    up, down = experts.up, experts.down
    params = (experts.gate, up.weight, down.weight, *up[1:4], *down[1:4])
    tensors, lengths = _flatten(params)
    scalars = (act.limit, act.alpha, act.offset, float(up.scale), float(down.scale))
    options = (act.function, act.pairing, scalars, experts.is_transposed, lengths)
    is_eager = is_plain(x, ids, probs, *tensors)
    if torch.is_grad_enabled():
        for tensor in (x, probs, *tensors):
            if tensor is not None and tensor.requires_grad:
                block: TensorFunction = _apply_eagerly if is_eager else _FusedBlock.apply
                return block(options, is_eager, experts.accumulator, ids, x, probs, *tensors)
    out: Tensor = _run(x, ids, probs, tensors, options, is_eager, False)[0]
    return out


class _FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: Any,
        is_eager: bool,
        accumulator: Any,
        ids: Tensor,
        x: Tensor,
        probs: Any,
        *tensors: Any,
    ) -> Any:
        out, *saved = _run(x, ids, probs, tensors, options, is_eager, True)
        # x serves only the wgrads of the up projection and of its A.
        trains = [tensor is not None and tensor.requires_grad for tensor in tensors]
        gate, up, _, _, up_a, *_ = _any_of(trains, options[-1])
        ctx.save_for_backward(x if gate or up or up_a else None, *saved, *tensors)
        ctx.options, ctx.accumulator = options, accumulator
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _gradients_once(ctx, grad) if torch.is_grad_enabled() else _gradients(ctx, grad)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, *tensors = ctx.saved_tensors
    saved, params, lengths = tensors[:_NUM_SAVED], tensors[_NUM_SAVED:], ctx.options[-1]
    needed = ctx.needs_input_grad[4:]  # by x, `probs` and each tensor
    needs = [*needed[:2], *_any_of(needed[2:], lengths)]
    into = _accumulations(ctx.accumulator, Needs(*needs)) if ctx.accumulator else {}
    if is_plain(grad, x, *tensors):
        # Unless the graph is retained, `preact` can be overwritten with its gradient.
        in_place = not backward_retains_graph()
        grads = _backward(grad, x, params, saved, _options(*ctx.options), needs, in_place, into)
    else:
        results = _backward_op(grad, x, params, saved, *ctx.options, needs)
        grads = [g if is_needed else None for g, is_needed in zip(results, needs, strict=True)]
        for name, (buffers, _) in into.items():  # the operator changes none of its inputs
            for buffer, wgrad in zip(buffers, results[Needs._fields.index(name)], strict=True):
                buffer.add_(wgrad)
    if lengths != _STACKED:
        flat = grads[:2]
        for name, stacked, length in zip(Params._fields[:3], grads[2:5], lengths, strict=True):
            if name in into:
                flat += into[name].placeholders
            elif length and stacked is not None:
                flat += stacked.unbind()
            else:
                flat += [stacked] * (length or 1)
        flat += grads[5:]
        grads = [g if is_needed else None for g, is_needed in zip(flat, needed, strict=True)]
    return (None, None, None, None, *grads)


def _accumulations(accumulator: Any, needs: Needs) -> dict[str, Accumulation]:
    wanted = (name for name in ("up", "down") if getattr(needs, name))
    return {name: found for name in wanted if (found := accumulator(name))}


_gradients_once = once_differentiable(_gradients)
_apply_eagerly = direct_apply(_FusedBlock)


def _run(
    x: Tensor,
    ids: Tensor,
    probs: Tensor | None,
    tensors: Tensors,
    options: Any,
    is_eager: bool,
    trains: bool,
) -> Sequence[Any]:
    """The output, and then the fields of `Saved`."""
    if is_eager:
        return _forward(x, ids, probs, tensors, _options(*options), trains)
    results: list[Tensor] = _forward_op(x, ids, probs, list(tensors), *options, trains)
    return results


def _forward(
    x: Tensor, ids: Tensor, probs: Tensor | None, tensors: Tensors, opts: Options, trains: bool
) -> Tensors:
    params = Params(*_unflatten(tensors, opts.lengths))
    if ids.ndim == 1:
        check_first_call(x, params.up, ids)
        ids = offs_on_device(x, ids)
    x, ids = aligned(x, TMA_ALIGNMENT), ids.contiguous()
    probs = None if probs is None else probs.contiguous()
    out, saved = _passes().forward(x, ids, probs, params, opts, trains)
    return [out, *saved]


def _backward(
    grad: Tensor,
    x: Tensor | None,
    tensors: Tensors,
    saved: Tensors,
    opts: Options,
    needs: Sequence[bool],
    in_place: bool = False,
    into: Mapping[str, Accumulation] | None = None,
) -> list[Any]:
    # The forward operator gives an empty tensor for None, and a saved-tensor hook may hand a
    # tensor back in another layout.
    saved = [t if t is not None and t.numel() else None for t in saved]
    dense: list[Any] = [
        t if t is None or (t.is_contiguous() and not t.data_ptr() % TMA_ALIGNMENT) else _copy(t)
        for t in (grad, x, *saved)
    ]
    params, needs = Params(*_unflatten(tensors, opts.lengths)), Needs(*needs)
    grads: list[Any] = _passes().backward(
        *dense[:2], params, Saved(*dense[2:]), opts, needs, in_place, into or {}
    )
    return grads


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.cache
def _passes() -> ModuleType:
    # Imported late, so that a missing or broken Triton leaves the unfused block working.
    from compat._backends.moe import passes

    return passes


@functools.lru_cache(maxsize=256)
def _options(
    function: str,
    pairing: str,
    scalars: tuple[float, ...],
    is_transposed: bool,
    lengths: tuple[int, ...],
) -> Options:
    limit, alpha, offset, up_scale, down_scale = scalars
    activation = Activation(function, pairing, limit, alpha, offset)
    return Options(activation, is_transposed, up_scale, down_scale, lengths)


def _flatten(params: Sequence[Any]) -> tuple[Sequence[Any], tuple[int, ...]]:
    """`Params` with each sequence's matrices in its place, and `Options.lengths`."""
    lengths = tuple([len(weight) if type(weight) is tuple else 0 for weight in params[:3]])
    if lengths == _STACKED:
        return params, lengths
    return [t for item in params for t in (item if type(item) is tuple else [item])], lengths


def _unflatten(flat: Sequence[Any], lengths: Sequence[int]) -> Sequence[Any]:
    if lengths == _STACKED:
        return flat
    items, at = [], 0
    for length in lengths:
        items.append(tuple(flat[at : at + length]) if length else flat[at])
        at += length or 1
    return [*items, *flat[at:]]


def _any_of(flags: Sequence[bool], lengths: Sequence[int]) -> Sequence[bool]:
    """One flag for each of `Params`."""
    if lengths == _STACKED:
        return flags
    return [any(flag) if type(flag) is tuple else flag for flag in _unflatten(flags, lengths)]


def _fake_forward(
    x: Tensor, ids: Tensor, probs: Tensor | None, tensors: Tensors, opts: Options, trains: bool
) -> Tensors:
    params, is_sorted = Params(*_unflatten(tensors, opts.lengths)), ids.ndim == 1
    M, outputs = x.shape[0] if is_sorted else ids.numel(), 2 if opts.is_transposed else 1
    shape = shape_of(params.up)
    width = shape[outputs] * (1 if params.gate is None else 2)
    saved = Saved(
        offs=x.new_empty(shape[0], dtype=ids.dtype if is_sorted else torch.int32),
        probs=None if probs is None else probs.new_empty(M),
        row_ids=None if is_sorted else x.new_empty(ids.shape, dtype=torch.int32),
        token_ids=None if is_sorted else x.new_empty(M, dtype=torch.int32),
        preact=x.new_empty(M, width) if trains else None,
        up_xa=None if params.up_a is None else x.new_empty(M, params.up_a.shape[outputs]),
        down_xa=None if params.down_a is None else x.new_empty(M, params.down_a.shape[outputs]),
    )
    return [x.new_empty(x.shape), *saved]


def _fake_backward(
    grad: Tensor, x: Any, tensors: Tensors, saved: Any, opts: Options, needs: Sequence[bool]
) -> Tensors:
    _, probs, row_ids = saved[:3]
    needs_x, needs_probs, *needs_params = needs
    is_routed = row_ids is not None and row_ids.ndim == 2
    return [
        grad.new_empty(grad.shape) if needs_x else None,
        probs.new_empty((row_ids if is_routed else probs).shape) if needs_probs else None,
        *(
            empty_grad(param, grad) if is_needed and param is not None else None
            for param, is_needed in zip(
                _unflatten(tensors, opts.lengths), needs_params, strict=True
            )
        ),
    ]


def _as_operator(run: Any, *arguments: Any) -> list[Tensor]:
    """Adapts `run` to a schema, which has flat options and returns neither None nor an input."""
    *inputs, function, pairing, scalars, is_transposed, lengths, wanted = arguments
    opts = _options(function, pairing, tuple(scalars), is_transposed, tuple(lengths))
    results = [inputs[0].new_empty(0) if t is None else t for t in run(*inputs, opts, wanted)]
    return [t.clone() if t is inputs[1] or t is inputs[2] else t for t in results]


_forward_op = define_operator(
    "experts(Tensor x, Tensor ids, Tensor? probs, Tensor?[] params, "
    f"{_OPTIONS_SCHEMA}, bool trains) -> Tensor[]",
    functools.partial(_as_operator, _forward),
    functools.partial(_as_operator, _fake_forward),
)
_backward_op = define_operator(
    "experts_backward(Tensor grad, Tensor? x, Tensor?[] params, Tensor?[] saved, "
    f"{_OPTIONS_SCHEMA}, bool[] needs) -> Tensor[]",
    functools.partial(_as_operator, _backward),
    functools.partial(_as_operator, _fake_backward),
)
