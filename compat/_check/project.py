"""Checks files, and looks into the others of their project for the names that they import."""

import ast
import functools
import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

from compat._check.findings import (
    Finding,
    describe,
    in_cell,
    mistaken,
    unreadable,
    unreadable_cell,
    warning,
)
from compat._check.notebooks import read_notebook
from compat._check.reading import NOTEBOOK, Unreadable, check_syntax, parse, read
from compat._check.scope import File
from compat._check.space import Space
from compat._check.state import Failure, Mistake, State, Unchecked
from compat._check.values import Class, Imported, Upstream, Value
from compat._check.walker import Walker

_SUPPRESSION = re.compile(r"#\s*compat:\s*ignore\b")
_REBOUND = re.compile(r" (?:global|nonlocal) ([\w, ]+)")
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*|[^#\n]*)", re.MULTILINE)
_GATE = re.compile(r"\b\w+_(?:te|transformer_engine|transformers|peft)_(?:min_)?version")
# A flag is followed even through a file that does not name upstream.
_FLAG = re.compile(r"_?(HAVE|HAS)_\w+|\w+_(AVAILABLE|SUPPORTED)")
_Fault = TypeVar("_Fault", Failure, Mistake, Unchecked)


class Outcome(NamedTuple):
    path: Path
    findings: list[Finding]
    warnings: list[Finding]
    is_python: bool = True  # a notebook may have another kernel


class Project:
    def __init__(self, space: Space) -> None:
        self.space = space
        self._packages = frozenset((*space.ranges, "compat"))
        self._mention = re.compile(
            rf"""(?:(?:import|from|,)\s*|["'])(?:{"|".join(self._packages)})\b"""
        )
        self._modules: dict[Path, Walker | None] = {}
        self._values: dict[Imported, Value | None] = {}
        self._locate = functools.cache(self._locate_file)
        self._roots = functools.cache(self._find_roots)
        self._reexports = functools.cache(lambda path: _imports_in(read(path)))
        self._names_upstream = functools.cache(self._file_names_upstream)

    def check(self, path: Path) -> Outcome:
        absolute = Path(os.path.abspath(path))  # noqa: PTH100
        try:
            if path.suffix == NOTEBOOK:
                return self._check_notebook(path, absolute)
            module = self._module_to_check(absolute, read(path))
            return self._outcome(path, module) if module else Outcome(path, [], [])
        except RecursionError:
            return Outcome(path, [unreadable(path, Unreadable("it is nested too deeply"))], [])
        except Unreadable as error:
            return Outcome(path, [unreadable(path, error)], [])

    def _check_notebook(self, path: Path, absolute: Path) -> Outcome:
        notebook = read_notebook(path)
        if notebook is None:
            return Outcome(path, [], [], is_python=False)
        module = self._walker(absolute, notebook.text)
        statements = parse(notebook.text).body
        for _, cell in groupby(statements, lambda node: notebook.place(node.lineno)[0]):
            live, gates = module.state.live, module.state.gates
            module.run(cell)
            if not module.state.live:  # a cell that always raises does not end the session
                module.state.live, module.state.gates = live, gates
        _, findings, warnings, _ = self._outcome(path, module)
        for error in notebook.errors:
            if not _SUPPRESSION.search(module.file.lines[error.line - 1]):
                findings.append(unreadable_cell(path, error))
        return Outcome(
            path,
            [in_cell(finding, notebook) for finding in findings],
            [in_cell(finding, notebook) for finding in warnings],
        )

    def _outcome(self, path: Path, module: Walker) -> Outcome:
        file = module.file
        failures = _unsuppressed(list(self._failures(module)), file.lines)
        findings = describe(path, failures, self.space)
        findings += [mistaken(path, fault) for fault in _unsuppressed(file.mistakes, file.lines)]
        warnings = {warning(path, use) for use in _unsuppressed(file.unchecked, file.lines)}
        return Outcome(path, findings, list(warnings))

    def _module_to_check(self, path: Path, text: str) -> Walker | None:
        """None if it cannot reach upstream."""
        if self._names_upstream(path) or self._borrowed(path, text):
            return self._modules.get(path) or self._run(path, text)
        check_syntax(text)
        return None

    def _failures(self, module: Walker) -> Iterator[Failure]:
        summaries = [(each, module.summary(each)) for each in module.file.functions]
        yield from module.failures
        for function, summary in summaries:
            is_in_sight = function.is_called or (function.escapes_on and module.is_helper(function))
            reached_on = function.escapes_on if is_in_sight else self.space.all
            for failure in summary.failures if summary else ():
                if installs := self.space.meet(failure.installs, reached_on):
                    yield failure._replace(installs=installs)
            if not function.is_telling:
                function.node.body.clear()  # the trees of a large project would fill the memory

    def _run(self, path: Path, text: str) -> Walker:
        self._modules[path] = None  # while it runs, since imports may go in a circle
        module = self._walker(path, text)
        module.run(parse(text).body)
        self._modules[path] = module
        return module

    def _walker(self, path: Path, text: str) -> Walker:
        lines = text.split("\n")
        gates = _GATE.findall(" ".join(line for line in lines if "_version" in line))
        rebound = set(re.findall(r"\w+", " ".join(_REBOUND.findall(text))))
        imports = _imports_in(text)
        ours = (name for name in imports if imports[name].partition(".")[0] == "compat")
        words = self._packages.union(gates, ours, self._borrowed(path, text))
        file = File(path, lines, self.space, self._value_of, words, rebound)
        return Walker(file, State(self.space.all, {}))

    def _file_names_upstream(self, path: Path) -> bool:
        try:
            text = read(path)
        except Unreadable:
            return False
        return "_min_version" in text or self._mention.search(text) is not None

    def _borrowed(self, path: Path, text: str) -> set[str]:
        """The names by which it reaches upstream's objects and gates through other files."""
        imports = _imports_in(text)
        dotted = {
            name: imports[name] for name in imports if self._locate(imports[name], str(path.parent))
        }
        for name, module in dotted.items():
            imports |= {own: f"{module}.{own}" for own in re.findall(rf"{name}\.(\w+)", text)}
        values = (
            (name, self._value_of(Imported(imports[name], str(path.parent)))) for name in imports
        )
        return {name for name, value in values if any(map(_reaches_upstream, value or ()))}

    def _value_of(self, imported: Imported) -> Value | None:
        if imported not in self._values:
            self._values[imported] = None
            self._values[imported] = self._look_up(*imported)
        return self._values[imported]

    def _look_up(self, dotted: str, seen_from: str) -> Value | None:
        module_name, dot, name = dotted.rpartition(".")
        path = self._locate(module_name if module_name.strip(".") else module_name + dot, seen_from)
        if path is None:
            return None
        try:
            if not (self._names_upstream(path) or _FLAG.fullmatch(name)):
                source = self._reexports(path).get(name)
                return self._value_of(Imported(source, str(path.parent))) if source else None
            module = self._modules[path] if path in self._modules else self._run(path, read(path))
        except (Unreadable, RecursionError):  # it is reported if it is among the files to check
            return None
        if module is None or name in module.file.rebound or name not in module.state.names:
            return None
        return module.follow(module.state.names[name])

    def _find_roots(self, top: str, folder: str) -> list[str]:
        """The folders, from this one up, that hold the top-level name themselves or in `src`."""
        above = str(Path(folder).parent)
        here = [
            root
            for root in (folder, f"{folder}/src")
            if any(map(os.path.exists, (f"{root}/{top}", f"{root}/{top}.py")))
        ]
        return here if above == folder else here + self._roots(top, above)

    def _locate_file(self, module: str, folder: str) -> Path | None:
        """That of a module which is imported from the folder."""
        name = module.lstrip(".")
        if name != module:
            roots = [os.path.normpath(folder + "/.." * (len(module) - len(name) - 1))]
        else:
            roots = self._roots(name.partition(".")[0], folder) if name else []
        bases = (f"{root}/{name.replace('.', '/')}" for root in roots)
        files = (base + end for base in bases for end in (".py", "/__init__.py"))
        return next(map(Path, filter(os.path.isfile, files)), None)


def _unsuppressed(faults: Iterable[_Fault], lines: list[str]) -> list[_Fault]:
    return [fault for fault in faults if not _is_suppressed(fault, lines)]


def _is_suppressed(fault: Failure | Mistake | Unchecked, lines: list[str]) -> bool:
    numbers = [getattr(node, "lineno", 1) for node in (fault.node, fault.statement)]
    numbers += [fault.node.end_lineno or 1] if isinstance(fault.node, ast.Attribute) else []
    return any(_SUPPRESSION.search(lines[number - 1]) for number in numbers)


def _imports_in(text: str) -> dict[str, str]:
    """The path of each name that it imports at its top level. Far cheaper than a parse."""
    found = {}
    for module, names in _IMPORT.findall(text):
        prefix = module if module.endswith(".") or not module else f"{module}."
        for name, alias in re.findall(r"([\w.]+)(?: as (\w+))?", names):
            found[alias or name] = prefix + name
    return found


def _reaches_upstream(possibility: object) -> bool:
    if isinstance(possibility, Class):
        return possibility.shows_upstream
    return isinstance(possibility, Upstream)
