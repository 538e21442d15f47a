"""Measures how many planted faults `compat check` finds in real code.

    python -m tools.check_recall FOLDER ... [--megatron RANGE] [--count N] [--seed N]

Each trial breaks one file in one place, in memory, and counts as found if that line gets a new
finding. The places come from the syntax and the catalog, and never from the checker's analysis.
"""

import argparse
import ast
import functools
import random
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from compat._check.diagnostics import diagnose
from compat._check.project import Project
from compat._check.settings import group_by_settings
from compat._check.sources import Unreadable, parse, read_source
from compat._check.values import PACKAGES
from compat._registry.catalogue.queries import UNKNOWN, load
from compat._registry.catalogue.records import indices, path_of, root_module

_GATE = re.compile(r"version|TYPE_CHECKING", re.IGNORECASE)
_MIN_VERSION = re.compile(r"is_(\w+)_min_version")


class Fault(NamedTuple):
    kind: str
    file: Path
    line: int
    start: int  # the columns of the text to replace, in bytes
    end: int
    text: str
    shows_on: int  # the line that must get a finding

    def plant(self, source):
        lines = source.encode().split(b"\n")
        line = lines[self.line - 1]
        lines[self.line - 1] = line[: self.start] + self.text.encode() + line[self.end :]
        return b"\n".join(lines).decode()


class Sites:
    """The places in one file where a fault can be planted."""

    def __init__(self, file, tree, ranges):
        self.file, self.ranges, self.names = file, ranges, {}
        self.nodes = list(self.evaluated(tree))
        for node in self.nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                top = alias.name.partition(".")[0]
                path = _imported(node, alias)
                self.names[alias.asname or top] = path if alias.asname or top == alias.name else top
        for node in ast.walk(tree):  # a name that is bound in another way too may be anything
            if isinstance(node, ast.arg | ast.ClassDef | ast.FunctionDef):
                self.names.pop(getattr(node, "arg", None) or node.name, None)
        self.bases = {
            call: node.bases[0]
            for node in self.nodes
            if isinstance(node, ast.ClassDef) and len(node.bases) == 1
            for call in ast.walk(node)
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "super().__init__"
        }

    def gate(self, test):
        """The literal and the package of a test such as `is_te_min_version("2.9")`."""
        match test:
            case ast.Call(ast.Name(name), [ast.Constant(str()) as least, *_]):
                package = (gate := _MIN_VERSION.fullmatch(name)) and PACKAGES.get(gate[1])
                return (least, package) if package in self.ranges else None
        return None

    def evaluated(self, node, is_certain=False):
        """The nodes that can run in the range; if certain, only those behind no gate or handler."""
        yield node
        skipped = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        if isinstance(node, ast.If):
            test = ast.unparse(node.test)
            if "TYPE_CHECKING" in test or (is_certain and _GATE.search(test)):
                return
            if gate := self.gate(node.test):
                oldest = load(gate[1]).releases.versions[next(indices(self.ranges[gate[1]]))]
                skipped += node.orelse if oldest > Version(gate[0].value) else ()
        elif isinstance(node, ast.Try) and is_certain:
            return
        for child in ast.iter_child_nodes(node):
            if child not in skipped:
                yield from self.evaluated(child, is_certain)

    def path(self, node):
        if isinstance(node, ast.Attribute):
            return (owner := self.path(node.value)) and f"{owner}.{node.attr}"
        return self.names.get(node.id, "") if isinstance(node, ast.Name) else ""

    def uses(self, node):
        """Each kind of use of upstream in the node itself: where, its path, and its keyword."""
        match node:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases, 0):
                yield from (("import", alias, _imported(node, alias), "") for alias in aliases)
            case ast.Attribute(ctx=ast.Load()):
                yield "attribute", node, self.path(node), ""
            case ast.Call(callee, _, keywords):
                path = self.path(self.bases.get(node, callee))
                yield from (("keyword", item, path, item.arg) for item in keywords if item.arg)

    def works_on(self, path, keyword=""):
        """The releases in the range that have the path, and name the keyword if there is one."""
        package = path.partition(".")[0]
        if package not in self.ranges:
            return 0
        catalog, found = load(package), 0
        for release in indices(self.ranges[package]):
            key = catalog.follow(path, release)
            if keyword and key:
                parameters = catalog.parameters(key, release)
                # A misspelled keyword is no error where it lands in `**kwargs` or is dropped.
                is_strict = parameters and not parameters.more_keywords
                if not is_strict or parameters.drops_keywords:
                    return 0
                key = keyword in parameters.keywords
            found |= bool(key and key != UNKNOWN) << release
        return found

    def typos(self):
        for kind, at, path, keyword in (use for node in self.nodes for use in self.uses(node)):
            if "." in path and self.works_on(path, keyword):
                line, column = at.end_lineno, at.end_col_offset
                if kind != "attribute":
                    line, column = at.lineno, at.col_offset + len(keyword or at.name)
                typo = "ZQ" if (keyword or path).rpartition(".")[2].isupper() else "zq"
                yield Fault(kind, self.file, line, column, column, typo, at.lineno)

    def lowered_gates(self):
        """Each `if is_te_min_version(...)`, lowered to let one release through that fails."""
        for node in self.nodes:
            if isinstance(node, ast.If) and (gate := self.gate(node.test)):
                yield from self._lower(node, *gate)

    def _lower(self, gate, least, package):
        inner = (part for node in gate.body for part in self.evaluated(node, is_certain=True))
        for _, at, path, keyword in (use for node in inner for use in self.uses(node)):
            works_on = self.works_on(path, keyword) if path.startswith(f"{package}.") else 0
            if earlier := works_on and self.ranges[package] & ((works_on & -works_on) - 1):
                release = earlier.bit_length() - 1
                version, key = (
                    load(package).releases.versions[release],
                    load(package).follow(path, release),
                )
                if key == UNKNOWN or version >= Version(least.value):
                    continue
                span = least.lineno, least.col_offset, least.end_col_offset
                yield Fault("gate", self.file, *span, f'"{version}"', at.lineno)
                return

    def new_gates(self, tree, lines, chance):
        """In each function, a new attribute behind a gate that is one release too early."""
        packages = sorted({path.partition(".")[0] for path in self.names.values()} & {*self.ranges})
        for node in self.evaluated(tree, is_certain=True) if packages else ():
            if not isinstance(node, ast.FunctionDef):
                continue
            last = (at for at, part in enumerate(node.body) if _may_end(part))
            at = chance.choice(node.body[: next(last, len(node.body)) + 1])
            package = chance.choice(packages)
            module, name, version = chance.choice(_arrivals(package, self.ranges[package]))
            indent = lines[at.lineno - 1][: at.col_offset]
            if indent.isspace() and not getattr(at, "decorator_list", None):
                top = root_module(package)
                text = (
                    f"import {top}, packaging.version as _v\n"
                    f"{indent}if _v.parse({top}.__version__) >= _v.parse('{version}'):\n"
                    f"{indent}    import {module} as _m; _m.{name}\n{indent}"
                )
                span = at.lineno, at.col_offset, at.col_offset
                yield Fault("new gate", self.file, *span, text, at.lineno + 2)


