"""A call that asks what is installed, and what the answers to such calls are made of."""

import ast
from collections.abc import Callable
from typing import NamedTuple

from compat._check.expressions import Expressions
from compat._check.state import Catcher
from compat._check.values import ANYTHING, Constant, Upstream, Value, union


class Call(NamedTuple):
    scope: Expressions
    node: ast.Call
    arguments: list[Value]
    keywords: dict[str, Value]
    package: str  # the one that the function's name mentions

    def text(self, position: int) -> str | None:
        """The argument, if it is one known string."""
        possibilities = list(self.arguments[position]) if position < len(self.arguments) else []
        match possibilities:
            case [Constant(str(text))]:
                return text
        return None

    def upstream_path(self) -> str | None:
        path = self.text(0) or ""
        is_dotted = all(part.isidentifier() for part in path.split("."))
        return path if is_dotted and path.partition(".")[0] in self.scope.space.ranges else None


Idiom = Callable[[Call], Value | None]


def tried(call: Call, step: Callable[[], Value], otherwise: Value) -> Value:
    """The step's result where it works, and the other value where it raises."""
    scope, catcher = call.scope, Catcher({"Exception"})
    live, kept = scope.state.live, len(scope.failures)
    scope.catchers.append(catcher)
    value = step()
    scope.catchers.pop()
    scope.state.live = live
    del scope.failures[kept:]  # asking is no fault, even where the answer is always no
    failed = (dict.fromkeys(otherwise, state.live) for state in catcher.states)
    return union((value, *failed))


def exists(value: Value, is_certain: bool = False) -> Value:
    """True for each object. Unless `is_certain`, what may be anything stays so."""
    is_object = {k: isinstance(k, Upstream) or (is_certain and k == ANYTHING) for k in value}
    return union({Constant(True) if is_object[k] else k: v} for k, v in value.items())
