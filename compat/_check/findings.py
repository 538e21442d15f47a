"""Turns failures into findings: what fails, on which releases, and what to write instead."""

import ast
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from compat._check.notebooks import Notebook
from compat._check.reading import Unreadable
from compat._check.space import VENDOR, Space
from compat._check.state import Failure, Mistake, Unchecked
from compat._registry.catalogue.queries import load
from compat._registry.catalogue.records import indices, name_of
from compat._registry.names import TOP_LEVEL, Meaning, bare_paths, history, meaning_of
from compat._registry.signatures import ADAPTED
from compat._registry.symbols import suggestions
from compat._utils.errors import did_you_mean


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    cell: int | None  # in a notebook, where `line` then counts from the cell's start
    line: int
    column: int
    kind: str
    message: str
    replacement: str
    package: str | None = None
    name: str | None = None
    releases: tuple[str, ...] = ()


def unreadable(path: Path, error: Unreadable) -> Finding:
    message = f"It was not checked, since {error}."
    return Finding(str(path), None, error.line, 1, "unreadable", message, "Fix it, or exclude it.")


def unreadable_cell(path: Path, error: Unreadable) -> Finding:
    message = f"This cell was not checked, since {error}."
    remedy = "Fix it, or add `# compat: ignore` to this line."
    return Finding(str(path), None, error.line, 1, "unreadable", message, remedy)


def mistaken(path: Path, mistake: Mistake) -> Finding:
    node, _, message, remedy = mistake
    return Finding(str(path), None, *_start(node), "unsatisfied", message, remedy)


def warning(path: Path, unchecked: Unchecked) -> Finding:
    remedy = "Check it yourself, and add `# compat: ignore`."
    return Finding(
        str(path), None, *_start(unchecked.node), "unchecked", f"{unchecked.why}.", remedy
    )


def in_cell(finding: Finding, notebook: Notebook) -> Finding:
    """Moves it, and the gate that it names, from the notebook's whole text to their cells."""

    def gate(match: re.Match[str]) -> str:
        return "the gate in cell {}, line {},".format(*notebook.place(int(match[1])))

    cell, line = notebook.place(finding.line)
    message = re.sub(r"the gate on line (\d+)", gate, finding.message)
    return replace(finding, cell=cell, line=line, message=message)


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 1), getattr(node, "col_offset", 0) + 1


def describe(path: Path, failures: Iterable[Failure], space: Space) -> list[Finding]:
    merged: dict[object, Failure] = {}
    for failure in failures:
        key = (failure.node, failure.kind, failure.path, failure.argument)
        earlier = merged.get(key, failure)
        merged[key] = earlier._replace(installs=earlier.installs | failure.installs)
    return sorted({_finding(path, each, space) for each in merged.values()})


def _finding(path: Path, failure: Failure, space: Space) -> Finding:
    package = failure.path.partition(".")[0]
    catalogue, releases = load(package), space.choices(failure.installs, package)
    where = f"{catalogue.title} {catalogue.releases.spell(releases)}"
    message = {
        "import": f"{failure.path} cannot be imported in {where}",
        "attribute": f"{failure.path} does not exist in {where}",
        "keyword": f"{failure.path} takes no keyword {failure.argument!r} in {where}",
        "ignored": f"{failure.path} silently drops the keyword {failure.argument!r} in {where}",
        "arguments": f"{failure.path} {failure.argument} in {where}",
        "unsatisfied": f"The guarded import of {failure.path} works nowhere in {where}",
    }[failure.kind]
    is_gated = bool(failure.gate) and failure.dimension != VENDOR and _works_somewhere(failure)
    if is_gated:
        message += f", which the gate on line {failure.gate} lets through"
    return Finding(
        str(path),
        None,
        *_start(failure.node),
        "gate" if is_gated else failure.kind.replace("ignored", "keyword"),
        f"{message}.",
        _replacement(failure, releases, space.choices(failure.reached_on, package)),
        package,
        f"{failure.path}({failure.argument})"
        if failure.kind in ("keyword", "ignored")
        else failure.path,
        tuple(str(catalogue.releases.versions[each]) for each in indices(releases)),
    )


def _works_somewhere(failure: Failure) -> bool:
    """If not, as for a typo, no gate is to blame."""
    meaning = meaning_of(failure.path)
    if meaning is None or failure.kind not in ("keyword", "ignored"):
        return bool(meaning and meaning.releases)
    return any(failure.argument in each.keywords for each in meaning.parameters.values())


def _replacement(failure: Failure, failing: int, reached: int) -> str:
    if failure.dimension == VENDOR:
        return "Only AMD's fork has it: guard it, or check with --vendor rocm."
    meaning = meaning_of(failure.path)
    if meaning is None or not meaning.releases:
        return f"No release that te-compat knows has it.{suggestions(failure.path)}"
    name = _shortest_name(meaning, failure.path)
    if failure.kind in ("keyword", "ignored", "arguments"):
        return _for_a_call(meaning, name, failure, failing)
    if failing & meaning.releases == 0:
        held = meaning.catalogue.releases.spell(meaning.releases)
        return meaning.advice or f"It is in {held}: use compat.resolve({name!r}, None) and test it."
    found = history(meaning)
    paths = {path: found.definitions.get(path, 0) | held for path, held in found.exports.items()}
    homes = [path for path, held in (found.definitions | paths).items() if not reached & ~held]
    if homes:
        return f"Use {min(homes, key=len)}, or compat.resolve({name!r})."
    if lacking := reached & ~meaning.releases:
        absent = meaning.catalogue.releases.spell(lacking)
        return f"Use compat.resolve({name!r}, None), which is None in {absent}."
    return f"Use compat.resolve({name!r})."


def _for_a_call(meaning: Meaning, name: str, failure: Failure, failing: int) -> str:
    for adapted, (_, route, _) in ADAPTED.items():
        if name_of(meaning.key) in map(name_of, route.names) and not meaning.attributes:
            return f"Use compat.adapt({adapted!r}), which has one signature."
    if failure.kind == "arguments":
        return f"`compat where {name}` shows its signatures."
    keyword, known = failure.argument, meaning.parameters
    taking = sum(1 << release for release, each in known.items() if keyword in each.keywords)
    if not taking:
        there = {
            name
            for release in indices(failing)
            if release in known
            for name in known[release].keywords
        }
        return f"No release that te-compat knows takes it.{did_you_mean(keyword, there)}"
    successors = [each.former[keyword] for each in known.values() if keyword in each.former]
    instead = f"use {successors[-1]!r}, or " if successors else ""
    held = meaning.catalogue.releases.spell(taking)
    return f"It is in {held}: {instead}ask compat.accepts({name!r}, {keyword!r})."


@functools.cache
def _shortest_name(meaning: Meaning, path: str) -> str:
    """The bare name, if `resolve` takes it for the same object."""
    bare = name_of(meaning.key)
    paths = [] if meaning.key.endswith(":") else bare_paths(bare, map(load, TOP_LEVEL))
    other = meaning_of(paths[0]) if len(paths) == 1 else None
    is_same = other is not None and other.lineage == meaning.lineage
    return ".".join((bare, *meaning.attributes)) if is_same else path
