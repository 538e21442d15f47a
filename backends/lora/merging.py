"""`merge_lora` and `unmerge_lora`: updates are added in FP32 and rounded once."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._backends.lora.adapter import (
    Adapter,
    adapted_layers,
    adapted_sites,
    adapter_names,
    attach,
    detach,
    require_adapters,
)
from compat._backends.lora.sites import Site
from compat._backends.lora.switching import activate, release, unfreeze_base
from compat._backends.lora.update import Update
from compat._backends.quantized.weight import QuantizedWeight
from compat._te.tensors import dequantize
from compat._te.weights import KeptWeight, values_of, write_weight
from compat._utils.distributed import is_sharded, reshard
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.modules import FROZEN_BY_QUANTIZING, base_modules


def successor(weight: QuantizedWeight, requantize: bool) -> Tensor:
    """Empty, to be filled an expert at a time."""
    if requantize:
        return torch.empty_like(weight)
    return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)


def replace_weight(layer: Any, name: str, weight: Tensor) -> None:
    layer._parameters[name] = nn.Parameter(weight, requires_grad=False)


class KeptPacked:
    """A weight's codes and scales, on the CPU. As `KeptWeight` is for TE's."""

    def __init__(self, layer: Any, name: str) -> None:
        self._name, self._weight = name, getattr(layer, name).to("cpu")

    def release(self, layer: Any) -> None:
        """The layer alone held the one on the GPU."""

    def restore(self, layer: Any) -> None:
        now = getattr(layer, self._name)
        weight = self._weight.to(now.device, now.dtype, copy=True)
        is_undone = FROZEN_BY_QUANTIZING not in vars(layer)  # and nothing would run it any more
        replace_weight(layer, self._name, dequantize(weight) if is_undone else weight)


KEEP_UNMERGED = "Keep the adapter unmerged"
Kept = KeptWeight | KeptPacked


class Rounding(NamedTuple):
    """Sums of squares."""

    error: float
    update: float

    @property
    def lost(self) -> float:
        return math.sqrt(self.error / self.update) if self.update else 0.0


def total(roundings: Sequence[Rounding]) -> Rounding:
    return Rounding(sum(each.error for each in roundings), sum(each.update for each in roundings))


@torch.no_grad()
def require_foldable(path: str, site: Site, updates: Sequence[Update]) -> None:
    if why := _obstacle(site, updates):
        raise Unsupported(f"An adapter cannot be merged into {path!r}: {why}.")
    for name, expert, delta in _deltas(site, updates):
        weight = getattr(site.module, name)
        if not (_values(weight, expert, delta.dtype) + delta).to(weight.dtype).isfinite().all():
            raise InvalidValue(
                f"The merged weight of {path!r} would hold NaN or infinity. "
                "Load an adapter from before the training diverged."
            )


@torch.no_grad()
def keep_weights(site: Site) -> list[Kept]:
    keep = KeptPacked if isinstance(site.weights[0], QuantizedWeight) else KeptWeight
    return [keep(site.module, name) for name in site.weight_names]


@torch.no_grad()
def fold(site: Site, updates: Sequence[Update], requantize: bool) -> Rounding:
    roundings, first = [], site.weights[0]
    merged = successor(first, requantize) if isinstance(first, QuantizedWeight) else first
    for name, expert, delta in _deltas(site, updates):
        weight = getattr(site.module, name)
        exact = _values(weight, expert, delta.dtype).add_(delta)
        if expert is None:
            write_weight(site.module, name, exact.to(weight.dtype), requantize)
            merged = getattr(site.module, name)
        else:
            merged[expert : expert + 1].copy_(exact[None])
        error = _values(merged, expert, delta.dtype).sub_(exact)
        roundings.append(Rounding(*(float(each.norm()) ** 2 for each in (error, delta))))
    if isinstance(first, QuantizedWeight):
        replace_weight(site.module, site.part, merged)
    return total(roundings)


@torch.no_grad()
def checksum(site: Site) -> tuple[torch.dtype, int]:
    """The dtype of the site's weights, and a sum of their bits that is the same on any device."""
    matrices = (
        _values(weight, expert, torch.float32)
        for weight in site.weights
        for expert in (range(len(weight)) if site.kind == "experts" else [None])
    )
    return site.weights[0].dtype, sum(int(values.view(torch.int32).sum()) for values in matrices)


def _values(weight: Tensor, expert: int | None, dtype: torch.dtype) -> Tensor:
    if expert is not None and isinstance(weight, QuantizedWeight):
        return weight._expert_values(expert, dtype)
    return values_of(weight if expert is None else weight[expert], dtype)


