"""How PEFT lays out the adapters of MoE models, and which releases misread them."""

from packaging.version import Version

from compat._environment.distributions import parse_version
from compat._environment.packages import find_package

LORA_LINEAR = "peft.tuners.lora.layer.Linear"
PARAM_WRAPPER = "peft.tuners.lora.layer.ParamWrapper"
# The first release that is right for both orientations.
RIGHT_SINCE = "0.19.1"
GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
NUMBERED = {GATE: "w1", UP: "w3", DOWN: "w2"}  # Mixtral's names for an expert's layers
# PEFT takes these targets for transformers 4's per-expert layers, and converts them.
EXPERT_LAYER_NAMES = (*NUMBERED, *NUMBERED.values())


def delta_is_b_times_a(wrapper: object) -> bool:
    """Whether a `ParamWrapper` adds `B @ A` to each expert as it is stored, or its transpose."""
    return getattr(wrapper, "_did_swap_in_out_features", False)


def converts_targets_by_name_alone() -> bool:
    """Whether the installed PEFT converts `EXPERT_LAYER_NAMES` even in a shared expert."""
    version = find_package("peft").version
    return version is not None and (0, 19) <= version.release < (0, 22)


def misreads_experts() -> bool:
    """Whether the installed PEFT swaps the inputs and outputs of some experts' adapters."""
    version = find_package("peft").version
    return version is not None and version < Version(RIGHT_SINCE)


def converts_single_experts() -> bool:
    """Whether the installed transformers stacks its experts, so that PEFT converts their keys."""
    version = find_package("transformers").version
    return version is not None and version.major >= 5


def exchanges_expert_axes(
    peft_version: object, is_transposed: bool, lacks_flag: bool = False
) -> bool | None:
    """Whether the PEFT that saved an adapter swapped its experts' axes. None if unknown.

    `lacks_flag`: they are transposed and do not say so, as Llama 4's, so PEFT swaps them still.
    """
    if peft_version is None:  # another tool, or PEFT 0.17: right only for transposed experts
        return False if is_transposed else None
    version = parse_version(str(peft_version).partition("@")[0])
    if version is None or (
        version.is_prerelease and Version("0.18.1") < version < Version(RIGHT_SINCE)
    ):
        return None
    if version >= Version(RIGHT_SINCE):
        return lacks_flag
    return version >= Version("0.19.0") or not is_transposed
