"""`merge_lora` and `unmerge_lora`. Updates are added to a weight in FP32, and rounded once."""

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._backends.lora.adapter import (
    Adapter,
    adapted_layers,
    adapter_names,
    attach,
    detach,
    named_adapters,
    require_adapters,
)
from compat._backends.lora.frameworks import framework_in
from compat._backends.lora.sites import Site
from compat._backends.lora.switching import activate, remove_unused_hooks, unfreeze_base
from compat._backends.lora.update import Update
from compat._backends.quantized.weight import QuantizedWeight
from compat._checkpoint.source_weights import KeptScales, source_weight
from compat._quant.stacks import Stack
from compat._te.tensors import dequantize
from compat._te.weights import KeptWeight, values_of, write_weight
from compat._utils.distributed import is_sharded, reshard
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.modules import FROZEN_BY_QUANTIZING, ORIGINAL_WEIGHTS, base_modules

_KEEP_UNMERGED = "Keep the adapter unmerged"
_WARN_IF_LOST = 0.5
_SiteUpdates = dict[str, tuple[Site, list[Update]]]  # by the site's name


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


def merge_lora(
    model: nn.Module, *, reversible: bool = False, requantize: bool = False
) -> MergeReport:
    """Add the active adapters' updates to their weights, rounding once, and remove the adapters.

    A quantized weight becomes a plain one, unless `requantize` is set. That also rounds the dense
    weights that a published checkpoint quantizes. With `reversible`, the old bytes are kept on the
    CPU for `unmerge_lora`. Every layer is checked first.
    """
    plan = _plan_merge(model)
    originals = {
        layer: _Original([backup for site, _ in sites.values() for backup in back_up(site)])
        for layer, sites in plan.items()
        if reversible
    }
    norms = {}
    try:
        # Layer by layer, so that after an interruption each is either merged or adapted.
        for layer, adapters in adapted_layers(model).items():
            for path, (site, updates) in plan.get(layer, {}).items():
                norms[path] = merge_site(site, updates, requantize)
            detached = {name: detach(layer, name) for name in adapters.active}
            if original := originals.get(layer):
                original.adapters = detached
                for backup in original.weights:
                    backup.release(layer)
                sites = (site for site, _ in plan[layer].values())
                original.checksums = {site.part: _checksum(site) for site in sites}
    except BaseException:
        if reversible:
            _restore(model, originals)
        raise
    for layer, original in originals.items():
        vars(layer)[ORIGINAL_WEIGHTS] = original
    if not reversible and not adapted_layers(model):
        unfreeze_base(model)
    remove_unused_hooks(model)
    lost = _share_lost([matrix for matrices in norms.values() for matrix in matrices])
    if lost > _WARN_IF_LOST:
        again = "Call unmerge_lora" if reversible else "Load the model and the adapter again"
        warnings.warn(
            f"merge_lora: rounding to the weights' format lost {lost:.0%} of the update. "
            f"{again}, and keep the adapter unmerged or merge it into FP32 weights.",
            stacklevel=2,
        )
    return MergeReport(lost, {path: _share_lost(matrices) for path, matrices in norms.items()})


def unmerge_lora(model: nn.Module) -> None:
    """Undo `merge_lora(model, reversible=True)`: the same bytes, and the same adapters, active."""
    if not (originals := originals_of(model)):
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
    if any(is_sharded(parameter) for layer in originals for parameter in layer.parameters()):
        raise Unsupported("unmerge_lora: the model has been sharded since. Unmerge before that.")
    if any(original.has_changed(layer) for layer, original in originals.items()):
        warnings.warn(
            "unmerge_lora: weights have been loaded or trained since the merge, and go back to "
            "their values from before it. Unmerge first, and load them then.",
            stacklevel=2,
        )
    _restore(model, originals)
    forget_originals(model)


def _plan_merge(model: nn.Module) -> dict[nn.Module, _SiteUpdates]:
    """Each layer's active updates. Raises unless all of them can be merged."""
    if originals_of(model):
        raise InvalidValue(
            "merge_lora: an earlier merge is still reversible. Call unmerge_lora, or remove_lora "
            "to make it final."
        )
    require_adapters(model, "merge_lora")
    names = adapter_names(model, only_active=True)
    if not names or not all(adapters.is_on for adapters in adapted_layers(model).values()):
        raise InvalidValue(
            "merge_lora: no adapter is active. Call set_adapter, and leave disable_adapters."
        )
    reshard(model)
    framework_in(model).gather_adapters(model)
    sites: _SiteUpdates = {}
    for name in names:
        for path, (site, adapter) in named_adapters(model, name).items():
            _, updates = sites.setdefault(path, (site, []))
            updates.append(replace(adapter, batches=0).update(site.module))  # with no collective
    _require_untied(model, sites)
    plan: dict[nn.Module, _SiteUpdates] = defaultdict(dict)
    for path, (site, updates) in sites.items():
        require_mergeable(path, site, updates)
        plan[site.module][path] = site, updates
    return plan


