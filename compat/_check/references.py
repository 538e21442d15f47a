"""Resolves imports and attributes, and fails where a release lacks one."""

import ast
import operator

from compat._check import upstream
from compat._check.scope import UNKNOWN_GATE, Failure, Scope
from compat._check.sources import callee_name
from compat._check.values import (
    ANY,
    PACKAGES,
    VENDOR,
    VENDORS,
    Class,
    Constant,
    Function,
    Imported,
    Installs,
    Instance,
    Items,
    SignatureOf,
    Upstream,
    Value,
    atoms_of_type,
    depends_on_install,
    installs_of,
    opaque,
    union,
)
from compat._registry.catalogue.queries import UNKNOWN
from compat._registry.catalogue.records import root_module

_IS_HIP = "torch.utils.cpp_extension.IS_HIP_EXTENSION"
_VENDOR_CONSTANTS: dict[str, dict[str, object]] = {
    "torch.version.hip": {"cuda": None, "rocm": "7"},
    _IS_HIP: {"cuda": False, "rocm": True},
    "compat.probe().te.vendor": {"cuda": "cuda", "rocm": "rocm"},
}
_PROBED_VERSIONS = {f"compat.probe().{key}.version": package for key, package in PACKAGES.items()}
_VERSIONED_MODULES = {f"{root_module(package)}:" for package in PACKAGES.values()}
_VERSIONED_MODULES.add("megatron.core.package_info:")
_VERSION_FIELDS = ("major", "minor", "micro", "release", "base_version", "public", "local")


def import_upstream(scope: Scope, path: str, node: ast.AST, name: str = "") -> Value:
    """Evaluate `import path`, or `from path import name`, for a package that is checked."""
    for handler in scope.handlers:
        handler.guards_import = True
    package, reached_on = path.partition(".")[0], scope.env.reachable
    full_path = f"{path}.{name}".removesuffix(".")
    failure = Failure("import", "ModuleNotFoundError", full_path, node, reached_on)
    if folder := upstream.unlisted_prefix(path):  # only its presence is known, so it fails once
        failure = failure._replace(path=folder, node=scope.statement or node)
    outcomes, is_rocm = upstream.module(path), upstream.is_rocm_module(path)
    works_on = sum(releases for key, releases in outcomes.items() if key)
    value = _value_of_outcomes(scope, outcomes, reached_on, failure, path, is_rocm)
    if name:
        for owner in (Upstream(key, path) for key in outcomes if key and key != UNKNOWN):
            is_rocm |= upstream.is_rocm_attribute(owner, name)
            works_on &= ~(outcomes[owner.key] & upstream.attribute(owner, name).get(None, 0))
        value = _upstream_attribute(scope, value, name, failure._replace(error="ImportError"))
    # A guarded import that works on no release hides a mistake behind its fallback.
    guard = scope.handler_for("ModuleNotFoundError")
    if guard and not guard.expects_errors and not works_on & scope.space.ranges[package]:
        may_be_rocm = is_rocm or is_rocm_only(scope, reached_on)
        if not may_be_rocm and scope.env.gates.get(package) != UNKNOWN_GATE:
            scope.failures.append(
                failure._replace(kind="unsatisfied", installs=reached_on, statement=scope.statement)
            )
    return value


def import_other(scope: Scope, path: str, folder: str, installs: Installs) -> Value:
    """The value of a name from outside upstream. A few such names tell the vendor or a version."""
    if path in _VENDOR_CONSTANTS:
        return {
            Constant(constant): subset
            for vendor, constant in _VENDOR_CONSTANTS[path].items()
            if (subset := scope.space.only(installs, VENDOR, VENDORS[vendor]))
        }
    if path in _PROBED_VERSIONS:
        return scope.space.version(installs, _PROBED_VERSIONS[path])
    return {Imported(path, folder): installs}


def get_attribute(scope: Scope, value: Value, name: str, node: ast.AST) -> Value:
    """Evaluate `value.name`."""
    reached_on, results = scope.env.reachable, []
    for owner, installs in scope.follow_imports(value).items():
        match owner:
            case Upstream() if name == "__version__" and owner.key in _VERSIONED_MODULES:
                result = scope.space.version(installs, owner.package, as_text=True)
            case Upstream():
                failure = Failure("attribute", "AttributeError", owner.path, node, reached_on)
                result = _upstream_attribute(scope, {owner: installs}, name, failure)
            case Imported():
                result = import_other(scope, f"{owner.path}.{name}", owner.folder, installs)
            case Instance(cls) | (Class() as cls):
                result = get_member(scope, [{cls: installs}], name, installs)
            case SignatureOf() if name in ("parameters", "args"):
                result = {owner: installs}
            case Constant() if name in _VERSION_FIELDS:
                result = scope.fold(operator.attrgetter(name), {owner: installs})
            case _:
                result = opaque(installs, {owner: installs})
        results.append(result)
    return union(results)


def set_attribute(scope: Scope, value: Value, name: str, node: ast.AST | None) -> None:
    """Evaluate `value.name = ...`. With a node, fail where upstream no longer reads that name."""
    for owner, installs in atoms_of_type(scope.follow_imports(value), Upstream).items():
        path, package = f"{owner.path}.{name}", owner.package
        removed = scope.space.only(installs, package, upstream.removed_in(owner, name))
        # Code that has asked for the name, or runs only where it is gone, puts it back on purpose.
        is_restored = path in scope.module.probed or (
            removed == installs and package in scope.env.gates
        )
        if node and not is_restored:
            scope.fail(Failure("patch", "", path, node, reached_on=installs, installs=removed))
        scope.module.patched[owner.key, name] = path


