"""Installs that people train on, and what their own source says that they can do.

AMD's verdicts are those of the `check_*_support` functions in its fork, and its versions those of
Primus's release notes. No tree of exactly these images could be read, so two things are inferred
from dates: that v26.3 predates the FP4 recipes, and that 2.17 has block scaling.
"""

from typing import NamedTuple

from compat._environment.report import Gpu

H100, B200 = Gpu("H100", "sm_90", "cuda"), Gpu("B200", "sm_100", "cuda")
B300, RUBIN = Gpu("B300", "sm_103", "cuda"), Gpu("Rubin", "sm_107", "cuda")
RTX5090 = Gpu("RTX5090", "sm_120", "cuda")
MI300X, MI355X = Gpu("MI300X", "gfx942", "rocm"), Gpu("MI355X", "gfx950", "rocm")

NATIVE, NVFP4, MXFP4 = (
    "general_grouped_gemm_for_grouped_tensor",
    "NVFP4BlockScaling",
    "MXFP4BlockScaling",
)
GRAPHED_WGRAD = "Linear.need_backward_dw"


class Software(NamedTuple):
    te: str
    torch: str
    lacks: frozenset[str]  # of the names that capabilities need
    refuses: frozenset[str] = frozenset()  # TE's checks that say no on every GPU
    cublas: str | None = None


def _primus(te, torch, lacks=(), refuses=()):
    checks = frozenset(f"check_{recipe}_support" for recipe in refuses)
    return Software(te, torch, frozenset(lacks), checks)


def _nvidia(te, torch, cublas, lacks=()):
    return Software(te, torch, frozenset({MXFP4, *lacks}), cublas=cublas)


SOFTWARE = {
    "v26.2": _primus(
        "2.8.0.dev0+51f74fa7",
        "2.10.0a0+git449b176",
        lacks={NATIVE, NVFP4, MXFP4, GRAPHED_WGRAD},
        refuses={"fp8_block_scaling"},
    ),
    "v26.3": _primus(
        "2.12.0.dev0+40434cf6",
        "2.10.0+git94c6e04",
        lacks={NATIVE, MXFP4},
        refuses={"fp8_block_scaling", "nvfp4"},
    ),
    "v26.7": _primus("2.17.0+rocm10.0.0", "2.12.0+rocm10.0.0"),
    "v26.8": _primus("2.17.1+130099ce4", "2.14.0"),
    "te2.9": _nvidia("2.9.0", "2.8.0+cu129", "12.9", lacks={NATIVE, GRAPHED_WGRAD}),
    "te2.14": _nvidia("2.14.1", "2.11.0+cu130", "13.3"),
    "te2.21-old-cublas": _nvidia("2.21.0", "2.11.0+cu130", "13.1"),
    "te2.21": _nvidia("2.21.0", "2.13.0+cu132", "13.4"),
}
