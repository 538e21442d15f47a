"""Which weights a user's targets name, and the value that an option gives each."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from compat._backends.lora.sites import Site, kind_of, module_name, parts_of, possible_sites
from compat._errors import InvalidType, InvalidValue
from compat._modules import base_modules, is_named_by, named_by, one_or_many, unwrapped

Target = str | re.Pattern[str]
_ALL_LINEAR = "all-linear"
_CLASSIFIER_HEADS = ("score", "classifier")


def find_sites(model: nn.Module, targets: Target | Iterable[Target]) -> dict[str, Site]:
    """In the model's order. A module that has parts stands for all of them."""
    wanted = one_or_many(targets)
    if not wanted:
        raise InvalidValue(f"`targets` is empty. Name some layers, or pass {_ALL_LINEAR!r}.")
    possible = possible_sites(model)
    named = {name for target in wanted for name in _named(model, target, possible)}
    return {
        name: site
        for name, site in possible.items()
        if name in named or module_name(name, site) in named
        if site.part or not parts_of(site.module)
    }


def for_each_site(option: str, value: Any, sites: Mapping[str, Site]) -> dict[str, Any]:
    """`value` is one for all, or maps targets to values, of which the first that matches counts."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(sites, value)
    found: dict[str, Any] = {}
    for target, each in value.items():
        names = [
            name
            for name, site in sites.items()
            if _matches(name, target) or _matches(module_name(name, site), target)
        ]
        if not names:
            raise InvalidValue(f"`{option}` names {target!r}, which is none of the targets.")
        found = dict.fromkeys(names, each) | found
    if missing := [name for name in sites if name not in found]:
        raise InvalidValue(f"`{option}` has no value for {missing[0]!r}. End it with '*': VALUE.")
    return found


def _named(model: nn.Module, target: Any, possible: Mapping[str, Site]) -> Collection[str]:
    if target == _ALL_LINEAR:
        return _all_linear(model)
    if isinstance(target, str) and not _is_pattern(target):
        return named_by(target, possible)
    # A pattern also catches containers and norms, which nobody means by it.
    if names := [
        n for n, site in possible.items() if _matches(n, target) and _is_called(site.module)
    ]:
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
    if _is_pattern(target):
        return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")
    return is_named_by(name, target)


def _is_pattern(target: str) -> bool:
    return any(sign in target for sign in "*?[")


def _is_called(module: nn.Module) -> bool:
    return kind_of(module) is not None and not isinstance(module, NonDynamicallyQuantizableLinear)


def _all_linear(model: nn.Module) -> list[str]:
    """All but heads and transformers' experts, as in PEFT."""
    root, heads = unwrapped(model), []
    if output_embeddings := getattr(root, "get_output_embeddings", None):  # a transformers model
        heads = [output_embeddings(), *(getattr(root, name, None) for name in _CLASSIFIER_HEADS)]
    names = [
        name
        for name, module in base_modules(model).items()
        if _is_called(module) and kind_of(module) != "experts" and module not in heads
    ]
    if not names:
        raise InvalidValue(f"{_ALL_LINEAR!r} matches nothing: the model has no linear layers.")
    return names
