"""`save_adapter` and `load_adapter`, in PEFT's format."""

import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from compat._backends.atomic import replace_files
from compat._backends.lora import peft_config, peft_experts
from compat._backends.lora.adapter import Adapter, Target, adapted_layers, require_adapters
from compat._backends.lora.patching import LoraReport, build_adapters, freeze_base, report_on
from compat._backends.lora.settings import Settings
from compat._backends.lora.targets import possible_targets, require_adaptable
from compat._errors import InvalidValue, MissingFile, Unsupported
from compat._modules import base_modules, is_sharded

_CONFIG = "adapter_config.json"
_TENSORS = "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(?:(?P<layer>.+)\.)?lora_(?P<factor>[AB])\.weight")
# In the tensor file's metadata, because PEFT warns of unknown keys in the config.
_VERSION_KEY, _VERSION = "te_compat_adapter_version", "1"

_Factors = dict[str, peft_experts.Pair]  # A and B, by target


def save_adapter(model: nn.Module, dir: str | os.PathLike[str]) -> None:
    """Write the model's adapters to a directory that PEFT loads. A failed save changes no file."""
    layers = require_adapters(model, "save_adapter")
    experts, tensors = peft_experts.stored_names(base_modules(model), layers), {}
    for name, (layer, adapter) in layers.items():
        if not _has_values(adapter):
            raise Unsupported(
                f"save_adapter: the adapter of {name!r} is sharded or has no values. "
                "Load the full state dict into a whole model, and save that."
            )
        pair = peft_experts.to_file(adapter.factors, layer) if name in experts else adapter.factors
        for factor, weight in zip("AB", pair, strict=True):
            parts = ("base_model.model", experts.get(name, name), f"lora_{factor}.weight")
            tensors[".".join(filter(None, parts))] = weight.detach().cpu().contiguous()
    _warn_of_unsaved_parameters(model)
    _warn_of_untrained_adapters(layers)
    config = peft_config.to_config(model, {name: a.settings for name, (_, a) in layers.items()})
    replace_files(
        Path(dir),
        {
            _TENSORS: save(tensors, {"format": "pt", _VERSION_KEY: _VERSION}),
            _CONFIG: (json.dumps(config, indent=2) + "\n").encode(),
        },
    )


def load_adapter(
    model: nn.Module, dir: str | os.PathLike[str], *, adapters: str = "auto"
) -> LoraReport:
    """Load a LoRA adapter that we or PEFT saved, patching the layers that have no adapter yet.

    `adapters` is as in `apply_lora`. Everything is checked first, so on an error nothing changes.
    """
    targets, existing = possible_targets(model), adapted_layers(model)
    config = _read_config(Path(dir, _CONFIG))
    stored, other_keys = _read_factors(Path(dir, _TENSORS))
    peft_config.require_supported(config)
    factors = peft_experts.from_file(stored, config, targets)
    settings = peft_config.from_config(config, factors)
    _check_layers(dir, factors, other_keys, targets, existing)
    unpatched = {name: targets[name] for name in factors if name not in existing}
    # Before any adapter is built, so that a wrong rank in the config allocates nothing.
    _check_ranks(dir, factors, settings, targets)
    try:
        require_adaptable(unpatched)
    except Unsupported as error:
        raise Unsupported(f"{error} Or load {dir} with PEFT.") from None
    new = build_adapters(unpatched, settings, adapters)
    loaded = new | {name: adapter for name, (_, adapter) in existing.items()}
    for name, adapter in loaded.items():
        saved, own = ([list(t.shape) for t in each] for each in (factors[name], adapter.factors))
        if saved != own:
            raise InvalidValue(
                f"{dir} has an A and a B of {saved} for {name!r}, and the model needs {own}. Load "
                "it into the base model that it was trained on, with no adapters of another rank."
            )
        if not _has_values(adapter):
            raise Unsupported(
                f"load_adapter: {name!r} is sharded or has no values. "
                "Load the adapter after the weights, and before sharding."
            )

    with torch.no_grad():
        for name, adapter in loaded.items():
            for factor, values in zip(adapter.factors, factors[name], strict=True):
                factor.copy_(values)
            adapter.settings = settings[name]
    for name, adapter in new.items():
        adapter.attach(targets[name].module)
    if new:
        freeze_base(model)
    return report_on(model, (name for name in targets if name in factors))


