"""Evaluates a call, checks it against upstream's signatures, and tracks dicts of keywords."""

import ast
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from compat._check import upstream
from compat._check.idioms import recognize
from compat._check.references import fail_missing, get_member, is_rocm_only
from compat._check.scope import UNKNOWN_GATE, Call, Failure, Scope, add_gates
from compat._check.sources import last_name
from compat._check.values import (
    ANY,
    NONE,
    Class,
    Constant,
    Function,
    Imported,
    Installs,
    Instance,
    Keyword,
    SignatureOf,
    UnknownVersion,
    Upstream,
    Value,
    atoms_of_type,
    opaque,
    union,
    version_of,
)
from compat._registry.catalogue.parameters import Parameters

# The pure functions and methods that version gates are made of, by the last part of their names.
_PURE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Version", "PkgVersion", "LooseVersion", "parse", "parse_version"), Version),
    **{cls.__name__: cls for cls in (SpecifierSet, bool, float, int, str, tuple)},
}
_STR_METHODS = ("split", "partition", "startswith", "endswith", "strip", "lower", "replace")
_PURE_METHODS = (*_STR_METHODS, "contains")  # the last is SpecifierSet's
_DICT_METHODS = ("update", "setdefault", "pop", "clear")


def evaluate_call(call: Call, callee: Value) -> Value:
    scope, node, arguments = call.scope, call.node, call.arguments
    name = last_name(node.func)
    paths = [atom.path for atom in callee if isinstance(atom, Imported | Upstream)]
    path = paths[0] if paths else name if isinstance(node.func, ast.Name) else f".{name}"
    idiom, package = recognize(path)
    if idiom and (result := idiom(call._replace(callee=callee, package=package))) is not None:
        return result
    if paths == ["compat.probe"]:
        return scope.value(Imported("compat.probe()", ""))
    if (result := _call_pure(call, name)) is not None:
        return result
    if name == "dict" or (call.receiver is not None and name in _DICT_METHODS):
        return _call_dict(call, name)
    if paths == ["functools.partial"] and arguments:
        # Check it as a call of its first argument, with a `**` for what is passed later.
        inner = ast.copy_location(ast.Call(node.func, node.args[1:], node.keywords), node)
        partial = Call(scope, inner, arguments[1:], call.keywords, [*call.unpacked, {}])
        return _call_atoms(partial, arguments[0]) and scope.unknown()
    result = _call_atoms(call, callee)
    if ANY in result and len(arguments) == 2 and (call.text(1) or "").isidentifier():
        # Such as `takes_keyword(te.Linear, "name")`, a helper that asks about upstream.
        for subject in atoms_of_type(arguments[0], Upstream):
            if not subject.is_instance:
                return scope.value(UnknownVersion(subject.package))
    return result


def _call_atoms(call: Call, callee: Value) -> Value:
    """Call everything that the callee may be."""
    results: list[Value] = []
    callee = call.scope.follow_imports(callee)
    for atom, installs in callee.items():
        if isinstance(atom, Upstream):
            others = call.scope.space.restrict(callee, installs).keys() - {atom}
            _check_call(call, atom, installs, others - {NONE})
            results.append({atom.instance if upstream.is_class(atom) else ANY: installs})
        elif isinstance(atom, Function):
            results.append(_call_function(call, atom, installs))
        elif isinstance(atom, Class):
            constructors = get_member(call.scope, [{atom: installs}], "__init__", installs)
            for constructor, subset in atoms_of_type(constructors, Upstream).items():
                _check_call(call, constructor, subset)
            results.append({Instance(atom): installs})
        else:
            results.append(opaque(installs, call.receiver or {}, *call.arguments))
    return union(results)


