"""Rewrites a module's syntax tree to the statements that bind its names at run time.

Griffe reads a module as a type checker does. Plain imports see something else: no
`TYPE_CHECKING` blocks, but all that transformers' lazy modules offer.
"""

import ast
import re
from itertools import filterfalse

import griffe

# Stands in a module that has names which its source does not show.
OPEN = "__open__"
# Stands before the name of a module that transformers serves in place of a removed one.
LEGACY = "__legacy__"
# Stands before a name that a module's `__getattr__` serves from somewhere nearby.
SERVED = "__served__"
# Stands before a name that a module binds only under a test for some optional package.
OPTIONAL = "__optional__"
_OPTIONAL_TEST = re.compile(r"is_(\w+_(available|enabled)|in_notebook)(?=\()")
# Training code has these wherever it runs.
_USUAL_TEST = re.compile(
    r"is_(torch(vision|_distributed|_fx|_flex_attn)?|accelerate|datasets|jinja|peft|safetensors"
    r"|tokenizers|vision)_available"
)
# Stands for the module that this one puts in its own place in `sys.modules`.
REPLACEMENT = "__replacement__"


class RuntimeView(griffe.Extension):
    def on_module_node(self, *, node, agent, **_):
        lazy = list(_lazy_statements(node))
        # A name that an optional dependency may replace is still this module's own.
        placeholders = [statement for statement in node.body if _is_placeholder(statement)]
        bindings = (
            lazy if _is_replaced(node) else [*_optional(node.body), *_bindings(node.body), *lazy]
        )
        _blur_reassignments(bindings)
        foreign = _foreign_imports(bindings, agent.parent.package.name if agent.parent else "")
        kept = [
            statement for statement in placeholders if ast.unparse(statement.targets[0]) in foreign
        ]
        node.body = [ast.fix_missing_locations(statement) for statement in (*bindings, *kept)]


def _is_replaced(module):
    """A lazy module takes its place in `sys.modules`, and has none of its own names."""
    blocks = (node for node in module.body if isinstance(node, ast.If | ast.Assign))
    calls = (node for block in blocks for node in ast.walk(block) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func) == "_LazyModule" for call in calls)


def _optional(body):
    """A marker for each name that only such an `if` binds, with the test's name.

    The names that only come at run time get one too, without a test.
    """
    tests, always = {}, set()

    def visit(statements, test):
        for node in statements:
            if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
                visit(node.orelse, test)
            elif isinstance(node, ast.If):
                is_and = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
                parts = map(ast.unparse, node.test.values if is_and else [node.test])
                names = (found[0] for part in parts if (found := _OPTIONAL_TEST.match(part)))
                visit(node.body, test or next(filterfalse(_USUAL_TEST.fullmatch, names), None))
                visit(node.orelse, test)
            elif test:
                tests.update(dict.fromkeys(_bound_names(node), test))
            else:
                always.update(_bound_names(node))

    visit(body, None)
    tests |= dict.fromkeys(_late_names(body), "")
    return [
        _statement(f"{OPTIONAL}{name} = {tests[name]!r}") for name in sorted(tests.keys() - always)
    ]


def _late_names(body):
    """What `global` binds, and what an assigned `__getattr__` serves: "" if it does not say."""
    for statement in body:
        is_hook = isinstance(statement, ast.Assign) and "__getattr__" in _bound_names(statement)
        nodes = list(ast.walk(statement))
        yield from (name for node in nodes if isinstance(node, ast.Global) for name in node.names)
        if is_hook:
            keys = (key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key)
            yield from [name for key in keys for name in _strings(key)] or [""]


def _bound_names(node):
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            yield name
        case ast.Name(name, ast.Store()):
            yield name
        case ast.alias(name, asname) if name != "*":
            yield asname or name.partition(".")[0]
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound_names(child)


def _blur_reassignments(statements):
    """A name that is assigned twice is a variable, and no alias of what it got last."""
    seen = set()
    for node in (statement for statement in statements if isinstance(statement, ast.Assign)):
        name = ast.unparse(node.targets[0])
        if name in seen and isinstance(node.value, ast.Name | ast.Attribute):
            node.value = ast.Constant(...)
        seen.add(name)


def _is_placeholder(node):
    return isinstance(node, ast.Assign) and ast.unparse(node.value) == "None"


def _foreign_imports(statements, package):
    return {
        alias.asname or alias.name
        for node in statements
        if isinstance(node, ast.ImportFrom) and not node.level
        if node.module.partition(".")[0] != package
        for alias in node.names
    }


