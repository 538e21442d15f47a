"""Experts' adapters to and from PEFT's `target_parameters` layout.

    ours    lora_a [E, R, K]                 lora_b [E, N, R]
    PEFT    lora_a [E*R, K], row e*R + r     lora_b [N, R*E], column r*E + e

PEFT's keys leave out the weight's name. It wraps the module once for each weight that it adapts, in
the module's order, so each earlier weight lies under one more `base_layer`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from compat._backends.expert_modules import in_registry, is_experts
from compat._backends.lora.io.storage import Pair
from compat._backends.lora.io.unfused import Layout, Layouts
from compat._backends.lora.sites import PLAIN_KEY, Site, parts_of, site_name
from compat._backends.lora.targets import ending_in
from compat._registry.peft_layouts import NUMBERED, RIGHT_SINCE, UP, exchanges_expert_axes
from compat._utils.errors import InvalidValue, Unsupported

_IN_BLOCK = re.compile(r"(?P<block>.+)\.(gate|experts\.\d+\.(?P<projection>\w+))")


def stored_names(weights: Mapping[str, Site], adapted: Collection[str]) -> dict[str, str]:
    """The layer name in PEFT's keys for each adapted expert weight."""
    by_module = defaultdict(list)
    for name in sorted(weights, key=lambda name: _position(name, weights[name]), reverse=True):
        if name in adapted:
            by_module[name.rpartition(".")[0]].append(name)
    return {
        name: site_name(path, ".".join(["base_layer"] * depth))
        for path, names in by_module.items()
        for depth, name in enumerate(names)
    }


def to_file(pair: Pair, site: Site) -> Pair:
    lora_a, lora_b = pair.oriented(site.is_transposed)
    if _lacks_flag(site):
        lora_a, lora_b = lora_b.mT, lora_a.mT
    return Pair(lora_a.flatten(0, 1), lora_b.permute(1, 2, 0).flatten(1))


def from_file(
    pairs: Mapping[str, Pair], config: Mapping[str, Any], weights: Mapping[str, Site]
) -> dict[str, Pair]:
    """`pairs`, with those of experts converted to our layout and keyed by their weight's name."""
    wanted = config.get("target_parameters") or []
    if not isinstance(wanted, list) or not all(isinstance(name, str) for name in wanted):
        raise InvalidValue(f"target_parameters must list names; the config has {wanted!r}.")
    if not weights and any(name.rpartition(".")[2] != PLAIN_KEY for name in wanted):
        raise Unsupported(
            f"The adapter has target_parameters={wanted}, and the model has no experts that go "
            "through transformers' registry. Load this adapter with PEFT, or say in `unfused` "
            "which GroupedLinear stands for each weight."
        )
    adapted = ending_in(set(wanted), weights)
    stored = {name: key for name, key in stored_names(weights, adapted).items() if key in pairs}
    by_shape = {_swapped_by_shape(name, pairs[key], weights[name]) for name, key in stored.items()}
    of_experts = set(stored.values())
    result = {key: pair for key, pair in pairs.items() if key not in of_experts}
    for name, key in stored.items():
        site = weights[name]
        lora_a = pairs[key].lora_a.unflatten(0, (site.shape[0], -1))
        lora_b = pairs[key].lora_b.unflatten(1, (-1, site.shape[0])).permute(2, 0, 1)
        if _is_swapped(name, by_shape - {None}, config.get("peft_version"), site):
            lora_a, lora_b = lora_b.mT, lora_a.mT  # `lora_b @ lora_a` was the update's transpose
        result[name] = Pair(lora_a, lora_b).oriented(site.is_transposed)
    return result


def pattern_names(layers: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """What PEFT matches each layer's patterns against: its weight, if that was the target."""
    weights = {layer: f"{layer}.{PLAIN_KEY}" for layer in layers}
    targeted = ending_in(set(config.get("target_parameters") or ()), weights.values())
    return {layer: weight if weight in targeted else layer for layer, weight in weights.items()}


def layouts_of_single_experts(layers: Collection[str], sites: Mapping[str, Site]) -> Layouts | None:
    """`unfused` for an adapter that has a layer for each expert, as transformers 4 had them."""
    projections = defaultdict(set)
    for found in filter(None, map(_IN_BLOCK.fullmatch, set(layers).difference(sites))):
        projections[found["block"]].add(found["projection"])
    # Some families have renamed the block since, such as Mixtral its `block_sparse_moe`.
    by_layer = {block.rpartition(".")[0]: block for block in projections}
    layouts: dict[str, Layout] = {}
    for name, site in sites.items():
        own, _, child = name.rpartition(".")
        block = by_layer.get(own.rpartition(".")[0])
        if block is None or (site.kind, child) != ("experts", "experts"):
            continue
        names = (
            NUMBERED.keys()
            if projections[block].isdisjoint(NUMBERED.values())
            else NUMBERED.values()
        )
        gate, up, down = (f"experts.{{}}.{projection}" for projection in names)
        first, last = parts_of(site.module)
        layouts[own] = block
        layouts[f"experts.{first}"] = [up] if first == UP else [gate, up]
        layouts[f"experts.{last}"] = [down]
        if f"{own}.router" in sites and f"{block}.gate" in layers:
            layouts[f"{own}.router"] = f"{block}.gate"
    return layouts or None


def _lacks_flag(site: Site) -> bool:
    return site.is_transposed and is_experts(site.module) and not in_registry(site.module)


def _position(name: str, site: Site) -> int:
    """A weight's position in transformers' experts module."""
    if not site.part:  # a GroupedLinear stands for it, and transformers declares `down_proj` last
        return name.endswith("down_proj")
    return list(site.module._parameters).index(site.part)


def _swapped_by_shape(name: str, pair: Pair, site: Site) -> bool | None:
    """Whether the shapes show N and K swapped, as older PEFT stored them. None if N equals K."""
    experts, n, k = site.shape
    shape_a, shape_b = list(pair.lora_a.shape), list(pair.lora_b.shape)
    is_pair = len(shape_a) == len(shape_b) == 2 and shape_a[0] == shape_b[1]
    if not is_pair or shape_a[0] % experts or {shape_b[0], shape_a[1]} != {n, k}:
        raise InvalidValue(
            f"The adapter of {name!r} has A {shape_a} and B {shape_b}, which do not "
            f"fit {experts} experts of {n} x {k}. Load it into its own base model."
        )
    return None if n == k else shape_a[1] == n


def _is_swapped(name: str, by_shape: set[bool | None], version: Any, site: Site) -> bool:
    ways = [site.is_transposed] if site.part else [False, True]  # a GroupedLinear cannot tell
    by_version = {exchanges_expert_axes(version, way, _lacks_flag(site)) for way in ways}
    # One release wrote the whole file, so any weight that is not square decides for all.
    answers = by_shape or by_version
    if len(answers) != 1 or None in answers:
        raise Unsupported(
            f"The adapter of {name!r} may be stored transposed: PEFT before {RIGHT_SINCE} "
            f"swapped inputs and outputs, and neither the shapes nor peft_version={version!r} "
            "tell. Set peft_version in adapter_config.json to the release that wrote it."
        )
    return bool(next(iter(answers)))
