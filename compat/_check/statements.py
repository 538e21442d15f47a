"""The statement visitor: binds names, and branches and joins the environment along control flow."""

import ast
from collections.abc import Iterable, Iterator

from compat._check.calls import add_key, add_keywords, remove_key
from compat._check.expressions import (
    else_branch,
    evaluate,
    evaluate_condition,
    options_of,
    visit_children,
)
from compat._check.references import (
    get_attribute,
    get_item,
    get_member,
    import_other,
    import_upstream,
    set_attribute,
)
from compat._check.scope import Environment, Handler, Scope, add_gates, join
from compat._check.sources import DEFINITIONS, callee_name, is_wrapped, last_name, parameters_of
from compat._check.values import (
    ANY,
    Class,
    Constant,
    Function,
    Gates,
    Installs,
    SkipMarker,
    Upstream,
    Value,
    atoms_of_type,
    installs_of,
    is_mutable_flag,
    opaque,
)

_ERROR_SWALLOWERS = ("suppress", "raises", "assertRaises", "assertRaisesRegex")
_TryStar: type[ast.Try] = getattr(ast, "TryStar", ast.Try)  # from Python 3.11
_ALWAYS = ast.Constant(True, lineno=1)
_AFTER_AN_ERROR = frozenset({"except"})  # stands for the options of a handler


def visit_block(scope: Scope, block: Iterable[ast.stmt]) -> None:
    for node in block:
        if not scope.env.reachable:
            break
        scope.statement = node
        _visit(scope, node)


def _visit(scope: Scope, node: ast.stmt) -> None:
    match node:
        case ast.Assign(targets, source):
            value = evaluate(scope, source)
            for target in targets:
                _bind(scope, target, value)
                _note_copy(scope, target, source)
                if isinstance(target, ast.Name) and target.id == "pytestmark":
                    scope.env.reachable, scope.env.gates = _apply_markers(scope, [value])
        case ast.AnnAssign():
            if scope.parent is None:  # Python does not evaluate a local variable's annotation
                _visit_annotations(scope, [node.annotation])
            if node.value:
                _bind(scope, node.target, evaluate(scope, node.value))
                _note_copy(scope, node.target, node.value)
        case ast.AugAssign(ast.Name(name), ast.BitOr(), source):
            add_keywords(scope, name, evaluate(scope, source))
        case ast.AugAssign(target, _, source):
            evaluate(scope, target)
            evaluate(scope, source)
            if isinstance(target, ast.Name) or last_name(target.value) == "self":
                _bind(scope, target, scope.unknown())
        case ast.Delete(targets):
            for target in targets:
                if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
                    remove_key(scope, target.value.id, target.slice)
                evaluate(scope, target)
        case ast.Assert(test, message):
            value, before = evaluate(scope, test), scope.env
            if message:
                _, false, gates = scope.condition(value, test.lineno)
                scope.env = before.branch(false, gates)
                evaluate(scope, message)
                scope.env = before
            scope.assume(value, test.lineno)
        case ast.Return():
            value = evaluate(scope, node.value) if node.value else scope.value(Constant(None))
            scope.returns.append((scope.taint(value), scope.env.copy()))
            if value.keys() <= {Constant(None), Constant(False)}:
                scope.bail_out()
            scope.env.reachable = 0
        case ast.Raise(error):
            visit_children(scope, node)
            if handler := scope.handler_for(callee_name(error)):
                handler.entries.append(scope.env.copy())
            scope.bail_out()
        case ast.Break() | ast.Continue():
            scope.loop_exits.append(scope.env.copy())
            scope.env.reachable = 0
        case ast.Import():
            _visit_import(scope, node)
        case ast.ImportFrom():
            _visit_import_from(scope, node)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            _visit_function(scope, node)
        case ast.ClassDef():
            _visit_class(scope, node)
        case ast.If(test) if last_name(test) == "TYPE_CHECKING":
            visit_block(scope, node.orelse)
        case ast.If():
            _visit_if(scope, node)
        case ast.Match():
            _visit_match(scope, node)
        case ast.For() | ast.AsyncFor() | ast.While():
            _visit_loop(scope, node)
        case ast.Try() | _TryStar():
            _visit_try(scope, node)
        case ast.With() | ast.AsyncWith():
            _visit_with(scope, node)
        case _:
            visit_children(scope, node)


