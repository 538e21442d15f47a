"""Cached queries of the catalog: what an import, an attribute or a call does on each release."""

import functools
from abc import ABCMeta
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate

from compat._check.values import Upstream
from compat._registry.catalogue.by_hand import ROCM_ONLY
from compat._registry.catalogue.parameters import Parameters
from compat._registry.catalogue.queries import UNKNOWN, load
from compat._registry.catalogue.records import child_key, indices, is_left_out, name_of, path_of

# The releases of each outcome: a definition's key, UNKNOWN, or None where the name is missing.
Outcomes = dict[str | None, int]
_ROCM_PATHS = frozenset(map(path_of, ROCM_ONLY))


@functools.cache
def module(path: str) -> Outcomes:
    """What `import path` gives."""
    package, *names = path.split(".")
    catalog = load(package)

    def walk(release: int) -> str | None:
        key = catalog.root
        for name in names:
            child = catalog.submodule(key, name, release)
            if child is None:
                return UNKNOWN if is_left_out(path_of(key)) else None
            key = child
        return key

    return _by_outcome(package, walk)


def unlisted_prefix(path: str) -> str | None:
    """The start of a module's path, if that is a folder whose contents the catalog leaves out."""
    return next(filter(is_left_out, accumulate(path.split("."), "{}.{}".format)), None)


@functools.cache
def attribute(owner: Upstream, name: str) -> Outcomes:
    """What `owner.name` gives."""
    catalog = load(owner.package)
    look_up = functools.partial(catalog.attribute, owner.key, name)
    outcomes = _by_outcome(owner.package, look_up)
    if owner.key.endswith(":"):  # a module
        late = _tokens(owner).get(f"{name}?", 0) | _tokens(owner).get("?", 0)  # bound at run time
        if not late & outcomes.get(None, 0):
            return outcomes
        return _by_outcome(
            owner.package, lambda at: look_up(at) or (UNKNOWN if late >> at & 1 else None)
        )
    is_constant = name.isupper() and name[0] != "_"
    if is_constant and owner.package != "megatron" and outcomes.keys() <= {None, UNKNOWN}:
        # Only Megatron's classes inherit constants from another package: `str` and torch have none.
        members = map(name_of, catalog.members(owner.key))
        if not owner.is_instance and any(map(str.isupper, members)) and UNKNOWN in outcomes:
            return {None: catalog.releases.all}
    keys = (child_key(home, name) for home in catalog.lineage(owner.key))
    is_known = any(map(catalog.listed_in, keys)) or outcomes.keys() - {None, UNKNOWN}
    entries = (entry for key in outcomes for entry in catalog.entries.get(str(key), ()))
    # An instance gets attributes at run time, and a property may become a field, which the catalog
    # does not list. So of an instance, only a known method can be missing.
    is_method = {entry.kind for entry in entries} <= {"method", "def"}
    if owner.is_instance:
        is_decided = (is_known or is_rocm_attribute(owner, name)) and is_method
    else:
        is_decided = not hasattr(ABCMeta, name)
    if is_decided:
        return outcomes
    return _by_outcome(owner.package, lambda release: look_up(release) or UNKNOWN)


@functools.cache
def optional_in(owner: Upstream, name: str) -> dict[str, int]:
    """The releases in which a module binds the name only if an optional package is there.

    They are by the name of the function that tests for the package.
    """
    tokens = ((token.partition("?"), releases) for token, releases in _tokens(owner).items())
    return {test: releases for (bound, _, test), releases in tokens if bound == name and test}


@functools.cache
def _tokens(module: Upstream) -> dict[str, int]:
    """The releases of each of a module's tokens in the catalog."""
    found: dict[str, int] = defaultdict(int)
    for entry in load(module.package).entries.get(module.key, ()):
        for token, releases in entry.tokens if entry.kind == "module" else ():
            found[token] |= releases or entry.releases
    return dict(found)


@functools.cache
def signatures(callee: Upstream) -> list[tuple[Parameters | None, int]]:
    """Each signature that the callee has had, with its releases. None where it is not known."""
    catalog, by_tokens = load(callee.package), defaultdict[tuple[str, ...] | None, int](int)
    for release in indices(catalog.releases.all):
        key = callee.key
        if callee.is_instance:
            methods = (catalog.attribute(key, name, release) for name in ("__call__", "forward"))
            key = next((method for method in methods if method and method != UNKNOWN), UNKNOWN)
        tokens = catalog.parameter_tokens(key, release)
        is_bound = callee.is_instance or callee.is_bound
        kind = catalog.kind(key, release)
        if tokens is not None and kind == "method" and not is_bound:
            tokens = ("self", *tokens)
        elif tokens and kind == "def" and is_bound and "." not in key.partition(":")[2]:
            # A module's function that a class imports or assigns is a method of that class.
            tokens = tokens if tokens[0].startswith("*") else tokens[1:]
        by_tokens[tokens] |= 1 << release
    return [
        (None if tokens is None else Parameters.read(tokens), releases)
        for tokens, releases in by_tokens.items()
    ]


def removed_in(owner: Upstream, name: str) -> int:
    """The releases that lack the attribute, though an earlier one has it."""
    outcomes = attribute(owner, name)
    catalog, missing = load(owner.package), outcomes.get(None, 0)
    present = sum(releases for key, releases in outcomes.items() if key not in (None, UNKNOWN))
    present |= catalog.listed_in(child_key(owner.key, name))
    return missing & -(present & -present)  # from the lowest bit of `present` up


def is_class(callee: Upstream) -> bool:
    kinds = {entry.kind for entry in load(callee.package).entries.get(callee.key, ())}
    return not callee.is_instance and "class" in kinds and "def" not in kinds


@functools.cache
def is_rocm_module(path: str) -> bool:
    """Whether only AMD's fork has it. The next two ask the same of an attribute and a keyword."""
    return any(f"{path}.".startswith(f"{key[:-1]}.") for key in ROCM_ONLY if key.endswith(":"))


@functools.cache
def is_rocm_attribute(owner: Upstream, name: str) -> bool:
    homes = load(owner.package).lineage(owner.key)
    if any(path_of(child_key(home, name)) in _ROCM_PATHS for home in homes):
        return True
    # The fork exports and imports its own names in many modules.
    return owner.key.endswith(":") and any(key.endswith(f":{name}") for key in ROCM_ONLY)


def is_rocm_keyword(callee: Upstream, keyword: str) -> bool:
    keys = (callee.key, f"{callee.key}.{'forward' if callee.is_instance else '__init__'}")
    return any(f"{key}({keyword})" in ROCM_ONLY for key in keys)


def _by_outcome(package: str, outcome_of: Callable[[int], str | None]) -> Outcomes:
    outcomes: Outcomes = defaultdict(int)
    for release in indices(load(package).releases.all):
        outcomes[outcome_of(release)] |= 1 << release
    return dict(outcomes)
