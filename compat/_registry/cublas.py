"""Which cuBLAS runs a GEMM, and whether it has the split-K fault."""

import functools

from compat._environment.blas import find_blas
from compat._environment.report import Gpu
from compat._registry.faults import SPLIT_K_TAIL


@functools.cache
def torch_drops_split_k_tail(gpu: Gpu) -> bool:
    """Whether torch's GEMMs on this GPU can drop the last terms of a long sum."""
    blas = find_blas()
    return SPLIT_K_TAIL.affects(None, gpu, blas.version if blas else None)
