"""`grouped_mm` and `explain_grouped_mm`."""

from torch import Tensor

from compat._backends.grouped_gemm import dispatch, eager, ops
from compat._backends.grouped_gemm.arguments import checked_operands, requested_backend
from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.products import Product
from compat._backends.grouped_gemm.recipes import matmul_in_recipe


def grouped_mm(
    x: Tensor,
    weight: Tensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    backend: str = "auto",
    recipe: object = None,
) -> Tensor:
    """Multiply each group of x's rows by its own matrix. Differentiable.

    `x` is `[M,K]`, `weight` is `[E,K,N]`, `bias` is `[E,N]`, and `offs[e]` is the row at which
    group `e` ends. The result is `[M,N]`, with zeros in the rows past the last offset. The weight
    may come from `quantize`. With one of TE's recipes, all three products run in its formats.
    """
    backend = requested_backend(backend)
    x, weight, bias = checked_operands(x, weight, offs, bias, recipe)
    if recipe is not None:
        return matmul_in_recipe(x, weight, offs, bias, recipe, backend)
    multiply: Product = eager.Matmul.apply if eager.is_plain(x, weight, offs, bias) else ops.matmul
    return multiply(x, weight, offs, bias, backend)


def explain_grouped_mm(
    x: Tensor,
    weight: Tensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    backend: str = "auto",
    recipe: object = None,
) -> dispatch.Explanation:
    """Say which backend `grouped_mm` would use for these arguments, and what stops each other."""
    x, weight, _ = checked_operands(x, weight, offs, bias, recipe)
    return dispatch.explain(Problem.of_call(x, weight, recipe), requested_backend(backend))
