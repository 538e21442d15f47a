"""Models of the calls that code uses to ask what is installed, recognized by their names.

To teach the checker another, write a function from a `Call` to its value, and add it to `_IDIOMS`.
It returns None to have the call treated as any other.
"""

import ast
import functools
import re
from collections.abc import Callable

from packaging.version import Version

from compat._check import lookups, upstream
from compat._check.references import has_keyword, has_parameter, import_upstream, is_rocm_only
from compat._check.scope import Call, Failure, Note
from compat._check.values import (
    ANY,
    FALSE,
    NONE,
    PACKAGES,
    TRUE,
    SignatureOf,
    SkipMarker,
    UnknownVersion,
    Upstream,
    Value,
    atoms_of_type,
    depends_on_install,
    installs_of,
    union,
)
from compat._environment.versions import clauses_of, meets
from compat._registry.capabilities import check_capability
from compat._registry.capability_table import CAPABILITIES
from compat._registry.catalogue.queries import UNKNOWN
from compat._registry.catalogue.records import indices
from compat._registry.names import Meaning, check_name, may_be_a_package, meaning_of, path_for
from compat._registry.signatures import adapted_name
from compat._registry.symbols import suggestions
from compat._utils.errors import InvalidValue, did_you_mean

PACKAGE_IN_HELPER = "te|transformer_engine|transformers|peft|mcore|megatron_core"
_PACKAGE = f"({PACKAGE_IN_HELPER})"
_SPELLINGS = PACKAGES | {"mcore": "megatron", "megatron_core": "megatron"}


Idiom = Callable[[Call], Value | None]


@functools.cache
def recognize(path: str) -> tuple[Idiom | None, str]:
    """The idiom of a function, if it is one, and the package that its name mentions.

    `path` is its dotted path, its bare name if it was not imported, or `.name` for a method.
    """
    idiom = next((_IDIOMS[pattern] for pattern in _IDIOMS if re.fullmatch(pattern, path)), None)
    mention = re.search(rf"(?:^|[._]){_PACKAGE}_(?:min_)?version$", path)
    return idiom, _SPELLINGS.get(mention[1], mention[1]) if mention else ""


# Versions


def _get_version(call: Call) -> Value:
    return call.scope.space.version(call.scope.env.reachable, call.package)


def _metadata_version(call: Call) -> Value:
    return call.scope.space.version(call.scope.env.reachable, _named_package(call), as_text=True)


def _is_min_version(call: Call) -> Value | None:
    def compare(installed: Version, minimum: str, check_equality: bool = True) -> bool:
        return installed >= Version(minimum) if check_equality else installed > Version(minimum)

    given = [*call.arguments, *call.keywords.values()]
    return call.scope.fold(compare, _get_version(call), *given) if len(given) in (1, 2) else None


def _check_min_version(call: Call) -> Value | None:
    """transformers' gate, which raises on older releases."""
    is_new_enough = _is_min_version(call._replace(package=call.package or "transformers"))
    return is_new_enough and call.scope.assume(is_new_enough, call.node.lineno)


def _unknown_version_helper(call: Call) -> Value | None:
    """Such as `require_version("peft>=0.18")`. We can only tell which package it is about."""
    scope, package = call.scope, _named_package(call)
    if package not in scope.space.ranges:
        return None
    value = scope.value(UnknownVersion(package))
    return scope.assume(value, call.node.lineno) if isinstance(scope.statement, ast.Expr) else value


def _named_package(call: Call) -> str:
    """The package in the first argument, which is a distribution's name or a requirement."""
    name = re.split(r"[^\w.-]", (call.text(0, "package") or "").lower())[0].replace("-", "_")
    if name in ("megatron_core", "megatron.core", "megatron"):
        return "" if name == "megatron" else "megatron"  # alone, it is only a namespace
    return "transformer_engine" if name.startswith("transformer_engine") else name


# Introspection


def _callable(call: Call) -> Value | None:
    return call.arguments[0] if call.arguments else None


def _isinstance(call: Call) -> Value | None:
    """False for the None that stands in for a missing name."""
    value = call.scope.follow_imports(call.argument(0, "") or {})
    takes_none = any("None" in ast.unparse(types) for types in call.node.args[1:])
    if takes_none or NONE not in value or not depends_on_install(value):
        return None
    return union({FALSE if atom == NONE else ANY: installs} for atom, installs in value.items())


def _signature(call: Call) -> Value | None:
    callee = call.scope.follow_imports(call.arguments[0]) if call.arguments else {}
    signatures = (
        {SignatureOf(atom) if isinstance(atom, Upstream) else ANY: installs}
        for atom, installs in callee.items()
    )
    return union(signatures) or None