def _deltas(site: Site, updates: Sequence[Update]) -> Iterator[tuple[str, int | None, Tensor]]:
    """One matrix at a time: its parameter, its place in one that holds all experts, its update."""
    first_row, kind = 0, site.kind
    for position, (name, weight) in enumerate(zip(site.weight_names, site.weights, strict=True)):
        if kind == "experts":
            for expert in range(len(weight)):
                yield name, expert, _delta(site, updates, weight, expert, expert)
        elif kind == "te.GroupedLinear":
            yield name, None, _delta(site, updates, weight, position, position)
        else:
            rows = slice(first_row, first_row := first_row + weight.shape[0])
            yield name, None, _delta(site, updates, weight, slice(None), rows)


def _delta(
    site: Site, updates: Sequence[Update], weight: Tensor, of_a: int | slice, of_b: int | slice
) -> Tensor:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    delta = torch.zeros(weight.shape[-2:], dtype=dtype, device=weight.device)
    for update in updates:
        a, b = update.a[of_a].to(dtype), update.b[of_b].to(dtype)
        # In place, which autocast leaves alone.
        delta.addmm_(*((a, b) if site.is_transposed else (b, a)), alpha=update.scale)
    return delta


def _obstacle(site: Site, updates: Sequence[Update]) -> str | None:
    if site.kind == "te.GroupedLinear" and site.weight_names == ["weight"]:
        return f"it has single_grouped_weight. {KEEP_UNMERGED}, or merge in a model built without"
    for name, weight in zip(site.weight_names, site.weights, strict=True):
        if not isinstance(weight, nn.Parameter):
            return f"its {name} is computed from other parameters. {KEEP_UNMERGED}"
        if is_sharded(weight) or is_sharded(updates[0].a) or weight.is_meta:
            return f"its weight is sharded or empty. {KEEP_UNMERGED}, or merge in a whole model"
        if weight.is_inference() and not torch.is_inference_mode_enabled():
            return "its weight was made under torch.inference_mode(). Merge under it too"
    return None


_ORIGINAL = "_compat_unmerged"
_MOSTLY_LOST = 0.5
_Updates = dict[str, tuple[Site, list[Update]]]  # by the name of their site


@dataclass(frozen=True)
class MergeReport:
    """What rounding lost: the norm of each weight's error, over that of its update."""

    lost: float
    layers: Mapping[str, float]

    def __str__(self) -> str:
        worst = max(self.layers, key=self.layers.__getitem__)
        return (
            f"Merged into {len(self.layers)} weights. Rounding lost {self.lost:.1%} of the update, "
            f"and at most {self.layers[worst]:.1%}, in {worst!r}."
        )


@dataclass
class _Original:
    """A layer before a reversible merge."""

    weights: list[Kept]
    adapters: dict[str, dict[str, Adapter]] = field(default_factory=dict)
    checksums: dict[str, tuple[torch.dtype, int]] | None = None  # of the merged weights, by part

    def has_changed(self, layer: nn.Module) -> bool:
        """Whether the merged weights have other values now, other than by a cast."""
        for part, (dtype, then) in (self.checksums or {}).items():
            dtype_now, now = checksum(Site(layer, part))
            if dtype_now == dtype and now != then:
                return True
        return False


def merge_lora(
    model: nn.Module, *, reversible: bool = False, requantize: bool = False
) -> MergeReport:
    """Add the active adapters' updates to their weights, rounding once, and take them away.

    A quantised weight becomes a plain one, unless `requantize` is set. With `reversible`, the old
    bytes wait on the CPU for `unmerge_lora`. Every layer is checked first.
    """
    planned = _planned(model)
    originals = {
        layer: _Original([kept for site, _ in sites.values() for kept in keep_weights(site)])
        for layer, sites in planned.items()
        if reversible
    }
    roundings = {}
    try:
        # Layer by layer, so that after an interruption each is either merged or adapted.
        for layer, adapters in adapted_layers(model).values():
            for path, (site, updates) in planned.get(layer, {}).items():
                roundings[path] = fold(site, updates, requantize)
            original = originals.get(layer, _Original([]))
            original.adapters = {name: detach(layer, name) for name in adapters.active}
            for weight in original.weights:
                weight.release(layer)
            if layer in originals:
                sites = (site for site, _ in planned[layer].values())
                original.checksums = {site.part: checksum(site) for site in sites}
    except BaseException:
        if reversible:
            _restore(model, originals)
        raise
    for layer, original in originals.items():
        vars(layer)[_ORIGINAL] = original
    if not reversible and not adapted_layers(model):
        unfreeze_base(model)
    release(model)
    lost = {path: rounding.lost for path, rounding in roundings.items()}
    report = MergeReport(total(list(roundings.values())).lost, lost)
    if report.lost > _MOSTLY_LOST:
        again = "Call unmerge_lora" if reversible else "Load the model and the adapter again"
        warnings.warn(
            f"merge_lora: rounding to the weights' format lost {report.lost:.0%} of the update. "
            f"{again}, and keep the adapter unmerged or merge it into FP32 weights.",
            stacklevel=2,
        )
    return report


