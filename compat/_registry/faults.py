"""Known faults: what goes wrong although the name, the signature and the device look right."""

from collections.abc import Collection
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from compat._environment.report import Gpu

SOUND_CUBLAS = "13.8.1"  # the first that no row below names
# What avoids a fault of a recipe: one of its options, or not calling BLAS at all.
NO_RHT, NO_STOCHASTIC_ROUNDING, NO_BLAS = "disable_rht", "disable_stochastic_rounding", "no_blas"
_NVIDIA, _AMD = "NVIDIA/TransformerEngine", "ROCm/TransformerEngine"


class Fault(NamedTuple):
    capability: str
    summary: str
    source: str
    archs: tuple[str, ...] = ()  # by prefix; empty for all
    te: str = ""  # a version range; empty for all
    is_total: bool = True  # if not, it hits only some uses and is reported as a caveat
    dtype: str | None = None
    weight: frozenset[int] | None = None  # both sizes, in either order
    unless_multiple_of: int | None = None  # it misses weights whose sizes are all multiples
    cublas: str = ""  # a version range; empty for all
    unless: str | None = None  # the option that avoids it

    def hits(self, dtype: str, weight: tuple[int, ...], options: Collection[str] = ()) -> bool:
        """Whether it is certain to break a GEMM of this dtype and weight, with these options."""
        if self.unless in options:
            return False
        if self.is_total or self.dtype != dtype:
            return self.is_total
        if self.unless_multiple_of:
            return any(size % self.unless_multiple_of for size in weight)
        return self.weight in (None, frozenset(weight))

    def affects(self, te: Version | None, gpu: Gpu, cublas: Version | None = None) -> bool:
        """Whether it applies to these versions on this GPU. An unknown cuBLAS counts as faulty."""
        # By release alone: AMD ships ".dev0" builds, which would sort below their own release.
        has_te = not self.te or (te is not None and te.base_version in SpecifierSet(self.te))
        has_cublas = cublas is None or cublas in SpecifierSet(self.cublas)
        return gpu.arch.startswith(self.archs or "") and has_te and has_cublas