def _collect_parameters(call: Call) -> Value | None:
    """`set(signature.parameters)` answers `in` as the signature does."""
    is_signature = call.arguments and atoms_of_type(call.arguments[0], SignatureOf)
    return call.arguments[0] if is_signature else None


def _get_parameter(call: Call) -> Value | None:
    """`signature.parameters.get(name)`, with True in place of the parameter."""
    name, signatures = call.text(0), atoms_of_type(call.receiver or {}, SignatureOf)
    if not (name and signatures and len(call.arguments) == 1):
        return None
    return call.scope.fold(lambda has: has or None, has_parameter(call.scope, signatures, name))


def _are_parameters(call: Call) -> Value | None:
    """`{"a", "b"}.issubset(signature.parameters)`."""
    scope, signatures = call.scope, atoms_of_type(call.argument(0, "") or {}, SignatureOf)
    match call.node.func:
        case ast.Attribute(ast.Set(items)) if signatures:
            names = [item.value for item in items if isinstance(item, ast.Constant)]
            answers = [has_parameter(scope, signatures, str(name)) for name in names]
            return scope.fold(lambda *has: all(has), *answers) if len(names) == len(items) else None
    return None


# Skipped tests


def _importorskip(call: Call) -> Value | None:
    scope, path = call.scope, lookups.upstream_path(call.scope, call.text(0))
    if path is None:
        return None
    module = lookups.attempt(scope, lambda: import_upstream(scope, path, call.node), {})
    scope.narrow(installs_of(module))
    if (minimum := call.argument(1, "minversion")) is not None:
        package = path.partition(".")[0]
        _check_min_version(call._replace(arguments=[minimum], keywords={}, package=package))
    return module


def _skip_marker(call: Call, runs_if: bool) -> Value | None:
    if (test := call.argument(0, "condition")) is None:
        return None
    true, false, gates = call.scope.condition(test, call.node.lineno)
    return call.scope.value(SkipMarker(true if runs_if else false, tuple(gates.items())))


def _exit(call: Call) -> Value:
    call.scope.bail_out()
    return {}


# te-compat's own calls. They take names as strings, so a typo in one is reported too.


def _installed(call: Call) -> Value | None:
    scope, package = call.scope, _named_package(call)
    specifier = call.text(1, "specifier") if call.argument(1, "specifier") else ""
    if specifier and _is_invalid(call, specifier, clauses_of):
        return None
    if package not in scope.space.ranges:
        return scope.unknown()
    if specifier is None:
        return scope.value(UnknownVersion(package))
    if not (clauses := clauses_of(specifier)):
        return scope.value(TRUE)
    version = scope.space.version(scope.env.reachable, package)
    return scope.fold(lambda release: all(meets(release, clause) for clause in clauses), version)


def _resolve(call: Call) -> Value | None:
    name, defaults = call.text(0), [*call.arguments[1:], *call.keywords.values()]
    if name is None:
        return None
    step = functools.partial(_resolve_name, call, name)
    if not defaults:
        return step()
    return lookups.attempt(call.scope, lambda: lookups.as_found(step()), defaults[0])


def _accepts(call: Call) -> Value | None:
    name, keyword = call.text(0), call.text(1)
    if not (name and keyword):
        return None
    if (listed := _look_up(call, name)) is None:
        return call.scope.unknown()
    path, meaning = listed
    signatures = meaning.parameters.values()
    is_complete = len(signatures) >= meaning.releases.bit_count()
    if is_complete and not any(signature.more_keywords for signature in signatures):
        keywords = {other for signature in signatures for other in signature.keywords}
        latest = Upstream(str(meaning.definition(meaning.releases.bit_length() - 1)), path)
        if keyword not in keywords and not upstream.is_rocm_keyword(latest, keyword):
            what = f"a keyword {keyword!r} for {name}"
            _report_nonexistent(call, what, did_you_mean(keyword, keywords))
    return _is_available(call, name, keyword)


def _supports(call: Call) -> Value | None:
    """False where the build lacks the capability. Elsewhere the GPU decides."""
    capability = call.text(0)
    if capability is None or _is_invalid(call, capability, check_capability):
        return None
    answers = [_is_available(call, *need) for need in CAPABILITIES[capability].needs]
    is_built = call.scope.fold(lambda *present: all(present), *answers)
    return union({atom if atom == FALSE else ANY: own} for atom, own in is_built.items())


def _require(call: Call) -> Value | None:
    is_supported = _supports(call)
    return is_supported and call.scope.assume(is_supported, call.node.lineno)


def _adapt(call: Call) -> None:
    if name := call.text(0):
        _is_invalid(call, name, adapted_name)


