"""`load_adapter`: read an adapter, check that all of it fits, and only then change the model."""

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._backends.lora.adapter import Adapter, Settings, name_or_default, named_adapters
from compat._backends.lora.factors import lora_shapes
from compat._backends.lora.frameworks import PLAIN, framework_in
from compat._backends.lora.io import peft_config, peft_experts, shards, storage
from compat._backends.lora.io.saving import require_storable
from compat._backends.lora.io.storage import Entry, Pair
from compat._backends.lora.io.unfused import Layouts, Unfused
from compat._backends.lora.patching import LoraReport, build_adapters, install, make_report
from compat._backends.lora.sites import MLP_PARTS, PLAIN_KEY, Site, possible_sites, site_name
from compat._backends.lora.subclasses import needs_merged_weight
from compat._backends.lora.switching import freeze_base
from compat._backends.lora.targets import (
    require_adaptable,
    require_no_dropout_on_experts,
)
from compat._backends.lora.tensor_parallel import full_shape
from compat._utils.distributed import is_sharded, reshard
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.modules import offloaded_values

# What stock PEFT does with an adapter on these modules, where ours updates the weight.
STOCK_MEANINGS = {
    "te.LayerNormLinear": "fed it the input from before the norm",
    "te.LayerNormMLP": "ran it around the whole MLP",
}


class _Stored(NamedTuple):
    pair: Pair
    settings: Settings


def load_adapter(
    model: nn.Module,
    dir: str | os.PathLike[str],
    *,
    name: str | None = None,
    unfused: Layouts | None = None,
    dtype: torch.dtype | None = None,
    adapters: str = "auto",
) -> LoraReport:
    """Load a LoRA adapter that we or PEFT saved, patching the layers that do not have it yet.

    `dir` may be a hub id. It goes into the adapter `name`, by default the active one, and makes
    that active. `unfused` is as in `save_adapter`, and the rest as in `apply_lora`. On an error
    nothing changes.
    """
    name = name_or_default(model, name, "load_adapter")
    reshard(model)
    config = storage.read_config(directory := storage.locate(dir))
    peft_config.require_supported(config)
    entries, is_of_first_release = storage.read_pairs(directory, config)
    # That release knew no framework, and wrote each rank's own names.
    framework = framework_in(model)
    stage = shards.Stage(model, PLAIN if is_of_first_release else framework)
    sites, existing = stage.sites, stage.renamed(named_adapters(model, name))
    stored = _in_our_layout(directory, entries, config, stage, unfused)
    for layer, weight_name, values in storage.read_base_weights(directory):
        _require_same_base(dir, layer, sites.get(layer, Site(None)).module, weight_name, values)
    if extra := [path for path in existing if path not in stored]:
        raise InvalidValue(
            f"The model has an adapter on {extra[0]!r}, and {dir} has none. Call remove_lora "
            "first, or load it under another name."
        )
    unpatched = {path: sites[path] for path in stored if path not in existing}
    try:
        require_adaptable(model, unpatched, name)
    except Unsupported as error:
        raise Unsupported(f"{error} Or load {dir} with PEFT.") from None
    # Before any adapter is built, so that a wrong rank in the config allocates nothing.
    loaded = {path: adapter for path, (_, adapter) in existing.items()}
    for path in stored:
        _require_fit(dir, path, sites[path], stored[path])
        require_storable("load_adapter", path, sites[path], loaded.get(path))
    for path, adapter in loaded.items():
        _require_writable(path, adapter, stored[path].settings.r, dtype, adapters)
    settings = {path: stored[path].settings for path in stored}
    new = build_adapters(model, unpatched, settings, dtype, name, adapters)
    for path, adapter in (loaded | new).items():
        _require_in_range(dir, path, stored[path].pair, adapter.lora_a.dtype)
    if storage.digest_of(config) is None:
        _warn_of_updates_to_outputs(dir, {path: sites[path] for path in stored})
    for message in framework.file_warnings(model, is_loading=True):
        warnings.warn(message, stacklevel=2)
    if not stored:
        warnings.warn(
            f"{dir} adapts no layer of this pipeline stage. A checkpoint that stacks the layers "
            "cannot hold such an adapter: in Megatron, set hetereogenous_dist_checkpoint=True.",
            stacklevel=2,
        )
    framework.gather_adapters(model)

    for path, adapter in (loaded | new).items():
        shards.scatter(sites[path], adapter, stage.segments_of(path), stored[path].pair)
        adapter.settings = settings[path]
    install(model, sites, name, new)
    if not stored:  # all of it is on other stages
        freeze_base(model)
    own_names = (path for path in possible_sites(model) if stage.global_name(path) in stored)
    return make_report(model, name, own_names)


