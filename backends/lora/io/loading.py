"""`load_adapter`."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compat._backends.lora.adapter import Adapter, Settings, adapted_sites, meant_name
from compat._backends.lora.factors import factor_shapes
from compat._backends.lora.io import peft_config, peft_experts, shards, storage
from compat._backends.lora.io.peft_config import require_supported
from compat._backends.lora.io.saving import require_storable
from compat._backends.lora.io.shards import rows_of
from compat._backends.lora.io.storage import Entry, Pair
from compat._backends.lora.io.unfused import Layouts, Unfused
from compat._backends.lora.obstacles import require_adaptable, require_no_dropout_on_experts
from compat._backends.lora.patching import LoraReport, build_adapters, install, report_on
from compat._backends.lora.sites import MLP_PARTS, PLAIN_KEY, Site, possible_sites, site_name
from compat._backends.lora.subclasses import needs_merged_weight
from compat._backends.lora.tensor_parallel import whole_shape
from compat._checkpoint.io.opening import as_path
from compat._utils.distributed import reshard
from compat._utils.errors import InvalidValue, Unsupported

_Stored = dict[str, tuple[Pair, Settings]]  # by the name of a site

# What stock PEFT's adapter is on each, where ours is an update of the weight.
STOCK_MEANINGS = {
    "te.LayerNormLinear": "fed it the input from before the norm",
    "te.LayerNormMLP": "ran it around the whole MLP",
}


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

    It goes into the adapter `name`, by default the active one, and makes that active. `unfused` is
    as in `save_adapter`, and the rest as in `apply_lora`. On an error nothing changes.
    """
    name = meant_name(model, name, "load_adapter")
    reshard(model)
    sites, existing = possible_sites(model), adapted_sites(model, name)
    config = storage.read_config(as_path(dir))
    stored = _read(as_path(dir), config, sites, unfused)
    if extra := [path for path in existing if path not in stored]:
        raise InvalidValue(
            f"The model has an adapter on {extra[0]!r}, and {dir} has none. Call remove_lora "
            "first, or load it under another name."
        )
    unpatched = {path: sites[path] for path in stored if path not in existing}
    try:
        require_adaptable(unpatched, name)
    except Unsupported as error:
        raise Unsupported(f"{error} Or load {dir} with PEFT.") from None
    # Before any adapter is built, so that a wrong rank in the config allocates nothing.
    loaded = {path: adapter for path, (_, adapter) in existing.items()}
    for path, (pair, own) in stored.items():
        _require_fit(dir, path, sites[path], pair, own)
        require_storable("load_adapter", path, sites[path], loaded.get(path))
    for path, adapter in loaded.items():
        _require_writable(path, adapter, stored[path][1].r, dtype, adapters)
    settings = {path: own for path, (_, own) in stored.items()}
    new = build_adapters(unpatched, settings, dtype, name, adapters)
    for path, adapter in (loaded | new).items():
        _require_in_range(dir, path, stored[path][0], adapter.factors[0].dtype)
    if not storage.has_digest(config):
        _warn_of_updates_to_outputs(dir, {path: sites[path] for path in stored})

    for path, adapter in (loaded | new).items():
        shards.scatter(adapter, rows_of(path, sites), stored[path][0])
        adapter.settings = settings[path]
    install(model, sites, name, new)
    return report_on(model, name, (path for path in sites if path in stored))


