"""torch's own grouped kernel where it has one, and a loop that runs anywhere."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import TakesQuantized, TakesRecipes, recipe_obstacles
from compat._backends.grouped_gemm.groups import (
    finish_rows,
    group_sizes,
    safe_ends,
    zero_empty_groups,
)
from compat._backends.layout import Weights, dense, dense_weight, shape_of
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._backends.split_k import wgrad
from compat._registry.faults import NO_BLAS
from compat._registry.kernel_support import has_torch_grouped_kernel
from compat._te.tensors import as_quantized
from compat._utils.torch import grouped_mm

_ALIGNMENT = 16
_MAX_GROUPS = 1023


def uses_grouped_kernel(problem: Problem) -> bool:
    largest = max(problem.rows * max(problem.k, problem.n), problem.groups * problem.k * problem.n)
    return (
        problem.dtype == torch.bfloat16
        and not problem.is_sequence
        and problem.groups <= _MAX_GROUPS
        and largest < 2**31  # it indexes some operands in int32
        and problem.has_aligned_rows(_ALIGNMENT)
        and has_torch_grouped_kernel(problem.gpu)
    )


class TorchBackend(TakesQuantized, TakesRecipes):
    name = "torch"
    takes_sequences = True

    def obstacles(self, problem: Problem) -> list[str]:
        if problem.recipe == "mxfp4":
            return ["it cannot read MXFP4 that is shuffled for AMD's kernels"]
        return recipe_obstacles(problem, NO_BLAS)

    def syncs(self, problem: Problem) -> bool:
        return bool(problem.format or problem.recipe) or not uses_grouped_kernel(problem)

    def matmul(self, x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None) -> Tensor:
        n = shape_of(weight)[2]
        if isinstance(weight, Tensor) and uses_grouped_kernel(Problem.of(x, len(offs), n)):
            ends = safe_ends(x, offs)
            stored, transposed = dense_weight(weight, _ALIGNMENT)
            out = grouped_mm(dense(x, _ALIGNMENT), stored.mT if transposed else stored, ends)
            return finish_rows(out, ends, bias)
        return _group_by_group(x, weight.__getitem__, n, offs, bias)

    def matmul_quantized(
        self, x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
    ) -> Tensor:
        return dequantizing_matmul(x, weight, offs, bias)

    def te_gemm(
        self,
        a: Sequence[Any],
        b: Sequence[Any],
        results: Sequence[Tensor],
        sizes: list[int],
        layout: str,
        split_accumulator: bool,
    ) -> None:
        """Dequantizes each operand, from the layout that is blocked along K, and multiplies."""
        for a_matrix, b_matrix, result in zip(a, b, results, strict=True):
            right = _values(a_matrix, layout[0] == "N", result.dtype).T
            torch.mm(_values(b_matrix, layout[1] == "T", result.dtype), right, out=result)

    def wgrad(self, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        if uses_grouped_kernel(Problem.of(a, len(offs), b.shape[1])):
            ends = safe_ends(a, offs)
            out = grouped_mm(dense(a, _ALIGNMENT).T, dense(b, _ALIGNMENT), ends)
            return zero_empty_groups(out, ends)
        sizes = group_sizes(offs, len(a))
        out = a.new_empty(len(offs), a.shape[1], b.shape[1])
        for result, a_rows, b_rows in zip(out, a.split(sizes), b.split(sizes), strict=False):
            wgrad(a_rows, b_rows, out=result)
        return out


def dequantizing_matmul(
    x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
) -> Tensor:
    """Dequantizes one expert at a time, to save memory."""
    matrix = partial(weight._expert_values, dtype=x.dtype)
    return _group_by_group(x, matrix, weight.shape[2], offs, bias)


def _group_by_group(
    x: Tensor, matrix: Callable[[int], Tensor], n: int, offs: Tensor, bias: Tensor | None
) -> Tensor:
    sizes, out = group_sizes(offs, len(x)), x.new_empty(len(x), n)
    *results, unused = out.split(sizes)
    for group, (rows, result) in enumerate(zip(x.split(sizes), results, strict=False)):
        if not len(rows):
            continue
        if bias is None:
            torch.mm(rows, matrix(group), out=result)
        else:
            torch.addmm(bias[group], rows, matrix(group), out=result)
    unused.zero_()
    return out


def _values(tensor: Any, columnwise: bool, dtype: torch.dtype) -> Tensor:
    """A TE tensor's values, or with `columnwise` those of its transposed copy."""
    stored = as_quantized(tensor)
    assert stored
    if not columnwise:
        return stored.read(dtype)
    return (replace(stored, rowwise=None) if stored.columnwise else stored).read(dtype).T