def _call_function(call: Call, function: Function, installs: Installs) -> Value:
    """Apply the summary of one of the project's functions."""
    scope, node, arguments = call.scope, call.node, call.arguments
    summary = scope.summary(function)
    if summary is None:
        return opaque(installs, *arguments)
    if is_private_helper(scope, function):
        function.is_called = True
        for failure in summary.failures:
            scope.fail(failure._replace(installs=scope.space.meet(failure.installs, installs)))
    # A gate such as `te_at_least("2.9")` can be evaluated once its threshold is filled in.
    atoms = tuple(atom for argument in arguments for atom in argument)
    are_literals = all(
        isinstance(atom, Constant) and isinstance(atom.value, str | tuple) for atom in atoms
    )
    if are_literals and len(atoms) == len(arguments) and not node.keywords:
        summary = scope.summary(function, atoms) or summary
    scope.rejected |= summary.rejected
    if installs == scope.env.reachable and summary.returns_on != function.defined_on:
        scope.narrow(summary.returns_on)  # it raises on the others
        gates = {package: line and node.lineno for package, line in summary.gates.items()}
        scope.env.gates = add_gates(scope.env.gates, gates)  # known ones move to the call's line
    if version_of(*arguments):
        return opaque(installs, *arguments)
    result = scope.space.restrict(summary.result, installs)
    if function.scope.module is scope.module:
        return result
    # A diagnostic cannot point at a keyword in another file.
    return {atom: subset for atom, subset in result.items() if not isinstance(atom, Keyword)}


def is_private_helper(scope: Scope, function: Function) -> bool:
    """Whether only this file calls the function, so that its callers' guards cover it."""
    name = function.node.name
    is_private = name.startswith("_") and not name.endswith("__")
    is_nested = function.scope.parent is not None and function.cls is None
    return function.scope.module is scope.module and (is_private or is_nested)


def _call_pure(call: Call, name: str) -> Value | None:
    """Fold a call that has no side effect. None if it is not one that we know."""
    scope, receiver, arguments = call.scope, call.receiver, call.arguments
    if name == "map" and len(arguments) == 2 and version_of(arguments[1]):
        return scope.fold(as_integers, arguments[1])
    if name in _PURE_FUNCTIONS and len(arguments) == 1 and not call.keywords:
        return scope.fold(_PURE_FUNCTIONS[name], *arguments)
    if receiver is None:
        return None
    if name == "copy" and atoms_of_type(receiver, Keyword):
        return receiver
    if name == "keys" and atoms_of_type(receiver, SignatureOf):
        return receiver
    if name in _PURE_METHODS and not call.keywords:
        return scope.fold(lambda owner, *args: getattr(owner, name)(*args), receiver, *arguments)
    return None


def as_integers(parts: Iterable[str]) -> tuple[int, ...]:
    return tuple(map(int, parts))


# Upstream's signatures


def _check_call(
    call: Call, callee: Upstream, installs: Installs, others: Set[object] = frozenset()
) -> None:
    """`others` are what else the code may have chosen to call, by an option.

    We cannot tell which of them goes with arguments that an option has chosen too.
    """
    scope = call.scope
    keywords = {
        keyword: passed_on
        for keyword, passed_on in _keywords_of(call).items()
        if not (keyword.options and any(_may_take(other, keyword.name) for other in others))
    }
    failure = Failure("arguments", "TypeError", callee.path, call.node, reached_on=installs)
    for keyword in scope.space.restrict(keywords, installs):
        if gate := dict(keyword.gates).get(callee.package):
            scope.module.gated_keywords.setdefault(gate, set()).add((callee, keyword.name))
    for parameters, releases in upstream.signatures(callee):
        subset = scope.space.only(installs, callee.package, releases)
        if not subset or parameters is None:
            continue
        for problem in () if others and scope.env.options else _argument_errors(call, parameters):
            scope.fail(failure._replace(installs=subset, argument=problem))
        if parameters.more_keywords:
            continue
        kind = "ignored" if parameters.drops_keywords else "keyword"
        for keyword, passed_on in scope.space.restrict(keywords, subset).items():
            if keyword.name not in parameters.keywords:
                missing = failure._replace(kind=kind, installs=passed_on)
                _fail_keyword(scope, callee, keyword, missing)


def _may_take(callee: object, keyword: str) -> bool:
    if not isinstance(callee, Upstream):
        return True
    signatures = (parameters for parameters, _ in upstream.signatures(callee) if parameters)
    return all(keyword in signature.keywords or signature.more_keywords for signature in signatures)


