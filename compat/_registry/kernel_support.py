"""What the GEMM backends can do on a GPU. Each `*_obstacles` lists why not, or nothing."""

import functools
import importlib.util
import os
from typing import NamedTuple

from packaging.version import Version

from compat._environment.importing import Failure
from compat._environment.packages import load_package
from compat._environment.report import Gpu, Vendor
from compat._environment.survey import find_blas
from compat._registry.faults import SPLIT_K_TAIL
from compat._registry.symbols import resolve


class GemmLibrary(NamedTuple):
    """How TE's build for one vendor multiplies. Workspaces are TE's own, sized for the GPU."""

    vendor: Vendor
    gpus: str
    row_alignment: int  # in bytes; rows and pointers off it miss the fast kernels, or fail
    always_tf32: bool  # FP32 operands are rounded to TF32 whatever torch's setting
    swizzles_scales: bool
    # AMD's grouped call has no MXFP4, and too small a workspace to widen NVFP4 in. Its single call
    # has both, with results that can be trusted in BF16 alone.
    groups_fp4: bool
    wants_contiguous_groups: bool  # its grouped MXFP8 kernel, of the activations and their scales


GEMM_LIBRARIES = {
    "cublaslt": GemmLibrary(
        "cuda",
        "NVIDIA",
        row_alignment=16,
        always_tf32=True,
        swizzles_scales=True,
        groups_fp4=True,
        wants_contiguous_groups=False,
    ),
    "hipblaslt": GemmLibrary(
        "rocm",
        "AMD",
        row_alignment=16,
        always_tf32=False,
        swizzles_scales=False,
        groups_fp4=False,
        wants_contiguous_groups=True,
    ),
}

# Elsewhere torch's function is a loop that reads the offsets on the host.
_TORCH_GROUPED_KERNEL_SINCE = {"sm_90": (2, 8), "sm_100": (2, 9), "sm_103": (2, 9)}
_WITH_OCP_FP8 = ("sm_89", "sm_90", "sm_100", "sm_103", "sm_12", "gfx95")
_WITHOUT_BF16_MATRIX_UNITS = ("sm_6", "sm_7", "gfx900", "gfx906", "gfx10")


def library_obstacles(library: GemmLibrary, gpu: Gpu | None) -> list[str]:
    """Known without importing TE."""
    return [] if gpu and gpu.vendor == library.vendor else [f"it needs an {library.gpus} GPU"]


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
    """Whether Triton can bound each group's loads and stores with TMA."""
    return gpu is not None and gpu.arch == "sm_90" and _triton_has_ragged_descriptors()


def adapter_kernels_are_faster(gpu: Gpu) -> bool:
    """Whether our LoRA kernels have been timed ahead of torch's GEMMs there."""
    return gpu.arch == "sm_90"


def has_small_shared_memory(gpu: Gpu | None) -> bool:
    """Whether a program gets only 64 KiB."""
    return gpu is not None and gpu.arch.startswith(("gfx90", "gfx94"))


def converts_ocp_fp8(gpu: Gpu | None) -> bool:
    """Whether it has instructions that widen OCP's E4M3. The MI300's are for FNUZ."""
    return gpu is not None and gpu.arch.startswith(_WITH_OCP_FP8)


def triton_overwrites_running_operands() -> bool:
    """Whether a loop's next step can overwrite an operand that its last MMA is still reading.

    On Hopper, if the left operand is computed in the loop (triton-lang/triton, issue 9433), or if
    something else reads it too, which leaves it one buffer short.
    """
    import triton

    return not _triton_interprets() and triton.runtime.driver.active.get_current_target().arch == 90


def has_torch_grouped_kernel(gpu: Gpu | None) -> bool:
    since = _TORCH_GROUPED_KERNEL_SINCE.get(gpu.arch) if gpu else None
    torch = load_package("torch").version
    return since is not None and torch is not None and torch.release >= since


def tf32_is_allowed() -> bool:
    """Whether the user lets FP32 GEMMs round to TF32, on a vendor whose GPUs all have it."""
    import torch

    if load_package("torch").vendor != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    try:
        return bool(matmul.fp32_precision == "tf32")
    except AttributeError:  # before torch 2.9; later, reading the old flag can raise
        return bool(matmul.allow_tf32)


def te_overrides_fp32_precision() -> bool:
    """Whether TE rounds FP32 operands to TF32 although the user has not allowed that."""
    vendor = load_package("torch").vendor
    rounds = any(row.always_tf32 for row in GEMM_LIBRARIES.values() if row.vendor == vendor)
    return rounds and not tf32_is_allowed()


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
