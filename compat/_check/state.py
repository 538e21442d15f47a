"""What is known at one point of a file: the installs that get there, and the names in scope."""

import ast
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from compat._check.space import Space
from compat._check.values import Names, restrict, union

# In place of a gate's line, where the gate could not be evaluated. What it guards is no finding.
UNREADABLE = 0
_BASES = {"ModuleNotFoundError": ("ImportError",)}


class Failure(NamedTuple):
    """An exception that some installs raise."""

    kind: str  # as a finding has it
    error: str
    path: str
    argument: str  # the keyword, or what is wrong with the arguments
    dimension: str  # the package, or the vendor
    installs: int
    reached_on: int
    node: ast.AST
    statement: ast.stmt | None = None
    gate: int | None = None
    is_optional: bool = False


class Mistake(NamedTuple):
    """A call of te-compat that can succeed on no install."""

    node: ast.Call
    statement: ast.stmt | None
    message: str
    remedy: str


class Unchecked(NamedTuple):
    """Code that may fail, where the checker cannot tell. It gets a warning."""

    node: ast.AST
    statement: ast.stmt | None
    why: str


@dataclass
class State:
    live: int
    names: Names
    gates: dict[str, int] = field(default_factory=dict)  # by package, the last gate's line
    is_optional: bool = False  # it is behind a condition that releases do not decide

    def branch(
        self, live: int, gates: dict[str, int] | None = None, is_optional: bool = False
    ) -> "State":
        gates = add_gates(self.gates, gates) if gates else self.gates
        return State(live, dict(self.names), gates, self.is_optional or is_optional)


def add_gates(gates: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    return gates | more | {name: line for name, line in gates.items() if line == UNREADABLE}


def join(space: Space, before: State, *branches: State) -> State:
    """The state after branches that left `before`."""
    alive = [each for each in branches if each.live]
    if len(alive) < 2:
        only = alive[0] if alive else before.branch(0, branches[0].gates if branches else None)
        return replace(only, is_optional=before.is_optional)
    first, *others = alive
    names, live = first.names, first.live
    for other in others:
        changed = [name for name, value in other.names.items() if names.get(name) is not value]
        for name in (*changed, *(names.keys() - other.names.keys())):
            sides = ((names.get(name, {}), live), (other.names.get(name, {}), other.live))
            names[name] = union(restrict(space, *side) for side in sides)
        live |= other.live
    return State(live, names, before.gates, before.is_optional)


@dataclass
class Catcher:
    """An `except` clause, or a context manager that swallows errors."""

    errors: set[str]
    states: list[State] = field(default_factory=list)  # one for each failure that lands here
    failures: list[Failure] = field(default_factory=list)
    expects_errors: bool = False  # as a test does
    is_probe: bool = False  # what it guards imports from a package that we check

    def catches(self, error: str) -> bool:
        family = {error, *_BASES.get(error, ()), "Exception", "BaseException"}
        return not self.errors.isdisjoint(family)