def _argument_errors(call: Call, parameters: Parameters) -> Iterator[str]:
    """What is wrong with a call, apart from keywords that do not exist."""
    given = sum(not isinstance(argument, ast.Starred) for argument in call.node.args)
    most = len(parameters.positional)
    if given > most and not parameters.more_positional:
        yield f"takes at most {most} positional arguments, and gets {given}"
        return
    by_position = parameters.positional[:given]
    by_keyword = [parameters.former.get(name, name) for name in call.keywords]
    for name in by_position:
        if name in by_keyword and name in parameters.keywords:
            yield f"gets {name!r} both by position and by keyword"
    # An unknown keyword is often the missing one under another name, and is reported already.
    knows_keywords = parameters.more_keywords or parameters.keywords.issuperset(call.keywords)
    missing = [name for name in parameters.required if name not in (*by_position, *by_keyword)]
    may_pass_more = call.unpacked or given < len(call.arguments)
    if missing and knows_keywords and not may_pass_more:
        yield f"also needs {', '.join(map(repr, missing))}"


def _fail_keyword(scope: Scope, callee: Upstream, keyword: Keyword, failure: Failure) -> None:
    """Fail for a keyword that one of the callee's signatures lacks."""
    signatures = upstream.signatures(callee)
    in_no_release = not any(other and keyword.name in other.keywords for other, _ in signatures)
    if in_no_release and failure.kind == "ignored":
        return
    gate = dict(keyword.gates).get(callee.package)
    if gate == UNKNOWN_GATE:
        scope.warn_of_unknown_gate(keyword.node, f"{callee.path}({keyword.name})")
        return
    failure = failure._replace(
        argument=keyword.name, node=keyword.node, gate=gate, options=keyword.options
    )
    failure = failure._replace(is_typo=in_no_release)
    may_be_rocm = in_no_release and is_rocm_only(scope, failure.installs)
    is_rocm = may_be_rocm or upstream.is_rocm_keyword(callee, keyword.name)
    fail_missing(scope, failure, failure.installs, is_rocm)


# A dict's abstract value is ANY, and a Keyword for each string key that it may hold.


def _call_dict(call: Call, method: str) -> Value:
    scope = call.scope
    from_arguments = (atoms_of_type(argument, Keyword) for argument in call.arguments)
    keywords = union((_keywords_of(call), *from_arguments))
    match call.node.func, call.node.args:
        case ast.Name(), _:
            return union((scope.unknown(), keywords))
        case ast.Attribute(ast.Name(name)), _ if method == "update":
            add_keywords(scope, name, keywords)
        case ast.Attribute(ast.Name(name)), [key, *_] if method == "setdefault":
            add_key(scope, name, key)
        case ast.Attribute(ast.Name(name)), keys:
            remove_key(scope, name, keys[0] if keys else None)
    return scope.unknown()


def _keywords_of(call: Call) -> Value:
    """The keywords that a call may pass, through `**` or written out."""
    written = (keyword_of(call.scope, node) for node in call.node.keywords)
    return union((*call.unpacked, *written))


def keyword_of(scope: Scope, node: ast.keyword | ast.expr) -> Value:
    """The keyword for `name=` in a call, or for a dict's key. Empty if the name is not literal."""
    match node:
        case ast.keyword(str(name)) | ast.Constant(str(name)):
            gates = tuple(scope.env.gates.items())
            return scope.value(Keyword(name, node, gates, scope.env.options))
    return {}


def add_keywords(scope: Scope, name: str, keywords: Value) -> None:
    scope.env.names[name] = union((scope.lookup(name) or scope.unknown(), keywords))


def add_key(scope: Scope, name: str, key: ast.expr) -> None:
    if keyword := keyword_of(scope, key):
        add_keywords(scope, name, keyword)


def remove_key(scope: Scope, name: str, key: ast.expr | None) -> None:
    """Remove a key from the named dict. One that is not a literal may be any, so all go."""
    removed = key.value if isinstance(key, ast.Constant) else None
    scope.env.names[name] = {
        atom: installs
        for atom, installs in (scope.lookup(name) or scope.unknown()).items()
        if not isinstance(atom, Keyword) or removed not in (None, atom.name)
    }
