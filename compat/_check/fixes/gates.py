"""Fixes for version gates: those that the range answers alike, and those around a keyword."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from compat._check.expressions import RICH_COMPARISONS
from compat._check.fixes.context import Context
from compat._check.fixes.edits import Fix
from compat._check.idioms import recognize
from compat._check.sources import callee_name, last_name
from compat._check.values import PACKAGES, Constant, Upstream, Value, union, version_of
from compat._registry.catalogue.queries import TITLES, load
from compat._registry.catalogue.records import root_module
from compat._registry.names import meaning_of

_ABSENT = Version("0")  # what version helpers give for a package that is not installed
_MIN_VERSION_IDIOM = recognize("is_te_min_version")[0]
_PACKAGE = f"(?i:{'|'.join({*PACKAGES, *PACKAGES.values()})})"
# `HAVE_TE` or `is_peft_available`, but not `has_peft_config`, which is about a model.
_PRESENCE_FLAG = re.compile(
    rf"_?(?:HA(?:VE|S)_({_PACKAGE})(?:_\w+)?|(?i:(?:is_)?({_PACKAGE})_available))"
)
# Unlike the helpers, `te.__version__` and `version("peft")` raise if the package is absent.
_DIRECT_READ = re.compile(r"__version__|\('[a-zA-Z]")


class Gate(NamedTuple):
    package: str
    threshold: Version
    test: Callable[[Version], bool]

    @property
    def releases(self) -> int:
        """The catalog's releases that pass it."""
        versions = load(self.package).releases.versions
        return sum(1 << index for index, version in enumerate(versions) if self.test(version))


def read_gate(context: Context, node: ast.expr) -> Gate | None:
    """The gate, if the expression compares a checked package's version with a fixed one."""
    gate = None
    match node:
        case ast.UnaryOp(ast.Not(), operand) if inner := read_gate(context, operand):
            gate = inner._replace(test=lambda version: not inner.test(version))
        case ast.Call(callee) if recognize(last_name(callee))[0] is _MIN_VERSION_IDIOM:
            gate = _read_helper(node)
        case ast.Compare(left, [op], [right]) if type(op) in RICH_COMPARISONS:
            if "version" in context.source.text(node.lineno, node.end_lineno).lower():
                compare = RICH_COMPARISONS[type(op)]
                gate = _read_comparison(context, left, right, compare) or _read_comparison(
                    context, right, left, lambda first, second: compare(second, first)
                )
    return gate if gate and gate.package in context.releases else None


def _read_helper(node: ast.Call) -> Gate | None:
    """Such as `is_te_min_version("2.9", check_equality=False)`."""
    if any(keyword.arg != "check_equality" for keyword in node.keywords):
        return None
    match [*node.args, *(keyword.value for keyword in node.keywords)]:
        case [ast.Constant(str(text))] | [ast.Constant(str(text)), ast.Constant(True)]:
            compare = operator.ge
        case [ast.Constant(str(text)), ast.Constant(False)]:
            compare = operator.gt
        case _:
            return None
    with suppress(InvalidVersion):
        package, minimum = recognize(last_name(node.func))[1], Version(text)
        return Gate(package, minimum, lambda version: compare(version, minimum))
    return None


def _read_comparison(
    context: Context, installed: ast.expr, fixed: ast.expr, compare: Callable[[Any, Any], bool]
) -> Gate | None:
    scope = context.source.scope
    value = scope.follow_imports(context.evaluate(installed))
    if (package := version_of(value)) is None:
        return None
    match list(context.evaluate(fixed)):
        case [Constant(Version() as bound, None)]:
            threshold = bound
        case [Constant(int(bound), None)] if last_name(installed) == "major":
            threshold = Version(str(abs(bound)))
        case [Constant(tuple(bound), None)] if re.fullmatch(r"\((\d+,? ?)+\)", str(bound)):
            threshold = Version(".".join(map(str, bound)))
        case _:
            return None
    # The checker gives the operand for each known release. Find the formula for any other.
    formulas: list[Callable[[Version], Any]] = [
        lambda version: version,
        lambda version: version.major,
        lambda version: (*version.release, 0)[:2],
        lambda version: (*version.release, 0, 0)[:3],
    ]
    known = scope.space.version(scope.space.all, package)
    for formula in formulas:
        if type(formula(threshold)) is type(bound) and value == _map(formula, known):
            return Gate(package, threshold, lambda version: compare(formula(version), bound))  # noqa: B023
    return None


def _map(formula: Callable[[Version], Any], versions: Value) -> Value:
    return union(
        {Constant(formula(atom.value), atom.version_of): installs}
        for atom, installs in versions.items()
    )