def unmerge_lora(model: nn.Module) -> None:
    """Undo `merge_lora(model, reversible=True)`: the same bytes, and the same adapters, active."""
    if not (originals := _originals(model)):
        raise InvalidValue(
            "unmerge_lora: the model holds no original weights, and subtracting an update is not "
            "exact. Merge with reversible=True, or load the base model again."
        )
    reshard(model)
    names = {name for original in originals.values() for name in original.adapters}
    if taken := sorted(names.intersection(adapter_names(model))):
        raise InvalidValue(
            f"unmerge_lora: the merged adapter's name {taken[0]!r} has been used again. "
            f"Call remove_lora(model, name={taken[0]!r}) first."
        )
    if any(is_sharded(each) for layer in originals for each in layer.parameters()):
        raise Unsupported("unmerge_lora: the model has been sharded since. Unmerge before that.")
    if any(original.has_changed(layer) for layer, original in originals.items()):
        warnings.warn(
            "unmerge_lora: weights have been loaded or trained since the merge, and go back to "
            "their values from before it. Unmerge first, and load them then.",
            stacklevel=2,
        )
    _restore(model, originals)
    forget_originals(model)


def has_originals(model: nn.Module) -> bool:
    return bool(_originals(model))


def forget_originals(model: nn.Module) -> None:
    for layer in _originals(model):
        del vars(layer)[_ORIGINAL]


def _restore(model: nn.Module, originals: Mapping[nn.Module, _Original]) -> None:
    names = set(adapter_names(model, only_active=True))
    for layer, original in originals.items():
        with torch.no_grad():
            for weight in original.weights:
                weight.restore(layer)
        for name, parts in original.adapters.items():
            names.add(name)
            for part, adapter in parts.items():
                site = Site(layer, part)
                for holder in adapter.holders:  # the model may have moved without them
                    holder.to(site.weights[0].device)
                attach(site, name, adapter)
    activate(model, names)


def _originals(model: nn.Module) -> dict[nn.Module, _Original]:
    layers = base_modules(model).values()
    return {layer: vars(layer)[_ORIGINAL] for layer in layers if _ORIGINAL in vars(layer)}


def _planned(model: nn.Module) -> dict[nn.Module, _Updates]:
    """Each layer's active updates, once it is sure that all can be merged."""
    if has_originals(model):
        raise InvalidValue(
            "merge_lora: an earlier merge is still reversible. Call unmerge_lora, or remove_lora "
            "to make it final."
        )
    require_adapters(model, "merge_lora")
    names = adapter_names(model, only_active=True)
    if not names or not all(adapters.is_on for _, adapters in adapted_layers(model).values()):
        raise InvalidValue(
            "merge_lora: no adapter is active. Call set_adapter, and leave disable_adapters."
        )
    reshard(model)
    sites: _Updates = {}
    for name in names:
        for path, (site, adapter) in adapted_sites(model, name).items():
            sites.setdefault(path, (site, []))[1].append(adapter.update(site.module))
    _require_untied(model, {path: site for path, (site, _) in sites.items()})
    planned: dict[nn.Module, _Updates] = defaultdict(dict)
    for path, (site, updates) in sites.items():
        require_foldable(path, site, updates)
        planned[site.module][path] = site, updates
    return planned


def _require_untied(model: nn.Module, sites: Mapping[str, Site]) -> None:
    owners = defaultdict(list)
    for path, module in base_modules(model).items():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append((path, module))
    for path, site in sites.items():
        for weight in site.weights:
            if others := [name for name, owner in owners[id(weight)] if owner is not site.module]:
                raise Unsupported(
                    f"An adapter cannot be merged into {path!r}: its weight is tied to "
                    f"{others[0]!r}, which would change too. {KEEP_UNMERGED}, or give the layer a "
                    "copy of the weight first."
                )
