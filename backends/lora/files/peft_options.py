"""Which options of PEFT's `LoraConfig` we honour, pass over or refuse."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from compat._errors import Unsupported

_READ = {
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
}
_CHECKED = {"peft_type", "bias", "init_lora_weights"}
# These describe the adapter, its start or its targets; the saved tensors name the layers.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config"),
}
# Options that we lack: those that change what a layer computes, and those that PEFT applies itself.
_OF_LAYERS = {
    *("use_dora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "use_alora"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
    *("velora_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_OF_MODELS = {
    *("modules_to_save", "trainable_token_indices", "layer_replication", "megatron_config"),
    "ensure_weight_tying",
}
_OUR_STARTS = (True, False, "gaussian")
# Any other start, such as PiSSA, also changes the base weights.
_PLAIN_STARTS = (*_OUR_STARTS, "eva", "orthogonal")


def require_supported(config: Mapping[str, Any]) -> None:
    """For a saved adapter. An option that would change the result is never dropped."""
    refused = [key for key in sorted(_OF_LAYERS | _OF_MODELS) if config.get(key)]
    if config.get("peft_type") != "LORA":
        refused.append("peft_type")
    if config.get("bias", "none") != "none":
        refused.append("bias")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    _refuse(config, refused, "Load this adapter with PEFT.")
    known = _READ | _CHECKED | _WITHOUT_EFFECT | _OF_LAYERS | _OF_MODELS
    if unknown := sorted(key for key, value in config.items() if value and key not in known):
        warnings.warn(f"Ignoring unknown adapter options: {', '.join(unknown)}.", stacklevel=3)


def require_computable(config: Mapping[str, Any]) -> None:
    """For our layer inside PEFT."""
    refused = [key for key in sorted(_OF_LAYERS) if config.get(key)]
    if config.get("init_lora_weights", True) not in _OUR_STARTS:
        refused.append("init_lora_weights")
    _refuse(config, refused, "Leave that out of the LoraConfig.")


def _refuse(config: Mapping[str, Any], keys: Collection[str], remedy: str) -> None:
    if keys:
        options = ", ".join(f"{key}={config.get(key)!r}" for key in keys)
        raise Unsupported(f"te-compat lacks {options}. {remedy}")
