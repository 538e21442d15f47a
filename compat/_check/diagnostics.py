"""Turns failures into diagnostics: what fails, on which releases, and what to write instead."""

import ast
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from compat._check.scope import Failure, Module
from compat._check.sources import Notebook, Unreadable
from compat._check.values import InstallSpace
from compat._registry.catalogue.queries import load
from compat._registry.catalogue.records import indices, name_of, path_of
from compat._registry.names import TOP_LEVEL, Meaning, bare_paths, history, meaning_of
from compat._registry.signatures import adapted_form
from compat._registry.symbols import suggestions
from compat._utils.errors import did_you_mean

_SUPPRESSION = re.compile(r"#\s*compat:\s*ignore\b")
_MESSAGES = {
    "import": "{path} cannot be imported in {releases}",
    "attribute": "{path} does not exist in {releases}",
    "keyword": "{path} takes no keyword {argument!r} in {releases}",
    "ignored": "{path} silently drops the keyword {argument!r} in {releases}",
    "arguments": "{path} {argument} in {releases}",
    "optional": "{path} exists only if {argument}() in {releases}",
    "patch": "Setting {path} replaces nothing in {releases}",
    "unsatisfied": "The guarded import of {path} works nowhere in {releases}",
}
FAILURE_KINDS = ("import", "attribute", "keyword", "arguments", "patch", "gate", "unsatisfied")
_KEYWORD_KINDS = ("keyword", "ignored")


@dataclass(frozen=True, order=True)
class Diagnostic:
    """A finding or a warning, as plain data.

    Lines and columns count from 1, and columns count UTF-8 bytes, as in `ast`.
    """

    file: str
    cell: int | None  # in a notebook, where the lines then count from the cell's start
    line: int
    column: int
    kind: str
    message: str
    replacement: str
    package: str | None = None
    name: str | None = None
    releases: tuple[str, ...] = ()

    @property
    def is_warning(self) -> bool:
        """A warning is about code that could not be checked, and leaves the exit status alone."""
        return self.kind == "unchecked"


def diagnose(path: Path, module: Module, failures: Iterable[Failure]) -> set[Diagnostic]:
    """The diagnostics for a module's failures and notes, except the suppressed ones."""
    merged: dict[object, Failure] = {}  # one node may fail once for each signature or caller
    for failure in failures:
        if not is_suppressed(module.lines, failure.node, failure.statement):
            key = (failure.node, failure.kind, failure.path, failure.argument)
            first = merged.get(key, failure)
            merged[key] = first._replace(installs=first.installs | failure.installs)
    return {_describe(path, failure, module.space) for failure in merged.values()} | {
        at_node(path, note.node, note.kind, note.message, note.replacement)
        for note in module.notes
        if not is_suppressed(module.lines, note.node, note.statement)
    }


def diagnose_notebook(
    path: Path, notebook: Notebook, module: Module, failures: Iterable[Failure]
) -> set[Diagnostic]:
    """As `diagnose`, with the cells that do not parse, and with every place given by its cell."""
    diagnostics = diagnose(path, module, failures)
    advice = "Fix it, or add `# compat: ignore` to this line."
    for error in notebook.errors:
        if not _SUPPRESSION.search(module.lines[error.line - 1]):
            diagnostics.add(unreadable(path, error, "This cell", advice))
    return {_in_cell(diagnostic, notebook) for diagnostic in diagnostics}


def unreadable(
    path: Path, error: Unreadable, subject: str = "It", advice: str = "Fix it, or exclude it."
) -> Diagnostic:
    message, line = f"{subject} was not checked, since {error}.", error.line
    start = ast.Pass(lineno=line, col_offset=0)
    return at_node(path, start, "unreadable", message, advice)


def is_suppressed(lines: list[str], *nodes: ast.AST | None) -> bool:
    numbers = [getattr(node, "lineno", 1) for node in nodes]
    # In a chain over several lines, an attribute's name is last.
    numbers += (node.end_lineno or 1 for node in nodes if isinstance(node, ast.Attribute))
    return any(_SUPPRESSION.search(lines[number - 1]) for number in numbers)


def at_node(path: Path, node: ast.AST, kind: str, message: str, replacement: str) -> Diagnostic:
    return Diagnostic(
        file=str(path),
        cell=None,
        line=getattr(node, "lineno", 1),
        column=getattr(node, "col_offset", 0) + 1,
        kind=kind,
        message=message,
        replacement=replacement,
    )


