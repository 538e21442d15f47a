"""Computes, release by release, the pure operations that version gates are made of."""

import ast
import operator
from collections.abc import Callable, Iterable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from compat._check.space import Space
from compat._check.values import ANYTHING, Constant, Murky, Value, version_of
from compat._registry.catalogue.queries import load
from compat._registry.catalogue.records import indices

COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.eq,  # equal constants are one possibility here
    ast.IsNot: operator.ne,
    ast.In: lambda item, collection: item in collection,
    ast.NotIn: lambda item, collection: item not in collection,
}
# By the last part of their names.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Version", "PkgVersion", "LooseVersion", "parse", "parse_version"), Version),
    **{each.__name__: each for each in (SpecifierSet, bool, float, int, str, tuple)},
}
METHODS = ("split", "partition", "startswith", "endswith", "strip", "lower", "replace", "contains")
ATTRIBUTES = ("major", "minor", "micro", "release", "base_version", "public", "local")
_MOST_COMBINATIONS = 256


def as_numbers(parts: Iterable[str]) -> tuple[int, ...]:
    return tuple(map(int, parts))


def versions(space: Space, live: int, package: str, make: Callable[[Version], Any]) -> Value:
    if package not in space.ranges:
        return {ANYTHING: live}
    known = load(package).releases.versions
    found: Value = {}
    for release in indices(space.choices(live, package)):
        each = Constant(make(known[release]), package)
        found[each] = found.get(each, 0) | space.only(live, package, 1 << release)
    return found


def compute(space: Space, live: int, function: Callable[..., Any], *operands: Value) -> Value:
    """The function's result for each combination of constants that can meet."""
    package = version_of(*operands)
    combinations: list[tuple[tuple[Any, ...], int]] = [((), live)]
    unknown = 0
    for operand in operands:
        longer = []
        for values, installs in combinations:
            for each, held in operand.items():
                if met := space.meet(installs, held):
                    if isinstance(each, Constant):
                        longer.append(((*values, each.value), met))
                    else:
                        unknown |= met
        combinations = longer
        if len(combinations) > _MOST_COMBINATIONS:
            return opaque(live, *operands)
    found: Value = {}
    for values, installs in combinations:
        try:
            result = function(*values)
            each = Constant(tuple(result) if isinstance(result, list) else result, package)
            found[each] = found.get(each, 0) | installs
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
            unknown |= installs
    return found | opaque(unknown, *operands) if unknown else found


def opaque(live: int, *operands: Value) -> Value:
    """The result of an operation that we do not follow."""
    package = version_of(*operands)
    return {Murky(package) if package else ANYTHING: live}