def _in_our_layout(
    directory: Path,
    entries: Mapping[Entry, Pair],
    config: Mapping[str, Any],
    stage: shards.Stage,
    unfused: Layouts | None,
) -> dict[str, _Stored]:
    """This stage's part of the file's adapter, by the name of each site."""
    sites = stage.sites
    plain = {layer: pair for (layer, key), pair in entries.items() if key == PLAIN_KEY}
    if unfused is None:
        unfused = peft_experts.layouts_of_single_experts(plain, sites)
    mapping = Unfused({} if unfused is None else unfused, stage)
    fused = {entry: pair for entry, pair in entries.items() if entry.key != PLAIN_KEY}
    stacked = mapping.stacked()
    weights = {theirs: sites[path] for theirs, path in stacked.items()}
    are_elsewhere = any(stage.gather(bool(weights))) and not weights
    pairs = plain if are_elsewhere else peft_experts.from_file(plain, config, weights)
    reader = peft_config.SettingsReader(config)
    settings = {
        layer: reader.of(name) for layer, name in peft_experts.pattern_names(pairs, config).items()
    }
    if unfused is None:
        layers = (*pairs, *(entry.layer for entry in fused))
        _require_known(directory, stage, [layer for layer in layers if layer not in sites])
        pairs = {layer: pair for layer, pair in pairs.items() if layer in sites}
        fused = {entry: pair for entry, pair in fused.items() if entry.layer in sites}
        for layer in pairs:
            if (kind := sites[layer].kind) in STOCK_MEANINGS and not sites[layer].part:
                raise stock_adapter_error(str(directory), layer, kind)
        stored = {layer: _Stored(pairs[layer], settings[layer]) for layer in pairs}
        return stored | _on_fused_modules(directory, fused, reader, sites)
    if fused:
        raise InvalidValue(f"{directory} was saved for TE's fused modules. Leave `unfused` out.")

    stored = {stacked[key]: _Stored(pairs[key], settings[key]) for key in stacked if key in pairs}
    used = set(stacked)
    for path in filter(mapping.is_mapped, sites):
        if names := [layer for layer in mapping.layers(path) if layer in pairs]:
            stored[path] = _Stored(*mapping.fuse(path, pairs, settings))
            used.update(names)
    _require_known(directory, stage, [layer for layer in pairs if layer not in used])
    if dropping := [p for p in stored if sites[p].kind == "experts" and stored[p].settings.dropout]:
        warnings.warn(
            f"{directory} was trained with dropout on single experts, which stacked experts do not "
            "take. The outputs are the same, and further training has none there.",
            stacklevel=3,
        )
    for path in dropping:
        stored[path] = _Stored(stored[path].pair, replace(stored[path].settings, dropout=0.0))
    return stored


def _on_fused_modules(
    directory: Path,
    pairs: Mapping[Entry, Pair],
    reader: peft_config.SettingsReader,
    sites: Mapping[str, Site],
) -> dict[str, _Stored]:
    stored = {}
    for (layer, key), pair in pairs.items():
        path = site_name(layer, key if key in MLP_PARTS else "")
        if path not in sites or sites[path].key != key:
            raise InvalidValue(
                f"{directory} was saved for a fused TE module at {layer!r}, where this model has a "
                f"{type(sites[layer].module).__name__}. Save it again with `unfused`."
            )
        stored[path] = _Stored(pair, reader.of(layer, sites[path].part))
    return stored


