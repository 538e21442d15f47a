"""The abstract domain: sets of installs, abstract values, and constant folding over them.

An abstract value maps each *atom*, one thing that an expression may evaluate to, to the installs on
which it does. `hasattr(te, "autocast")` is `{Constant(False): TE to 2.8, Constant(True): later}`.
"""

import ast
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from packaging.version import Version

from compat._registry.catalogue.queries import load
from compat._registry.catalogue.records import indices

if TYPE_CHECKING:
    from compat._check.scope import Scope, Summary

Installs = int  # a bit set; see InstallSpace
Value = dict[Any, Installs]  # by atom: ANY, NOT_NONE or an instance of one of the classes below
Gates = dict[str, int]  # by package, the line of the last version gate that was passed
Options = frozenset[str]  # the names in the enclosing tests that the install does not decide

ANY = "any"  # the atom about which nothing is known
NOT_NONE = "not None"  # nor about this one, which a lookup found in place of its default
PACKAGES = {  # by option
    "te": "transformer_engine",
    "transformers": "transformers",
    "peft": "peft",
    "megatron": "megatron",
}
VENDOR = "vendor"
VENDORS = {"cuda": 0b01, "rocm": 0b10, "any": 0b11}
_MAX_COMBINATIONS = 256


class InstallSpace:
    """The installs to check, and the operations on sets of them.

    A set is one int, so that `&` and `|` combine sets at once. It has a bit field for each
    dimension: a package's releases, or the vendors. It stands for every combination of the choices
    in its fields, and so is empty if any one field is.
    """

    def __init__(self, ranges: Mapping[str, int], vendor: str) -> None:
        self.ranges = ranges  # the releases to check, for each package that is checked
        self._shifts, self.masks = {VENDOR: 0}, {VENDOR: VENDORS["any"]}
        self.all = VENDORS[vendor]
        for package, releases in ranges.items():
            shift = self._shifts[package] = max(self.masks.values()).bit_length()
            self.masks[package] = load(package).releases.all << shift
            self.all |= releases << shift

    def meet(self, first: Installs, second: Installs) -> Installs:
        """The intersection, which is 0 if it is empty."""
        both = first & second
        if both in (first, second):
            return both
        return both if all(both & mask for mask in self.masks.values()) else 0

    def choices(self, installs: Installs, dimension: str) -> int:
        """The releases of one package, or the vendors, that the installs have."""
        return (installs & self.masks[dimension]) >> self._shifts[dimension]

    def only(self, installs: Installs, dimension: str, choices: int) -> Installs:
        """The installs that have one of the choices."""
        subset = installs & (~self.masks[dimension] | choices << self._shifts[dimension])
        return subset if subset & self.masks[dimension] else 0

    def without(self, installs: Installs, others: Installs) -> Installs:
        """The difference, or all the installs if no set can express it."""
        differing = [mask for mask in self.masks.values() if installs & ~others & mask]
        if len(differing) > 1:
            return installs
        return installs & ~(others & differing[0]) if differing else 0

    def restrict(self, value: Value, installs: Installs) -> Value:
        return {atom: both for atom, own in value.items() if (both := self.meet(own, installs))}

    def version(self, installs: Installs, package: str, as_text: bool = False) -> Value:
        """The package's version: one constant for each release among the installs."""
        if package not in self.ranges:
            return {ANY: installs}
        versions = load(package).releases.versions
        value: Value = {}
        for release in indices(self.choices(installs, package)):
            atom = Constant(str(versions[release]) if as_text else versions[release], package)
            value[atom] = value.get(atom, 0) | self.only(installs, package, 1 << release)
        return value


@dataclass(frozen=True)
class Constant:
    value: Any
    version_of: str | None = None  # the package from whose version it was computed


TRUE, FALSE, NONE = Constant(True), Constant(False), Constant(None)


@dataclass(frozen=True)
class UnknownVersion:
    """Computed from a package's version, in a way that we cannot follow."""

    version_of: str


@dataclass(frozen=True)
class Upstream:
    """A definition in the catalog, or an instance of one."""

    key: str
    path: str  # as the code reached it
    is_instance: bool = False
    is_bound: bool = False  # a method that already has its `self`

    @property
    def instance(self) -> "Upstream":
        return Upstream(self.key, self.path, is_instance=True)

    @property
    def package(self) -> str:
        return self.path.partition(".")[0]


@dataclass(frozen=True)
class SignatureOf:
    """The result of `inspect.signature`, or its parameters."""

    callable: Upstream


class Imported(NamedTuple):
    """A name from a package that is not checked, or from another file of the project."""

    path: str
    folder: str  # of the importing file


@dataclass(frozen=True)
class Keyword:
    """A key that a dict may hold, and so may pass to a call through `**`."""

    name: str
    node: ast.AST
    gates: tuple[tuple[str, int], ...]
    options: Options