def _bindings(statements):
    """Flat, and in an order in which the binding that a full install ends with comes last."""
    kept = []
    for node in statements:
        match node:
            case ast.If():
                test = ast.unparse(node.test)
                never = test.removeprefix("typing.") == "TYPE_CHECKING" or test.startswith(
                    "__name__ =="
                )
                taken = [] if never else _bindings(node.body)
                others = _bindings(node.orelse)
                kept += taken + others if test.startswith("not ") else others + taken
            case ast.Try():
                fallbacks = [statement for handler in node.handlers for statement in handler.body]
                kept += _bindings(fallbacks + node.body + node.orelse + node.finalbody)
            case ast.With():
                kept += _bindings(node.body)
            case ast.For():
                kept += [*_assignments(node.target), *_bindings(node.body)]
            case ast.Assign(targets=[ast.Tuple() | ast.List() as target]):
                kept += _assignments(target)
            case ast.Delete():
                gone = {ast.unparse(target) for target in node.targets}
                kept = [earlier for earlier in kept if not _binds_only(earlier, gone)]
            case ast.ClassDef():
                node.body = _bindings(node.body)
                kept.append(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                node.body = []
                kept.append(node)
            case ast.Import() | ast.ImportFrom() | ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                kept.append(node)
    return kept


def _assignments(target):
    names = (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
    return [_statement(f"{name} = ...") for name in names]


def _binds_only(node, names):
    if isinstance(node, ast.Assign):
        return all(ast.unparse(target) in names for target in node.targets)
    return getattr(node, "name", None) in names


def _statement(source):
    return ast.parse(source).body[0]


def _strings(node):
    constants = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _lazy_statements(module):
    tables = {
        ast.unparse(node.targets[0]): node.value
        for node in module.body
        if isinstance(node, ast.Assign)
    }
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__getattr__":
            used = [tables[n.id] for n in ast.walk(node) if getattr(n, "id", None) in tables]
            served = {name for part in (node, *used) for name in _strings(part)}
            for name in filter(str.isidentifier, sorted(served)):
                yield _statement(f"{SERVED}{name} = ...")
        elif isinstance(node, ast.If | ast.Try | ast.For | ast.Assign | ast.AnnAssign | ast.Expr):
            for part in ast.walk(node):
                yield from map(_statement, _lazy_sources(part))


def _lazy_sources(node):
    match node:
        case (
            ast.Assign(targets=[ast.Name("_import_structure")], value=ast.Dict() as table)
            | ast.AnnAssign(target=ast.Name("_import_structure"), value=ast.Dict() as table)
        ):
            for module, names in zip(table.keys, table.values, strict=True):
                yield from _imports(module, names)
        case (
            ast.Assign(targets=[ast.Subscript(ast.Name("_import_structure"), module)], value=names)
            | ast.AugAssign(ast.Subscript(ast.Name("_import_structure"), module), value=names)
            | ast.Call(ast.Attribute(ast.Subscript(ast.Name("_import_structure"), module)), [names])
        ):
            yield from _imports(module, names)
        case ast.Assign(value=ast.Call(ast.Name("globals"))):  # as protobuf's output fills itself
            yield f"{OPEN} = ''"
        case ast.Assign(targets=[ast.Subscript(ast.Call(ast.Name("globals")))]):
            yield f"{OPEN} = ''"
        case ast.Assign(
            targets=[ast.Subscript(ast.Attribute(_, "modules"), ast.Name("__name__"))],
            value=ast.Name(other),
        ):
            yield f"{REPLACEMENT} = {other}"
        case ast.Call(ast.Name("define_import_structure"), [folder, *_]):
            yield f"{OPEN} = {'models' if 'models' in _strings(folder) else ''!r}"
        case ast.Call(
            ast.Name("_create_module_alias" | "_create_tokenization_alias"),
            [ast.JoinedStr() as old, ast.Constant(new)],
        ):
            yield f"{LEGACY}{_strings(old)[0].lstrip('.')} = {new.lstrip('.')!r}"
        case ast.Assign(targets=[ast.Name("_LEGACY_MODULE_ALIASES")], value=table):
            for old, new in ast.literal_eval(table).items():
                yield f"{LEGACY}{old} = {new!r}"


def _imports(module, names):
    if isinstance(module, ast.Constant) and isinstance(names, ast.List | ast.Constant):
        yield from (f"from .{module.value} import {name}" for name in _strings(names))