SPLIT_K_TAIL = Fault(
    "grouped_gemm",
    "cuBLAS from 12.6.3 and before 13.8 can drop the last tokens of a long sum; te-compat avoids "
    f"that, but torch's and Transformer Engine's own gradients need {SOUND_CUBLAS} or later",
    source="NVIDIA bug 6580689; facebookexperimental/triton, pull request 2767",
    archs=("sm_90", "sm_10", "sm_11"),
    cublas=">=12.6.3,<13.8",
    is_total=False,
)
SUBNORMAL_BLOCK_SCALES = Fault(
    "fp8_block_scaling",
    "before 2.12, a block with a tiny amax corrupts its neighbors' scales on Blackwell; "
    "`grouped_mm` avoids that, but Transformer Engine's own modules do not",
    source=f"{_NVIDIA}, pull request 2589",
    archs=("sm_10", "sm_11", "sm_12"),
    te=">=2.9,<2.12",
    is_total=False,
)
FAULTS = (
    SPLIT_K_TAIL,
    Fault(
        "grouped_gemm",
        "hipBLASLt is reported to hang on BF16 experts of 4096 x 7168 on gfx950",
        source=f"{_AMD}, benchmarks/microbenchmarks/benchmark_grouped_gemm.py",
        archs=("gfx950",),
        is_total=False,
        dtype="bfloat16",
        weight=frozenset({4096, 7168}),
    ),
    Fault(
        "grouped_linear",
        "AMD's grouped GEMM has no MXFP4, and refuses NVFP4 that outgrows its workspace in BF16",
        source=f"{_AMD}, pytorch/cpp_extensions/gemm.py",
        archs=("gfx94", "gfx95"),
        te=">=2.12",
        is_total=False,
    ),
    Fault(
        "native_grouped_gemm",
        "before 2.16, Transformer Engine refuses the native grouped GEMM on Hopper",
        source=f"{_NVIDIA}, common/gemm/cublaslt_grouped_gemm.cu",
        archs=("sm_90",),
        te=">=2.14,<2.16",
    ),
    Fault(
        "native_grouped_gemm",
        "from cuBLAS 13.4, grouped GEMMs that share a workspace can hang on Hopper; use "
        f"Transformer Engine 2.18 or cuBLAS {SOUND_CUBLAS}, or later",
        source=f"NVIDIA bug 6456362; {_NVIDIA}, pytorch/cpp_extensions/gemm.py",
        archs=("sm_90",),
        te=">=2.16,<2.18",
        cublas=">=13.4,<13.8",  # NVIDIA lists a fix in 13.6.1, but TE still saw it in 13.7
    ),
    Fault(
        "native_grouped_gemm",
        "cuBLAS 13.7.0 to 13.8.0 can give wrong grouped results on Blackwell and Rubin; use "
        f"{SOUND_CUBLAS} or later",
        source="NVIDIA bug 6798616",
        archs=("sm_10", "sm_11"),
        cublas=">=13.7,<13.8.1",
    ),
    Fault(
        "native_grouped_gemm",
        "before 2.16, Transformer Engine's native grouped GEMM misplaces the MXFP8 scales of "
        "every expert after the first, unless its sizes are multiples of 128",
        source=f"{_NVIDIA}, pull request 2954",
        archs=("sm_10", "sm_11"),
        te=">=2.14,<2.16",
        is_total=False,
        dtype="mxfp8",
        unless_multiple_of=128,
    ),
    Fault(
        "grouped_gemm",
        "before 2.10, Transformer Engine gives cuBLASLt each group's NVFP4 scales unswizzled",
        source=f"{_NVIDIA}, pull request 2215",
        archs=("sm_10", "sm_11", "sm_12"),
        te=">=2.8,<2.10",
        is_total=False,
        dtype="nvfp4",
    ),
    SUBNORMAL_BLOCK_SCALES,
    Fault(
        "fp8_block_scaling",
        "AMD's block-scaled GEMM is reported to reach infinity on a zero or subnormal scale",
        source=f"{_AMD}, pull request 737",
        archs=("gfx94", "gfx95"),
        is_total=False,
    ),
    Fault(
        "mxfp8",
        "MXFP8 lacks some GEMM layouts on sm_120, although Transformer Engine lets it start",
        source=f"{_NVIDIA}, pull request 1939",
        archs=("sm_12",),
        te="<2.6",
    ),
    Fault(
        "mxfp8",
        "hipBLASLt's MXFP8 GEMM takes no bias, so TE's modules can raise if they add one",
        source=f"{_AMD}, common/gemm/rocm_gemm.cu",
        archs=("gfx95",),
        is_total=False,
    ),
    Fault(
        "nvfp4",
        "AMD's build turns NVFP4 into BF16 before each GEMM, so it is no faster",
        source=f"{_AMD}, pull request 518",
        archs=("gfx94", "gfx95"),
        is_total=False,
    ),
    Fault(
        "nvfp4",
        "before 2.19, stochastic rounding gives zeros on sm_120, so the default NVFP4 recipe has "
        f"zero gradients; upgrade, or give `grouped_mm` a recipe with {NO_STOCHASTIC_ROUNDING}",
        source=f"{_NVIDIA}, pull request 3281",
        archs=("sm_12",),
        te=">=2.8,<2.19",
        unless=NO_STOCHASTIC_ROUNDING,
    ),
    Fault(
        "nvfp4",
        "before 2.16, the fused Hadamard transform fails on sm_120 for widths that are multiples "
        f"of 128; upgrade, or give `grouped_mm` a recipe with {NO_RHT}",
        source=f"{_NVIDIA}, pull request 2968",
        archs=("sm_12",),
        te=">=2.8,<2.16",
        unless=NO_RHT,
    ),
    Fault(
        "nvfp4",
        "cuBLAS from 13.5.1 and before 13.8 can give wrong NVFP4 results on B300 and Rubin; use "
        f"{SOUND_CUBLAS} or later",
        source="NVIDIA bug CUB-10573",
        archs=("sm_103", "sm_107"),
        cublas=">=13.5.1,!=13.6.2,<13.8",
        unless=NO_BLAS,
    ),
    Fault(
        "delay_wgrad_hooks",
        "Megatron-LM overlaps the reduction of delayed weight gradients only from 2.8",
        source="NVIDIA/Megatron-LM, megatron/training/arguments.py",
        te="==2.7.*",
        is_total=False,
    ),
    Fault(
        "delay_wgrad_cuda_graphs",
        "in 2.10, a pipeline schedule's delayed weight gradients are graphed out of order",
        source=f"{_NVIDIA}, pull request 2376",
        te="==2.10.*",
    ),
    Fault(
        "delay_wgrad_cuda_graphs",
        "before 2.13, a graphed `backward_dw` does not run the hooks that reduce its gradients",
        source=f"{_NVIDIA}, pull request 2614",
        te=">=2.11,<2.13",
        is_total=False,
    ),
)
