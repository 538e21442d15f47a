"""Whether a cuBLAS has the split-K fault. torch and TE can each load their own."""

import functools

from packaging.version import Version

from compat._environment.blas import find_blas
from compat._environment.report import Gpu
from compat._registry.faults import SPLIT_K_TAIL
from compat._registry.symbols import resolve


@functools.cache
def torch_drops_split_k_tail(gpu: Gpu | None) -> bool:
    """Whether torch's GEMMs on this GPU can drop the last terms of a long sum."""
    if gpu is None or gpu.vendor != "cuda":
        return False
    import torch

    blas = find_blas()
    loaded = blas.version if blas else None
    # With two major versions in the process, the one that was found may be TE's.
    is_torchs = loaded is not None and str(torch.version.cuda).startswith(f"{loaded.major}.")
    return SPLIT_K_TAIL.affects(None, gpu, loaded if is_torchs else None)


@functools.cache
def te_drops_split_k_tail(gpu: Gpu | None) -> bool:
    """The same for TE's GEMMs. It imports TE."""
    if gpu is None or gpu.vendor != "cuda":
        return False
    number = resolve("transformer_engine_torch.get_cublasLt_version")()
    loaded = Version(f"{number // 10000}.{number // 100 % 100}.{number % 100}")
    return SPLIT_K_TAIL.affects(None, gpu, loaded)
