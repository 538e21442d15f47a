"""Known faults: what goes wrong although the name, the signature and the device look right."""

from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from compat._environment.report import Gpu
from compat._environment.te_build import load_te


class Fault(NamedTuple):
    capability: str
    summary: str
    source: str
    archs: tuple[str, ...]
    te: str = ""  # a version range; empty for all
    dtype: str | None = None
    weight: frozenset[int] | None = None  # both sizes, in either order


FAULTS = (
    Fault(
        "grouped_gemm",
        "hipBLASLt is reported to hang on BF16 experts of 4096 x 7168 on gfx950",
        source="ROCm/TransformerEngine, benchmarks/microbenchmarks/benchmark_grouped_gemm.py",
        archs=("gfx950",),
        dtype="bfloat16",
        weight=frozenset({4096, 7168}),
    ),
    Fault(
        "native_grouped_gemm",
        "before 2.16, Transformer Engine refuses the native grouped GEMM on Hopper",
        source="NVIDIA/TransformerEngine, common/gemm/cublaslt_grouped_gemm.cu",
        archs=("sm_90",),
        te="<2.16",
    ),
)


def known_faults(capability: str, gpu: Gpu, dtype: str, weight: tuple[int, int]) -> list[str]:
    """A summary of each fault that this product would meet."""
    return [
        fault.summary
        for fault in FAULTS
        if fault.capability == capability
        and gpu.arch in fault.archs
        and fault.dtype in (None, dtype)
        and fault.weight in (None, frozenset(weight))
        and _te_is_in(fault.te)
    ]


def _te_is_in(versions: str) -> bool:
    # By release alone: AMD ships ".dev0" builds, which would sort below the release that they are.
    version = load_te().version
    return not versions or (version is not None and version.base_version in SpecifierSet(versions))
