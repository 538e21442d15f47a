"""Evaluates expressions, as far as releases decide them."""

import ast
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from compat._check import computing, upstream
from compat._check.references import References
from compat._check.space import PACKAGES, VENDOR, VENDORS
from compat._check.state import UNREADABLE, Failure, add_gates, join
from compat._check.values import (
    ANYTHING,
    Class,
    Constant,
    Function,
    Imported,
    Instance,
    Keyword,
    Murky,
    SignatureOf,
    Skip,
    Upstream,
    Value,
    restrict,
    union,
    version_of,
)

# What these are under CUDA and under ROCm.
_BY_VENDOR = {
    "torch.version.hip": (None, "7"),
    "torch.utils.cpp_extension.IS_HIP_EXTENSION": (False, True),
    "compat.probe().te.vendor": ("cuda", "rocm"),
}
_PROBED = {f"compat.probe().{name}.version": package for name, package in PACKAGES.items()}


class Truth(NamedTuple):
    """The installs on which a condition can hold, and those on which it can fail."""

    true: int
    false: int
    gates: dict[str, int]


class Expressions(References, ABC):
    @abstractmethod
    def lookup(self, name: str) -> Value | None:
        """None for a built-in, or a name that is not bound."""

    @abstractmethod
    def follow(self, value: Value) -> Value:
        """With what other files of the project define, in place of the names imported from them."""

    @abstractmethod
    def read_member(self, value: Value) -> Value:
        """A property's result, or else the value as far as it can be trusted."""

    @abstractmethod
    def bind(self, target: ast.expr, value: Value) -> None: ...

    @abstractmethod
    def note_mistake(self, node: ast.Call, message: str, remedy: str) -> None: ...

    def evaluate(self, node: ast.AST) -> Value:
        if not self.state.live:
            return {}
        method: Callable[[ast.AST], Value] = getattr(self, f"_{type(node).__name__}", self._other)
        return method(node)

    def truth(self, node: ast.expr) -> Truth:
        return self.truth_of(self.evaluate(node), node.lineno)

    def truth_of(self, value: Value, line: int) -> Truth:
        true, false, gates = 0, 0, {}
        for each, installs in self.follow(value).items():
            if isinstance(each, Murky):
                gates[each.version_of] = UNREADABLE
            elif isinstance(each, Constant) and each.version_of:
                gates.setdefault(each.version_of, line)
            verdict = _verdict(each)
            true |= 0 if verdict is False else installs
            false |= 0 if verdict else installs
        live = self.state.live
        return Truth(self.space.meet(true, live), self.space.meet(false, live), gates)

    def assume(self, value: Value, line: int) -> Value:
        """Go on only where the value is true, as after an `assert`."""
        truth = self.truth_of(value, line)
        self.go_on_with(truth.true)
        self.state.gates = add_gates(self.state.gates, truth.gates)
        return value

    def compute(self, function: Callable[..., Any], *operands: Value) -> Value:
        return computing.compute(self.space, self.state.live, function, *map(self.follow, operands))

    def get_attribute(self, value: Value, name: str, node: ast.AST | None) -> Value:
        """With no node to blame, the installs that lack the attribute are only left out."""
        live = self.state.live
        failure = (
            Failure("attribute", "AttributeError", "", "", "", 0, live, node) if node else None
        )
        results = []
        for owner, installs in self.follow(value).items():
            own = {owner: installs}
            match owner:
                case Upstream() if name == "__version__" and owner.key == f"{owner.package}:":
                    results.append(computing.versions(self.space, installs, owner.package, str))
                case Upstream():
                    results.append(self.attribute(own, name, failure))
                case Imported():
                    results.append(self.imported(f"{owner.path}.{name}", owner.seen_from, installs))
                case Instance() | Class():
                    cls = owner.owner if isinstance(owner, Instance) else owner
                    results.append(self.member([{cls: installs}], name, installs))
                case SignatureOf() if name in ("parameters", "args"):
                    results.append(own)
                case Constant() if name in computing.ATTRIBUTES:
                    results.append(self.compute(operator.attrgetter(name), own))
                case _:
                    results.append(computing.opaque(installs, own))
        return union(results)

    def member(self, classes: list[Value], name: str, installs: int) -> Value:
        """What the first of the classes that has the name gives for it, bound to an instance."""
        found: Value = {}
        for each, held in (
            restrict(self.space, self.follow(classes[0]), installs).items() if classes else ()
        ):
            own: Value = {ANYTHING: held}
            if isinstance(each, Upstream):
                own = self.attribute({each.instance: held}, name, None)
            elif isinstance(each, Class) and name in each.members:
                own = self.read_member(restrict(self.space, each.members[name], held))
            elif isinstance(each, Class) and not (each.is_decorated and name == "__init__"):
                own = self.member([*each.bases, *classes[1:]], name, held)
            found = union((found, own))
        return found or {ANYTHING: installs}

    def imported(self, path: str, seen_from: str, installs: int) -> Value:
        if path in _BY_VENDOR:
            held = (self.space.only(installs, VENDOR, VENDORS[each]) for each in ("cuda", "rocm"))
            pairs = zip(map(Constant, _BY_VENDOR[path]), held, strict=True)
            return {each: where for each, where in pairs if where}
        if path in _PROBED:
            return computing.versions(self.space, installs, _PROBED[path], lambda version: version)
        return {Imported(path, seen_from): installs}

    def has_keyword(self, callee: Upstream, installs: int, keyword: str) -> Value:
        results = []
        for parameters, releases in upstream.signatures(callee):
            held = self.space.only(installs, callee.package, releases)
            answer = parameters and Constant(keyword in parameters.keywords)
            if upstream.is_rocm_keyword(callee, keyword):
                results.append(
                    self.imported("torch.utils.cpp_extension.IS_HIP_EXTENSION", "", held)
                )
            elif held:
                results.append({answer or ANYTHING: held})
        return union(results)

    def keyword(self, name: str, node: ast.AST) -> Value:
        return self.here(
            Keyword(name, node, tuple(self.state.gates.items()), self.state.is_optional)
        )

    def _other(self, node: ast.AST) -> Value:
        operands = [self.evaluate(child) for child in ast.iter_child_nodes(node) if child._fields]
        return computing.opaque(self.state.live, *operands)

    def _JoinedStr(self, node: ast.JoinedStr) -> Value:
        """A text that only mentions a version is no gate."""
        self._other(node)
        return self.here()

    def _Constant(self, node: ast.Constant) -> Value:
        return {Constant(node.value): self.state.live}

    def _Name(self, node: ast.Name) -> Value:
        value = self.lookup(node.id)
        return self.here() if value is None else _handed_on(value)

    def _Attribute(self, node: ast.Attribute) -> Value:
        return _handed_on(self.attribute_of(node, self.evaluate(node.value)))

    def attribute_of(self, node: ast.Attribute, owner: Value) -> Value:
        is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
        stored = self.lookup(f"self.{node.attr}") if is_own else None
        return self.get_attribute(owner, node.attr, node) if stored is None else stored

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.bind(node.target, value := self.evaluate(node.value))
        return value

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.evaluate(node.operand)
        if not isinstance(node.op, ast.Not):
            return (
                self.compute(operator.neg, value) if isinstance(node.op, ast.USub) else self.here()
            )
        return self.compute(operator.not_, _as_constants(self.follow(value)))

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        """Each operand runs only where those before it did not settle the result."""
        before, settled, results = self.state, [], []
        settles = isinstance(node.op, ast.Or)
        self.state = before.branch(before.live)
        for operand in node.values[:-1]:
            value = self.follow(self.evaluate(operand))
            truth = self.truth_of(value, operand.lineno)
            stops, goes_on = truth[:2] if settles else truth[1::-1]
            results += [
                {
                    each
                    if _verdict(each) is settles or isinstance(each, Murky)
                    else Constant(settles): met
                }
                for each, met in restrict(self.space, value, stops).items()
                if _verdict(each) in (settles, None)
            ]
            settled.append(self.state.branch(stops))
            self.state = self.state.branch(goes_on, truth.gates)
        results.append(self._decided_by_gates(self.evaluate(node.values[-1]), before.gates))
        self.state = join(self.space, before, self.state, *settled)
        self.state.gates = before.gates
        return union(results)

    def _decided_by_gates(self, value: Value, earlier: dict[str, int]) -> Value:
        """Marks a result as decided by a version, so that a test of it counts as a gate."""
        package = next((p for p, line in self.state.gates.items() if earlier.get(p) != line), None)
        if package is None or ANYTHING not in value:
            return value
        either = {Constant(each, package): value[ANYTHING] for each in (True, False)}
        return union(({k: v for k, v in value.items() if k != ANYTHING}, either))

    def _IfExp(self, node: ast.IfExp) -> Value:
        truth, results, ends = self.truth(node.test), [], []
        before = self.state
        for live, side in ((truth.true, node.body), (truth.false, node.orelse)):
            self.state = before.branch(live, truth.gates, bool(self.space.meet(*truth[:2])))
            results.append(self.evaluate(side))
            ends.append(self.state)
        self.state = join(self.space, before, *ends)
        self.state.gates = before.gates
        return union(results)

    def _Compare(self, node: ast.Compare) -> Value:
        operands = [self.follow(self.evaluate(each)) for each in (node.left, *node.comparators)]
        match node.ops, node.left, node.comparators:
            case [ast.Is() | ast.IsNot()], _, [ast.Constant(None)]:
                operands[0] = _as_constants(operands[0])
            case [ast.In() | ast.NotIn() as test], ast.Constant(str(name)), _:
                answers = [
                    self.has_keyword(each.callable, installs, name)
                    for each, installs in operands[1].items()
                    if isinstance(each, SignatureOf)
                ]
                if answers:
                    negate = isinstance(test, ast.NotIn)
                    return self.compute(operator.not_ if negate else bool, union(answers))
        tests = [computing.COMPARISONS[type(each)] for each in node.ops]

        def compare(*values: Any) -> bool:
            return all(test(*values[at : at + 2]) for at, test in enumerate(tests))

        return self.compute(compare, *operands)

    def _Tuple(self, node: ast.Tuple | ast.List) -> Value:
        items = [self.evaluate(each) for each in node.elts]
        skips = [{k: v for k, v in item.items() if isinstance(k, Skip)} for item in items]
        if any(skips):
            return union(skips)
        # A list can change, so only one that holds a version is worth following.
        if len(items) > 4 or (isinstance(node, ast.List) and not version_of(*items)):
            return computing.opaque(self.state.live, *items)
        return computing.compute(self.space, self.state.live, lambda *each: each, *items)

    _List = _Tuple

    def _Subscript(self, node: ast.Subscript) -> Value:
        value = self.evaluate(node.value)
        if not isinstance(node.slice, ast.Slice):
            index = self.evaluate(node.slice)
            return (
                self.compute(operator.getitem, value, index) if version_of(value) else self.here()
            )
        parts = (node.slice.lower, node.slice.upper, node.slice.step)
        bounds = [self.evaluate(each) if each else self.here(Constant(None)) for each in parts]
        if not version_of(value):
            return self.here()
        return self.compute(lambda whole, *each: whole[slice(*each)], value, *bounds)

    def _Dict(self, node: ast.Dict) -> Value:
        found = [self.here()]
        for key, item in zip(node.keys, node.values, strict=True):
            value = self.evaluate(item)
            if key is None:
                found.append(keywords_in(value))
            elif isinstance(key, ast.Constant) and isinstance(key.value, str):
                found.append(self.keyword(key.value, key))
            else:
                self.evaluate(key)
        return union(found)

    def _Lambda(self, node: ast.Lambda) -> Value:
        return self._in_own_scope([each.arg for each in parameters_of(node.args)], [node.body])

    def _ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Value:
        source = self.evaluate(node.generators[0].iter)
        if version_of(source) and re.fullmatch(
            r"int\(\w+\)", ast.unparse(getattr(node, "elt", node))
        ):
            return self.compute(computing.as_numbers, source)
        targets = (each for loop in node.generators for each in ast.walk(loop.target))
        names = [each.id for each in targets if isinstance(each, ast.Name)]
        tests = [test for loop in node.generators for test in loop.ifs]
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._in_own_scope(names, [*(loop.iter for loop in node.generators[1:]), *parts], tests)
        return computing.opaque(self.state.live, source)

    _SetComp = _GeneratorExp = _DictComp = _ListComp

    def _in_own_scope(
        self, names: list[str], parts: list[ast.expr], tests: list[ast.expr] | None = None
    ) -> Value:
        before = self.state
        self.state = before.branch(before.live)
        self.state.names |= dict.fromkeys(names, self.here())
        for test in tests or ():
            truth = self.truth(test)
            self.state = self.state.branch(truth.true, truth.gates)
        for part in parts:
            self.evaluate(part)
        self.state = before
        return self.here()


def parameters_of(arguments: ast.arguments) -> list[ast.arg]:
    named = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
    return [*named, *filter(None, (arguments.vararg, arguments.kwarg))]


def keywords_in(value: Value) -> Value:
    return {each: installs for each, installs in value.items() if isinstance(each, Keyword)}


def _verdict(possibility: Hashable) -> bool | None:
    if isinstance(possibility, Constant):
        return bool(possibility.value)
    is_object = isinstance(possibility, Upstream) and upstream.is_object(possibility)
    return True if is_object or isinstance(possibility, Function | Class) else None


def _as_constants(value: Value) -> Value:
    """For tests of truth and of None, in which a class or function stands for True."""
    return union(
        {Constant(True) if _verdict(k) and not isinstance(k, Constant) else k: v}
        for k, v in value.items()
    )


def _handed_on(value: Value) -> Value:
    for each, installs in value.items():
        if isinstance(each, Function):
            each.escapes_on |= installs
    return value
