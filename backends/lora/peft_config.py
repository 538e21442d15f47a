"""Our settings to and from PEFT's `adapter_config.json`."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from compat._backends.lora.settings import Settings
from compat._backends.lora.targets import possible_targets
from compat._errors import InvalidValue, Unsupported
from compat._modules import base_modules, is_named_by, unwrapped
from compat._registry.peft_layouts import (
    EXPERT_LAYER_NAMES,
    RIGHT_SINCE,
    converts_targets_by_name_alone,
)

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
_UNSUPPORTED = {
    *("use_dora", "lora_bias", "modules_to_save", "fan_in_fan_out"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config", "monteclora_config", "velora_config"),
    *("megatron_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    "ensure_weight_tying",
}
# Any other start, such as PiSSA, also changes the base weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def to_config(model: nn.Module, settings: Mapping[str, Settings]) -> dict[str, Any]:
    possible = possible_targets(model)
    weights = [name for name, target in possible.items() if target.parameter]
    experts = [name for name in weights if name in settings]
    usual = Counter(settings.values()).most_common(1)[0][0]
    if any(
        (each.dropout, each.rslora) != (usual.dropout, usual.rslora) for each in settings.values()
    ):
        raise Unsupported(
            "PEFT's format has one dropout and one rsLoRA setting for all layers, and this "
            "model's adapters differ in them. Train one kind of adapter at a time."
        )
    exact = {f"^{re.escape(name)}": each for name, each in settings.items()}
    linears = settings.keys() - experts
    # In a MoE model, PEFT would apply these layers' short names to the experts too.
    ambiguous = sorted(n for n in linears if weights and n.rpartition(".")[2] in EXPERT_LAYER_NAMES)
    if ambiguous and converts_targets_by_name_alone():
        warnings.warn(
            f"The installed PEFT can take layers such as {ambiguous[0]!r} for experts, and then "
            "loads this adapter wrongly. Load it with PEFT 0.22 or later, or with load_adapter.",
            stacklevel=3,
        )
    # The version says which way round the experts' factors are stored.
    for_experts = {
        "target_parameters": _target_parameters(experts, weights),
        "peft_version": RIGHT_SINCE,
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if _is_causal_lm(model) else None,
        "base_model_name_or_path": getattr(unwrapped(model), "name_or_path", None) or None,
        "target_modules": sorted(linears)
        if ambiguous
        else _target_modules(linears, base_modules(model)),
        **(for_experts if experts else {}),
        "r": int(usual.r),
        "lora_alpha": _plain(usual.alpha),
        "lora_dropout": usual.dropout,
        "use_rslora": usual.rslora,
        "rank_pattern": {key: int(each.r) for key, each in exact.items() if each.r != usual.r},
        "alpha_pattern": {
            key: _plain(each.alpha) for key, each in exact.items() if each.alpha != usual.alpha
        },
        "bias": "none",
        "inference_mode": True,
    }


def require_supported(config: Mapping[str, Any]) -> None:
    """An option that would change the result is never dropped."""
    refused = [key for key in sorted(_UNSUPPORTED) if config.get(key)]
    if config.get("peft_type") != "LORA":
        refused.append("peft_type")
    if config.get("bias", "none") != "none":
        refused.append("bias")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        options = ", ".join(f"{key}={config.get(key)!r}" for key in refused)
        raise Unsupported(f"te-compat lacks {options}. Load this adapter with PEFT.")
    known = _READ | _CHECKED | _WITHOUT_EFFECT | _UNSUPPORTED
    if unknown := sorted(key for key, value in config.items() if value and key not in known):
        warnings.warn(f"Ignoring unknown adapter options: {', '.join(unknown)}.", stacklevel=3)


def from_config(config: Mapping[str, Any], names: Collection[str]) -> dict[str, Settings]:
    return {
        name: Settings(
            _for_layer(name, config, "rank_pattern", config.get("r", 8)),
            _for_layer(name, config, "alpha_pattern", config.get("lora_alpha", 8)),
            config.get("lora_dropout") or 0.0,
            bool(config.get("use_rslora")),
        )
        for name in names
    }


def _for_layer(name: str, config: Mapping[str, Any], key: str, usual: Any) -> Any:
    try:
        patterns = (config.get(key) or {}).items()
        return next((v for p, v in patterns if re.fullmatch(rf"(.*\.)?({p})", name)), usual)
    except (AttributeError, re.error) as error:
        raise InvalidValue(f"{key} must map regular expressions to numbers: {error}.") from error


def _target_modules(adapted: Collection[str], every: Collection[str]) -> list[str] | str:
    """Short names, which inference servers expect, if they pick out just the adapted layers."""
    for endings in ({name.rpartition(".")[2] for name in adapted}, set(adapted)):
        if {n for n in every if any(is_named_by(n, end) for end in endings)} == set(adapted):
            return sorted(endings)
    return "|".join(map(re.escape, sorted(adapted)))


def _target_parameters(adapted: Collection[str], every: Collection[str]) -> list[str]:
    endings = {".".join(name.split(".")[-2:]) for name in adapted}
    named = [name for name in every if any(is_named_by(name, ending) for ending in endings)]
    return sorted(endings if named == adapted else adapted)


def _is_causal_lm(model: nn.Module) -> bool:
    return type(unwrapped(model)).__name__.endswith("ForCausalLM")


def _plain(number: float) -> float:
    return int(number) if number == int(number) else float(number)