def assume(context: Context, test: ast.expr, truth: bool) -> Context:
    """What is known where the test has that truth."""
    if gate := read_gate(context, test):
        context = context.only(gate.package, gate.releases if truth else ~gate.releases)
        return context if gate.test(_ABSENT) == truth else context.having([gate.package])
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return assume(context, operand, not truth)
        case ast.BoolOp(op, operands) if isinstance(op, ast.And) == truth:
            for operand in operands:
                context = assume(context, operand, truth)
        case ast.Name() | ast.Attribute() | ast.Call(args=[]) if truth:
            if flag := _PRESENCE_FLAG.fullmatch(callee_name(test)):
                package = (flag[1] or flag[2]).lower()
                return context.having([PACKAGES.get(package, package)])
    return context


# Gates that the range answers alike


def fix_constant_gate(context: Context, node: ast.expr, gate: Gate) -> Fix | None:
    package, specifier = gate.package, context.source.specifiers[gate.package]
    answers = set(map(gate.test, _samples(package, specifier, gate.threshold)))
    name, is_present = ast.unparse(node), package in context.present
    if len(answers) != 1 or (not is_present and _DIRECT_READ.search(name)):
        return None
    answer = answers.pop()
    if is_present or gate.test(_ABSENT) == answer:
        code, advice = str(answer), "Remove it, with any code that it keeps from running."
    else:  # it still tells whether the package is installed
        code = f'compat.resolve("{root_module(package)}", None) is {"not " * answer}None'
        advice = f"Use `{code}`."
    message = f"`{name}` is {str(answer).lower()} for every {TITLES[package]} {specifier}."
    return Fix("constant-gate", node, code, package, name, message, advice)


def _samples(package: str, specifier: SpecifierSet, threshold: Version) -> Iterable[Version]:
    """Versions in the range, on each side of the threshold that it reaches, released or not."""
    bounds = [threshold, _ABSENT]
    for clause in specifier:
        with suppress(InvalidVersion):  # `===` takes any text
            bounds.append(Version(clause.version.removesuffix(".*")))
    samples = [*load(package).releases.versions, *bounds]
    for bound in bounds:
        major, minor, micro = bound.major, bound.minor, bound.micro
        later = (f"{major}.{minor}.{micro + 1}", f"{major}.{minor + 1}", f"{major + 1}")
        samples += map(Version, (f"{bound.public}+local", *later))  # TE's builds add their commit
    return specifier.filter(samples, prereleases=True)


# Gates around a keyword


def fix_keyword_gate(
    context: Context, node: ast.expr, gate: Gate, guarded: list[ast.stmt]
) -> Fix | None:
    """`guarded` has the statements that the gate is about."""
    package, is_negated = gate.package, gate.test(_ABSENT)
    checked = context.source.scope.space.ranges[package]
    passing = checked & (~gate.releases if is_negated else gate.releases)
    for name, keyword, existing, taking in sorted(_gated_keywords(context, node, guarded)):
        # A gate that differs may mark a bug fix, and one that the callable shares is about that.
        is_exact = name.startswith(f"{package}.") and taking & checked == passing
        if is_exact and passing and existing & checked & ~passing:
            code = f'{"not " * is_negated}compat.accepts("{name}", "{keyword}")'
            message = f"This gate stands for the keyword {keyword!r} of {name}."
            label = f"{name}({keyword})"
            return Fix("keyword-gate", node, code, package, label, message, f"Use `{code}`.")
    return None


def _gated_keywords(
    context: Context, node: ast.expr, guarded: list[ast.stmt]
) -> Iterator[tuple[str, str, int, int]]:
    """Each callable and keyword behind the gate, with the releases that have each."""
    simple = (statement for statement in guarded if not hasattr(statement, "body"))
    parts = [part for statement in simple for part in ast.walk(statement)]
    written = {part.arg for part in parts if isinstance(part, ast.keyword)}
    written |= {str(part.value) for part in parts if isinstance(part, ast.Constant)}
    for callee, keyword in context.source.scope.module.gated_keywords.get(node.lineno, ()):
        name = _callable_name(callee)
        if keyword not in written or (meaning := meaning_of(name)) is None:
            continue
        signatures = meaning.parameters
        is_known = len(signatures) == meaning.releases.bit_count()
        if is_known and not any(signature.more_keywords for signature in signatures.values()):
            taking = (release for release in signatures if keyword in signatures[release].keywords)
            yield name, keyword, meaning.releases, sum(1 << release for release in taking)


def _callable_name(callee: Upstream) -> str:
    return f"{callee.path}.forward" if callee.is_instance else callee.path.removesuffix(".__init__")
