"""The two products as `torch.library` operators, for `torch.compile`, modes and subclasses.

The backend is chosen inside each, so a graph that is captured later gets one that suits a capture.
"""

from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm import products
from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.dispatch import BUILT_IN, choose
from compat._backends.grouped_gemm.offsets import check_first_call
from compat._backends.quantized.operators import take_quantized


def _matmul(x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    with products.on_device_of(x):
        problem = Problem.of_call(x, weight)
        chosen = choose(problem, backend)
        if not chosen.syncs(problem):
            check_first_call(x, weight, offs)
        return products.matmul(x, weight, offs, bias, chosen)


def _outer(left: Tensor, right: Tensor, offs: Tensor, backend: str) -> Tensor:
    with products.on_device_of(left):
        chosen = choose(Problem.of(left, offs.shape[0], right.shape[1]), backend)
        return products.outer(left, right, offs, chosen)


def _fake_matmul(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


def _fake_outer(left: Tensor, right: Tensor, offs: Tensor, _: str) -> Tensor:
    return left.new_empty(offs.shape[0], left.shape[1], right.shape[1])


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    products.save_operands(ctx, *inputs[:3])
    ctx.requested = inputs[-1]


def matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # A third party may well refuse the narrow product that gives the bias its gradient.
    for_bias = ctx.requested if ctx.requested in BUILT_IN else "auto"
    return products.matmul_gradients(ctx, grad, matmul, outer, ctx.requested, for_bias)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offs = ctx.saved_tensors
    needs = ctx.needs_input_grad
    left_grad = matmul(right, grad.mT, offs, None, ctx.requested) if needs[0] else None
    right_grad = matmul(left, grad, offs, None, ctx.requested) if needs[1] else None
    return left_grad, right_grad, None, None


# `torch.library.custom_op` would import Dynamo, which takes seconds, on the first call.
_library = torch.library.Library("compat", "DEF")


def _define(name: str, operands: str, real: Any, fake: Any, backward: Any) -> products.Product:
    schema = f"{name}({operands}, str backend) -> Tensor"
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compat::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"compat::{name}", backward, setup_context=_set_up, lib=_library
    )
    operator: products.Product = getattr(torch.ops.compat, name).default
    return operator


matmul = _define(
    "grouped_mm",
    "Tensor x, Tensor weight, Tensor offs, Tensor? bias",
    _matmul,
    _fake_matmul,
    matmul_backward,
)
take_quantized(matmul, _matmul, _fake_matmul)
outer = _define(
    "grouped_outer", "Tensor left, Tensor right, Tensor offs", _outer, _fake_outer, _outer_backward
)