def _has_values(adapter: Adapter) -> bool:
    return not any(factor.is_meta or is_sharded(factor) for factor in adapter.factors)


def _warn_of_unsaved_parameters(model: nn.Module) -> None:
    trainable = [
        f"{prefix}.{name}"
        for prefix, module in base_modules(model).items()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
    ]
    if trainable:
        warnings.warn(
            f"save_adapter saves adapters only, but {len(trainable)} other parameters train, "
            f"such as {trainable[0]!r}. Save those yourself.",
            stacklevel=3,
        )


def _warn_of_untrained_adapters(layers: Mapping[str, tuple[nn.Module, Adapter]]) -> None:
    untrained = [name for name, (_, adapter) in layers.items() if not adapter.factors[1].any()]
    if 0 < len(untrained) < len(layers):
        warnings.warn(
            f"{len(untrained)} of {len(layers)} adapters never trained, such as {untrained[0]!r}. "
            "A model that reads a layer's weight instead of calling it bypasses the adapter.",
            stacklevel=3,
        )


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise MissingFile(
            f"{path} does not exist. Pass a local directory that holds {_CONFIG} and {_TENSORS}; "
            "pickled adapters (.bin) are not read."
        )


def _read_config(path: Path) -> dict[str, Any]:
    _require_file(path)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidValue(f"{path} is not JSON ({error}). Save the adapter again.") from error
    if not isinstance(config, dict):
        raise InvalidValue(f"{path} holds no JSON object. Save the adapter again.")
    return config


def _read_factors(path: Path) -> tuple[_Factors, list[str]]:
    """A and B by layer, and the keys of any other tensors."""
    _require_file(path)
    factors: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    other_keys = []
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, _VERSION)
            if version != _VERSION:
                raise Unsupported(f"{path} has format version {version}. Upgrade te-compat.")
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if found := _KEY.fullmatch(key):
                    factors[found["layer"] or ""][found["factor"]] = file.get_tensor(key)
                else:
                    other_keys.append(key)
    except SafetensorError as error:
        raise InvalidValue(f"{path} is damaged ({error}). Copy or save it again.") from error
    missing = torch.empty(0)  # which the check of the ranks then reports
    pairs = {name: (f.get("A", missing), f.get("B", missing)) for name, f in factors.items()}
    return pairs, other_keys


def _check_layers(
    dir: object,
    factors: _Factors,
    other_keys: list[str],
    modules: Mapping[str, object],
    existing: Mapping[str, object],
) -> None:
    if other_keys:
        raise Unsupported(
            f"{dir} holds tensors that are not a linear layer's A or B, such as "
            f"{other_keys[0]!r}. Load this adapter with PEFT."
        )
    if not factors:
        raise InvalidValue(f"{dir} holds no tensors. Save the adapter again.")
    if absent := [name for name in factors if name not in modules]:
        if per_expert := [name for name in absent if re.search(r"experts\.\d+\.", name)]:
            raise Unsupported(
                f"{dir} adapts single experts, such as {per_expert[0]!r}, as transformers 4 had "
                "them. Load it with PEFT, which converts them."
            )
        raise InvalidValue(
            f"{dir} adapts {len(absent)} layers that the model lacks, such as {absent[0]!r}. "
            "Load it into the base model that it was trained on."
        )
    if extra := [name for name in existing if name not in factors]:
        raise InvalidValue(
            f"The model has an adapter on {extra[0]!r}, and {dir} has none. Call remove_lora first."
        )


def _check_ranks(
    dir: object, factors: _Factors, settings: Mapping[str, Settings], targets: Mapping[str, Target]
) -> None:
    for name, (a, b) in factors.items():
        module, parameter = targets[name]
        if parameter:
            a, b = (each[0].T if module.is_transposed else each[0] for each in (a, b))
        r = settings[name].r
        if list(a.shape[:-1]) != [r] or list(b.shape[1:]) != [r]:
            raise InvalidValue(
                f"{dir}: its config gives {name!r} rank {r}, which needs A [{r}, inputs] and "
                f"B [outputs, {r}], but its tensors are {list(a.shape)} and {list(b.shape)}. "
                "Save the adapter again."
            )
        if parameter and settings[name].dropout:
            raise Unsupported(f"{dir} has dropout on experts, which PEFT refuses too. Remove it.")
