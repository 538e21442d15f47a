"""The expression visitor: evaluates an expression to an abstract value."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from compat._check.calls import as_integers, evaluate_call, keyword_of
from compat._check.references import get_attribute, get_item, get_member, has_parameter
from compat._check.scope import Call, Condition, Environment, Scope, join
from compat._check.sources import last_name, parameters_of
from compat._check.values import (
    ANY,
    NOT_NONE,
    TRUE,
    Constant,
    Function,
    Gates,
    Installs,
    Items,
    Keyword,
    Options,
    SignatureOf,
    SkipMarker,
    UnknownVersion,
    Upstream,
    Value,
    atoms_of_type,
    fold,
    opaque,
    truthiness,
    union,
    version_of,
)

RICH_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = RICH_COMPARISONS | {
    ast.Is: operator.eq,  # equal constants are one atom here
    ast.IsNot: operator.ne,
    ast.In: lambda item, collection: item in collection,
    ast.NotIn: lambda item, collection: item not in collection,
}
_MAX_FOLDED_ITEMS = 4  # of a tuple: enough for a version
_MAX_TEXT = 500  # characters that an f-string keeps: enough for a dotted path


def evaluate(scope: Scope, node: ast.AST) -> Value:
    if not scope.env.reachable:
        return {}
    match node:
        case ast.Name(name):
            return _escape(scope.lookup(name) or scope.unknown())
        case ast.Attribute(owner):
            return _escape(_attribute_of(scope, node, evaluate(scope, owner)))
        case ast.Constant(constant):
            return scope.value(Constant(constant))
        case ast.Call():
            return _visit_call(scope, node)
        case ast.Subscript():
            return _visit_subscript(scope, node)
        case ast.Compare():
            return _visit_compare(scope, node)
        case ast.Tuple() | ast.List():
            return _visit_sequence(scope, node)
        case ast.Dict():
            return _visit_dict(scope, node)
        case ast.BoolOp():
            return _visit_bool_op(scope, node)
        case ast.IfExp():
            return _visit_if_exp(scope, node)
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
            return _visit_comprehension(scope, node)
        case ast.NamedExpr(ast.Name(name), source):
            value = evaluate(scope, source)
            scope.assign(name, value)
            return value
        case ast.UnaryOp(ast.Not(), operand):
            value = scope.follow_imports(evaluate(scope, operand))
            return scope.fold(operator.not_, _definitions_as_true(value))
        case ast.UnaryOp(ast.USub(), operand):
            return scope.fold(operator.neg, evaluate(scope, operand))
        case ast.UnaryOp():
            visit_children(scope, node)
            return scope.unknown()
        case ast.JoinedStr(parts):
            texts = [evaluate(scope, part) for part in parts]
            if version_of(*texts):  # a text that only mentions a version is no gate
                return scope.unknown()
            return scope.fold(lambda *strings: "".join(strings)[:_MAX_TEXT], *texts)
        case ast.FormattedValue(inner, conversion=-1, format_spec=None):
            return evaluate(scope, inner)
        case ast.Lambda(parameters, body):
            for default in filter(None, (*parameters.defaults, *parameters.kw_defaults)):
                evaluate(scope, default)
            _visit_nested(scope, [parameter.arg for parameter in parameters_of(parameters)], [body])
            return scope.unknown()
    return visit_children(scope, node)


def evaluate_condition(scope: Scope, node: ast.expr) -> Condition:
    true, false, gates = scope.condition(evaluate(scope, node), node.lineno)
    for tests, installs in scope.env.ruled_out:
        if tests <= set(map(ast.unparse, _conjuncts(node))):
            true = scope.space.without(true, installs)
    return Condition(true, false, gates)


def else_branch(
    scope: Scope, test: ast.expr, condition: Condition, options: Options
) -> Environment:
    """The environment where the test is false. Of `a and is_old` it knows what that says of `a`."""
    (true, false, gates), before = condition, scope.env
    env = before.branch(false, gates, options)
    if len(parts := _conjuncts(test)) > 1 and true != false and scope.space.meet(true, false):
        scope.env = before.branch(true, gates, options)
        undecided = [part for part in parts if evaluate_condition(scope, part).false]
        scope.env = before
        if undecided:
            env.ruled_out += ((frozenset(map(ast.unparse, undecided)), true),)
    return env


def _conjuncts(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def options_of(scope: Scope, test: ast.expr, undecided_on: Installs) -> Options:
    """What a test reads, such as `fp8` for `self.config.fp8`, unless the install decides it."""
    nodes = [node for node in ast.walk(test) if isinstance(node, ast.expr)] if undecided_on else []
    qualifiers = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    qualifiers |= {node.func for node in nodes if isinstance(node, ast.Call) and node.args}
    names = (last_name(node) for node in nodes if node not in qualifiers)
    options = {name.strip("_") for name in names if name}
    return frozenset(options.union(*(scope.module.copied_from.get(name, ()) for name in options)))


def visit_children(scope: Scope, node: ast.AST) -> Value:
    """Check the operands of a node that we do not model."""
    operands = [evaluate(scope, child) for child in ast.iter_child_nodes(node) if child._fields]
    return opaque(scope.env.reachable, *operands)


def _attribute_of(scope: Scope, node: ast.Attribute, owner: Value) -> Value:
    is_on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
    stored = scope.lookup(f"self.{node.attr}") if is_on_self else None
    return get_attribute(scope, owner, node.attr, node) if stored is None else stored


def _escape(value: Value) -> Value:
    """Mark the functions in a value that is read other than to call it."""
    for atom, installs in value.items():
        if isinstance(atom, Function):
            atom.escapes_on |= installs
    return value


def _visit_call(scope: Scope, node: ast.Call) -> Value:
    receiver = None
    match node.func:
        case ast.Attribute(ast.Call(ast.Name("super")), name):
            bases = scope.cls.bases if scope.cls else []
            callee = get_member(scope, bases, name, scope.env.reachable)
        case ast.Attribute(owner) as method:
            receiver = evaluate(scope, owner)
            callee = _attribute_of(scope, method, receiver)
        case ast.Name(name):
            callee = scope.lookup(name) or scope.unknown()
        case other:
            callee = evaluate(scope, other)
    arguments = [evaluate(scope, argument) for argument in node.args]
    keywords = {item.arg: evaluate(scope, item.value) for item in node.keywords if item.arg}
    dicts = (evaluate(scope, item.value) for item in node.keywords if not item.arg)
    unpacked = [atoms_of_type(value, Keyword) for value in dicts]
    if not scope.env.reachable:
        return {}
    return evaluate_call(Call(scope, node, arguments, keywords, unpacked, receiver), callee)


def _definitions_as_true(value: Value, *others: str) -> Value:
    """Replace modules, classes and functions with True, so that `not` and `is None` fold."""
    definitions = (atom for atom in value if truthiness(atom) and not isinstance(atom, Constant))
    true = {*definitions, *others}
    return union({TRUE if atom in true else atom: installs} for atom, installs in value.items())


def _visit_bool_op(scope: Scope, node: ast.BoolOp) -> Value:
    """Evaluate each operand only on the installs where no earlier one short-circuits."""
    stops_if = isinstance(node.op, ast.Or)
    before, exits, results = scope.env, [], []
    scope.env = before.copy()
    for operand in node.values[:-1]:
        value = scope.follow_imports(evaluate(scope, operand))
        true, false, gates = scope.condition(value, operand.lineno)
        stops_on, continues_on = (true, false) if stops_if else (false, true)
        for atom, installs in scope.space.restrict(value, stops_on).items():
            if truthiness(atom) is stops_if or isinstance(atom, UnknownVersion):
                results.append({atom: installs})
            elif truthiness(atom) is None:
                results.append({Constant(stops_if): installs})
        exits.append(scope.env.branch(stops_on))
        scope.env = scope.env.branch(continues_on, gates)
    results.append(_mark_as_gated(scope, evaluate(scope, node.values[-1]), before.gates))
    scope.env = join(scope.space, before, scope.env, *exits)
    scope.env.gates = before.gates
    return union(results)


def _mark_as_gated(scope: Scope, value: Value, earlier: Gates) -> Value:
    """Tie the last operand of `gate and flag` to the version, so that testing it is a gate too."""
    passed = (package for package, line in scope.env.gates.items() if earlier.get(package) != line)
    package = next(passed, None)
    if package is None or ANY not in value:
        return value
    known = {atom: installs for atom, installs in value.items() if atom != ANY}
    return union((known, {Constant(truth, package): value[ANY] for truth in (True, False)}))


def _visit_if_exp(scope: Scope, node: ast.IfExp) -> Value:
    true, false, gates = evaluate_condition(scope, node.test)
    before, options = scope.env, options_of(scope, node.test, scope.space.meet(true, false))
    results, ends = [], []
    for reachable, side in ((true, node.body), (false, node.orelse)):
        scope.env = before.branch(reachable, gates, options)
        results.append(evaluate(scope, side))
        ends.append(scope.env)
    scope.env = join(scope.space, before, *ends)
    scope.env.gates = before.gates
    return union(results)


def _visit_compare(scope: Scope, node: ast.Compare) -> Value:
    left, *others = [
        scope.follow_imports(evaluate(scope, operand)) for operand in (node.left, *node.comparators)
    ]
    match node.ops, node.left, node.comparators:
        case [ast.Is() | ast.IsNot()], _, [ast.Constant(None)]:
            left = _definitions_as_true(left, NOT_NONE)
        case [ast.In() | ast.NotIn() as op], ast.Constant(str(name)), _:
            if answer := has_parameter(scope, atoms_of_type(others[0], SignatureOf), name):
                return scope.fold(bool if isinstance(op, ast.In) else operator.not_, answer)
    tests = [_COMPARISONS[type(op)] for op in node.ops]

    def compare(*operands: Any) -> bool:
        return all(test(operands[i], operands[i + 1]) for i, test in enumerate(tests))

    return scope.fold(compare, left, *others)


def _visit_sequence(scope: Scope, node: ast.Tuple | ast.List) -> Value:
    items = [evaluate(scope, item) for item in node.elts]
    if markers := union(atoms_of_type(item, SkipMarker) for item in items):
        return markers
    # A list can change, so only one that holds a version is worth following.
    if len(items) > _MAX_FOLDED_ITEMS or (isinstance(node, ast.List) and not version_of(*items)):
        return opaque(scope.env.reachable, *items)
    atoms = [atom for item in items for atom in item]
    is_flat = not any(isinstance(atom, Items | Keyword) for atom in atoms)
    if is_flat and any(isinstance(atom, Upstream) for atom in atoms):
        is_unpacked = any(isinstance(item, ast.Starred) for item in node.elts)
        return scope.unknown() if is_unpacked else scope.value(Items(items))
    return fold(scope.space, scope.env.reachable, lambda *constants: constants, *items)


def _visit_subscript(scope: Scope, node: ast.Subscript) -> Value:
    value = evaluate(scope, node.value)
    if not isinstance(node.slice, ast.Slice):
        index = evaluate(scope, node.slice)
        match node.slice:
            case ast.Constant(int(position)) if atoms_of_type(value, Items):
                return get_item(scope, value, position)
        return scope.fold(operator.getitem, value, index) if version_of(value) else scope.unknown()
    parts = (node.slice.lower, node.slice.upper, node.slice.step)
    bounds = [evaluate(scope, part) if part else scope.value(Constant(None)) for part in parts]
    if not version_of(value):
        return scope.unknown()
    return scope.fold(lambda whole, start, stop, step: whole[start:stop:step], value, *bounds)


def _visit_dict(scope: Scope, node: ast.Dict) -> Value:
    results = [scope.unknown()]
    for key, item in zip(node.keys, node.values, strict=True):
        value = evaluate(scope, item)
        if key is None:  # `**item`
            results.append(atoms_of_type(value, Keyword))
        else:
            evaluate(scope, key)
            results.append(keyword_of(scope, key))
    return union(results)


def _visit_comprehension(
    scope: Scope, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
) -> Value:
    loops = node.generators
    source = evaluate(scope, loops[0].iter)
    if version_of(source) and re.fullmatch(r"int\(\w+\)", ast.unparse(getattr(node, "elt", node))):
        return scope.fold(as_integers, source)
    targets = (target for loop in loops for target in ast.walk(loop.target))
    elements = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
    _visit_nested(
        scope,
        names=[target.id for target in targets if isinstance(target, ast.Name)],
        parts=[*(loop.iter for loop in loops[1:]), *elements],
        tests=[test for loop in loops for test in loop.ifs],
    )
    return opaque(scope.env.reachable, source)


def _visit_nested(
    scope: Scope, names: list[str], parts: list[ast.expr], tests: Sequence[ast.expr] = ()
) -> None:
    """Check the parts of a lambda or comprehension, where its tests hold and its names shadow."""
    before = scope.env
    scope.env = before.copy()
    scope.env.names |= dict.fromkeys(names, scope.unknown())
    for test in tests:
        condition = evaluate_condition(scope, test)
        scope.env = scope.env.branch(condition.true, condition.gates)
    for part in parts:
        evaluate(scope, part)
    scope.env = before
