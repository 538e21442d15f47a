"""Our settings to and from PEFT's `adapter_config.json`, and which of its options we support."""

import functools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from compat._backends.lora.adapter import Settings
from compat._backends.lora.sites import Site, module_name, site_name
from compat._backends.lora.targets import endings_of
from compat._registry.peft_layouts import (
    EXPERT_LAYER_NAMES,
    RIGHT_SINCE,
    converts_targets_by_name_alone,
)
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.modules import unwrapped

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


_PLAIN_PATTERN = re.compile(r"\^?((?:\w|\\?[.-])+)\$?")


def to_config(
    model: nn.Module,
    settings: Mapping[str, Settings],
    sites: Mapping[str, Site],
    weights: list[str],
) -> dict[str, Any]:
    """For the model that has these `sites`, of which `weights` hold all experts."""
    experts = {name for name in weights if name in settings}
    usual = Counter(settings.values()).most_common(1)[0][0]
    if any(
        (each.dropout, each.rslora) != (usual.dropout, usual.rslora) for each in settings.values()
    ):
        raise Unsupported(
            "PEFT's format has one dropout and one rsLoRA setting for all layers, and this "
            "model's adapters differ in them. Train one kind of adapter at a time."
        )
    if experts and usual.dropout:
        warnings.warn(
            "The saved config has no dropout, which PEFT refuses on experts.", stacklevel=3
        )
    modules = {name: module_name(name, sites[name]) for name in settings if name not in experts}
    exact = {_exactly(name): each for name, each in _by_module(settings, modules).items()}
    linears = set(modules.values())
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
        else _target_modules(linears, [name for name, site in sites.items() if not site.part]),
        **(for_experts if experts else {}),
        "r": int(usual.r),
        "lora_alpha": _plain(usual.alpha),
        "lora_dropout": 0.0 if experts else float(usual.dropout),
        "use_rslora": usual.rslora,
        "rank_pattern": {key: int(each.r) for key, each in exact.items() if each.r != usual.r},
        "alpha_pattern": {
            key: _plain(each.alpha) for key, each in exact.items() if each.alpha != usual.alpha
        },
        "bias": "none",
        "inference_mode": True,
    }


class SettingsReader:
    """Gives each layer's settings in a config."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._ranks = _Patterns(config, "rank_pattern", config.get("r", 8))
        self._alphas = _Patterns(config, "alpha_pattern", config.get("lora_alpha", 8))
        self._others = config.get("lora_dropout") or 0.0, bool(config.get("use_rslora"))

    def of(self, module: str, part: str = "") -> Settings:
        return Settings(self._ranks.of(module, part), self._alphas.of(module, part), *self._others)


class _Patterns:
    """PEFT's regular expressions for modules, of which the first that matches counts.

    A config can have one for each layer, so those that only spell out a name are looked up by it.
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
        """A part's own value is under its exact name, as we write it."""
        if part and (exact := _exactly(site_name(module, part))) in self._values:
            return self._values[exact]
        candidates = [
            candidate
            for lengths, by_name in self._index.items()
            for candidate in by_name.get(_ending(module, lengths), ())
        ]
        for _, pattern in sorted(candidates):
            if pattern == _exactly(module) or self._regex(pattern).fullmatch(module):
                return self._values[pattern]
        return self._usual


def _ending(name: str, lengths: tuple[int, ...]) -> str:
    """The name's last characters, with dots put in so that its parts have these lengths."""
    parts, start = [], len(name) - sum(lengths) - len(lengths) + 1
    for length in lengths:
        parts.append(name[start : start + length])
        start += length + 1
    return ".".join(parts)


def _exactly(name: str) -> str:
    return f"^{re.escape(name)}"


def _by_module(settings: Mapping[str, Settings], modules: Mapping[str, str]) -> dict[str, Settings]:
    """Under the module's name where its parts agree, since PEFT knows only that name."""
    kinds = Counter(module for module, _ in {(modules[name], settings[name]) for name in modules})
    return {
        modules[name] if kinds[modules.get(name, "")] == 1 and name in modules else name: each
        for name, each in settings.items()
    }


def _target_modules(adapted: set[str], every: Collection[str]) -> list[str] | str:
    """Short names, which inference servers expect, if they pick out just the adapted layers."""
    for endings in ({name.rpartition(".")[2] for name in adapted}, adapted):
        if _named(endings, every) == adapted:
            return sorted(endings)
    return "|".join(map(re.escape, sorted(adapted)))


def _target_parameters(adapted: set[str], every: Collection[str]) -> list[str]:
    endings = {".".join(name.split(".")[-2:]) for name in adapted}
    return sorted(endings if _named(endings, every) == adapted else adapted)


def _named(endings: set[str], names: Collection[str]) -> set[str]:
    return {name for name in names if not endings.isdisjoint(endings_of(name))}


def _is_causal_lm(model: nn.Module) -> bool:
    return type(unwrapped(model)).__name__.endswith("ForCausalLM")


def _plain(number: float) -> float:
    return int(number) if number == int(number) else float(number)