@dataclass(frozen=True)
class SkipMarker:
    """Such as `pytest.mark.skipif(...)`."""

    runs_on: Installs
    gates: tuple[tuple[str, int], ...]


@dataclass(eq=False)
class Items:
    """A tuple that holds one of upstream's objects, such as a module and its flag."""

    values: list[Value]


@dataclass(eq=False)
class Class:
    """One of the project's classes."""

    bases: list[Value]
    is_decorated: bool  # and so may get a constructor, as a dataclass does
    members: dict[str, Value] = field(default_factory=dict)
    has_upstream_init: bool = False  # calling it goes straight to upstream's constructor


@dataclass(frozen=True)
class Instance:
    cls: Class


@dataclass(eq=False)
class Function:
    """One of the project's functions."""

    node: ast.FunctionDef | ast.AsyncFunctionDef
    scope: "Scope"  # where it was defined
    defined_on: Installs
    gates: Gates
    cls: Class | None  # for a method
    is_relevant: bool | None = None  # it may reach upstream; None until that is decided
    is_called: bool = False  # as a private helper, by its own file
    escapes_on: Installs = 0  # where it is passed around, so that we cannot see its callers
    summaries: dict[Hashable, "Summary | None"] = field(default_factory=dict)  # by arguments


def union(values: Iterable[Value]) -> Value:
    joined: Value = {}
    for value in values:
        for atom, installs in value.items():
            joined[atom] = joined.get(atom, 0) | installs
    return joined


def atoms_of_type(value: Value, atom_type: type) -> Value:
    return {atom: installs for atom, installs in value.items() if isinstance(atom, atom_type)}


def installs_of(value: Value) -> Installs:
    return functools.reduce(operator.or_, value.values(), 0)


def depends_on_install(value: Value) -> bool:
    """Whether it differs between installs. Only such a value is trusted outside its function."""
    everywhere = installs_of(value)
    if FALSE in value and any(installs != everywhere for installs in value.values()):
        return True  # it can be true only on some
    return any(
        isinstance(atom, Upstream | UnknownVersion | SignatureOf)
        or (isinstance(atom, Constant) and bool(atom.version_of))
        or (isinstance(atom, Constant | Keyword) and installs != everywhere)
        or (isinstance(atom, Keyword) and bool(atom.gates))
        or (isinstance(atom, Items) and any(map(depends_on_install, atom.values)))
        for atom, installs in value.items()
    )


def is_mutable_flag(value: Value) -> bool:
    """Whether it is a plain constant, such as `USE_FP8 = False`, that other code may well set."""
    return any(
        isinstance(atom, Constant) and not isinstance(atom.value, str | tuple | Version)
        for atom in value
    ) and not depends_on_install(value)


def version_of(*values: Value) -> str | None:
    """The package from whose version any of the values was computed."""
    for value in values:
        for atom in value:
            if isinstance(atom, Constant | UnknownVersion) and atom.version_of:
                return atom.version_of
    return None


def truthiness(atom: Hashable) -> bool | None:
    """What `bool` gives for it, or None if we cannot tell."""
    if isinstance(atom, Constant):
        return bool(atom.value)
    is_definition = isinstance(atom, Upstream) and _is_definition(atom)
    return True if is_definition or isinstance(atom, Function | Class) else None


@functools.cache
def _is_definition(atom: Upstream) -> bool:
    """Whether it is a module, class or function, and so never None or false."""
    entries = load(atom.package).entries.get(atom.key, ())
    return not atom.is_instance and all(entry.kind != "value" for entry in entries)


def fold(
    space: InstallSpace, installs: Installs, function: Callable[..., Any], *operands: Value
) -> Value:
    """Apply a pure function to each combination of constants that share an install."""
    package = version_of(*operands)
    combinations: list[tuple[tuple[Any, ...], Installs]] = [((), installs)]
    unknown = 0
    for operand in operands:
        extended = []
        for arguments, shared in combinations:
            for atom, own in operand.items():
                if both := space.meet(shared, own):
                    if isinstance(atom, Constant):
                        extended.append(((*arguments, atom.value), both))
                    else:
                        unknown |= both
        combinations = extended
        if len(combinations) > _MAX_COMBINATIONS:
            return opaque(installs, *operands)
    value: Value = {}
    for arguments, shared in combinations:
        try:
            result = function(*arguments)
            atom = Constant(tuple(result) if isinstance(result, list) else result, package)
            value[atom] = value.get(atom, 0) | shared
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
            unknown |= shared
    return value | opaque(unknown, *operands) if unknown else value


def opaque(installs: Installs, *operands: Value) -> Value:
    """The result of an operation that we do not model. It still depends on the release."""
    signatures = (atom for value in operands for atom in value if isinstance(atom, SignatureOf))
    package = version_of(*operands) or next((atom.callable.package for atom in signatures), None)
    return {UnknownVersion(package) if package else ANY: installs}
