"""Calls that code uses to ask what is installed, known by their names."""

import ast
import functools
import re
from collections.abc import Callable

from packaging.version import Version

from compat._check import computing, our_calls
from compat._check.asking import Call, Idiom, exists, tried
from compat._check.space import PACKAGES
from compat._check.values import (
    ANYTHING,
    Constant,
    Murky,
    SignatureOf,
    Skip,
    Upstream,
    Value,
    anywhere,
    union,
)

_PACKAGE = "(te|transformer_engine|transformers|peft)"


@functools.cache
def recognise(path: str) -> tuple[Idiom, str] | None:
    """`path` is the function's, its bare name if it is the file's own, or `.name` for a method."""
    found = _PATTERN.fullmatch(path)
    if found is None:
        return None
    mentioned = re.search(rf"(?:^|[._]){_PACKAGE}_(?:min_)?version$", path)
    package = PACKAGES.get(mentioned[1], mentioned[1]) if mentioned else ""
    return list(_IDIOMS.values())[int(str(found.lastgroup)[1:])], package


def _version(call: Call, package: str, make: Callable[[Version], object]) -> Value:
    return computing.versions(call.scope.space, call.scope.state.live, package, make)


def _get_version(call: Call) -> Value:
    return _version(call, call.package, lambda version: version)


def _is_min_version(call: Call) -> Value | None:
    given = [*call.arguments, *call.keywords.values()]
    if not 1 <= len(given) <= 2:
        return None

    def compare(installed: Version, least: str, check_equality: bool = True) -> bool:
        return installed >= Version(least) if check_equality else installed > Version(least)

    return call.scope.compute(compare, _get_version(call), *given)


def _metadata_version(call: Call) -> Value:
    return _version(call, _package_named(call), str)


def _package_named(call: Call) -> str:
    """By the first argument, a distribution's name or a requirement."""
    name = re.split(r"[^\w-]", (call.text(0) or "").lower())[0].replace("-", "_")
    return "transformer_engine" if name.startswith("transformer_engine") else name


def _import_module(call: Call) -> Value | None:
    path = call.upstream_path()
    return call.scope.import_module(path, call.node) if path else None


def _find_spec(call: Call) -> Value | None:
    if not call.upstream_path():
        return None
    return exists(
        tried(call, lambda: _import_module(call) or {}, call.scope.here(Constant(None))), True
    )


def _importorskip(call: Call) -> Value | None:
    path = call.upstream_path()
    if path is None:
        return None
    value = tried(call, lambda: _import_module(call) or {}, {})
    call.scope.go_on_with(anywhere(value))
    if least := [*call.arguments[1:2], *filter(None, [call.keywords.get("minversion")])]:
        _check_min_version(
            call._replace(arguments=least, keywords={}, package=path.partition(".")[0])
        )
    return value


def _check_min_version(call: Call) -> Value | None:
    """It raises on older releases."""
    answer = _is_min_version(call._replace(package=call.package or "transformers"))
    return answer and call.scope.assume(answer, call.node.lineno)


def _unknown_version_helper(call: Call) -> Value | None:
    """Such as `require_version("peft>=0.18")`. That it names a package is all that we can tell."""
    name = _package_named(call)
    if name not in call.scope.space.ranges:
        return None
    value = call.scope.here(Murky(name))
    return (
        call.scope.assume(value, call.node.lineno)
        if isinstance(call.scope.statement, ast.Expr)
        else value
    )


def _callable(call: Call) -> Value | None:
    return call.arguments[0] if call.arguments else None


def _getattr(call: Call) -> Value | None:
    name = call.text(1)
    if name is None or not name.isidentifier():
        return None

    def step() -> Value:
        return call.scope.get_attribute(call.arguments[0], name, call.node)

    return tried(call, step, call.arguments[2]) if len(call.arguments) > 2 else step()


def _hasattr(call: Call) -> Value | None:
    name, no = call.text(1), Constant(False)
    if name is None or not name.isidentifier():
        return None
    owners = call.scope.follow(call.arguments[0])
    constants = {each: held for each, held in owners.items() if isinstance(each, Constant)}
    others = {each: held for each, held in owners.items() if each not in constants}
    found = (
        _getattr(call._replace(arguments=[others, call.arguments[1], call.scope.here(no)])) or {}
    )
    answers = {no: no} | {
        k: Constant(True) for k in found if k != no and isinstance(k, Upstream | Constant)
    }
    return union(
        (
            *({answers.get(each, ANYTHING): held} for each, held in found.items()),
            *({Constant(hasattr(each.value, name)): held} for each, held in constants.items()),
        )
    )


def _setattr(call: Call) -> None:
    for owner in call.arguments[0] if call.arguments else ():
        if isinstance(owner, Upstream):
            call.scope.patched.add((owner.key, call.text(1) or ""))


def _signature(call: Call) -> Value | None:
    value = call.scope.follow(call.arguments[0]) if call.arguments else {}
    found = ({SignatureOf(k) if isinstance(k, Upstream) else ANYTHING: v} for k, v in value.items())
    return union(found) or None


def _same_signature(call: Call) -> Value | None:
    is_signature = call.arguments and any(isinstance(k, SignatureOf) for k in call.arguments[0])
    return call.arguments[0] if is_signature else None


def _skip_marker(runs_if: bool) -> Idiom:
    def mark(call: Call) -> Value | None:
        conditions = [*call.arguments[:1], *filter(None, [call.keywords.get("condition")])]
        if not conditions:
            return None
        truth = call.scope.truth_of(conditions[0], call.node.lineno)
        runs_on = truth.true if runs_if else truth.false
        return call.scope.here(Skip(runs_on, tuple(truth.gates.items())))

    return mark


def _leave(call: Call) -> Value:
    call.scope.refuse()
    return {}


_IDIOMS: dict[str, Idiom] = {
    rf"(.*\.)?_?is_{_PACKAGE}_min_version": _is_min_version,
    rf"(.*\.)?_?get_{_PACKAGE}_version": _get_version,
    r"importlib[._]metadata\.version": _metadata_version,
    r"importlib\.import_module": _import_module,
    r"importlib\.util\.find_spec": _find_spec,
    r"pytest\.importorskip": _importorskip,
    r"getattr": _getattr,
    r"hasattr": _hasattr,
    r"(.*\.)?setattr": _setattr,
    r"inspect\.(signature|getfullargspec)": _signature,
    r"set|list|frozenset": _same_signature,
    r"pytest\.mark\.skipif|unittest\.skipIf": _skip_marker(runs_if=False),
    r"unittest\.skipUnless": _skip_marker(runs_if=True),
    r"pytest\.(skip|xfail|fail)|(sys\.)?exit|\.skipTest": _leave,
    r"callable": _callable,
    r"(.*\.)?check_min_version": _check_min_version,
    **{rf"compat\.{name}": idiom for name, idiom in our_calls.IDIOMS.items()},
    r".*(version|distribution)\w*": _unknown_version_helper,
}
_PATTERN = re.compile("|".join(f"(?P<_{at}>{pattern})" for at, pattern in enumerate(_IDIOMS)))
