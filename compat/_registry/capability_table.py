"""What each capability needs of the build and of the GPU. Known faults are in `faults.py`."""

from collections.abc import Mapping
from typing import NamedTuple

from compat._environment.report import Vendor

_BEFORE_MI300 = ("gfx900", "gfx906", "gfx908", "gfx90a", "gfx10", "gfx11")
_BEFORE_MI350 = (*_BEFORE_MI300, "gfx94")
_DELAY = "Linear(delay_wgrad_compute)"


class Capability(NamedTuple):
    summary: str
    names: tuple[str, ...]  # that the build must have; `name(keyword)` for a keyword
    check: str | None = None  # TE's own verdict on the GPU, which can only say no
    vendor: Vendor | None = None
    min_sm: int = 0  # on NVIDIA's GPUs; 90 is sm_90
    excluded_archs: tuple[str, ...] = ()  # AMD's GPUs, by prefix
    min_cublas: Mapping[str, str] | None = None  # by arch; no other arch can run it
    rocm_env_var: str | None = None  # which AMD's TE needs set

    @property
    def needs(self) -> list[tuple[str, str]]:
        """Each name, with its keyword or an empty string."""
        return [name.removesuffix(")").partition("(")[::2] for name in self.names]


def _on_fp8_hardware(summary: str, *names: str) -> Capability:
    return Capability(summary, names, "check_fp8_support", min_sm=89, excluded_archs=_BEFORE_MI300)


CAPABILITIES = {
    "fp8": _on_fp8_hardware("FP8 with delayed scaling", "DelayedScaling"),
    "fp8_current_scaling": _on_fp8_hardware("FP8 with current scaling", "Float8CurrentScaling"),
    "fp8_block_scaling": Capability(
        "FP8 with a scale for each block of 128",
        ("Float8BlockScaling",),
        "check_fp8_block_scaling_support",
        min_sm=90,
        excluded_archs=_BEFORE_MI300,
    ),
    "mxfp8": Capability(
        "MXFP8",
        ("MXFP8BlockScaling",),
        "check_mxfp8_support",
        min_sm=100,
        excluded_archs=_BEFORE_MI350,
        rocm_env_var="NVTE_ROCM_ENABLE_MXFP8",
    ),
    "nvfp4": Capability(
        "NVFP4",
        ("NVFP4BlockScaling",),
        "check_nvfp4_support",
        min_sm=100,
        excluded_archs=_BEFORE_MI300,
    ),
    "mxfp4": Capability(
        "MXFP4",
        ("MXFP4BlockScaling",),
        "check_mxfp4_support",
        vendor="rocm",
        excluded_archs=_BEFORE_MI350,
    ),
    "quantized_weights": _on_fp8_hardware("Parameters held in FP8", "fp8_model_init"),
    "grouped_linear": Capability("The `GroupedLinear` module", ("GroupedLinear",)),
    "grouped_gemm": Capability("A GEMM for each group, in one call", ("general_grouped_gemm",)),
    "native_grouped_gemm": Capability(
        "cuBLASLt's grouped GEMM, with sizes on the GPU",
        ("general_grouped_gemm_for_grouped_tensor",),
        vendor="cuda",
        # 13.2 has the call, and gets empty groups' gradients wrong.
        min_cublas={"sm_90": "13.4", **{f"sm_{sm}": "13.3" for sm in range(100, 111)}},
    ),
    "delay_wgrad_compute": Capability("Weight gradients put off until `backward_dw`", (_DELAY,)),
    "delay_wgrad_hooks": Capability(
        "The same, with the hooks that overlap their reduction",
        (_DELAY, "Linear.register_wgrad_accumulation_and_reduce_hooks"),
    ),
    "delay_wgrad_cuda_graphs": Capability(
        "The same, inside CUDA graphs", (_DELAY, "Linear.need_backward_dw")
    ),
    "cuda_graphs": Capability("`make_graphed_callables`", ("make_graphed_callables",)),
}
