"""What an expression may be. A value maps each possibility to the installs on which it holds."""

import ast
import functools
import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compat._check.space import Space

Value = dict[Any, int]  # a possibility is ANYTHING, or one of the classes below
Names = dict[str, Value]
ANYTHING = "anything"


@dataclass(frozen=True)
class Constant:
    value: Any
    version_of: str | None = None  # the package from whose version it was computed


@dataclass(frozen=True)
class Murky:
    """Computed from a package's version, in a way that we cannot follow."""

    version_of: str


@dataclass(frozen=True)
class Upstream:
    """A definition in the catalogue, or an instance of one."""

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
    callable: Upstream


class Imported(NamedTuple):
    """From any other package, or from another file of the project."""

    path: str
    seen_from: str  # the importing file's folder


@dataclass(frozen=True)
class Keyword:
    """A key that a dict may hold, and so may pass on through `**`."""

    name: str
    node: ast.AST
    gates: tuple[tuple[str, int], ...]
    is_optional: bool


@dataclass(frozen=True)
class Skip:
    """A test marker."""

    runs_on: int
    gates: tuple[tuple[str, int], ...]


@dataclass(eq=False)
class Class:
    bases: list[Value]
    is_decorated: bool  # and so may get a constructor, as a dataclass does
    members: Names = field(default_factory=dict)
    shows_upstream: bool = False  # a call of it goes straight to upstream's constructor

    def method(self, name: str) -> "Function | None":
        return next(
            (each for each in self.members.get(name, ()) if isinstance(each, Function)), None
        )


@dataclass(frozen=True)
class Instance:
    """Of one of the project's classes."""

    owner: Class


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef
    scope: Any  # the `Walker` that defined it
    defined_on: int
    gates: dict[str, int]
    owner: Class | None
    is_telling: bool | None = None
    is_called: bool = False
    escapes_on: int = 0  # where it is handed on, so that its callers are not in sight
    summaries: dict[Hashable, Any] = field(default_factory=dict)


def restrict(space: Space, value: Value, installs: int) -> Value:
    return {each: met for each, held in value.items() if (met := space.meet(held, installs))}


def union(values: Iterable[Value]) -> Value:
    joined: Value = {}
    for value in values:
        for each, held in value.items():
            joined[each] = joined.get(each, 0) | held
    return joined


def anywhere(value: Value) -> int:
    return functools.reduce(operator.or_, value.values(), 0)


def depends_on_install(value: Value) -> bool:
    """Only such a value is worth trusting beyond the function that made it."""
    everywhere = anywhere(value)
    return any(
        isinstance(each, Upstream | Murky | SignatureOf)
        or (isinstance(each, Constant) and bool(each.version_of))
        or (isinstance(each, Constant | Keyword) and installs != everywhere)
        or (isinstance(each, Keyword) and bool(each.gates))
        for each, installs in value.items()
    )


def version_of(*values: Value) -> str | None:
    """The package on whose version any of them depends."""
    for value in values:
        for each in value:
            if isinstance(each, Constant | Murky) and each.version_of:
                return each.version_of
    return None