def _require_untied(model: nn.Module, sites: _SiteUpdates) -> None:
    owners = defaultdict(list)
    for path, module in base_modules(model).items():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append((path, module))
    for path, (site, _) in sites.items():
        for weight in site.weights:
            if others := [name for name, owner in owners[id(weight)] if owner is not site.module]:
                raise Unsupported(
                    f"An adapter cannot be merged into {path!r}: its weight is tied to "
                    f"{others[0]!r}, which would change too. {_KEEP_UNMERGED}, or give the layer a "
                    "copy of the weight first."
                )


@torch.no_grad()
def require_mergeable(path: str, site: Site, updates: Sequence[Update]) -> None:
    if why := _obstacle(site, updates):
        raise Unsupported(f"An adapter cannot be merged into {path!r}: {why}.")
    for name, expert, delta in _deltas(site, updates):
        weight = getattr(site.module, name)
        if not (_values(weight, expert, delta.dtype) + delta).to(weight.dtype).isfinite().all():
            raise InvalidValue(
                f"The merged weight of {path!r} would hold NaN or infinity. "
                "Load an adapter from before the training diverged."
            )


def _obstacle(site: Site, updates: Sequence[Update]) -> str | None:
    if site.kind == "te.GroupedLinear" and site.weight_names == ["weight"]:
        return f"it has single_grouped_weight. {_KEEP_UNMERGED}, or merge in a model built without"
    for name, weight in zip(site.weight_names, site.weights, strict=True):
        if not isinstance(weight, nn.Parameter):
            return f"its {name} is computed from other parameters. {_KEEP_UNMERGED}"
        if is_sharded(weight) or is_sharded(updates[0].lora_a) or weight.is_meta:
            return f"its weight is sharded or empty. {_KEEP_UNMERGED}, or merge in a whole model"
        if weight.is_inference() and not torch.is_inference_mode_enabled():
            return "its weight was made under torch.inference_mode(). Merge under it too"
    return None


class _Norms(NamedTuple):
    """Of one merged matrix's rounding error, and of its update."""

    error: float
    update: float


def _share_lost(norms: Collection[_Norms]) -> float:
    update = sum(matrix.update**2 for matrix in norms)
    return math.sqrt(sum(matrix.error**2 for matrix in norms) / update) if update else 0.0


@torch.no_grad()
def merge_site(site: Site, updates: Sequence[Update], requantize: bool) -> list[_Norms]:
    """`weight [N, K] += scaling * lora_b [N, R] @ lora_a [R, K]`, one matrix at a time."""
    norms, merged = [], site.weights[0]
    if is_quantized := isinstance(merged, QuantizedWeight):  # replaced, not written to
        like: dict[str, Any] = {"dtype": merged.dtype, "device": merged.device}
        merged = torch.empty_like(merged) if requantize else torch.empty(merged.shape, **like)
    for name, expert, delta in _deltas(site, updates):
        weight = getattr(site.module, name)
        exact = _values(weight, expert, delta.dtype).add_(delta)
        source = source_weight(site.module, name) if requantize else None
        # Rounded as the model's checkpoint has it, so that it can be saved in that layout.
        matrices = source.requantized(weight, expert, exact) if source else None
        stack = Stack.of_experts([matrices]) if matrices else None
        if expert is None:
            values = stack.read()[0].to(weight.device) if stack else exact
            write_weight(site.module, name, values.to(weight.dtype), requantize)
            merged = getattr(site.module, name)
        elif stack and isinstance(merged, QuantizedWeight):
            stack.fill(merged._packed.experts(slice(expert, expert + 1)), merged._k_last)
        else:
            merged[expert : expert + 1].copy_(stack.read() if stack else exact[None])
        error = _values(merged, expert, delta.dtype).sub_(exact)
        norms.append(_Norms(float(error.norm()), float(delta.norm())))
    if is_quantized:
        site.module._parameters[site.part] = nn.Parameter(merged, requires_grad=False)
    return norms


