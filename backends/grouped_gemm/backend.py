"""The contract of a grouped GEMM backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compat._backends.layout import Weights
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._registry import capabilities
from compat._te.recipes import quantize_groups


class Backend(ABC):
    """`matmul` gives fprop and dgrad, and `wgrad` the gradients of the weight and the bias.

    Both get operands with no empty dimension, of any strides, and return a new contiguous tensor
    with every element written. `offs` is unchecked, on the CPU or on the operands' device.
    """

    name: str
    # Whether `matmul` can read one matrix for each group where it is. They are never stacked.
    takes_sequences = False

    @abstractmethod
    def obstacles(self, problem: Problem) -> list[str]:
        """Every reason why this backend cannot run the problem."""

    @abstractmethod
    def syncs(self, problem: Problem) -> bool:
        """Whether it reads the offsets on the host, and so waits for the GPU."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None) -> Tensor:
        """`[M,K]` by `[E,K,N]` gives `[M,N]`, with zeros past the last offset."""

    @abstractmethod
    def wgrad(self, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        """`a[group].T @ b[group]` for each group: `[M,K]` and `[M,N]` give `[E,K,N]`."""


class TakesQuantized(Backend):
    @abstractmethod
    def matmul_quantized(
        self, x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
    ) -> Tensor:
        """As `matmul`. In a dgrad, the weight is blocked along N."""


class TakesRecipes(Backend):
    def quantize_groups(self, rows: Tensor, sizes: list[int], quantizer: Any) -> list[Any]:
        """One of TE's tensors for each group of rows."""
        return quantize_groups(rows, sizes, quantizer, contiguous=False)

    @abstractmethod
    def te_gemm(
        self,
        a: Sequence[Any],
        b: Sequence[Any],
        results: Sequence[Tensor],
        sizes: list[int],
        layout: str,
        split_accumulator: bool,
    ) -> None:
        """Each result is `b @ a` of TE's tensors; a "T" in `layout` transposes a, then b."""


def recipe_obstacles(problem: Problem, *options: str) -> list[str]:
    if problem.recipe is None:
        return []
    # NVFP4's Hadamard transform takes BF16 alone.
    others = () if problem.recipe == "nvfp4" else (torch.float16, torch.float32)
    dtypes = dtype_obstacles(problem, torch.bfloat16, *others)
    options = (*problem.options, *options)
    return dtypes or capabilities.obstacles(problem.recipe, problem.gpu, options=options)


def dtype_obstacles(problem: Problem, *dtypes: torch.dtype) -> list[str]:
    return [] if problem.dtype in dtypes else [f"it does not multiply {problem.dtype_name}"]
