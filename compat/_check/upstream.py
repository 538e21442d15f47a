"""Asks the catalogue what an import, an attribute or a call does on each release."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from compat._check.values import Upstream
from compat._registry.catalogue.by_hand import ROCM_ONLY
from compat._registry.catalogue.coverage import is_left_out
from compat._registry.catalogue.parameters import Parameters
from compat._registry.catalogue.queries import UNKNOWN, load
from compat._registry.catalogue.records import child_key, indices, path_of

# Each outcome's releases. An outcome is a key, UNKNOWN, or None for a failure.
Outcomes = dict[str | None, int]
_ROCM_PATHS = frozenset(map(path_of, ROCM_ONLY))


class Call(NamedTuple):
    positional: int
    keywords: tuple[str, ...]
    is_complete: bool  # it has no `*` or `**`


@functools.cache
def module(path: str) -> Outcomes:
    """What `import path` gives."""
    package, *names = path.split(".")
    catalogue = load(package)

    def walk(release: int) -> str | None:
        key = catalogue.root
        for name in names:
            child = catalogue.submodule(key, name, release)
            if child is None:
                return UNKNOWN if is_left_out(path_of(key)) else None
            key = child
        return key

    return _by_outcome((each, walk(each)) for each in indices(catalogue.releases.all))


def unlisted_part(path: str) -> str | None:
    """The start of a module's path, if that is a folder whose contents the catalogue leaves out."""
    starts = accumulate(path.split("."), "{}.{}".format)
    return next(filter(is_left_out, starts), None)


@functools.cache
def attribute(owner: Upstream, name: str) -> Outcomes:
    catalogue = load(owner.package)
    releases = indices(catalogue.releases.all)
    found = _by_outcome((each, catalogue.attribute(owner.key, name, each)) for each in releases)
    if owner.key.endswith(":"):
        return found
    # Attributes can be set on an instance, or later on a class, so only a known one can be missed.
    keys = (child_key(home, name) for home in catalogue.lineage(owner.key))
    is_known = any(map(catalogue.listed_in, keys)) or found.keys() - {None, UNKNOWN}
    entries = (entry for key in found for entry in catalogue.entries.get(str(key), ()))
    # A property may become a field, which the catalogue does not list.
    is_method = {entry.kind for entry in entries} <= {"method", "def"}
    if (is_known or is_rocm_only(owner, name)) and (is_method or not owner.is_instance):
        return found
    return _by_outcome(
        (each, key or UNKNOWN) for key, held in found.items() for each in indices(held)
    )


@functools.cache
def is_rocm_only(owner: Upstream | str, name: str = "") -> bool:
    """Whether only AMD's fork has that module, or that attribute of the owner."""
    if isinstance(owner, str):
        return any(f"{owner}.".startswith(f"{key[:-1]}.") for key in ROCM_ONLY if key[-1] == ":")
    homes = load(owner.package).lineage(owner.key)
    is_listed = any(path_of(child_key(home, name)) in _ROCM_PATHS for home in homes)
    # The fork exports and imports its own names in many places.
    return is_listed or (owner.key.endswith(":") and any(k.endswith(f":{name}") for k in ROCM_ONLY))


def is_rocm_keyword(callee: Upstream, keyword: str) -> bool:
    keys = (callee.key, f"{callee.key}.{'forward' if callee.is_instance else '__init__'}")
    return any(f"{key}({keyword})" in ROCM_ONLY for key in keys)


@functools.cache
def signatures(callee: Upstream) -> list[tuple[Parameters | None, int]]:
    """What a call meets, with the releases in which it does. None where that is not known."""
    catalogue, found = load(callee.package), defaultdict[tuple[str, ...] | None, int](int)
    for release in indices(catalogue.releases.all):
        key = callee.key
        if callee.is_instance:
            methods = (catalogue.attribute(key, name, release) for name in ("__call__", "forward"))
            key = next((each for each in methods if each and each != UNKNOWN), UNKNOWN)
        tokens = catalogue.parameter_tokens(key, release)
        is_bound = callee.is_instance or callee.is_bound
        if tokens is not None and catalogue.kind(key, release) == "method" and not is_bound:
            tokens = ("self", *tokens)
        found[tokens] |= 1 << release
    return [(None if each is None else Parameters.read(each), held) for each, held in found.items()]


def wrong_arguments(parameters: Parameters, call: Call) -> Iterator[str]:
    """What is wrong with a call, apart from keywords that do not exist."""
    most = len(parameters.positional)
    if call.positional > most and not parameters.more_positional:
        yield f"takes at most {most} positional arguments, and gets {call.positional}"
        return
    by_position = parameters.positional[: call.positional]
    by_keyword = [parameters.former.get(name, name) for name in call.keywords]
    for name in by_position:
        if name in by_keyword and name in parameters.keywords:
            yield f"gets {name!r} both by position and by keyword"
    # An unknown keyword is often the missing one under another name, and is reported already.
    is_understood = parameters.more_keywords or parameters.keywords.issuperset(call.keywords)
    missing = [name for name in parameters.required if name not in (*by_position, *by_keyword)]
    if call.is_complete and is_understood and missing:
        yield f"also needs {', '.join(map(repr, missing))}"


def is_class(upstream: Upstream) -> bool:
    entries = load(upstream.package).entries.get(upstream.key, ())
    return not upstream.is_instance and {e.kind for e in entries} & {"class", "def"} == {"class"}


def _by_outcome(pairs: Iterator[tuple[int, str | None]]) -> Outcomes:
    found: Outcomes = defaultdict(int)
    for release, outcome in pairs:
        found[outcome] |= 1 << release
    return dict(found)


@functools.cache
def is_object(upstream: Upstream) -> bool:
    """A module, class or function, and so never None or false."""
    entries = load(upstream.package).entries.get(upstream.key, ())
    return not upstream.is_instance and all(each.kind != "value" for each in entries)
