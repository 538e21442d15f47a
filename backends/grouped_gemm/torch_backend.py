"""torch's own grouped kernel where it has one, and a loop that runs anywhere."""

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend, Problem
from compat._backends.grouped_gemm.layout import dense, dense_weight
from compat._backends.grouped_gemm.offsets import (
    finish_rows,
    group_sizes,
    safe_ends,
    zero_empty_groups,
)
from compat._registry.kernel_support import has_torch_grouped_kernel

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


class TorchBackend(Backend):
    name = "torch"

    def obstacles(self, problem: Problem) -> list[str]:
        return []

    def syncs(self, problem: Problem) -> bool:
        return not uses_grouped_kernel(problem)

    def matmul(self, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        if uses_grouped_kernel(Problem.of(x, len(offs), weight.shape[2])):
            ends = safe_ends(x, offs)
            stored, transposed = dense_weight(weight, _ALIGNMENT)
            out = torch._grouped_mm(dense(x, _ALIGNMENT), stored.mT if transposed else stored, ends)
            return finish_rows(out, ends, bias)
        sizes = group_sizes(offs, len(x))
        out = x.new_empty(len(x), weight.shape[2])
        *results, unused = out.split(sizes)
        for group, (rows, result) in enumerate(zip(x.split(sizes), results, strict=False)):
            if bias is None:
                torch.mm(rows, weight[group], out=result)
            else:
                torch.addmm(bias[group], rows, weight[group], out=result)
        unused.zero_()
        return out

    def outer(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        if uses_grouped_kernel(Problem.of(left, len(offs), right.shape[1])):
            ends = safe_ends(left, offs)
            out = torch._grouped_mm(dense(left, _ALIGNMENT).T, dense(right, _ALIGNMENT), ends)
            return zero_empty_groups(out, ends)
        sizes = group_sizes(offs, len(left))
        out = left.new_empty(len(offs), left.shape[1], right.shape[1])
        for result, a, b in zip(out, left.split(sizes), right.split(sizes), strict=False):
            torch.mm(a.T, b, out=result)
        return out
