"""What this install can do on a given GPU. Each `*_obstacles` lists why not, or nothing."""

import functools
import importlib.util
import os
from typing import NamedTuple

from packaging.version import Version

from compat._environment.blas import find_blas
from compat._environment.importing import Failure
from compat._environment.packages import load_package
from compat._environment.report import Gpu, Vendor
from compat._environment.te_build import load_te
from compat._registry.symbols import resolve


class GemmLibrary(NamedTuple):
    """How TE's build for one vendor multiplies. Workspaces are TE's own, sized for the GPU."""

    vendor: Vendor
    gpus: str
    row_alignment: int  # in bytes; rows and pointers off it miss the fast kernels, or fail
    always_tf32: bool  # FP32 operands are rounded to TF32 whatever torch's setting


GEMM_LIBRARIES = {
    "cublaslt": GemmLibrary("cuda", "NVIDIA", row_alignment=16, always_tf32=True),
    "hipblaslt": GemmLibrary("rocm", "AMD", row_alignment=16, always_tf32=False),
}

FP8_SIZE_MULTIPLE = 16

_LEAST_CUBLAS_FOR_NATIVE_GROUPING = {
    "sm_90": Version("13.4"),
    "sm_100": Version("13.3"),  # 13.2 has the call, and gets empty groups' gradients wrong
    "sm_103": Version("13.3"),
    "sm_110": Version("13.3"),
}
# Elsewhere torch's function is a loop that reads the offsets on the host.
_TORCH_GROUPED_KERNEL_SINCE = {"sm_90": (2, 8), "sm_100": (2, 9), "sm_103": (2, 9)}
_WITHOUT_BF16_MATRIX_UNITS = ("sm_6", "sm_7", "gfx900", "gfx906", "gfx10")


def te_obstacles(library: GemmLibrary, gpu: Gpu | None) -> list[str]:
    if gpu is None or gpu.vendor != library.vendor:
        return [f"it needs an {library.gpus} GPU"]  # known without importing TE
    te = load_te()
    if te.state == "absent":
        return ["Transformer Engine is not installed"]
    if te.state == "broken":
        return [f"Transformer Engine is broken. {te.problem}. To fix it: {te.remedy}"]
    if te.vendor != library.vendor:
        return [f"Transformer Engine is built for {te.vendor}"]
    return []


def native_grouped_gemm_obstacles(gpu: Gpu) -> list[str]:
    """For a TE that works."""
    obstacles = []
    if resolve("general_grouped_gemm_for_grouped_tensor", None) is None:
        obstacles.append(f"Transformer Engine {load_te().version} lacks the call")
    least, blas = _LEAST_CUBLAS_FOR_NATIVE_GROUPING.get(gpu.arch), find_blas()
    loaded = blas.version if blas else None
    if least is None:
        obstacles.append(f"cuBLASLt has no grouped kernel for {gpu.arch}")
    elif loaded is None or loaded < least:
        obstacles.append(f"it needs cuBLAS {least} on {gpu.arch}, and {loaded} is loaded")
    return obstacles


def triton_obstacles(gpu: Gpu | None) -> list[str]:
    if gpu is None and not _triton_interprets():
        return ["it needs a GPU"]
    triton = load_package("triton")
    if triton.state == "absent":
        return ["Triton is not installed"]
    if triton.state == "broken":
        return [f"Triton fails to import ({triton.problem})"]
    if gpu is not None and gpu.arch.startswith(_WITHOUT_BF16_MATRIX_UNITS):
        return [f"{gpu.arch} is too old for Triton's matrix instructions"]
    if gpu is not None and (failure := _triton_driver_failure()):
        return [f"Triton cannot build its launcher, for which it needs a C compiler ({failure})"]
    return []


def has_ragged_tma(gpu: Gpu | None) -> bool:
    """Whether Triton can bound each group's loads and stores in the copy engine."""
    return gpu is not None and gpu.arch == "sm_90" and _triton_has_ragged_descriptors()


def has_torch_grouped_kernel(gpu: Gpu | None) -> bool:
    since = _TORCH_GROUPED_KERNEL_SINCE.get(gpu.arch) if gpu else None
    torch = load_package("torch").version
    return since is not None and torch is not None and torch.release >= since


def tf32_is_allowed() -> bool:
    """Whether the user lets FP32 products round to TF32, on a vendor whose GPUs all have it."""
    import torch

    if load_package("torch").vendor != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    try:
        return bool(matmul.fp32_precision == "tf32")
    except AttributeError:  # before torch 2.9; later, reading the old flag can raise
        return bool(matmul.allow_tf32)


def _triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _triton_driver_failure() -> str | None:
    import torch
    import triton

    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return Failure.of(error).description
    return None


@functools.cache
def _triton_has_ragged_descriptors() -> bool:
    return importlib.util.find_spec("triton.tools.ragged_tma") is not None
