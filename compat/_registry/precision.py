"""`fp8_format` and `alignment`: low-precision dtypes and size rules, which differ by GPU."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from compat._environment.gpus import current_gpu, torch_gpu
from compat._environment.packages import require_torch
from compat._environment.report import Gpu
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidValue, did_you_mean

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Fp8Format:
    dtype: "torch.dtype"
    max: float


class SizeRule(NamedTuple):
    recipe_class: str
    multiple: int
    exceptions: tuple[tuple[str, int], ...] = ()  # (arch, multiple)


SIZE_RULES = {
    "fp8": SizeRule("DelayedScaling", 16),
    "fp8_current_scaling": SizeRule("Float8CurrentScaling", 16),
    "fp8_block_scaling": SizeRule("Float8BlockScaling", 16),
    # On gfx950 it is hipBLASLt that needs 128, although AMD's TE itself says 32.
    "mxfp8": SizeRule("MXFP8BlockScaling", 32, (("gfx950", 128),)),
    "nvfp4": SizeRule("NVFP4BlockScaling", 128),
    "mxfp4": SizeRule("MXFP4BlockScaling", 256),
}
# Sizes that are legal but not multiples of these miss AMD's own kernels, and hipBLASLt is
# reported to take minutes to generate a kernel for each.
_FAST_MULTIPLES = {("mxfp8", "gfx950"): 256}
# Both FP8 variants: OCP, and the MI300's FNUZ.
FP8_DTYPE_NAMES = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
}


def fp8_format(kind: str = "e4m3", *, arch: str | None = None) -> Fp8Format:
    """The torch dtype that the GPU computes in, and its largest value."""
    if kind not in ("e4m3", "e5m2"):
        raise InvalidValue(f"FP8 is 'e4m3' or 'e5m2'; got {kind!r}.")
    name = _dtype_name(kind, arch)
    import torch

    dtype = getattr(torch, name)
    return Fp8Format(dtype, torch.finfo(dtype).max)


def alignment(recipe: object, *, arch: str | None = None) -> int:
    """What each size of a GEMM, and each group's rows, must be a multiple of under the recipe."""
    gpu = _arch(arch)
    if name := recipe_name(recipe):
        return dict(SIZE_RULES[name].exceptions).get(gpu, SIZE_RULES[name].multiple)
    declared = getattr(recipe, "quantization_alignment", None)  # a custom recipe's
    if isinstance(declared, int):
        return declared
    raise InvalidValue(
        f"No size rule is known for {recipe!r}.{did_you_mean(str(recipe), SIZE_RULES)} "
        f"Pass one of TE's recipes, or one of {', '.join(SIZE_RULES)}."
    )


def padding_multiple(recipe: object, arch: str | None) -> int:
    """What we pad sizes to under the recipe: its alignment, or more where that is much faster."""
    required = alignment(recipe, arch=arch)
    return _FAST_MULTIPLES.get((recipe_name(recipe) or "", _arch(arch)), required)


def needs_power_of_two_scales(device: "torch.device") -> bool:
    """Whether TE's GEMM on this device keeps only the exponent of each block-FP8 scale.

    From sm_100, TE runs `Float8BlockScaling` as MXFP8, whose scales have no mantissa.
    """
    gpu = gpu_at(device)
    return gpu is not None and gpu.vendor == "cuda" and int(gpu.arch.removeprefix("sm_")) >= 100


def gpu_at(device: "torch.device") -> Gpu | None:
    """The GPU that a device names, or None for any other device."""
    if device.type != "cuda":
        return None
    return current_gpu() if device.index is None else torch_gpu(device.index)


def recipe_name(recipe: object) -> str | None:
    """The capability that a recipe, its class or its name stands for."""
    classes = (recipe if isinstance(recipe, type) else type(recipe)).__mro__
    names = [recipe] if isinstance(recipe, str) else [cls.__name__ for cls in classes]
    for name, rule in SIZE_RULES.items():  # torch 2.8 cannot compile `next` with a default
        if name in names or rule.recipe_class in names:
            return name
    return None


@constant_when_compiled
def _dtype_name(kind: str, arch: str | None) -> str:
    require_torch("compat.fp8_format")
    return FP8_DTYPE_NAMES[f"{kind}fnuz" if _arch(arch).startswith("gfx94") else kind]


@constant_when_compiled
def _arch(given: str | None) -> str:
    if given is None:
        gpu = current_gpu()
        return gpu.arch if gpu else ""
    if not (isinstance(given, str) and re.fullmatch(r"sm_\d+\w?|gfx\d[\da-f]+(:.*)?", given)):
        raise InvalidValue(f"arch is a name such as 'sm_90' or 'gfx942'; got {given!r}.")
    return given.partition(":")[0]
