"""Experts' adapters to and from PEFT's `target_parameters` layout.

PEFT stores A as `[E*r, inputs]` with row `e*r + j`, and B as `[outputs, r*E]` with column
`j*E + e`. Its keys leave out the weight's name: it wraps the module once for each weight that it
adapts, in the module's order, so all but the last lie under one more `base_layer`.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from compat._backends.lora.io.storage import Pair
from compat._backends.lora.sites import Site, site_name
from compat._backends.lora.targets import endings_of
from compat._registry.peft_layouts import RIGHT_SINCE, exchanges_expert_axes
from compat._utils.errors import InvalidValue, Unsupported


def stored_names(weights: Mapping[str, Site], adapted: Collection[str]) -> dict[str, str]:
    """For each of the experts' weights that is adapted, the layer's name in PEFT's keys."""
    by_module = defaultdict(list)
    for name in sorted(weights, key=lambda name: _place(name, weights[name]), reverse=True):
        if name in adapted:
            by_module[name.rpartition(".")[0]].append(name)
    return {
        name: site_name(path, ".".join(["base_layer"] * depth))
        for path, names in by_module.items()
        for depth, name in enumerate(names)
    }


def to_file(pair: Pair, site: Site) -> Pair:
    a, b = (each.mT if site.is_transposed else each for each in pair)
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def from_file(
    pairs: Mapping[str, Pair], config: Mapping[str, Any], weights: Mapping[str, Site]
) -> dict[str, Pair]:
    """All the pairs, those of experts under their weight's name and in its layout."""
    wanted = config.get("target_parameters") or []
    if not isinstance(wanted, list) or not all(isinstance(each, str) for each in wanted):
        raise InvalidValue(f"target_parameters must list names; the config has {wanted!r}.")
    if wanted and not weights:
        raise Unsupported(
            f"The adapter has target_parameters={wanted}, and the model has no experts that go "
            "through transformers' registry. Load this adapter with PEFT, or say in `unfused` "
            "which GroupedLinear stands for each weight."
        )
    endings = set(wanted)
    adapted = {name for name in weights if not endings.isdisjoint(endings_of(name))}
    stored = {name: key for name, key in stored_names(weights, adapted).items() if key in pairs}
    by_shape = {_is_exchanged(name, pairs[key], weights[name]) for name, key in stored.items()}
    of_experts = set(stored.values())
    result = {key: pair for key, pair in pairs.items() if key not in of_experts}
    for name, key in stored.items():
        is_exchanged = _orientation(name, by_shape - {None}, config, weights[name])
        result[name] = _unpacked(pairs[key], is_exchanged, weights[name])
    return result


def _place(name: str, site: Site) -> int:
    """In its module. For one that is not at hand: transformers declares `down_proj` last."""
    return (
        list(site.module._parameters).index(site.part) if site.part else name.endswith("down_proj")
    )


def _is_exchanged(name: str, pair: Pair, site: Site) -> bool | None:
    """What the shapes say, which for a square weight is nothing."""
    count, outputs, inputs = site.shape
    a, b = pair
    is_pair = a.ndim == b.ndim == 2 and a.shape[0] == b.shape[1] and a.shape[0] % count == 0
    if not is_pair or sorted((b.shape[0], a.shape[1])) != sorted((outputs, inputs)):
        raise InvalidValue(
            f"The adapter of {name!r} has A {list(a.shape)} and B {list(b.shape)}, which do not "
            f"fit {count} experts of {outputs} x {inputs}. Load it into its own base model."
        )
    return None if outputs == inputs else bool(a.shape[1] == outputs)


def _orientation(
    name: str, by_shape: set[bool | None], config: Mapping[str, Any], site: Site
) -> bool:
    version = config.get("peft_version")
    ways = [site.is_transposed] if site.part else [False, True]  # a GroupedLinear cannot tell
    by_version = {exchanges_expert_axes(version, is_transposed) for is_transposed in ways}
    # One release wrote the whole file, so any weight that is not square speaks for all.
    answers = by_shape or by_version
    if len(answers) != 1 or None in answers:
        raise Unsupported(
            f"The adapter of {name!r} may be stored transposed: PEFT before {RIGHT_SINCE} "
            f"exchanged inputs and outputs, and neither the shapes nor peft_version={version!r} "
            "tell. Set peft_version in adapter_config.json to the release that wrote it."
        )
    return bool(next(iter(answers)))


def _unpacked(pair: Pair, is_exchanged: bool, site: Site) -> Pair:
    count = site.shape[0]
    a, b = pair[0].unflatten(0, (count, -1)), pair[1].unflatten(1, (-1, count)).permute(2, 0, 1)
    if is_exchanged:  # their product is the update's transpose
        a, b = b.mT, a.mT
    return (a.mT, b.mT) if site.is_transposed else (a, b)
