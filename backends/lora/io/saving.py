"""`save_adapter`: gather an adapter from all ranks, convert it to PEFT's layout, and write it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from compat._backends.lora.adapter import (
    Adapter,
    Settings,
    merges_weight,
    name_or_default,
    named_adapters,
    require_adapters,
)
from compat._backends.lora.frameworks import framework_in
from compat._backends.lora.io import peft_config, peft_experts, shards, storage
from compat._backends.lora.io.storage import Entry, Pair
from compat._backends.lora.io.unfused import Layouts, Unfused
from compat._backends.lora.save_warnings import warn_of_peft_adapters
from compat._backends.lora.sites import PLAIN_KEY, Site, module_name
from compat._checkpoint.io.opening import as_path
from compat._registry.peft_layouts import RIGHT_SINCE, converts_single_experts, misreads_experts
from compat._utils.distributed import on_first_rank, reshard
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.modules import base_modules


def save_adapter(
    model: nn.Module,
    dir: str | os.PathLike[str],
    *,
    name: str | None = None,
    unfused: Layouts | None = None,
) -> None:
    """Write an adapter, by default the active one, to a directory that PEFT loads.

    With `unfused`, it is written for a model that has those separate layers in place of our fused
    ones. If the adapter or the model is split over ranks, every rank must call. A failed save
    changes no file.
    """
    directory, name = as_path(dir), name_or_default(model, name, "save_adapter")
    stage = shards.Stage(model, framework := framework_in(model))
    sites, adapted = stage.sites, stage.renamed(named_adapters(model, name))
    if not any(stage.gather(bool(adapted))):
        require_adapters(model, "save_adapter", name)
    reshard(model)
    mapping = Unfused({} if unfused is None else unfused, stage)
    for path, (site, adapter) in adapted.items():
        require_storable("save_adapter", path, site, adapter)
    framework.gather_adapters(model)
    full = {
        path: shards.gather(site, adapter, stage.segments_of(path))
        for path, (site, adapter) in adapted.items()
    }

    pairs: dict[Entry, Pair] = {}
    settings: dict[str, Settings] = {}
    stacked = mapping.stacked()  # the weights that PEFT adapts through `target_parameters`
    weights = {theirs: sites[path] for theirs, path in stacked.items()}
    adapted_weights = {theirs for theirs, path in stacked.items() if path in adapted}
    keys = peft_experts.stored_names(weights, adapted_weights)
    for path, (site, adapter) in adapted.items():
        if stacked.get(theirs := mapping.renamed(path)) == path:
            pair = peft_experts.to_file(full[path], site)
            entries, names = {Entry(keys[theirs], PLAIN_KEY): pair}, [theirs]
        elif unfused is None:
            entries, names = {Entry(module_name(path, site), site.key): full[path]}, [path]
        else:
            layers = mapping.split(path, full[path])
            entries = {Entry(layer, PLAIN_KEY): pair for layer, pair in layers.items()}
            names = list(layers)
        if twice := [entry.layer for entry in entries if entry in pairs]:
            raise InvalidValue(
                f"`unfused` makes two layers into {twice[0]!r}. Give each its own name."
            )
        # PEFT adapts such a weight as a parameter. Beside single experts, a router is a Linear.
        if path and merges_weight(site.module) and not mapping.has_single_experts:
            names = [f"{layer}.{PLAIN_KEY}" for layer in names]
        pairs |= entries
        settings |= dict.fromkeys(names, adapter.settings)

    misreadings = _peft_misreadings(pairs, bool(keys), mapping.has_single_experts)
    losses = (*_lost_training(model, full), *framework.file_warnings(model, is_loading=False))
    for message in (*losses, *misreadings):
        warnings.warn(message, stacklevel=2)
    warn_of_peft_adapters(model, stacklevel=2)
    layout = sites if unfused is None else mapping.sites()
    groups = [group for pair in adapted.values() for group in shards.process_groups(*pair)]
    expert_weights = list(weights)
    if stage.groups:
        parts = {path: Site(None, site.part) for path, site in layout.items()}  # which pickle
        stages = stage.gather((pairs, settings, parts, dict.fromkeys(weights), {directory: None}))
        pairs, settings, layout, all_weights, directories = map(_union, zip(*stages, strict=True))
        expert_weights = list(all_weights)
        # Stages that name different directories each write the whole adapter.
        groups += stage.groups if len(directories) == 1 else []
    config = peft_config.to_config(model, settings, layout, expert_weights)
    on_first_rank(groups, lambda: storage.write(directory, config, pairs))


def _union(dicts: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    return {key: value for items in dicts for key, value in items.items()}


def require_storable(caller: str, path: str, site: Site, adapter: Adapter | None) -> None:
    devices = [tensor.device for tensor in adapter.parameters] if adapter else [site.device]
    if any(device.type == "meta" for device in devices):
        raise Unsupported(f"{caller}: {path!r} has no values. Take it off the meta device first.")


def _lost_training(model: nn.Module, pairs: Mapping[str, Pair]) -> Iterator[str]:
    trainable = [
        name
        for prefix, module in base_modules(model).items()
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.requires_grad
    ]
    if trainable:
        yield (
            f"save_adapter saves adapters only, but {len(trainable)} other parameters train, "
            f"such as {trainable[0]!r}. Save those yourself."
        )
    untrained = [path for path, pair in pairs.items() if not pair.lora_b.any()]
    if 0 < len(untrained) < len(pairs):
        yield (
            f"{len(untrained)} of {len(pairs)} adapters never trained, such as {untrained[0]!r}. "
            "A model that reads a layer's weight instead of calling it bypasses the adapter."
        )


def _peft_misreadings(
    entries: Iterable[Entry], has_stacked_experts: bool, has_single_experts: bool
) -> Iterator[str]:
    if fused := [entry.layer for entry in entries if entry.key != PLAIN_KEY]:
        yield (
            f"Stock PEFT would leave TE's fused modules, such as {fused[0]!r}, without this "
            "adapter. Load it with compat.load_adapter or under compat.register_peft_layers(), or "
            "save it with `unfused`."
        )
    if has_stacked_experts and misreads_experts():
        yield (
            "The installed PEFT can load the experts' adapters with inputs and outputs swapped. "
            f"Load this adapter with PEFT {RIGHT_SINCE} or later, or with compat.load_adapter."
        )
    if has_single_experts and converts_single_experts():
        yield (
            "This adapter has a layer for each expert, which PEFT can drop or mis-scale on the "
            "installed transformers 5. For that, give `unfused` one name for all experts, such "
            "as 'experts.down_proj'."
        )