def _resolve_name(call: Call, name: str) -> Value:
    """Evaluate `compat.resolve(name)`."""
    scope, listed = call.scope, _look_up(call, name)
    if listed is None:
        return scope.unknown()
    path, meaning = listed
    package, reachable, results = meaning.catalogue.package, scope.env.reachable, []
    failure = Failure("import", "ImportError", path, call.node, reached_on=reachable)
    for release in indices(scope.space.choices(reachable, package)):
        installs = scope.space.only(reachable, package, 1 << release)
        if (key := meaning.definition(release)) is None:
            scope.fail(failure._replace(installs=installs))
        else:
            results.append({ANY if key == UNKNOWN else Upstream(key, path): installs})
    return union(results)


def _is_available(call: Call, name: str, keyword: str) -> Value:
    """Whether the name resolves, and takes the keyword if one is given."""
    scope, answers = call.scope, []
    resolved = lookups.attempt(scope, lambda: _resolve_name(call, name), scope.value(FALSE))
    for atom, installs in resolved.items():
        if keyword and isinstance(atom, Upstream):
            answers.append(has_keyword(scope, atom, installs, keyword))
        else:
            answers.append({TRUE if isinstance(atom, Upstream) else atom: installs})
    return union(answers)


def _look_up(call: Call, name: str) -> tuple[str, Meaning] | None:
    """The name's path and meaning, if the catalog describes it and its package is checked."""
    if _is_invalid(call, name, check_name, path_for):
        return None
    path = path_for(name)
    if path and not call.scope.is_checked(path):
        return None
    if path is None and may_be_a_package(name):
        return None
    meaning = meaning_of(path) if path else None
    if path and meaning and meaning.releases:
        return path, meaning
    if meaning is None or meaning.is_unheard_of:
        _report_nonexistent(call, repr(name), suggestions(name))
    return None


def _is_invalid(call: Call, text: str, *validators: Callable[[str], object]) -> bool:
    """Run the call's own run-time validation, and report an argument that no install accepts."""
    try:
        for validate in validators:
            validate(text)
    except InvalidValue as error:
        _report(call, f"te-compat refuses {text!r} on every install.", " ".join(str(error).split()))
        return True
    return False


def _report_nonexistent(call: Call, what: str, suggestion: str) -> None:
    if not is_rocm_only(call.scope, call.scope.env.reachable):
        advice = f"{suggestion} If only a later release or a fork has it, add `# compat: ignore`."
        _report(call, f"No release that te-compat knows has {what}.", advice.lstrip())


def _report(call: Call, message: str, advice: str) -> None:
    scope, names = call.scope, call.node.args[: 2 if call.text(1) else 1]
    # Where a helper only passes its argument on, the mistake is on its caller's line.
    is_written_here = all(isinstance(name, ast.Constant) for name in names)
    if is_written_here and not any(handler.expects_errors for handler in scope.handlers):
        scope.module.notes.add(Note("unsatisfied", call.node, scope.statement, message, advice))


# By a pattern for the function's path. The first match wins.
_IDIOMS: dict[str, Idiom] = {
    rf"(.*\.)?_?is_{_PACKAGE}_min_version": _is_min_version,
    rf"(.*\.)?_?get_{_PACKAGE}_version": _get_version,
    r"importlib[._]metadata\.version": _metadata_version,
    r"(.*\.)?check_min_version": _check_min_version,
    r"importlib\.import_module": lookups.import_module,
    r"__import__": lookups.builtin_import,
    r"importlib\.util\.find_spec": lookups.find_spec,
    r"(.*\.)?(safe|gpu_only|cpu_only)_import(_from)?": lookups.safe_import,
    r"(.*\.)?safe_import_te": functools.partial(lookups.safe_import, module="transformer_engine"),
    r"getattr": lookups.getattr_,
    r"hasattr": lookups.hasattr_,
    r"setattr": lookups.setattr_,
    r"((unittest\.)?mock)?\.patch(\.object)?|\.(object|setattr|delattr|spy)": lookups.patch,
    r"isinstance": _isinstance,
    r"callable": _callable,
    r"inspect\.(signature|getfullargspec)": _signature,
    r"set|list|frozenset": _collect_parameters,
    r"\.get": _get_parameter,
    r"\.issubset": _are_parameters,
    r"pytest\.importorskip": _importorskip,
    r"pytest\.mark\.skipif|unittest\.skipIf": functools.partial(_skip_marker, runs_if=False),
    r"unittest\.skipUnless": functools.partial(_skip_marker, runs_if=True),
    r"pytest\.(skip|xfail|fail)|(sys\.)?exit|\.skipTest": _exit,
    r"compat\.installed": _installed,
    r"compat\.resolve": _resolve,
    r"compat\.accepts": _accepts,
    r"compat\.supports": _supports,
    r"compat\.require": _require,
    r"compat\.adapt": _adapt,
    r".*(version|distribution)\w*": _unknown_version_helper,
}