def _read(
    directory: Path, config: Mapping[str, Any], sites: Mapping[str, Site], unfused: Layouts | None
) -> _Stored:
    require_supported(config)
    entries = storage.read_pairs(directory, config)
    other = Unfused({} if unfused is None else unfused, sites)
    plain = {layer: pair for (layer, key), pair in entries.items() if key == PLAIN_KEY}
    fused = {entry: pair for entry, pair in entries.items() if entry.key != PLAIN_KEY}
    stacked = other.stacked()
    pairs = peft_experts.from_file(plain, config, {new: sites[old] for new, old in stacked.items()})
    reader = peft_config.SettingsReader(config)
    settings = {layer: reader.of(layer) for layer in pairs}
    if unfused is None:
        _require_known(directory, [layer for layer in pairs if layer not in sites])
        for layer in pairs:
            _require_weight_update(directory, layer, sites[layer])
        own = {layer: (pairs[layer], settings[layer]) for layer in pairs}
        return own | _on_fused_modules(directory, fused, reader, sites)
    if fused:
        raise InvalidValue(f"{directory} was saved for TE's fused modules. Leave `unfused` out.")

    stored = {old: (pairs[new], settings[new]) for new, old in stacked.items() if new in pairs}
    used = set(stacked)
    for path in filter(other.is_stated, sites):
        if names := [each for piece in other.pieces(path) for each in piece.names if each in pairs]:
            stored[path] = other.joined(path, pairs, settings)
            used.update(names)
    _require_known(directory, [layer for layer in pairs if layer not in used])
    return stored


def _on_fused_modules(
    directory: Path,
    pairs: Mapping[Entry, Pair],
    reader: peft_config.SettingsReader,
    sites: Mapping[str, Site],
) -> _Stored:
    _require_known(directory, [layer for layer, _ in pairs if layer not in sites])
    stored = {}
    for (layer, key), pair in pairs.items():
        path = site_name(layer, key if key in MLP_PARTS else "")
        if path not in sites or sites[path].key != key:
            raise InvalidValue(
                f"{directory} was saved for a fused TE module at {layer!r}, where this model has a "
                f"{type(sites[layer].module).__name__}. Save it again with `unfused`."
            )
        stored[path] = pair, reader.of(layer, sites[path].part)
    return stored


def _require_known(directory: Path, absent: Collection[str]) -> None:
    for layer in absent:
        if re.search(r"experts\.\d+\.", layer):
            raise Unsupported(
                f"{directory} adapts single experts, such as {layer!r}, as transformers 4 had "
                "them. Load it with PEFT, which converts them, or into a GroupedLinear with "
                "`unfused`."
            )
    if absent:
        raise InvalidValue(
            f"{directory} adapts {len(absent)} layers that the model lacks, such as "
            f"{next(iter(absent))!r}. Load it into the base model that it was trained on, or say "
            "in `unfused` where this one has them."
        )


def _require_weight_update(directory: Path, path: str, site: Site) -> None:
    if site.kind in STOCK_MEANINGS and not site.part:
        raise stock_adapter_error(str(directory), path, site.kind)


def stock_adapter_error(source: str, path: str, kind: str) -> Unsupported:
    return Unsupported(
        f"{source} has stock PEFT's keys for {path!r}, a {kind}, and PEFT {STOCK_MEANINGS[kind]}. "
        "That is no update of the weight, so it would give other outputs here. Run it on stock "
        "PEFT, or train it again. For an adapter of the unfused model, pass `unfused` to "
        "load_adapter."
    )


def _require_fit(dir: object, path: str, site: Site, pair: Pair, settings: Settings) -> None:
    require_no_dropout_on_experts(path, site, settings)
    found = [list(each.shape) for each in pair]
    if found != (needed := factor_shapes(site, whole_shape(site), settings.r)):
        raise InvalidValue(
            f"{dir} has an A and a B of {found} for {path!r}, and at rank {settings.r}, which its "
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
    a = adapter.factors[0]
    if adapter.settings.r != r:
        why = f"has another rank than the file's {r}"
    elif dtype not in (None, a.dtype):
        why = f"is {a.dtype}, not {dtype}"
    elif (adapter.arithmetic, adapters) in (("torch", "te"), ("te", "torch")):
        why = f"runs on {adapter.arithmetic}, not {adapters}"
    elif a.is_inference() and not torch.is_inference_mode_enabled():
        why = "was made under torch.inference_mode()"
    else:
        return
    raise InvalidValue(
        f"The model's adapter of {path!r} {why}. Call remove_lora first, or use another name."
    )