def _visit_branch(scope: Scope, env: Environment, block: list[ast.stmt]) -> Environment:
    """The environment at the end of a block that starts from `env`."""
    scope.env = env
    visit_block(scope, block)
    return scope.env


# Imports


def _visit_import(scope: Scope, node: ast.Import) -> None:
    for alias in node.names:
        top, value = alias.name.partition(".")[0], _import(scope, alias.name, alias)
        if not alias.asname and top != alias.name:
            value = _import(scope, top, alias)
        scope.env.names[alias.asname or top] = value


def _visit_import_from(scope: Scope, node: ast.ImportFrom) -> None:
    module = "." * node.level + (node.module or "")
    for alias in node.names:
        if module == "__future__" and alias.name == "annotations":
            scope.module.evaluates_annotations = False
        name = "" if alias.name == "*" else alias.name
        if not name and scope.is_checked(module):
            scope.warn(alias, f"the names that `from {module} import *` brings are not checked.")
        scope.env.names[alias.asname or alias.name] = _import(scope, module, alias, name)


def _import(scope: Scope, module: str, node: ast.alias, name: str = "") -> Value:
    if not scope.env.reachable:
        return {}
    path = f"{module}{'' if module.endswith('.') or not name else '.'}{name}"
    if not scope.is_checked(path):
        return import_other(scope, path, str(scope.module.path.parent), scope.env.reachable)
    if name == "__version__":
        return get_attribute(scope, import_upstream(scope, module, node), name, node)
    return import_upstream(scope, module, node, name)


# Assignments


def _bind(scope: Scope, target: ast.expr, value: Value) -> None:
    value = scope.taint(value)
    match target:
        case ast.Name(name):
            scope.assign(name, value)
        case ast.Attribute(ast.Name("self"), name):
            changed_later = scope.unknown() if is_mutable_flag(value) else {}
            scope.env.names[f"self.{name}"] = value | changed_later
            scope.forget_tests_of(name)
        case ast.Attribute(owner, name):
            scope.forget_tests_of(name)
            set_attribute(scope, evaluate(scope, owner), name, target)
        case ast.Subscript(ast.Name(name), ast.Constant() as key):
            add_key(scope, name, key)
        case ast.Starred(inner):
            _bind(scope, inner, scope.unknown())
        case ast.Tuple(parts) | ast.List(parts):
            for index, part in enumerate(parts):
                _bind(scope, part, get_item(scope, value, index))
                if isinstance(part, ast.Starred):  # the later positions are not known
                    value = opaque(scope.env.reachable, value)
        case _:
            visit_children(scope, target)


def _note_copy(scope: Scope, target: ast.expr, source: ast.expr) -> None:
    """After `self.fused = config.use_fuser`, a test of either is a test of the same option."""
    is_test = isinstance(source, ast.Name | ast.Attribute | ast.BoolOp | ast.Compare)
    if is_test and last_name(target):
        options = options_of(scope, source, scope.env.reachable)
        scope.module.copied_from.setdefault(last_name(target).strip("_"), set()).update(options)


def _visit_annotations(scope: Scope, annotations: Iterable[ast.expr | None]) -> None:
    if scope.module.evaluates_annotations:
        for annotation in filter(None, annotations):
            evaluate(scope, annotation)


# Definitions