def _deltas(site: Site, updates: Sequence[Update]) -> Iterator[tuple[str, int | None, Tensor]]:
    """For each matrix: its parameter's name, its index if that stacks experts, and its update."""

    def delta(weight: Tensor, index_a: int | slice, index_b: int | slice) -> Tensor:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        acc = torch.zeros(weight.shape[-2:], dtype=dtype, device=weight.device)
        for update in updates:
            lora_a, lora_b = update.lora_a[index_a].to(dtype), update.lora_b[index_b].to(dtype)
            operands = (lora_a, lora_b) if site.is_transposed else (lora_b, lora_a)
            acc.addmm_(*operands, alpha=update.scaling)  # in place, which autocast leaves alone
        return acc

    first_row, kind = 0, site.kind
    for position, (name, weight) in enumerate(zip(site.weight_names, site.weights, strict=True)):
        if kind == "experts":
            for expert in range(len(weight)):
                yield name, expert, delta(weight, expert, expert)
        elif kind == "te.GroupedLinear":
            yield name, None, delta(weight, position, position)
        else:
            rows = slice(first_row, first_row := first_row + weight.shape[0])
            yield name, None, delta(weight, slice(None), rows)


def _values(weight: Tensor, expert: int | None, dtype: torch.dtype) -> Tensor:
    if expert is not None and isinstance(weight, QuantizedWeight):
        return weight._expert_values(expert, dtype)
    return values_of(weight if expert is None else weight[expert], dtype)


class KeptPacked:
    """A CPU backup of a `QuantizedWeight`'s qdata and scales. `KeptWeight` backs up all others."""

    def __init__(self, layer: Any, name: str) -> None:
        self._name, self._weight = name, getattr(layer, name).to("cpu")

    def release(self, layer: Any) -> None:
        """Nothing to free: only the layer referred to the weight on the GPU."""

    def restore(self, layer: Any) -> None:
        merged = getattr(layer, self._name)
        weight = self._weight.to(merged.device, merged.dtype, copy=True)
        if FROZEN_BY_QUANTIZING not in vars(layer):  # quantization was undone: nothing would run it
            weight = dequantize(weight)
        layer._parameters[self._name] = nn.Parameter(weight, requires_grad=False)


Backup = KeptWeight | KeptPacked | KeptScales


@torch.no_grad()
def back_up(site: Site) -> list[Backup]:
    backup_class = KeptPacked if isinstance(site.weights[0], QuantizedWeight) else KeptWeight
    published = [name for name in site.weight_names if source_weight(site.module, name)]
    scales = [KeptScales(site.module, name) for name in published]
    return [*(backup_class(site.module, name) for name in site.weight_names), *scales]


@dataclass
class _Original:
    """A layer as it was before a reversible merge."""

    weights: list[Backup]
    adapters: dict[str, dict[str, Adapter]] = field(default_factory=dict)
    checksums: dict[str, tuple[torch.dtype, int]] | None = None  # of the merged weights, by part

    def has_changed(self, layer: nn.Module) -> bool:
        """Whether the merged weights have changed since, other than by a cast."""
        for part, (dtype, then) in (self.checksums or {}).items():
            dtype_now, now = _checksum(Site(layer, part))
            if dtype_now == dtype and now != then:
                return True
        return False


@torch.no_grad()
def _checksum(site: Site) -> tuple[torch.dtype, int]:
    """The dtype of the site's weights, and a sum of their bits that is the same on any device."""
    matrices = (
        _values(weight, expert, torch.float32)
        for weight in site.weights
        for expert in (range(len(weight)) if site.kind == "experts" else [None])
    )
    return site.weights[0].dtype, sum(int(values.view(torch.int32).sum()) for values in matrices)


def originals_of(model: nn.Module) -> dict[nn.Module, _Original]:
    layers = base_modules(model).values()
    return {layer: found for layer in layers if (found := vars(layer).get(ORIGINAL_WEIGHTS))}


def forget_originals(model: nn.Module) -> None:
    for layer in originals_of(model):
        del vars(layer)[ORIGINAL_WEIGHTS]


def _restore(model: nn.Module, originals: Mapping[nn.Module, _Original]) -> None:
    names = set(adapter_names(model, only_active=True))
    for layer, original in originals.items():
        with torch.no_grad():
            for backup in original.weights:
                backup.restore(layer)
        for name, parts in original.adapters.items():
            names.add(name)
            for part, adapter in parts.items():
                site = Site(layer, part)
                for holder in adapter.holders:  # the model may have moved without them
                    holder.to(site.weights[0].device)
                attach(site, name, adapter)
    activate(model, names)
