"""Models of the calls that name a module or attribute in a string: imports, tests and patches."""

import ast
import builtins
import functools
import importlib.util
import operator
import re
from collections.abc import Callable

from compat._check import upstream
from compat._check.references import get_attribute, import_upstream, set_attribute
from compat._check.scope import Call, Handler, Scope
from compat._check.values import (
    ANY,
    FALSE,
    NONE,
    NOT_NONE,
    TRUE,
    Constant,
    Function,
    Imported,
    Installs,
    Items,
    Upstream,
    Value,
    atoms_of_type,
    installs_of,
    truthiness,
    union,
)

# Where each package's `safe_import` puts the flag in the pair that it returns.
_FLAG_POSITIONS = {"nemo_automodel.": 0, "nemo.": 1, "megatron.bridge.": 1}
_FAILING_RETURNS = (r"(?m)return False, \w", r"(?m)return \w.*, False$")  # by that position


def attempt(scope: Scope, step: Callable[[], Value], default: Value) -> Value:
    """The step's result on the installs where it works, and the default where it raises."""
    count = len(scope.failures)
    value, fails_on = _catch(scope, step)
    del scope.failures[count:]  # asking is no fault, even where the answer is always no
    return union((value, dict.fromkeys(default, fails_on) if fails_on else {}))


def _catch(scope: Scope, step: Callable[[], Value]) -> tuple[Value, Installs]:
    """The step's result, and the installs on which it raises."""
    handler, reachable = Handler({"Exception"}), scope.env.reachable
    scope.handlers.append(handler)
    value = step()
    scope.handlers.pop()
    scope.env.reachable = reachable
    return value, functools.reduce(operator.or_, (env.reachable for env in handler.entries), 0)


def as_found(value: Value) -> Value:
    """What a lookup found, so that `is None` tells it from the lookup's default."""
    return union(
        {NOT_NONE if atom == ANY or _is_variable(atom) else atom: installs}
        for atom, installs in value.items()
    )


def _is_variable(atom: object) -> bool:
    return isinstance(atom, Upstream) and not atom.is_instance and not truthiness(atom)


def upstream_path(scope: Scope, path: str | None) -> str | None:
    """The text, if it is a dotted path in a package that is checked."""
    is_dotted = path and all(part.isidentifier() for part in path.split("."))
    return path if path and is_dotted and scope.is_checked(path) else None


# Imports


def import_module(call: Call) -> Value | None:
    path = _module_named(call)
    return import_upstream(call.scope, path, call.node) if path else None


def builtin_import(call: Call) -> Value | None:
    """What `__import__` gives depends on its `fromlist`, so it is only checked."""
    return import_module(call) and call.scope.unknown()


def find_spec(call: Call) -> Value | None:
    scope, path = call.scope, _module_named(call)
    if path is None:
        return None
    module = attempt(scope, lambda: import_upstream(scope, path, call.node), scope.value(NONE))
    return union({atom if atom == NONE else TRUE: own} for atom, own in module.items())


def _module_named(call: Call) -> str | None:
    name, package = call.text(0, "name") or "", call.text(1, "package")
    if package and 0 < len(name) - len(name.lstrip(".")) <= package.count(".") + 1:
        name = importlib.util.resolve_name(name, package)
    return upstream_path(call.scope, name)