def _imported(node, alias):
    if isinstance(node, ast.Import):
        return alias.name
    return f"{'.' * node.level}{node.module}.{alias.name}"


def _may_end(statement):
    """Whether what follows it may be out of reach, on all releases or on some."""
    if isinstance(statement, ast.If | ast.Assert):
        return bool(_GATE.search(ast.unparse(statement.test)))
    return isinstance(statement, ast.Return | ast.Raise)


@functools.cache
def _arrivals(package, releases):
    """The classes that came during the range, each with its module and the release before."""
    catalog, found = load(package), []
    for key in catalog.main.entries:
        module, _, name = key.partition(":")
        present = catalog.defined_in(key)
        before = (present & -present) >> 1 & releases & catalog.defined_in(f"{module}:")
        if name.isidentifier() and before and catalog.kind(key, before.bit_length()) == "class":
            release = before.bit_length() - 1
            if catalog.follow(path_of(key), release) is None:
                found.append((module, name, catalog.releases.versions[release]))
    return found


def _findings(project, file, source):
    if not project.may_reach_upstream(file, source):
        return set()
    scope, failures = project.analyze(file, source, parse(source))
    found = diagnose(file, scope.module, failures)
    return {(item.line, item.message) for item in found if not item.is_warning}


def measure(folder, options, count, seed):
    """Yields a sample of each kind of fault, and whether it was found."""
    (group,) = group_by_settings([folder.resolve()], options)
    project, chance, by_kind = Project(group.space), random.Random(seed), defaultdict(list)
    for file in (file for file in group.files if file.suffix == ".py"):
        try:
            source = read_source(file)
            tree = parse(source)
        except Unreadable:
            continue
        sites = Sites(file, tree, group.space.ranges)
        new_gates = sites.new_gates(tree, source.split("\n"), chance)
        for fault in (*sites.typos(), *sites.lowered_gates(), *new_gates):
            by_kind[fault.kind].append(fault)
    findings = functools.cache(functools.partial(_findings, project))
    for faults in by_kind.values():
        for fault in chance.sample(faults, min(count, len(faults))):
            source = read_source(fault.file)
            new = findings(fault.file, fault.plant(source)) - findings(fault.file, source)
            yield fault, any(line == fault.shows_on for line, _ in new)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    for option in PACKAGES:
        parser.add_argument(f"--{option}", metavar="RANGE")
    parser.add_argument("--count", type=int, default=100, help="of each kind, in each folder")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    for folder in options.folders:
        planted, found = Counter(), Counter()
        for fault, is_found in measure(folder, vars(options), options.count, options.seed):
            planted[fault.kind] += 1
            found[fault.kind] += is_found
            if not is_found:
                print(f"missed: {fault.kind}: {fault.file}:{fault.line}")
        counts = (f"{kind} {found[kind]}/{planted[kind]}" for kind in sorted(planted))
        print(f"{folder}: {found.total()}/{planted.total()} found: {', '.join(counts)}")


if __name__ == "__main__":
    main()
