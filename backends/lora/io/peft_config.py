"""Our settings to and from PEFT's `adapter_config.json`, and which of its options we support."""

import functools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from compat._backends.lora.adapter import Settings
from compat._backends.lora.io.storage import OUR_FIELD
from compat._backends.lora.sites import PLAIN_KEY, Site, module_name, site_name
from compat._backends.lora.targets import ending_in
from compat._registry.peft_layouts import (
    EXPERT_LAYER_NAMES,
    RIGHT_SINCE,
    converts_targets_by_name_alone,
)
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.modules import unwrapped

_READ = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_parameters", "peft_type", "bias", "init_lora_weights"),
}
# Metadata, initialization and targets. The saved tensors already name the layers.
_IGNORED = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config"),
}
# Options that we lack: those that change what a layer computes, and those that PEFT applies itself.
_LAYER_OPTIONS = {
    *("use_dora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "use_alora"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
    *("velora_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_MODEL_OPTIONS = {
    *("modules_to_save", "trainable_token_indices", "layer_replication", "megatron_config"),
    "ensure_weight_tying",
}
_OUR_INITS = (True, False, "gaussian")
# Any other initialization, such as PiSSA, also changes the base weights.
_LOADABLE_INITS = (*_OUR_INITS, "eva", "orthogonal")
_DROPOUT_KEY = "te_compat_dropout"  # by layer, where it differs from the config's
_PLAIN_PATTERN = re.compile(r"\^?((?:\w|\\?[.-])+)\$?")  # one that only spells out a name


def require_supported(config: Mapping[str, Any]) -> None:
    """Refuse a saved adapter with an option that we lack and that would change the result."""
    refused = [key for key in sorted(_LAYER_OPTIONS | _MODEL_OPTIONS) if config.get(key)]
    if config.get("peft_type") != "LORA":
        refused.append("peft_type")
    if config.get("bias", "none") != "none":
        refused.append("bias")
    if config.get("init_lora_weights", True) not in _LOADABLE_INITS:
        refused.append("init_lora_weights")
    _refuse(config, refused, "Load this adapter with PEFT.")
    known = _READ | _IGNORED | _LAYER_OPTIONS | _MODEL_OPTIONS
    if unknown := sorted(key for key, value in config.items() if value and key not in known):
        warnings.warn(f"Ignoring unknown adapter options: {', '.join(unknown)}.", stacklevel=3)


def require_computable(config: Mapping[str, Any]) -> None:
    """Refuse a `LoraConfig` with an option that our layer inside PEFT cannot compute."""
    refused = [key for key in sorted(_LAYER_OPTIONS) if config.get(key)]
    if config.get("init_lora_weights", True) not in _OUR_INITS:
        refused.append("init_lora_weights")
    _refuse(config, refused, "Leave that out of the LoraConfig.")


def _refuse(config: Mapping[str, Any], keys: Collection[str], remedy: str) -> None:
    if keys:
        options = ", ".join(f"{key}={config.get(key)!r}" for key in keys)
        raise Unsupported(f"te-compat lacks {options}. {remedy}")


def to_config(
    model: nn.Module,
    settings: Mapping[str, Settings],
    sites: Mapping[str, Site],
    expert_weights: list[str],
) -> dict[str, Any]:
    """The config for a model with these `sites`, of which `expert_weights` are stacked experts.

    Those take `target_parameters`, as does a `LAYER.weight` among the `settings`.
    """
    parameters = settings.keys() - (sites.keys() - set(expert_weights))
    usual = Counter(settings.values()).most_common(1)[0][0]
    if len({own.rslora for own in settings.values()}) > 1:
        raise Unsupported(
            "PEFT's format has one rsLoRA setting for all layers, and this model's adapters "
            "differ in it. Train one kind of adapter at a time."
        )
    dropout = 0.0 if parameters else float(usual.dropout)  # PEFT refuses any on a parameter
    dropouts = {
        name: float(own.dropout) for name, own in settings.items() if own.dropout != dropout
    }
    if dropouts:
        warnings.warn(
            f"PEFT has one dropout for all layers, and would go on training with {dropout:g}. "
            "load_adapter restores each layer's own.",
            stacklevel=3,
        )
    modules = {name: module_name(name, sites[name]) for name in settings if name not in parameters}
    exact = {_exact_pattern(name): own for name, own in _by_module(settings, modules).items()}
    linears = set(modules.values())
    # In a MoE model, PEFT would apply these layers' short names to the experts too.
    like_experts = (name for name in linears if name.rpartition(".")[2] in EXPERT_LAYER_NAMES)
    ambiguous = sorted(like_experts) if expert_weights else []
    if ambiguous and converts_targets_by_name_alone():
        warnings.warn(
            f"The installed PEFT can take layers such as {ambiguous[0]!r} for experts, and then "
            "loads this adapter wrongly. Load it with PEFT 0.22 or later, or with load_adapter.",
            stacklevel=3,
        )
    root, all_modules = unwrapped(model), [name for name, site in sites.items() if not site.part]
    weights = [*expert_weights, *(f"{name}.{PLAIN_KEY}" for name in all_modules)]
    for_parameters = {
        "target_parameters": _target_parameters(parameters, weights),
        "peft_version": RIGHT_SINCE,  # tells readers that N and K are not swapped
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if type(root).__name__.endswith("ForCausalLM") else None,
        "base_model_name_or_path": getattr(root, "name_or_path", None) or None,
        "target_modules": sorted(linears) if ambiguous else _target_modules(linears, all_modules),
        **(for_parameters if parameters else {}),
        "r": int(usual.r),
        "lora_alpha": _json_number(usual.alpha),
        "lora_dropout": dropout,
        **({OUR_FIELD: {_DROPOUT_KEY: dropouts}} if dropouts else {}),
        "use_rslora": usual.rslora,
        "rank_pattern": {key: int(own.r) for key, own in exact.items() if own.r != usual.r},
        "alpha_pattern": {
            key: _json_number(own.alpha) for key, own in exact.items() if own.alpha != usual.alpha
        },
        "bias": "none",
        "inference_mode": True,
    }


class SettingsReader:
    """Looks up each layer's settings in a config."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._ranks = _Patterns(config, "rank_pattern", config.get("r", 8))
        self._alphas = _Patterns(config, "alpha_pattern", config.get("lora_alpha", 8))
        self._dropout, self._rslora = config.get("lora_dropout") or 0.0, config.get("use_rslora")
        ours = config.get(OUR_FIELD)
        self._dropouts = ours.get(_DROPOUT_KEY, {}) if isinstance(ours, dict) else {}

    def of(self, module: str, part: str = "") -> Settings:
        r, alpha = self._ranks.of(module, part), self._alphas.of(module, part)
        dropout = self._dropouts.get(site_name(module, part), self._dropout)
        return Settings(r, alpha, dropout, bool(self._rslora))


class _Patterns:
    """A `rank_pattern` or `alpha_pattern`: regular expressions, where the first match wins.

    A config can have one for each layer, so plain names are indexed, to keep loading linear.
    """

    def __init__(self, config: Mapping[str, Any], key: str, usual: Any) -> None:
        self._values, self._usual = config.get(key) or {}, usual
        self._regex = functools.cache(lambda pattern: re.compile(rf"(.*\.)?({pattern})"))
        # By the lengths of the name's dotted parts, since a dot can match any character.
        self._index: dict[tuple[int, ...], dict[str, list[tuple[int, str]]]] = defaultdict(dict)
        try:
            for order, pattern in enumerate(self._values.keys()):
                if plain := _PLAIN_PATTERN.fullmatch(pattern):
                    name = plain[1].replace("\\", "")
                else:
                    name = ""
                    self._regex(pattern)  # so that a bad one is refused here
                lengths = tuple(map(len, name.split(".")))
                self._index[lengths].setdefault(name, []).append((order, pattern))
        except (AttributeError, re.error) as error:
            raise InvalidValue(
                f"{key} must map regular expressions to numbers: {error}."
            ) from error

    def of(self, module: str, part: str) -> Any:
        """A module's value, or a part's if we wrote one under the part's exact name."""
        if part and (exact := _exact_pattern(site_name(module, part))) in self._values:
            return self._values[exact]
        candidates = [
            candidate
            for lengths, by_name in self._index.items()
            for candidate in by_name.get(_ending(module, lengths), ())
        ]
        for _, pattern in sorted(candidates):
            if pattern == _exact_pattern(module) or self._regex(pattern).fullmatch(module):
                return self._values[pattern]
        return self._usual


def _ending(name: str, lengths: tuple[int, ...]) -> str:
    """The name's last characters, with dots put in so that its parts have these lengths."""
    parts, start = [], len(name) - sum(lengths) - len(lengths) + 1
    for length in lengths:
        parts.append(name[start : start + length])
        start += length + 1
    return ".".join(parts)


def _exact_pattern(name: str) -> str:
    return f"^{re.escape(name)}"


def _by_module(settings: Mapping[str, Settings], modules: Mapping[str, str]) -> dict[str, Settings]:
    """`settings`, keyed by module where its parts agree, since PEFT knows only modules' names."""
    kinds = Counter(module for module, _ in {(modules[name], settings[name]) for name in modules})
    return {
        modules[name] if kinds[modules.get(name, "")] == 1 and name in modules else name: own
        for name, own in settings.items()
    }


def _target_modules(adapted: set[str], every: Collection[str]) -> list[str] | str:
    """Short names, which inference servers expect, if they pick out just the adapted layers."""
    for endings in ({name.rpartition(".")[2] for name in adapted}, adapted):
        if ending_in(endings, every) == adapted:
            return sorted(endings)
    return "|".join(map(re.escape, sorted(adapted)))


def _target_parameters(adapted: set[str], every: Collection[str]) -> list[str]:
    endings = {".".join(name.split(".")[-2:]) for name in adapted}
    return sorted(endings if ending_in(endings, every) == adapted else adapted)


def _json_number(number: float) -> float:
    return int(number) if number == int(number) else float(number)
