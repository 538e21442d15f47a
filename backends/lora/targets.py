"""Resolves a user's targets, and options that are given by target, to sites."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from compat._backends.lora.sites import (
    Site,
    kind_of,
    module_name,
    parts_of,
    possible_sites,
    site_name,
)
from compat._utils.errors import InvalidType, InvalidValue
from compat._utils.modules import base_modules, named_by, unwrapped

Target = str | re.Pattern[str]
_ALL_LINEAR = "all-linear"
_CLASSIFIER_HEADS = ("score", "classifier")
_GATE_UP = "gate_up_proj"
_HALVES = ("gate_proj", "up_proj", "w1", "w3")  # its halves, in models that keep them apart


def find_sites(model: nn.Module, targets: Sequence[Target]) -> dict[str, Site]:
    """The sites that the targets select, in the model's order. A module selects all its parts."""
    if not targets:
        raise InvalidValue(f"`targets` is empty. Name some layers, or pass {_ALL_LINEAR!r}.")
    possible = possible_sites(model)
    index = by_ending(possible)
    named = {name for target in targets for name in _resolve(model, target, possible, index)}
    return {
        name: site
        for name, site in possible.items()
        if name in named or module_name(name, site) in named
        if site.part or not parts_of(site.module)
    }


def value_per_site(option: str, value: Any, sites: Mapping[str, Site]) -> dict[str, Any]:
    """Each site's value of an option: one for all, or by target, where the first match wins."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(sites, value)
    found: dict[str, Any] = {}
    index = defaultdict(list)
    for name, site in sites.items():
        for ending in {*endings_of(name), *endings_of(module_name(name, site))}:
            index[ending].append(name)
    for target, target_value in value.items():
        if _is_name(target):
            names = index[target]
        else:
            names = [
                name
                for name, site in sites.items()
                if _matches(name, target) or _matches(module_name(name, site), target)
            ]
        if not names:
            raise InvalidValue(f"`{option}` names {target!r}, which is none of the targets.")
        for name in names:
            found.setdefault(name, target_value)
    if missing := [name for name in sites if name not in found]:
        raise InvalidValue(f"`{option}` has no value for {missing[0]!r}. End it with '*': VALUE.")
    return found


def warn_of_missed_experts(
    model: nn.Module, targets: Sequence[Target], sites: Mapping[str, Site]
) -> None:
    """Warn of a target such as "gate_proj" where routed experts hold that in `gate_up_proj`."""
    names = set(filter(_is_name, targets))
    patterns = [target for target in targets if target not in names]
    for path, module in base_modules(model).items():
        fused = site_name(path, _GATE_UP)
        if _GATE_UP not in module._parameters or fused in sites:
            continue
        for half in (site_name(path, name) for name in _HALVES):
            if names.intersection(endings_of(half)) or any(_matches(half, p) for p in patterns):
                remedy = (
                    f"Add {_GATE_UP!r} to the targets"
                    if kind_of(module) == "experts"
                    else "Only experts in transformers 5's registry take one; use PEFT's "
                    "target_parameters for others"
                )
                warnings.warn(
                    f"The targets name {half.rpartition('.')[2]}, which the routed experts hold in "
                    f"{fused!r}, so they get no adapter there. {remedy}.",
                    stacklevel=3,
                )
                return


def endings_of(name: str) -> list[str]:
    """The targets that select a name by PEFT's rule: for "a.b.c", "a.b.c", "b.c", "c"."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def by_ending(names: Iterable[str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for name in names:
        for ending in endings_of(name):
            index[ending].append(name)
    return dict(index)


def ending_in(endings: set[str], names: Iterable[str]) -> set[str]:
    """The names that any of these endings selects."""
    return {name for name in names if not endings.isdisjoint(endings_of(name))}


def _resolve(
    model: nn.Module, target: Any, possible: Mapping[str, Site], index: Mapping[str, list[str]]
) -> Collection[str]:
    if target == _ALL_LINEAR:
        return _all_linear(model)
    if _is_name(target):
        if target in _HALVES and target not in index and _GATE_UP in index:
            raise InvalidValue(
                f"{target!r} matches no module of the model, which holds it in {_GATE_UP!r}. "
                "Name that."
            )
        return index.get(target) or named_by(target, possible)  # which raises
    # A pattern also matches containers and norms, which are skipped.
    matches = (name for name in possible if _matches(name, target))
    if names := [name for name in matches if _is_adaptable(possible[name].module)]:
        return names
    raise InvalidValue(
        f"{target!r} matches no layer that takes an adapter. See model.named_modules()."
    )


def _matches(name: str, target: Any) -> bool:
    if isinstance(target, re.Pattern):
        return target.fullmatch(name) is not None
    if not isinstance(target, str):
        raise InvalidType(
            f"Targets are module names, such as 'q_proj', or patterns for them; got {target!r}."
        )
    return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")


def _is_name(target: Any) -> bool:
    return isinstance(target, str) and not any(sign in target for sign in "*?[")


def _is_adaptable(module: nn.Module) -> bool:
    return kind_of(module) is not None and not isinstance(module, NonDynamicallyQuantizableLinear)


def _all_linear(model: nn.Module) -> list[str]:
    """Every adaptable layer but heads and transformers' experts, as in PEFT."""
    root, heads = unwrapped(model), []
    if output_embeddings := getattr(root, "get_output_embeddings", None):  # a transformers model
        heads = [output_embeddings(), *(getattr(root, name, None) for name in _CLASSIFIER_HEADS)]
    names = [
        name
        for name, module in base_modules(model).items()
        if _is_adaptable(module) and kind_of(module) != "experts" and module not in heads
    ]
    if not names:
        raise InvalidValue(f"{_ALL_LINEAR!r} matches nothing: the model has no linear layers.")
    return names