def get_member(scope: Scope, classes: list[Value], name: str, installs: Installs) -> Value:
    """Look a name up along the classes and their bases, as an instance would."""
    if not classes:
        return {ANY: installs}
    results = []
    for cls, subset in scope.space.restrict(scope.follow_imports(classes[0]), installs).items():
        if isinstance(cls, Upstream):
            results.append(_upstream_attribute(scope, {cls.instance: subset}, name, None))
        elif isinstance(cls, Class) and name in cls.members:
            results.append(_read_member(scope, scope.space.restrict(cls.members[name], subset)))
        elif isinstance(cls, Class) and not (cls.is_decorated and name == "__init__"):
            results.append(get_member(scope, [*cls.bases, *classes[1:]], name, subset))
        else:
            results.append({ANY: subset})
    return union(results) or {ANY: installs}


def get_item(scope: Scope, value: Value, index: int) -> Value:
    """Evaluate `value[index]`."""
    value = scope.follow_imports(value)
    tuples = atoms_of_type(value, Items)
    others = {atom: installs for atom, installs in value.items() if atom not in tuples}
    results = [scope.fold(operator.itemgetter(index), others)]
    for items, installs in tuples.items():
        item = items.values[index] if 0 <= index < len(items.values) else {ANY: installs}
        results.append(scope.space.restrict(item, installs))
    return union(results)


def _read_member(scope: Scope, member: Value) -> Value:
    """A property's result, a method, or a class attribute if it depends on the install."""
    results = []
    for atom, installs in member.items():
        decorators = atom.node.decorator_list if isinstance(atom, Function) else ()
        if any("property" in callee_name(decorator) for decorator in decorators):
            summary = scope.summary(atom)
            results.append(scope.space.restrict(summary.result if summary else {}, installs))
        elif isinstance(atom, Function) or depends_on_install(member):
            results.append({atom: installs})
    return union(results) or {ANY: installs_of(member)}


def _upstream_attribute(scope: Scope, value: Value, name: str, failure: Failure | None) -> Value:
    """Evaluate `value.name` by the catalog. With no failure to raise, a miss is only left out."""
    results = []
    for owner, installs in value.items():
        if not isinstance(owner, Upstream) or (owner.key, name) in scope.module.patched:
            results.append({ANY: installs})
            continue
        path = f"{owner.path}.{name}"
        failure = failure and failure._replace(path=path)
        outcomes, is_rocm = upstream.attribute(owner, name), upstream.is_rocm_attribute(owner, name)
        if failure:
            _fail_if_optional(scope, owner, name, failure._replace(installs=installs))
        results.append(
            _value_of_outcomes(scope, outcomes, installs, failure, path, is_rocm, owner.is_instance)
        )
    return union(results)


def _fail_if_optional(scope: Scope, owner: Upstream, name: str, failure: Failure) -> None:
    """Fail for a name that needs an optional package, unless the code may have asked for that."""
    module = scope.module
    for test, releases in upstream.optional_in(owner, name).items():
        if scope.handler_for(failure.error):
            module.probed.add(failure.path)
        is_asked = failure.path in module.probed or any(test in line for line in module.lines)
        if not (is_asked or scope.env.options):
            installs = scope.space.only(failure.installs, owner.package, releases)
            scope.fail(failure._replace(kind="optional", installs=installs, argument=test))


def _value_of_outcomes(
    scope: Scope,
    outcomes: upstream.Outcomes,
    installs: Installs,
    failure: Failure | None,
    path: str,
    is_rocm: bool,
    is_bound: bool = False,
) -> Value:
    """The catalog's outcomes as an abstract value. Fails on the installs that lack the name."""
    value: Value = {}
    for key, releases in outcomes.items():
        subset = scope.space.only(installs, path.partition(".")[0], releases)
        if subset and key is None:
            may_be_rocm = is_rocm or (len(outcomes) == 1 and is_rocm_only(scope, subset))
            failure = failure and failure._replace(is_typo=len(outcomes) == 1)
            subset = fail_missing(scope, failure, subset, may_be_rocm)
        if subset:
            atom = Upstream(key, path, is_bound=is_bound) if key and key != UNKNOWN else ANY
            value[atom] = value.get(atom, 0) | subset
    return value


def fail_missing(
    scope: Scope, failure: Failure | None, installs: Installs, is_rocm: bool
) -> Installs:
    """Fail on the installs, except the ROCm ones if AMD's fork has the name. Returns those."""
    lacking = scope.space.only(installs, VENDOR, VENDORS["cuda"]) if is_rocm else installs
    if failure and lacking:
        is_typo = failure.is_typo and not is_rocm
        scope.fail(failure._replace(installs=lacking, needs_rocm=is_rocm, is_typo=is_typo))
    return scope.space.only(installs, VENDOR, VENDORS["rocm"]) if is_rocm else 0


def is_rocm_only(scope: Scope, installs: Installs) -> bool:
    """Whether all are AMD's fork. We know only some of its names, so an unknown one may exist."""
    return scope.space.choices(installs, VENDOR) == VENDORS["rocm"]


def has_parameter(scope: Scope, signatures: Value, name: str) -> Value:
    """Evaluate `name in signature.parameters`, for a value whose atoms are signatures."""
    return union(has_keyword(scope, atom.callable, own, name) for atom, own in signatures.items())


def has_keyword(scope: Scope, callee: Upstream, installs: Installs, keyword: str) -> Value:
    """Evaluate `keyword in inspect.signature(callee).parameters`."""
    results = []
    for parameters, releases in upstream.signatures(callee):
        subset = scope.space.only(installs, callee.package, releases)
        if upstream.is_rocm_keyword(callee, keyword):
            results.append(import_other(scope, _IS_HIP, "", subset))
        elif subset:
            answer = Constant(keyword in parameters.keywords) if parameters else ANY
            results.append({answer: subset})
    return union(results)
