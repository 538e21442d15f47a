"""Calls of te-compat itself: what each gives, and those that can never find what they name."""

import ast
from collections.abc import Callable

from compat._check import upstream
from compat._check.asking import Call, Idiom, exists, tried
from compat._check.state import Failure
from compat._check.values import ANYTHING, Constant, Upstream, Value, union
from compat._registry.capabilities import check_capability
from compat._registry.capability_table import CAPABILITIES
from compat._registry.catalogue.queries import UNKNOWN
from compat._registry.catalogue.records import indices
from compat._registry.names import Meaning, check_name, meaning_of, path_for
from compat._registry.signatures import adapted_name
from compat._registry.symbols import suggestions
from compat._utils.errors import InvalidValue, did_you_mean

_IF_UNLISTED = "If only a later release or a fork has it, add `# compat: ignore`."


def _note(call: Call, message: str, remedy: str) -> None:
    """Not where a helper passes on its argument, since the fault is then on its caller's line."""
    asked = call.node.args[: 2 if call.text(1) else 1]
    if all(isinstance(each, ast.Constant) for each in asked):
        call.scope.note_mistake(call.node, message, remedy)


def _is_refused(call: Call, text: str, *checks: Callable[[str], object]) -> bool:
    """Whether the call raises whatever is installed, by the checks that it makes at run time."""
    try:
        for check in checks:
            check(text)
    except InvalidValue as error:
        why = " ".join(str(error).split())
        _note(call, f"te-compat refuses {text!r} on every install.", why)
        return True
    return False


def _note_unheard_of(call: Call, what: str, suggestion: str) -> None:
    if not call.scope.is_for_the_fork(call.scope.state.live):
        message = f"No release that te-compat knows has {what}."
        _note(call, message, f"{suggestion} {_IF_UNLISTED}".lstrip())


def _listed(call: Call, name: str) -> tuple[str, Meaning] | None:
    """Its path and meaning, if the catalogue describes it and its package is being checked."""
    if _is_refused(call, name, check_name, path_for):
        return None
    path = path_for(name)
    if path and path.partition(".")[0] not in call.scope.space.ranges:
        return None
    meaning = meaning_of(path) if path else None
    if path and meaning and meaning.releases:
        return path, meaning
    if meaning is None or meaning.is_unheard_of:
        _note_unheard_of(call, repr(name), suggestions(name))
    return None


def _resolved(call: Call, name: str) -> Value:
    """What `compat.resolve` gives."""
    scope, listed = call.scope, _listed(call, name)
    if listed is None:
        return scope.here()
    path, meaning = listed
    package, live, found = meaning.catalogue.package, scope.state.live, []
    for release in indices(scope.space.choices(live, package)):
        key, held = meaning.definition(release), scope.space.only(live, package, 1 << release)
        if key is None:
            scope.fail(Failure("import", "ImportError", path, "", package, held, live, call.node))
        else:
            found.append({ANYTHING if key == UNKNOWN else Upstream(key, path): held})
    return union(found)


def _resolve(call: Call) -> Value | None:
    name, defaults = call.text(0), [*call.arguments[1:], *call.keywords.values()]
    if name is None:
        return None
    return (
        tried(call, lambda: _resolved(call, name), defaults[0])
        if defaults
        else _resolved(call, name)
    )


def _has(call: Call, name: str, keyword: str) -> Value:
    found = tried(call, lambda: _resolved(call, name), call.scope.here(Constant(False)))
    return union(
        call.scope.has_keyword(each, installs, keyword)
        if keyword and isinstance(each, Upstream)
        else exists({each: installs})
        for each, installs in found.items()
    )


def _accepts(call: Call) -> Value | None:
    name, keyword = call.text(0), call.text(1)
    if not (name and keyword):
        return None
    if (listed := _listed(call, name)) is None:
        return call.scope.here()
    _check_keyword(call, *listed, keyword)
    return _has(call, name, keyword)


def _check_keyword(call: Call, path: str, meaning: Meaning, keyword: str) -> None:
    known = meaning.parameters.values()
    if len(known) < meaning.releases.bit_count() or any(each.more_keywords for each in known):
        return
    taken = {name for each in known for name in each.keywords}
    latest = Upstream(str(meaning.definition(meaning.releases.bit_length() - 1)), path)
    if keyword not in taken and not upstream.is_rocm_keyword(latest, keyword):
        what = f"a keyword {keyword!r} for {call.text(0)}"
        _note_unheard_of(call, what, did_you_mean(keyword, taken))


def _supports(call: Call) -> Value | None:
    """False where the build lacks it. Elsewhere the GPU decides."""
    capability = call.text(0)
    if capability is None or _is_refused(call, capability, check_capability):
        return None
    answers = [_has(call, *need) for need in CAPABILITIES[capability].needs]
    present = call.scope.compute(lambda *each: all(each), *answers)
    return union({k if k == Constant(False) else ANYTHING: v} for k, v in present.items())


def _require(call: Call) -> Value | None:
    value = _supports(call)
    return value and call.scope.assume(value, call.node.lineno)


def _adapt(call: Call) -> None:
    if name := call.text(0):
        _is_refused(call, name, adapted_name)


IDIOMS: dict[str, Idiom] = {
    "resolve": _resolve,
    "accepts": _accepts,
    "supports": _supports,
    "require": _require,
    "adapt": _adapt,
}
