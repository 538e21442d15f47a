"""Imports, attributes and calls that reach into upstream, and the failures that they meet."""

import ast
from collections.abc import Hashable

from compat._check import upstream
from compat._check.space import VENDOR, VENDORS, Space
from compat._check.state import UNREADABLE, Catcher, Failure, State
from compat._check.values import ANYTHING, Constant, Keyword, Murky, Upstream, Value, union
from compat._registry.catalogue.queries import UNKNOWN

_BEHIND_A_GATE = "{} fails on some releases, and is behind a version gate that cannot be evaluated"


class References:
    """Holds the state of one scope. Failures go to the nearest catcher, or else are kept."""

    def __init__(self, space: Space, state: State, patched: set[tuple[str, str]]) -> None:
        self.space, self.state = space, state
        self.patched = patched  # the keys and attributes that this file assigns
        self.catchers: list[Catcher] = []
        self.failures: list[Failure] = []
        self.statement: ast.stmt | None = None
        self._entered_on = state.live
        # By package, the releases that the code turns away under some option. We cannot match
        # one test of an option with another, so optional code is trusted not to run on them.
        self.refused: dict[str, int] = {}

    def here(self, possibility: Hashable = ANYTHING) -> Value:
        return {possibility: self.state.live}

    def note_unchecked(self, node: ast.AST, why: str) -> None:
        raise NotImplementedError

    def behind_gates(self, value: Value) -> Value:
        """A constant that is chosen behind an unreadable gate tells as little as the gate."""
        for package, line in self.state.gates.items():
            if line == UNREADABLE and all(isinstance(each, Constant) for each in value):
                return self.here(Murky(package))
        return value

    def refuse(self) -> None:
        """The code leaves here, by raising, skipping or saying no."""
        for package in self.space.ranges if self.state.is_optional else ():
            here = self.space.choices(self.state.live, package)
            if here != self.space.choices(self._entered_on, package):
                self.add_refused({package: here})
        self.state.live = 0

    def go_on_with(self, installs: int) -> None:
        """The code leaves here on all others."""
        live, self.state.live = self.state.live, self.space.meet(self.state.live, installs)
        for package in self.space.ranges if self.state.is_optional and self.state.live else ():
            self.add_refused({package: self.space.choices(live & ~self.state.live, package)})

    def add_refused(self, refused: dict[str, int]) -> None:
        for package, releases in refused.items():
            self.refused[package] = self.refused.get(package, 0) | releases

    def catcher_of(self, error: str) -> Catcher | None:
        return next((each for each in reversed(self.catchers) if each.catches(error)), None)

    def fail(self, failure: Failure) -> None:
        installs = self.space.meet(failure.installs, self.state.live)
        package = failure.path.partition(".")[0]
        gate = self.state.gates.get(package)
        if not installs:
            return
        failure = failure._replace(
            installs=installs,
            statement=failure.statement or self.statement,
            gate=failure.gate or gate,
            is_optional=failure.is_optional or self.state.is_optional,
        )
        is_refused = not self.space.choices(installs, package) & ~self.refused.get(package, 0)
        is_raised = failure.kind not in ("unsatisfied", "ignored")
        if is_raised and (catcher := self.catcher_of(failure.error)):
            catcher.states.append(self.state.branch(installs))
            catcher.failures.append(failure)
            self.state.live = self.space.without(self.state.live, failure.dimension, installs)
        elif gate == UNREADABLE:
            self.note_unchecked(failure.node, _BEHIND_A_GATE.format(failure.path))
        elif not (is_refused and failure.is_optional):
            self.failures.append(failure)

    def import_module(self, path: str, node: ast.AST, name: str = "") -> Value:
        """`import path`, or `from path import name`."""
        package, whole = path.partition(".")[0], f"{path}.{name}".removesuffix(".")
        for catcher in self.catchers:
            catcher.is_probe = True
        outcomes = upstream.module(path)
        is_rocm = upstream.is_rocm_only(path)
        works_on = sum(held for key, held in outcomes.items() if key)
        reached_on = self.state.live
        failure = Failure("import", "ModuleNotFoundError", whole, "", package, 0, reached_on, node)
        if model := upstream.unlisted_part(path):  # only its presence is known, so it is one fault
            failure = failure._replace(path=model, node=self.statement or node)
        value = self._split(outcomes, reached_on, failure, path, is_rocm)
        if name:
            owners = [Upstream(key, path) for key in outcomes if key and key != UNKNOWN]
            is_rocm |= any(upstream.is_rocm_only(owner, name) for owner in owners)
            for owner in owners:
                works_on &= ~(outcomes[owner.key] & upstream.attribute(owner, name).get(None, 0))
            value = self.attribute(value, name, failure._replace(error="ImportError"))
        guard = self.catcher_of("ModuleNotFoundError")
        is_caught = guard and not guard.expects_errors
        if is_caught and not is_rocm and not works_on & self.space.ranges[package]:
            self._unsatisfied(failure._replace(kind="unsatisfied", installs=reached_on))
        return value

    def _unsatisfied(self, failure: Failure) -> None:
        is_readable = self.state.gates.get(failure.dimension) != UNREADABLE
        if is_readable and not self.is_for_the_fork(failure.installs):
            self.failures.append(failure._replace(statement=self.statement))

    def attribute(self, value: Value, name: str, failure: Failure | None) -> Value:
        """With no failure to raise, the installs that lack it are only left out."""
        results = []
        for owner, installs in value.items():
            if not isinstance(owner, Upstream) or (owner.key, name) in self.patched:
                results.append({ANYTHING: installs})
                continue
            path = f"{owner.path}.{name}"
            own = failure and failure._replace(path=path, dimension=owner.package)
            outcomes, is_rocm = upstream.attribute(owner, name), upstream.is_rocm_only(owner, name)
            results.append(self._split(outcomes, installs, own, path, is_rocm, owner.is_instance))
        return union(results)

    def _split(
        self,
        outcomes: upstream.Outcomes,
        installs: int,
        failure: Failure | None,
        path: str,
        is_rocm: bool,
        is_bound: bool = False,
    ) -> Value:
        found: Value = {}
        for key, releases in outcomes.items():
            held = self.space.only(installs, path.partition(".")[0], releases)
            if held and key is None:
                is_new = len(outcomes) == 1 and self.is_for_the_fork(held)
                held = self._miss(failure, held, is_rocm or is_new)
            if held:
                is_listed = key and key != UNKNOWN
                each = Upstream(str(key), path, is_bound=is_bound) if is_listed else ANYTHING
                found[each] = found.get(each, 0) | held
        return found

    def _miss(self, failure: Failure | None, installs: int, is_rocm: bool) -> int:
        """Fail on the installs, and return those among them on which AMD's fork has it."""
        lacking = self.space.only(installs, VENDOR, VENDORS["cuda"]) if is_rocm else installs
        if failure and lacking:
            dimension = VENDOR if is_rocm else failure.dimension
            self.fail(failure._replace(installs=lacking, dimension=dimension))
        return self.space.only(installs, VENDOR, VENDORS["rocm"]) if is_rocm else 0

    def is_for_the_fork(self, installs: int) -> bool:
        """We know only some of the fork's own names, so there an unheard-of one may exist."""
        return self.space.choices(installs, VENDOR) == VENDORS["rocm"]

    def call(
        self, callee: Upstream, installs: int, call: upstream.Call, keywords: Value, node: ast.AST
    ) -> None:
        """`keywords` has those that are written out, and those that `**` may bring."""
        package, known = callee.package, upstream.signatures(callee)
        for parameters, releases in known:
            held = self.space.only(installs, package, releases)
            if not held or parameters is None:
                continue
            failure = Failure(
                "arguments", "TypeError", callee.path, "", package, held, installs, node
            )
            for problem in upstream.wrong_arguments(parameters, call):
                self.fail(failure._replace(argument=problem))
            for keyword, passed_on in () if parameters.more_keywords else keywords.items():
                if not isinstance(keyword, Keyword) or keyword.name in parameters.keywords:
                    continue
                gate, passed_on = dict(keyword.gates).get(package), self.space.meet(held, passed_on)
                is_new = not any(each and keyword.name in each.keywords for each, _ in known)
                is_rocm = upstream.is_rocm_keyword(callee, keyword.name)
                if not passed_on or (is_new and parameters.drops_keywords):
                    continue
                if gate == UNREADABLE:
                    use = f"{callee.path}({keyword.name})"
                    self.note_unchecked(keyword.node, _BEHIND_A_GATE.format(use))
                else:
                    wrong = failure._replace(
                        kind="ignored" if parameters.drops_keywords else "keyword",
                        argument=keyword.name,
                        node=keyword.node,
                        gate=gate,
                        is_optional=keyword.is_optional,
                    )
                    self._miss(
                        wrong, passed_on, is_rocm or (is_new and self.is_for_the_fork(passed_on))
                    )
