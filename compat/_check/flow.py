"""Follows control flow, keeping the installs that can reach each statement."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from compat._check.calls import Calls
from compat._check.state import Catcher, State, join
from compat._check.values import ANYTHING, Constant, Value

_SWALLOWERS = ("suppress", "raises", "assertRaises", "assertRaisesRegex")


class Flow(Calls):
    outer: Any  # the enclosing scope; None for a module
    returns: list[tuple[Value, State]]
    loop_exits: list[State]

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            if not self.state.live:
                break
            self.statement = node
            getattr(self, f"_run_{type(node).__name__}", self._other)(node)

    def run_from(self, state: State, statements: Sequence[ast.stmt]) -> State:
        self.state = state
        self.run(statements)
        return self.state

    def _run_If(self, node: ast.If) -> None:
        if last_name(node.test) == "TYPE_CHECKING":
            self.run(node.orelse)
            return
        truth = self.truth(node.test)
        before, is_optional = self.state, bool(self.space.meet(truth.true, truth.false))
        body = self.run_from(before.branch(truth.true, truth.gates, is_optional), node.body)
        orelse = self.run_from(before.branch(truth.false, truth.gates, is_optional), node.orelse)
        self.state = join(self.space, before, body, orelse)
        leaves = (truth.true and not body.live) or (truth.false and not orelse.live)
        if not (leaves or isinstance(node.body[-1], ast.Raise | ast.Return)):
            self.state.gates = before.gates

    def _run_Assert(self, node: ast.Assert) -> None:
        self.assume(self.evaluate(node.test), node.test.lineno)

    def _run_Return(self, node: ast.Return) -> None:
        value = self.evaluate(node.value) if node.value else self.here(Constant(None))
        self.returns.append((self.behind_gates(value), self.state.branch(self.state.live)))
        if value.keys() <= {Constant(None), Constant(False)}:
            self.refuse()
        self.state.live = 0

    def _run_Raise(self, node: ast.Raise) -> None:
        self._other(node)
        error = last_name(getattr(node.exc, "func", node.exc))
        if catcher := self.catcher_of(error):
            catcher.states.append(self.state.branch(self.state.live))
        self.refuse()

    def _run_Break(self, node: ast.Break | ast.Continue) -> None:
        self.loop_exits.append(self.state.branch(self.state.live))
        self.state.live = 0

    _run_Continue = _run_Break

    def _run_For(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        # A later pass may find other values, so what the loop assigns is no longer certain.
        _blurred(self.state, node.body)
        if isinstance(node, ast.While):
            self.evaluate(node.test)
        else:
            self.evaluate(node.iter)
            self.bind(node.target, self.here())
        before, outer_exits, self.loop_exits = self.state, self.loop_exits, []
        end = self.run_from(before.branch(before.live), node.body)
        exits, self.loop_exits = self.loop_exits, outer_exits
        finished = join(self.space, before, end, before.branch(before.live))
        self.state = join(self.space, before, self.run_from(finished, node.orelse), *exits)

    _run_AsyncFor = _run_While = _run_For

    def _run_Match(self, node: ast.Match) -> None:
        self.evaluate(node.subject)
        before = self.state
        ends = [self.run_from(before.branch(before.live, {}, True), c.body) for c in node.cases]
        self.state = join(self.space, before, *ends, before.branch(before.live))

    def _run_Try(self, node: ast.Try) -> None:
        before = self.state
        catchers = [Catcher(_error_names(handler.type)) for handler in node.handlers]
        ends = [self.run_from(self._guarded(catchers, node.body), node.orelse)]
        for catcher, handler in zip(catchers, node.handlers, strict=True):
            entry = self._entry(before, catcher, node.body)
            entry.names[handler.name or ""] = {ANYTHING: entry.live}
            if self._lets_failures_out(handler, catcher):
                self.state = before.branch(before.live)
                for failure in catcher.failures:
                    self.fail(failure)
            ends.append(self.run_from(entry, handler.body))
        after = join(self.space, before, *ends)
        goes_on, after.live = after.live, after.live or before.live
        self.run_from(after, node.finalbody)
        self.state.live = self.space.meet(self.state.live, goes_on)

    _run_TryStar = _run_Try

    def _lets_failures_out(self, handler: ast.ExceptHandler, catcher: Catcher) -> bool:
        """One that raises is no fallback. But a function may refuse a feature, as a gate does."""
        last = handler.body[-1]
        is_pointed = self.outer is not None and not catcher.catches("Exception")
        return isinstance(last, ast.Raise) and not (is_pointed and last.exc)

    def _run_With(self, node: ast.With | ast.AsyncWith) -> None:
        catchers = []
        for item in node.items:
            manager = item.context_expr
            self.evaluate(manager)
            if item.optional_vars:
                self.bind(item.optional_vars, self.here())
            if isinstance(manager, ast.Call) and last_name(manager.func) in _SWALLOWERS:
                expects = last_name(manager.func) != "suppress"
                errors = set().union(
                    *map(_error_names, manager.args[:1] if expects else manager.args)
                )
                catchers.append(Catcher(errors, expects_errors=expects))
        before = self.state
        end = self._guarded(catchers, node.body)
        self.state = join(
            self.space, before, end, *(self._entry(before, c, node.body) for c in catchers)
        )

    _run_AsyncWith = _run_With

    def _guarded(self, catchers: list[Catcher], statements: Sequence[ast.stmt]) -> State:
        outer, self.catchers = self.catchers, [*self.catchers, *reversed(catchers)]
        end = self.run_from(self.state.branch(self.state.live), statements)
        self.catchers = outer
        return end

    def _entry(self, before: State, catcher: Catcher, guarded: list[ast.stmt]) -> State:
        """A fallback runs where upstream fails. Any other handler may run anywhere."""
        if catcher.states or (catcher.is_probe and catcher.catches("ModuleNotFoundError")):
            return join(self.space, before.branch(0), *catcher.states)
        return _blurred(before.branch(before.live, {}, True), guarded)


def _blurred(state: State, statements: Iterable[ast.stmt]) -> State:
    """With any value possible for the names that the statements assign."""
    for name in state.names.keys() & assigned(statements):
        state.names[name] = state.names[name] | {ANYTHING: state.live}
    return state


def assigned(statements: Iterable[ast.AST]) -> Iterable[str]:
    for node in statements:
        for target in getattr(node, "targets", None) or [getattr(node, "target", None)]:
            parts = getattr(target, "elts", [target])
            yield from (each.id for each in parts if isinstance(each, ast.Name))
        for block in ("body", "orelse", "handlers", "finalbody"):
            yield from assigned(getattr(node, block, ()))


def last_name(node: ast.expr | None) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _error_names(node: ast.expr | None) -> set[str]:
    if node is None:
        return {"BaseException"}
    names = map(last_name, node.elts if isinstance(node, ast.Tuple) else [node])
    # A variable may hold any of them.
    return {name if name[:1].isupper() and not name.isupper() else "Exception" for name in names}