def _visit_function(scope: Scope, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    """Bind the function. Its body is interpreted when its summary is first needed."""
    reachable, gates = _visit_decorators(scope, node.decorator_list)
    for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
        evaluate(scope, default)
    _visit_annotations(scope, (node.returns, *(arg.annotation for arg in parameters_of(node.args))))
    function = Function(node, scope, defined_on=reachable, gates=gates, cls=scope.open_class)
    if is_wrapped(node):
        function.escapes_on = reachable
    scope.module.functions.append(function)
    scope.env.names[node.name] = scope.value(function)


def _visit_class(scope: Scope, node: ast.ClassDef) -> None:
    reachable, gates = _visit_decorators(scope, node.decorator_list)
    cls = Class([evaluate(scope, base) for base in node.bases], bool(node.decorator_list))
    for keyword in node.keywords:
        evaluate(scope, keyword.value)
    for base in cls.bases:
        reachable = scope.space.meet(reachable, installs_of(base))
    before, outer_class, scope.open_class = scope.env, scope.open_class, cls
    names = _visit_branch(scope, before.branch(reachable, gates), node.body).names
    cls.members = {name: names[name] for name in _member_names(node.body) if name in names}
    scope.env, scope.open_class = before, outer_class
    scope.env.names[node.name] = scope.value(cls)
    constructor = get_member(scope, [scope.value(cls)], "__init__", scope.env.reachable)
    cls.has_upstream_init = bool(atoms_of_type(constructor, Upstream))


def _member_names(block: list[ast.stmt]) -> set[str]:
    names = set(_assigned_names(node for node in block if not isinstance(node, DEFINITIONS)))
    for node in block:
        if isinstance(node, DEFINITIONS):
            names.add(node.name)
        else:
            names |= _member_names([*getattr(node, "body", ()), *getattr(node, "orelse", ())])
    return names


def _visit_decorators(scope: Scope, decorators: list[ast.expr]) -> tuple[Installs, Gates]:
    """Where the decorated test runs, and its gates. `mock.patch` looks its target up only there."""
    patches = [node for node in decorators if callee_name(node) in ("patch", "object")]
    markers = [evaluate(scope, node) for node in decorators if node not in patches]
    reachable, gates = _apply_markers(scope, markers)
    before = scope.env
    for patch in patches:
        scope.env = before.branch(reachable, gates)
        evaluate(scope, patch)
    scope.env = before
    return reachable, gates


def _apply_markers(scope: Scope, markers: list[Value]) -> tuple[Installs, Gates]:
    """Where a test with these markers runs, and the gates that it has then passed."""
    reachable, gates = scope.env.reachable, scope.env.gates
    for marker in markers:
        for skip in atoms_of_type(scope.follow_imports(marker), SkipMarker):
            reachable = scope.space.meet(reachable, skip.runs_on)
            gates = add_gates(gates, dict(skip.gates))
    return reachable, gates


# Branches and loops


def _visit_if(scope: Scope, node: ast.If) -> None:
    true, false, gates = condition = evaluate_condition(scope, node.test)
    before, options = scope.env, options_of(scope, node.test, scope.space.meet(true, false))
    otherwise = else_branch(scope, node.test, condition, options)
    body = _visit_branch(scope, before.branch(true, gates, options), node.body)
    orelse = _visit_branch(scope, otherwise, node.orelse)
    scope.env = join(scope.space, before, body, orelse)
    # Only after an early exit does the gate also guard the code below it.
    exits_early = (true and not body.reachable) or (false and not orelse.reachable)
    if not (exits_early or isinstance(node.body[-1], ast.Raise | ast.Return)):
        scope.env.gates = before.gates


def _visit_match(scope: Scope, node: ast.Match) -> None:
    evaluate(scope, node.subject)
    before, unmatched, ends = scope.env, scope.env.copy(), []
    for case in node.cases:
        scope.env = unmatched.copy()
        for part in ast.walk(case.pattern):
            match part:
                case ast.MatchValue(name) | ast.MatchClass(name):
                    evaluate(scope, name)
                case ast.MatchAs(name=str(bound)) | ast.MatchStar(str(bound)):
                    scope.assign(bound, scope.unknown())
        true, false, gates = evaluate_condition(scope, case.guard or _ALWAYS)
        start = scope.env.branch(true, gates, options_of(scope, node.subject, true))
        ends.append(_visit_branch(scope, start, case.body))
        if isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern:  # it always matches
            unmatched = unmatched.branch(false, gates)
    scope.env = join(scope.space, before, *ends, unmatched)


def _visit_loop(scope: Scope, node: ast.For | ast.AsyncFor | ast.While) -> None:
    """Visit the body once. Widening stands in for the later iterations."""
    _widen(scope.env, node.body)
    if isinstance(node, ast.While):
        true, _, gates = evaluate_condition(scope, node.test)
        start = scope.env.branch(true, gates)
    else:
        evaluate(scope, node.iter)
        _bind(scope, node.target, scope.unknown())
        start = scope.env.copy()
    before, outer_exits, scope.loop_exits = scope.env, scope.loop_exits, []
    end = _visit_branch(scope, start, node.body)
    exits, scope.loop_exits = scope.loop_exits, outer_exits
    finished = join(scope.space, before, end, before.copy())
    scope.env = join(scope.space, before, _visit_branch(scope, finished, node.orelse), *exits)


def _widen(env: Environment, block: list[ast.stmt]) -> Environment:
    """Let the names that the block assigns have any value. Changes `env`, and returns it."""
    for name in env.names.keys() & _assigned_names(block):
        env.names[name] = env.names[name] | {ANY: env.reachable}
    return env


def _assigned_names(block: Iterable[ast.AST]) -> Iterator[str]:
    for node in block:
        for target in getattr(node, "targets", None) or [getattr(node, "target", None)]:
            parts = getattr(target, "elts", [target])
            yield from (part.id for part in parts if isinstance(part, ast.Name))
        for inner in ("body", "orelse", "handlers", "finalbody"):
            yield from _assigned_names(getattr(node, inner, ()))


# Exceptions


def _visit_try(scope: Scope, node: ast.Try) -> None:
    before = scope.env
    handlers = [Handler(_error_names(clause.type)) for clause in node.handlers]
    ends = [_visit_branch(scope, _visit_guarded(scope, handlers, node.body), node.orelse)]
    for handler, clause in zip(handlers, node.handlers, strict=True):
        entry = _handler_entry(scope, before, handler, node.body)
        entry.names[clause.name or ""] = {ANY: entry.reachable}
        if clause.type:
            scope.env = entry
            evaluate(scope, clause.type)
        if _reraises(scope, clause, handler):
            scope.env = before.copy()
            for failure in handler.failures:
                scope.fail(failure)
        ends.append(_visit_branch(scope, entry, clause.body))
    after = join(scope.space, before, *ends)
    # `finally` runs even if every branch has left.
    continues_on, after.reachable = after.reachable, after.reachable or before.reachable
    _visit_branch(scope, after, node.finalbody)
    scope.env.reachable = scope.space.meet(scope.env.reachable, continues_on)


def _reraises(scope: Scope, clause: ast.ExceptHandler, handler: Handler) -> bool:
    """Whether the clause ends by raising, and so is no fallback.

    A function that catches a specific error and raises its own is refusing a feature, like a gate.
    """
    last = clause.body[-1]
    is_specific = scope.parent is not None and not handler.catches("Exception")
    return isinstance(last, ast.Raise) and not (is_specific and last.exc)


def _visit_with(scope: Scope, node: ast.With | ast.AsyncWith) -> None:
    handlers = []
    for item in node.items:
        manager = item.context_expr
        evaluate(scope, manager)
        if item.optional_vars:
            _bind(scope, item.optional_vars, scope.unknown())
        if isinstance(manager, ast.Call) and callee_name(manager) in _ERROR_SWALLOWERS:
            expects_errors = callee_name(manager) != "suppress"
            types = manager.args[:1] if expects_errors else manager.args
            errors = set().union(*map(_error_names, types))
            handlers.append(Handler(errors, expects_errors=expects_errors))
    before = scope.env
    end = _visit_guarded(scope, handlers, node.body)
    caught = [_handler_entry(scope, before, handler, node.body) for handler in handlers]
    scope.env = join(scope.space, before, end, *caught)


def _visit_guarded(scope: Scope, handlers: list[Handler], block: list[ast.stmt]) -> Environment:
    outer, scope.handlers = scope.handlers, [*scope.handlers, *reversed(handlers)]
    end = _visit_branch(scope, scope.env.copy(), block)
    scope.handlers = outer
    return end


def _handler_entry(
    scope: Scope, before: Environment, handler: Handler, guarded: list[ast.stmt]
) -> Environment:
    """The environment in a handler. A fallback runs where upstream fails; any other, anywhere."""
    if handler.entries or (handler.guards_import and handler.catches("ModuleNotFoundError")):
        return join(scope.space, before.branch(0), *handler.entries)
    return _widen(before.branch(before.reachable, options=_AFTER_AN_ERROR), guarded)


def table_handler(tree: ast.AST) -> Handler:
    """What the file catches where it calls a loop's variable, to run a table of functions."""
    errors: set[str] = set()
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For)):
        names = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
        for guard in (node for node in loop.body if isinstance(node, ast.Try)):
            nodes = (node for statement in guard.body for node in ast.walk(statement))
            if any(
                isinstance(node, ast.Call) and ast.unparse(node.func) in names for node in nodes
            ):
                errors.update(*(_error_names(clause.type) for clause in guard.handlers))
    return Handler(errors)


def _error_names(node: ast.expr | None) -> set[str]:
    if node is None:
        return {"BaseException"}
    names = map(last_name, node.elts if isinstance(node, ast.Tuple) else [node])
    # A name that is not in CamelCase is a variable, which may hold any error.
    return {name if name[:1].isupper() and not name.isupper() else "Exception" for name in names}