def _in_cell(diagnostic: Diagnostic, notebook: Notebook) -> Diagnostic:
    """Move it, and the gate that it names, from the notebook's whole text to their cells."""

    def gate(match: re.Match[str]) -> str:
        return "the gate in cell {}, line {},".format(*notebook.locate(int(match[1])))

    cell, line = notebook.locate(diagnostic.line)
    message = re.sub(r"the gate on line (\d+)", gate, diagnostic.message)
    return replace(diagnostic, cell=cell, line=line, message=message)


def _describe(path: Path, failure: Failure, space: InstallSpace) -> Diagnostic:
    package = failure.package
    catalog, failing = load(package), space.choices(failure.installs, package)
    releases = catalog.describe(failing)
    template = _MESSAGES[failure.kind]
    message = template.format(path=failure.path, argument=failure.argument, releases=releases)
    kind, name = failure.kind, failure.path
    if kind in _KEYWORD_KINDS:
        kind, name = "keyword", f"{failure.path}({failure.argument})"
    if kind == "optional":
        kind = "import" if failure.error == "ImportError" else "attribute"
    elif failure.gate and not failure.needs_rocm and _works_somewhere(failure):
        kind, message = "gate", f"{message}, which the gate on line {failure.gate} lets through"
    advice = _replacement(failure, failing, reached=space.choices(failure.reached_on, package))
    return replace(
        at_node(path, failure.node, kind, f"{message}.", advice),
        package=package,
        name=name,
        releases=tuple(str(catalog.releases.versions[release]) for release in indices(failing)),
    )


def _works_somewhere(failure: Failure) -> bool:
    """Whether any release has the name or keyword. If not, as for a typo, no gate is to blame."""
    meaning = meaning_of(failure.path)
    if meaning is None or failure.kind not in _KEYWORD_KINDS:
        return bool(meaning and meaning.releases)
    return any(failure.argument in signature.keywords for signature in meaning.parameters.values())


def _replacement(failure: Failure, failing: int, reached: int) -> str:
    """What to write instead, given the releases that reach the code and those that fail there."""
    if failure.needs_rocm:
        return "Only AMD's fork has it: guard it, or check with --vendor rocm."
    if failure.kind == "optional":
        return "Import it from the package that defines it, or make the same test first."
    meaning = meaning_of(failure.path)
    if meaning is None or not meaning.releases:
        return f"No release that te-compat knows has it.{suggestions(failure.path)}"
    name, spell = _shortest_name(meaning, failure.path), meaning.catalogue.releases.spell
    if failure.kind in (*_KEYWORD_KINDS, "arguments"):
        return _call_replacement(meaning, name, failure, failing)
    if not failing & meaning.releases:
        advice = f"use compat.resolve({name!r}, None) and test it."
        return meaning.advice or f"It is in {spell(meaning.releases)}: {advice}"
    # It has moved. Look for a path that works on every release that gets here.
    known = history(meaning)
    paths = dict(known.definitions)
    for path, releases in known.exports.items():
        paths[path] = paths.get(path, 0) | releases
    if stable := [path for path, releases in paths.items() if not reached & ~releases]:
        return f"Use {min(stable, key=len)}, or compat.resolve({name!r})."
    if lacking := reached & ~meaning.releases:
        return f"Use compat.resolve({name!r}, None), which is None in {spell(lacking)}."
    return f"Use compat.resolve({name!r})."


def _call_replacement(meaning: Meaning, name: str, failure: Failure, failing: int) -> str:
    if not meaning.attributes and (adapted := adapted_form(path_of(meaning.key))):
        return f"Use compat.adapt({adapted!r}), which has one signature."
    if failure.kind == "arguments":
        return f"`compat where {name}` shows its signatures."
    keyword, signatures = failure.argument, meaning.parameters
    taking = sum(1 << release for release in signatures if keyword in signatures[release].keywords)
    if not taking:
        nearby = (signatures[release] for release in indices(failing) if release in signatures)
        keywords = {other for signature in nearby for other in signature.keywords}
        return f"No release that te-compat knows takes it.{did_you_mean(keyword, keywords)}"
    renames = (signature.former for signature in signatures.values())
    successors = [renamed[keyword] for renamed in renames if keyword in renamed]
    instead = f"use {successors[-1]!r}, or " if successors else ""
    releases = meaning.catalogue.releases.spell(taking)
    return f"It is in {releases}: {instead}ask compat.accepts({name!r}, {keyword!r})."


@functools.cache
def _shortest_name(meaning: Meaning, path: str) -> str:
    """The bare name, if `resolve` takes it for the same object, and else the path."""
    bare = name_of(meaning.key)
    paths = [] if meaning.key.endswith(":") else bare_paths(bare, map(load, TOP_LEVEL))
    other = meaning_of(paths[0]) if len(paths) == 1 else None
    is_same = other is not None and other.lineage == meaning.lineage
    return ".".join((bare, *meaning.attributes)) if is_same else path
