"""Adds updates to one site's weights: in FP32, rounding once, and measuring what that loses."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compat._backends.lora.arithmetic import Update
from compat._backends.lora.packed_weights import KeptPacked, replace_weight, successor
from compat._backends.lora.sites import Site
from compat._backends.quantized.weight import QuantizedWeight
from compat._errors import InvalidValue, Unsupported
from compat._registry.te_weights import KeptWeight, values_of, write_weight
from compat._sharding import is_sharded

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
