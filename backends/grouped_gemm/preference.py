"""Which backend is fastest for a problem. `benchmarks/crossover.py` measures the thresholds."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.kernels.launching import TMA_ALIGNMENT
from compat._backends.grouped_gemm.torch_backend import uses_grouped_kernel
from compat._registry.kernel_support import has_ragged_tma


class Preference(NamedTuple):
    """Backends from fastest to slowest. `cublaslt_grouped` is in none: it is unmeasured."""

    applies: Callable[[Problem], bool]
    order: tuple[str, ...]
    why: str


def _gflop_per_group(problem: Problem) -> float:
    return 2e-9 * problem.rows * problem.k * problem.n / max(problem.groups, 1)


def _has_few_large_experts(problem: Problem) -> bool:
    each = _gflop_per_group(problem)
    # Weights this small give our weight gradient fewer tiles than the GPU has multiprocessors.
    least_in_all = 500 if problem.groups * problem.k * problem.n < 2**22 else 4000
    return each >= 100 and each * problem.groups >= least_in_all and has_ragged_tma(problem.gpu)


def _is_large_and_unaligned(problem: Problem) -> bool:
    return not problem.has_aligned_rows(TMA_ALIGNMENT) and _gflop_per_group(problem) >= 2.5


_PREFERENCES = (
    Preference(lambda p: p.gpu is None, ("torch",), "there is no GPU to choose a kernel for"),
    Preference(
        lambda p: p.recipe is not None,
        ("cublaslt", "hipblaslt", "torch"),
        "BLAS multiplies in a recipe's formats, and torch only their values",
    ),
    Preference(
        lambda p: p.format is not None,
        ("triton", "cublaslt", "hipblaslt", "torch"),
        "our kernels read a quantised weight as it is stored, both ways",
    ),
    Preference(
        lambda p: p.dtype == torch.float32 and _gflop_per_group(p) >= 0.8,
        ("cublaslt", "hipblaslt", "torch", "triton"),
        "BLAS multiplies float32 fastest once a group is worth a launch of its own",
    ),
    Preference(
        _has_few_large_experts,
        ("cublaslt", "triton", "torch"),
        "with few, large experts cuBLASLt gains more than its host sync costs",
    ),
    Preference(
        _is_large_and_unaligned,
        ("cublaslt", "hipblaslt", "triton", "torch"),
        "for large groups of unaligned rows, padding for BLAS beats narrow loads",
    ),
    Preference(
        lambda p: uses_grouped_kernel(p) and not has_ragged_tma(p.gpu),
        ("torch", "triton", "cublaslt"),
        "torch has a kernel made for this GPU, and ours would be the portable one",
    ),
    Preference(
        lambda p: True,
        ("triton", "cublaslt", "hipblaslt", "torch"),
        "one launch with no host sync beats a launch for each group",
    ),
)


def preference(problem: Problem) -> Preference:
    return next(each for each in _PREFERENCES if each.applies(problem))
