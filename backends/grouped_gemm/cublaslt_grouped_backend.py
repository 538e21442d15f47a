"""cuBLASLt's native grouped GEMM through Transformer Engine: one launch, sizes on the GPU."""

from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend, dtype_obstacles
from compat._backends.grouped_gemm.groups import (
    finish_rows,
    in_whole_blocks,
    safe_ends,
    whole_block_ends,
    zero_empty_groups,
)
from compat._backends.layout import Weights, dense, dense_weight, padded_size, unpadded
from compat._backends.problem import Problem, gpu_of
from compat._backends.split_k import SHORTEST_AT_RISK
from compat._registry import capabilities
from compat._registry.kernel_support import GEMM_LIBRARIES, library_obstacles, te_drops_split_k_tail
from compat._registry.symbols import resolve

_LIBRARY = GEMM_LIBRARIES["cublaslt"]


class CublasLtGroupedBackend(Backend):
    name = "cublaslt_grouped"

    def obstacles(self, problem: Problem) -> list[str]:
        if obstacles := library_obstacles(_LIBRARY, problem.gpu):
            return obstacles
        obstacles += capabilities.obstacles("native_grouped_gemm", problem.gpu)
        return obstacles + dtype_obstacles(problem, torch.bfloat16, torch.float16)

    def syncs(self, problem: Problem) -> bool:
        return False

    def matmul(self, x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None) -> Tensor:
        assert isinstance(weight, Tensor)
        alignment, n = _LIBRARY.row_alignment, weight.shape[2]
        ends = safe_ends(x, offs)
        stored, transposed = dense_weight(weight, alignment)
        out = x.new_empty(len(x), padded_size(n, x, alignment))
        resolve("general_grouped_gemm_for_grouped_tensor")(
            _stacked(stored),
            *_ragged(ends, dense(x, alignment), out),
            layout="TN" if transposed else "NN",
        )
        return finish_rows(unpadded(out, len(x), n), ends, bias)

    def wgrad(self, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        shape = (len(offs), a.shape[1], b.shape[1])
        ends = safe_ends(a, offs)
        if len(a) > SHORTEST_AT_RISK and te_drops_split_k_tail(gpu_of(a)):
            (a, b), ends = in_whole_blocks(ends, a, b), whole_block_ends(ends)
        a, b = dense(a, _LIBRARY.row_alignment), dense(b, _LIBRARY.row_alignment)
        out = a.new_empty(len(offs), a.shape[1], b.shape[1])
        resolve("general_grouped_gemm_for_grouped_tensor")(
            *_ragged(ends, b, a), _stacked(out), layout="NT"
        )
        return zero_empty_groups(unpadded(out, *shape), ends)


def _stacked(matrices: Tensor) -> Any:
    """TE's view of `[E,rows,columns]`."""
    groups, rows, columns = matrices.shape
    return resolve("GroupedTensorStorage")(
        (groups * rows, columns),
        matrices.dtype,
        num_tensors=groups,
        shapes=[(rows, columns)] * groups,
        data=matrices.view(-1),
    )


def _ragged(ends: Tensor, *matrices: Tensor) -> list[Any]:
    """TE's view of each `[M,columns]`, cut into groups of rows."""
    bounds = torch.nn.functional.pad(ends.long(), (1, 0))
    sizes = bounds.diff()
    return [
        resolve("GroupedTensorStorage")(
            tuple(matrix.shape),
            matrix.dtype,
            num_tensors=len(ends),
            data=matrix.view(-1),
            first_dims=sizes,
            tensor_offsets=bounds * matrix.shape[1],
        )
        for matrix in matrices
    ]
