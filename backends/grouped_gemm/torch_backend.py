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
from compat._backends.layout import dense, dense_weight
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._backends.split_k import wgrad
from compat._registry.faults import NO_BLAS
from compat._registry.kernel_support import has_torch_grouped_kernel
from compat._te.tensors import as_quantized
from compat._utils.torch import grouped_mm

_ALIGNMENT = 16
_MOST_GROUPS = 1023


def uses_grouped_kernel(problem: Problem) -> bool:
    largest = max(problem.rows * max(problem.k, problem.n), problem.groups * problem.k * problem.n)
    return (
        problem.dtype == torch.bfloat16
        and problem.groups <= _MOST_GROUPS
        and largest < 2**31  # it indexes some operands in int32
        and problem.has_aligned_rows(_ALIGNMENT)
        and has_torch_grouped_kernel(problem.gpu)
    )


class TorchBackend(TakesQuantized, TakesRecipes):
    name = "torch"

    def obstacles(self, problem: Problem) -> list[str]:
        if problem.recipe == "mxfp4":
            return ["it cannot read MXFP4 that is shuffled for AMD's kernels"]
        return recipe_obstacles(problem, NO_BLAS)

    def syncs(self, problem: Problem) -> bool:
        return bool(problem.format or problem.recipe) or not uses_grouped_kernel(problem)

    def matmul(self, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        if uses_grouped_kernel(Problem.of(x, len(offs), weight.shape[2])):
            ends = safe_ends(x, offs)
            stored, transposed = dense_weight(weight, _ALIGNMENT)
            out = grouped_mm(dense(x, _ALIGNMENT), stored.mT if transposed else stored, ends)
            return finish_rows(out, ends, bias)
        return _group_by_group(x, weight.__getitem__, weight.shape[2], offs, bias)

    def matmul_quantized(
        self, x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
    ) -> Tensor:
        return dequantizing_matmul(x, weight, offs, bias)

    def multiply_quantized(
        self,
        a: Sequence[Any],
        b: Sequence[Any],
        results: Sequence[Tensor],
        sizes: list[int],
        layout: str,
        splits_accumulator: bool,
    ) -> None:
        """The recipe's rounding, at the speed of 16 bits. Blocks run along the summed side."""
        for each_a, each_b, result in zip(a, b, results, strict=True):
            right = _values(each_a, layout[0] == "N", result.dtype).T
            torch.mm(_values(each_b, layout[1] == "T", result.dtype), right, out=result)

    def outer(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        if uses_grouped_kernel(Problem.of(left, len(offs), right.shape[1])):
            ends = safe_ends(left, offs)
            out = grouped_mm(dense(left, _ALIGNMENT).T, dense(right, _ALIGNMENT), ends)
            return zero_empty_groups(out, ends)
        sizes = group_sizes(offs, len(left))
        out = left.new_empty(len(offs), left.shape[1], right.shape[1])
        for result, a, b in zip(out, left.split(sizes), right.split(sizes), strict=False):
            wgrad(a, b, out=result)
        return out


def dequantizing_matmul(
    x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
) -> Tensor:
    """Holds the values of one expert at a time."""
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


def _values(tensor: Any, by_columns: bool, dtype: torch.dtype) -> Tensor:
    """Of one of TE's tensors; of its transpose, if they come from its copy by columns."""
    own = as_quantized(tensor)
    assert own
    if not by_columns:
        return own.read(dtype)
    return (replace(own, rowwise=None) if own.columnwise else own).read(dtype).T
