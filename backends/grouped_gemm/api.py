"""`grouped_mm` and `explain_grouped_mm`."""

from torch import Tensor

from compat._backends.grouped_gemm import dispatch, eager, ops
from compat._backends.grouped_gemm.arguments import checked_operands, requested_backend
from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.products import Product


def grouped_mm(
    x: Tensor, weight: Tensor, offs: Tensor, *, bias: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Multiply each group of x's rows by its own matrix. Differentiable.

    `x` is `[M,K]`, `weight` is `[E,K,N]`, `bias` is `[E,N]`, and `offs[e]` is the row at which
    group `e` ends. The result is `[M,N]`, with zeros in the rows past the last offset.
    """
    backend = requested_backend(backend)
    x, weight, bias = checked_operands(x, weight, offs, bias)
    multiply: Product = eager.Matmul.apply if eager.is_plain(x, weight, offs, bias) else ops.matmul
    return multiply(x, weight, offs, bias, backend)


def explain_grouped_mm(
    x: Tensor, weight: Tensor, offs: Tensor, *, bias: Tensor | None = None, backend: str = "auto"
) -> dispatch.Explanation:
    """Say which backend `grouped_mm` would use for these arguments, and what stops each other."""
    x, weight, _ = checked_operands(x, weight, offs, bias)
    problem = Problem.of(x, weight.shape[0], weight.shape[2])
    return dispatch.explain(problem, requested_backend(backend))
