"""`grouped_mm` in each of TE's recipes, on the vendor's BLAS."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import compat
from compat._registry.precision import recipe_name
from compat._selftest.cases.grouped_gemm import (
    GRADIENTS,
    Operands,
    Runner,
    obstacles_of,
    placed,
    random_gradient,
)
from compat._selftest.cases.quantized import GROUPS
from compat._selftest.suite import Suite, assert_close, assert_same, assert_within, error, skip_for

FP8_RECIPES = ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling")
RECIPES = (*FP8_RECIPES, "MXFP8BlockScaling", "NVFP4BlockScaling")  # for TE's modules
STATELESS = (*RECIPES[1:], "MXFP4BlockScaling")  # for `grouped_mm`


def is_fp4(name: str) -> bool:
    return "FP4" in name


def why_unsupported(name: str) -> list[str]:
    answer = compat.supports(str(recipe_name(name)))
    return [] if answer else [answer.reason]


def recipe_named(name: str, **options: Any) -> Any:
    """Skips the case where the recipe cannot run."""
    skip_for(why_unsupported(name))
    if name == "NVFP4BlockScaling":  # whose gradients are otherwise rounded at random
        options["disable_stochastic_rounding"] = True
    return compat.resolve(name)(**options)


def precision(recipe: Any) -> AbstractContextManager[None]:
    """`recipe` is TE's object, its class's name, or None for BF16."""
    recipe = recipe_named(recipe) if isinstance(recipe, str) else recipe
    scope: AbstractContextManager[None] = compat.adapt("autocast")(bool(recipe), recipe=recipe)
    return scope


def weights_held_in(recipe: Any) -> AbstractContextManager[None]:
    """For building a module. `recipe` is as for `precision`."""
    recipe = recipe_named(recipe) if isinstance(recipe, str) else recipe
    return compat.adapt("quantized_model_init")(recipe=recipe) if recipe else nullcontext()


@contextmanager
def fresh_te() -> Iterator[None]:
    try:
        # TE would compile its fused GELU for each case, and turns it off under its checkpoint.
        with patch.dict(os.environ, NVTE_BIAS_GELU_NVFUSION="0"):
            yield
    finally:
        forget_other_models()


def forget_other_models() -> None:
    """TE goes on updating the scales of every module that it has ever run."""
    compat.resolve("FP8GlobalStateManager").reset()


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


@IN_RECIPE.case()
def a_sequence_of_matrices_gives_what_their_stack_does(subject: tuple[Runner, str]) -> None:
    run, recipe = subject[0], recipe_named(subject[1])
    operands = x, weight, offs, _ = run.operands(GROUPS, 160, 416, transposed=True)
    out, x_grad, weight_grad = _gemms(operands, recipe, run.backend).values()
    frozen, *trained = placed(weight, "apart")
    matrices = [frozen, *(matrix.requires_grad_() for matrix in trained)]
    actual = compat.grouped_mm(x, matrices, offs, recipe=recipe, backend=run.backend)
    torch.manual_seed(1)
    grads = torch.autograd.grad(actual, [x, *trained], random_gradient(actual, offs))
    assert_same([actual, *grads], [out, x_grad, *weight_grad[1:]])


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
