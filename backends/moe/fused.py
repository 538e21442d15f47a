"""Connects `passes` to autograd: directly in eager mode, and as operators under tracing."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from compat._backends.activations import Activation
from compat._backends.grouped_gemm.autograd import TensorFunction, is_plain, on_device_of
from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.layout import aligned
from compat._backends.moe.operands import Experts, Options, Params, Saved
from compat._backends.quantized.operators import define_operator
from compat._backends.quantized.weight import QuantizedWeight
from compat._utils.torch import backward_retains_graph

Tensors = Sequence[Tensor | None]
_NUM_PARAMS = len(Params._fields)
# `Options` in the types that an operator can take.
_OPTIONS_SCHEMA = "str function, str pairing, float[] scalars, bool is_transposed"


def fused(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts, act: Activation
) -> Tensor:
    """The block in our kernels. Sizes and ranks are multiples of 16."""
    up, down = experts.up, experts.down
    assert isinstance(up.weight, Tensor)
    assert isinstance(down.weight, Tensor)
    params = Params(
        up.weight, up.bias, up.lora_a, up.lora_b, down.weight, down.bias, down.lora_a, down.lora_b
    )
    scalars = (act.limit, act.alpha, act.offset, float(up.scale), float(down.scale))
    options = (act.function, act.pairing, scalars, experts.is_transposed)
    inputs = (x, topk_weights, *params)
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    block: TensorFunction = _FusedBlock.apply
    return block(options, trains, topk_ids, *inputs)


class _FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: Any,
        trains: bool,
        topk_ids: Tensor,
        x: Tensor,
        topk_weights: Tensor,
        *flat_params: Any,
    ) -> Any:
        inputs = (x, topk_ids, topk_weights, list(flat_params))
        if is_plain(x, topk_ids, topk_weights, *flat_params):
            out, *saved = _forward(*inputs, _options(*options), trains)
        else:
            out, *saved = _forward_op(*inputs, *options, trains)
        # x serves only the wgrads of the up projection and of its A.
        params = Params(*flat_params)
        needs_x = params.up.requires_grad or (params.up_a is not None and params.up_a.requires_grad)
        ctx.save_for_backward(x if needs_x else None, *flat_params, *saved)
        ctx.options = options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *tensors = ctx.saved_tensors
        params, saved = tensors[:_NUM_PARAMS], tensors[_NUM_PARAMS:]
        _, _, _, *needs = ctx.needs_input_grad  # of x, `topk_weights` and each parameter
        if is_plain(grad, x, *tensors):
            # Unless the graph is retained, `preact` can be overwritten with its gradient.
            in_place = not backward_retains_graph()
            grads = _backward(grad, x, params, saved, _options(*ctx.options), needs, in_place)
        else:
            results = _backward_op(grad, x, params, saved, *ctx.options, needs)
            grads = [g if needed else None for g, needed in zip(results, needs, strict=True)]
        return (None, None, None, *grads)


def _forward(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, params: Tensors, opts: Options, trains: bool
) -> Tensors:
    """The output, and then the fields of `Saved`."""
    with on_device_of(x):
        x, topk_ids, topk_weights = _dense([x, topk_ids, topk_weights])
        params = Params(*_dense(params))
        out, saved = _passes().forward(x, topk_ids, topk_weights, params, opts, trains)
    return [out, *saved]


def _backward(
    grad: Tensor,
    x: Tensor | None,
    params: Tensors,
    saved: Tensors,
    opts: Options,
    needs: Sequence[bool],
    in_place: bool = False,
) -> Tensors:
    with on_device_of(grad):
        # A saved-tensor hook may have handed any of them back in another layout.
        (grad, x), params, saved = _dense([grad, x]), Params(*_dense(params)), Saved(*_dense(saved))
        grads: Tensors = _passes().backward(grad, x, params, saved, opts, needs, in_place)
    return grads


@functools.cache
def _passes() -> ModuleType:
    # Imported late, so that a missing or broken Triton leaves the unfused block working.
    from compat._backends.moe import passes

    return passes


def _options(function: str, pairing: str, scalars: Sequence[float], is_transposed: bool) -> Options:
    limit, alpha, offset, up_scale, down_scale = scalars
    activation = Activation(function, pairing, limit, alpha, offset)
    return Options(activation, is_transposed, up_scale, down_scale)


def _dense(tensors: Tensors) -> list[Any]:
    return [
        t if t is None or isinstance(t, QuantizedWeight) else aligned(t, TMA_ALIGNMENT)
        for t in tensors
    ]


def _fake_forward(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, params: Any, opts: Options, trains: bool
) -> Tensors:
    params, M, outputs = Params(*params), topk_ids.numel(), 2 if opts.is_transposed else 1
    saved = Saved(
        offs=x.new_empty(params.up.shape[0], dtype=torch.int32),
        row_ids=x.new_empty(topk_ids.shape, dtype=torch.int32),
        token_ids=x.new_empty(M, dtype=torch.int32),
        probs=topk_weights.new_empty(M),
        preact=x.new_empty(M, params.up.shape[outputs]) if trains else None,
        up_xa=None if params.up_a is None else x.new_empty(M, params.up_a.shape[outputs]),
        down_xa=None if params.down_a is None else x.new_empty(M, params.down_a.shape[outputs]),
    )
    return [x.new_empty(x.shape[0], params.down.shape[outputs]), *saved]


def _fake_backward(
    grad: Tensor, x: Tensor | None, params: Any, saved: Any, opts: Options, needs: Sequence[bool]
) -> Tensors:
    params, saved = Params(*params), Saved(*saved)
    grads = [
        grad.new_empty(grad.shape[0], params.up.shape[1 if opts.is_transposed else 2]),
        saved.probs.new_empty(saved.row_ids.shape),
        *(None if param is None else grad.new_empty(param.shape) for param in params),
    ]
    return [g if needed else None for g, needed in zip(grads, needs, strict=True)]


def _as_operator(run: Any, *arguments: Any) -> list[Tensor]:
    """Adapts `run` to a schema, which has flat options and cannot return None in a list."""
    *tensors, function, pairing, scalars, is_transposed, wanted = arguments
    results = run(*tensors, _options(function, pairing, scalars, is_transposed), wanted)
    return [tensors[0].new_empty(0) if result is None else result for result in results]


_forward_op = define_operator(
    "experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor?[] params, "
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