def _require_known(directory: Path, stage: shards.Stage, unused: Collection[str]) -> None:
    nowhere = set.intersection(*stage.gather(set(unused)))
    if absent := [layer for layer in unused if layer in nowhere]:
        raise InvalidValue(
            f"{directory} adapts {len(absent)} layers that the model lacks, such as "
            f"{next(iter(absent))!r}. Load it into the base model that it was trained on, or say "
            "in `unfused` where this one has them."
        )


def _require_same_base(dir: object, path: str, layer: Any, name: str, saved: Tensor) -> None:
    """A head that was resized, or is another model's, would give other outputs without a word."""
    own: Any = getattr(layer, name, None)
    if own is not None and own.shape == saved.shape:
        own = own.full_tensor() if is_sharded(own) else offloaded_values(layer, name)
        rounding = max(torch.finfo(own.dtype).eps, torch.finfo(saved.dtype).eps)
        if own.is_meta or torch.allclose(own.cpu().float(), saved.float(), rounding, 1e-7):
            return
    raise Unsupported(
        f"{dir} also holds the {name} of {path!r}, which differs from the model's. Load it with "
        "PEFT, which replaces that, or into the base model that it was trained on."
    )


def stock_adapter_error(source: str, path: str, kind: str) -> Unsupported:
    return Unsupported(
        f"{source} has stock PEFT's keys for {path!r}, a {kind}, and PEFT {STOCK_MEANINGS[kind]}. "
        "That is no update of the weight, so it would give other outputs here. Run it on stock "
        "PEFT, or train it again. For an adapter of the unfused model, pass `unfused` to "
        "load_adapter."
    )


def _require_fit(dir: object, path: str, site: Site, stored: _Stored) -> None:
    require_no_dropout_on_experts(path, site, stored.settings)
    found, r = [list(matrix.shape) for matrix in stored.pair], stored.settings.r
    if found != (needed := lora_shapes(site, full_shape(site), r)):
        raise InvalidValue(
            f"{dir} has an A and a B of {found} for {path!r}, and at rank {r}, which its "
            f"config gives, the model needs {needed}. Load it into the base model that it was "
            "trained on, or save it again."
        )


def _require_in_range(dir: object, path: str, pair: Pair, dtype: torch.dtype) -> None:
    narrowed = (values for values in pair if values.dtype != dtype)
    if any((values.to(dtype).isinf() != values.double().isinf()).any() for values in narrowed):
        raise InvalidValue(
            f"{dir} has values for {path!r} that overflow {dtype}. Use dtype=torch.float32."
        )


def _warn_of_updates_to_outputs(dir: object, sites: Mapping[str, Site]) -> None:
    if paths := [path for path, site in sites.items() if needs_merged_weight(site.module)]:
        warnings.warn(
            f"{dir} adapts {paths[0]!r}, which does more than its GEMM. The update was added to "
            "that layer's output in training, and now goes into its weight, as a merge would put "
            "it. Evaluate the adapter again.",
            stacklevel=3,
        )


def _require_writable(
    path: str, adapter: Adapter, r: int, dtype: torch.dtype | None, adapters: str
) -> None:
    """Raise unless the file's values can be copied into an adapter that the model has."""
    if adapter.settings.r != r:
        why = f"has another rank than the file's {r}"
    elif dtype not in (None, adapter.lora_a.dtype):
        why = f"is {adapter.lora_a.dtype}, not {dtype}"
    elif (adapter.arithmetic, adapters) in (("torch", "te"), ("te", "torch")):
        why = f"runs on {adapter.arithmetic}, not {adapters}"
    elif adapter.lora_a.is_inference() and not torch.is_inference_mode_enabled():
        why = "was made under torch.inference_mode()"
    else:
        return
    raise InvalidValue(
        f"The model's adapter of {path!r} {why}. Call remove_lora first, or use another name."
    )