def safe_import(call: Call, module: str | None = None) -> Value | None:
    """NeMo's guarded import of a module or a name, which gives a pair: the object and a flag."""
    scope, symbol = call.scope, call.text(1, "symbol") or ""
    modules = [module or call.text(0, "module")]
    if "fallback_module" in call.keywords:
        modules.append(call.text(len(call.arguments), "fallback_module"))
    paths = [path for name in modules if (path := upstream_path(scope, name))]
    if len(paths) < len(modules) or (call.argument(1, "symbol") and not symbol.isidentifier()):
        return None
    reachable, count, found = scope.env.reachable, len(scope.failures), []
    for path in paths:
        step = functools.partial(import_upstream, scope, path, call.node, symbol)
        value, scope.env.reachable = _catch(scope, step)
        found.append(value)
    value, fails_on, scope.env.reachable = union(found), scope.env.reachable, reachable
    if value:  # one of the modules has it
        del scope.failures[count:]
    position = _flag_position(scope.follow_imports(call.callee or {}))
    if position is None:
        return scope.unknown()
    pair = [union((value, dict.fromkeys(call.keywords.get("alt", [ANY]), fails_on)))]
    pair.insert(position, {TRUE: installs_of(value), FALSE: fails_on})
    return scope.value(Items([scope.space.restrict(item, reachable) for item in pair]))


def _flag_position(callee: Value) -> int | None:
    """Projects disagree on the order of the pair, so we read the definition or know the package."""
    for atom in callee:
        if isinstance(atom, Imported):
            known = (name for name in _FLAG_POSITIONS if atom.path.startswith(name))
            return _FLAG_POSITIONS.get(next(known, ""))
        if isinstance(atom, Function):
            # Its relatives only pass on the result of `safe_import`.
            text = "\n".join(atom.scope.module.lines)
            matches = (at for at, form in enumerate(_FAILING_RETURNS) if re.search(form, text))
            return next(matches, None)
    return None


# Attributes


def getattr_(call: Call) -> Value | None:
    scope, name = call.scope, call.text(1)
    if name is None or not name.isidentifier():
        return None
    step = functools.partial(get_attribute, scope, call.arguments[0], name, call.node)
    if len(call.arguments) < 3:
        return step()
    value = attempt(scope, step, call.arguments[2])
    # Only a test for a name that some install lacks says that the others have no None there.
    is_test = NONE in value and atoms_of_type(scope.follow_imports(call.arguments[0]), Upstream)
    return as_found(value) if is_test else value


def hasattr_(call: Call) -> Value | None:
    scope, name = call.scope, call.text(1)
    if name is None or not name.isidentifier():
        return None
    owners = scope.follow_imports(call.arguments[0])
    constants = atoms_of_type(owners, Constant)
    others = {atom: installs for atom, installs in owners.items() if atom not in constants}
    step = functools.partial(get_attribute, scope, others, name, call.node)
    answers: list[Value] = []
    for atom, installs in attempt(scope, step, scope.value(FALSE)).items():
        is_known = isinstance(atom, Upstream | Constant)
        answers.append({Constant(atom != FALSE) if is_known else ANY: installs})
    answers += ({Constant(hasattr(atom.value, name)): own} for atom, own in constants.items())
    return union(answers)


def setattr_(call: Call) -> None:
    if (name := call.text(1)) and name.isidentifier():
        set_attribute(call.scope, call.arguments[0], name, call.node)


def patch(call: Call) -> None:
    """`mock.patch`, `patch.object` and `monkeypatch.setattr`, which need the attribute to exist."""
    scope, name = call.scope, call.text(1, "attribute") or call.text(1, "name")
    owner = call.argument(0, "target") or {}
    if path := upstream_path(scope, call.text(0, "target")):
        parent, _, name = path.rpartition(".")
        owner = _import_dotted(scope, parent, call.node) if parent else {}
    if not (name and name.isidentifier()):
        return
    if TRUE in call.keywords.get("create", ()) or FALSE in call.keywords.get("raising", ()):
        set_attribute(scope, owner, name, None)
    elif not hasattr(builtins, name):  # `mock` creates those
        get_attribute(scope, owner, name, call.node)


def _import_dotted(scope: Scope, path: str, node: ast.AST) -> Value:
    """Import the longest start of the path that is a module, and read the rest as attributes."""
    parent, _, name = path.rpartition(".")
    if not scope.is_checked(parent) or any(upstream.module(path)):
        return import_upstream(scope, path, node)
    return get_attribute(scope, _import_dotted(scope, parent, node), name, node)
