"""`grouped_mm` in one of TE's recipes, which each case is given by name, on the vendor's BLAS."""

import torch
from torch import Tensor

import compat
from compat._selftest.fixtures.grouped_gemm import (
    GRADIENTS,
    Operands,
    Runner,
    obstacles_of,
    random_gradient,
)
from compat._selftest.fixtures.quantized import GROUPS
from compat._selftest.fixtures.recipes import is_fp4, recipe_named
from compat._selftest.suite import Suite, assert_close, assert_within, error, skip_for

IN_RECIPE = Suite()


def _gemms(operands: Operands, recipe: object, backend: str) -> dict[str, Tensor]:
    skip_for(obstacles_of(backend, operands, recipe))
    x, weight, offs, _ = operands
    out = compat.grouped_mm(x, weight, offs, recipe=recipe, backend=backend)
    torch.manual_seed(1)
    grads = torch.autograd.grad(out, [x, weight], random_gradient(out, offs))
    return {"the result": out, **dict(zip(GRADIENTS, grads, strict=False))}


@IN_RECIPE.case(size=[(2880, 2880), (2688, 1856), (160, 416), (37, 21)])
def torch_computes_the_same_from_the_rounded_values(
    subject: tuple[Runner, str], size: tuple[int, int]
) -> None:
    run, name = subject
    operands, recipe = run.operands(GROUPS, *size), recipe_named(name)
    actual, expected = (_gemms(operands, recipe, backend) for backend in (run.backend, "torch"))
    assert_within({key: error(actual[key], expected[key]) for key in expected}, 6e-3)


@IN_RECIPE.case(
    dtype=[torch.bfloat16, torch.float16, torch.float32], sizes=[[0, 0], [128, 256], [1, 0]]
)
def near_the_unrounded_products_with_a_bias_and_a_frozen_operand(
    subject: tuple[Runner, str], dtype: torch.dtype, sizes: list[int]
) -> None:
    (run, name), recipe = subject, recipe_named(subject[1])
    operands = x, weight, offs, bias = run.operands(sizes, 128, 128, dtype=dtype)
    skip_for(obstacles_of(run.backend, operands, recipe))
    for trained, frozen in ((x, weight), (weight, x)):
        trained.requires_grad_()
        frozen.requires_grad_(False)
        out = compat.grouped_mm(x, weight, offs, bias=bias, recipe=recipe, backend=run.backend)
        exact, grad = (
            compat.grouped_mm(x, weight, offs, bias=bias, backend="torch"),
            torch.randn_like(out),
        )
        ours, theirs = (torch.autograd.grad(y, [trained, bias], grad) for y in (out, exact))
        assert_close(ours[1], theirs[1].double(), name=GRADIENTS[2])
        errors = {"the result": error(out, exact), "the gradient": error(ours[0], theirs[0])}
        assert_within(errors, 0.25 if is_fp4(name) else 0.1)
