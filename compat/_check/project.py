"""The driver: checks each file, and resolves its imports from the other files of its project."""

import ast
import functools
import gc
import os
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby, repeat
from pathlib import Path
from typing import NamedTuple

from compat._check.calls import is_private_helper
from compat._check.diagnostics import Diagnostic, diagnose, diagnose_notebook, unreadable
from compat._check.idioms import PACKAGE_IN_HELPER
from compat._check.scope import Environment, Failure, Module, Scope
from compat._check.sources import (
    NOTEBOOK_SUFFIX,
    Unreadable,
    absolute_path,
    check_syntax,
    parse,
    read_notebook,
    read_source,
)
from compat._check.statements import table_handler, visit_block
from compat._check.summaries import summarize
from compat._check.values import Class, Imported, InstallSpace, Upstream, Value
from compat._registry.catalogue.queries import load
from compat._registry.catalogue.records import root_module

_FILES_PER_PROCESS = 200  # fewer are not worth starting one
_MAX_PROCESSES = 8
# Most files never reach upstream. These patterns tell so far more cheaply than a parse.
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*|[^#\n]*)", re.MULTILINE)
_STAR = re.compile(r"^from ([\w.]+) import \*", re.MULTILINE)
_REBOUND = re.compile(r" (?:global|nonlocal) ([\w, ]+)")
_GATE = re.compile(rf"\b\w+_(?:{PACKAGE_IN_HELPER})_(?:min_)?version")
# A flag is followed even through a file that does not name upstream.
_FLAG = re.compile(r"_?(HAVE|HAS)_\w+|\w+_(AVAILABLE|SUPPORTED)")


class FileResult(NamedTuple):
    path: Path
    diagnostics: set[Diagnostic]
    is_python: bool = True  # a notebook may have another kernel
    patched: frozenset[str] = frozenset()  # the paths in upstream that the file sets
    typos: frozenset[str] = frozenset()  # those where it uses what no release has


def check_files(files: list[Path], space: InstallSpace) -> list[FileResult]:
    """Check the files, in several processes if there are many."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(len(files) // _FILES_PER_PROCESS, cores or 1, _MAX_PROCESSES)
    if count < 2:
        return _allow_patches(_check_shard(files, space))
    with ProcessPoolExecutor(count) as pool:
        shards = pool.map(_check_shard, (files[i::count] for i in range(count)), repeat(space))
        return _allow_patches([result for shard in shards for result in shard])


def _allow_patches(results: list[FileResult]) -> list[FileResult]:
    """Drop the findings on names and keywords that no release has, if some file patches them in."""
    patched = {path for result in results for path in result.patched}
    for result in results:
        if allowed := patched & result.typos:
            result.diagnostics.difference_update(
                [item for item in result.diagnostics if str(item.name).partition("(")[0] in allowed]
            )
    return results


def _check_shard(files: list[Path], space: InstallSpace) -> list[FileResult]:
    project, thresholds = Project(space), gc.get_threshold()
    gc.set_threshold(200_000)  # collecting among syntax trees would take half of the time
    try:
        return list(map(project.check, files))
    finally:
        gc.set_threshold(*thresholds)


class Project:
    """Interprets each module at most once, whether it is checked or imported first."""

    def __init__(self, space: InstallSpace) -> None:
        self._space = space
        self._packages = frozenset((*space.ranges, "compat"))
        self._mention = re.compile(
            rf"""(?:(?:import|from|,)\s*|["'])(?:{"|".join(self._packages)})\b"""
        )
        self._scopes: dict[Path, Scope | None] = {}  # each module's top level
        self._values: dict[Imported, Value | None] = {}
        # Cached here and not by decorators, since files may change between runs in one process.
        self._locate = functools.cache(self._find_module)
        self._roots = functools.cache(self._find_roots)
        self._own_packages = functools.cache(self._find_own_packages)
        self._imports_of = functools.cache(lambda path: _scan_imports(read_source(path)))
        self._stars_of = functools.cache(lambda path: _STAR.findall(read_source(path)))
        self._mentions_upstream = functools.cache(self._scan_for_upstream)

    def check(self, path: Path) -> FileResult:
        absolute = absolute_path(path)
        check = self._check_notebook if path.suffix == NOTEBOOK_SUFFIX else self._check_module
        try:
            return check(path, absolute)
        except RecursionError:
            return FileResult(path, {unreadable(path, Unreadable("it is nested too deeply"))})
        except Unreadable as error:
            return FileResult(path, {unreadable(path, error)})

    def may_reach_upstream(self, path: Path, text: str) -> bool:
        return self._mentions_upstream(path) or bool(self._indirect_names(path, text))

    def analyze(self, path: Path, text: str, tree: ast.Module) -> tuple[Scope, list[Failure]]:
        """The top-level scope and the failures of a text that may replace the file's own."""
        scope = self._new_scope(path, text)
        visit_block(scope, tree.body)
        return scope, list(_all_failures(scope))

    def _check_module(self, path: Path, absolute: Path) -> FileResult:
        text = read_source(path)
        if not self.may_reach_upstream(absolute, text):
            check_syntax(text)
            return FileResult(path, set())
        scope = self._scopes.get(absolute) or self._interpret(absolute, text)
        failures = list(_all_failures(scope))
        return FileResult(
            path,
            diagnose(path, scope.module, failures),
            patched=frozenset(scope.module.patched.values()),
            typos=frozenset(failure.path for failure in failures if failure.is_typo),
        )

    def _check_notebook(self, path: Path, absolute: Path) -> FileResult:
        notebook = read_notebook(path)
        if notebook is None:
            return FileResult(path, set(), is_python=False)
        scope = self._new_scope(absolute, notebook.text)
        statements = parse(notebook.text).body
        for _, cell in groupby(statements, lambda node: notebook.cell_of(node.lineno)):
            reachable, gates = scope.env.reachable, scope.env.gates
            visit_block(scope, cell)
            if not scope.env.reachable:  # a cell that always raises does not stop the kernel
                scope.env.reachable, scope.env.gates = reachable, gates
        failures = _all_failures(scope)
        return FileResult(path, diagnose_notebook(path, notebook, scope.module, failures))

    def _interpret(self, path: Path, text: str) -> Scope:
        self._scopes[path] = None  # while it runs, since imports may be circular
        scope = self._new_scope(path, text)
        visit_block(scope, parse(text).body)
        self._scopes[path] = scope
        return scope

    def _new_scope(self, path: Path, text: str) -> Scope:
        lines = text.split("\n")
        gates = _GATE.findall(" ".join(line for line in lines if "_version" in line))
        imports = _scan_imports(text)
        ours = (name for name in imports if imports[name].partition(".")[0] == "compat")
        module = Module(
            path=path,
            lines=lines,
            space=self._space,
            import_value=self._import_value,
            summarize=summarize,
            relevant_words=self._packages.union(gates, ours, self._indirect_names(path, text)),
            own_packages=self._own_packages(str(path.parent)),
            rebound=set(re.findall(r"\w+", " ".join(_REBOUND.findall(text)))),
        )
        return Scope(module, Environment(self._space.all, {}))

    def _scan_for_upstream(self, path: Path) -> bool:
        try:
            text = read_source(path)
        except Unreadable:
            return False
        return "_min_version" in text or self._mention.search(text) is not None

    def _indirect_names(self, path: Path, text: str) -> set[str]:
        """The names by which a file reaches upstream through the project's other files."""
        imports, folder = _scan_imports(text), str(path.parent)
        modules = {name: dotted for name, dotted in imports.items() if self._locate(dotted, folder)}
        for name, module in modules.items():
            imports |= {used: f"{module}.{used}" for used in re.findall(rf"{name}\.(\w+)", text)}
        return {
            name
            for name, dotted in imports.items()
            for atom in self._import_value(Imported(dotted, folder)) or ()
            if isinstance(atom, Upstream) or (isinstance(atom, Class) and atom.has_upstream_init)
        }

    def _import_value(self, imported: Imported) -> Value | None:
        """The name's value in the project's file that defines it, if we can tell."""
        if imported not in self._values:
            self._values[imported] = None  # for a circular import
            self._values[imported] = self._find_value(imported)
        return self._values[imported]

    def _find_value(self, imported: Imported) -> Value | None:
        module, dot, name = imported.path.rpartition(".")
        path = self._locate(module if module.strip(".") else module + dot, imported.folder)
        if path is None:
            return None
        try:
            if not (self._mentions_upstream(path) or _FLAG.fullmatch(name)):
                origin = self._imports_of(path).get(name)  # it can only re-export the name
                if origin is None:
                    return self._find_starred(path, name)
                return self._import_value(Imported(origin, str(path.parent)))
            if path not in self._scopes:
                self._interpret(path, read_source(path))
        except (Unreadable, RecursionError):  # it is reported if it is among the files to check
            return None
        scope = self._scopes[path]
        if scope is None or name in scope.module.rebound:
            return None
        if name not in scope.env.names:
            return self._find_starred(path, name)
        return scope.follow_imports(scope.env.names[name])

    def _find_starred(self, path: Path, name: str) -> Value | None:
        """The name's value, if the file gets it by `import *`. The last such import wins."""
        modules = reversed(self._stars_of(path))
        dotted = (f"{module}{'' if module.endswith('.') else '.'}{name}" for module in modules)
        values = (self._import_value(Imported(origin, str(path.parent))) for origin in dotted)
        return next(filter(None, values), None)

    def _find_roots(self, top: str, folder: str) -> list[str]:
        """The folders, from this one up, that hold the top-level name themselves or in `src`."""
        above = str(Path(folder).parent)
        here = [
            root
            for root in (folder, f"{folder}/src")
            if any(map(os.path.exists, (f"{root}/{top}", f"{root}/{top}.py")))
        ]
        return here if above == folder else here + self._roots(top, above)

    def _find_own_packages(self, folder: str) -> frozenset[str]:
        """The checked packages that the project is, or has a copy of, as seen from the folder."""
        return frozenset(
            package
            for package in self._space.ranges
            if any(_holds_copy(Path(root), package) for root in self._roots(package, folder))
        )

    def _find_module(self, module: str, folder: str) -> Path | None:
        """The file of a module that is imported from the folder."""
        name = module.lstrip(".")
        if name != module:
            roots = [os.path.normpath(folder + "/.." * (len(module) - len(name) - 1))]
        else:
            roots = self._roots(name.partition(".")[0], folder) if name else []
        bases = (f"{root}/{name.replace('.', '/')}" for root in roots)
        files = (base + end for base in bases for end in (".py", "/__init__.py"))
        return next(map(Path, filter(os.path.isfile, files)), None)


@functools.cache
def _top_modules(package: str) -> tuple[str, list[str]]:
    """The package's folder, and the modules directly in it in the newest release."""
    catalog, top = load(package), root_module(package)
    modules = (key[:-1] for key in catalog.entries if key.endswith(":"))
    parts = (module.rpartition(".") for module in modules)
    names = [name for parent, _, name in parts if parent == top]
    newest = catalog.releases.newest
    return top.replace(".", "/"), [name for name in names if catalog.fact(f"{top}.{name}:", newest)]


def _holds_copy(root: Path, package: str) -> bool:
    """Whether the folder holds the package's source, and not only a folder named after it."""
    if root.name in ("site-packages", "dist-packages") or (root / "__init__.py").exists():
        return False
    folder, names = _top_modules(package)
    paths = (f"{root}/{folder}/{name}" for name in names)
    return 2 * sum(any(map(os.path.exists, (path, f"{path}.py"))) for path in paths) >= len(names)


def _all_failures(scope: Scope) -> Iterator[Failure]:
    """The failures of a module's top level and of all its functions."""
    # Summarizing a function appends its nested ones to the list, so they are reached too.
    summaries = [(function, summarize(scope, function)) for function in scope.module.functions]
    yield from scope.failures
    handler = functools.cache(lambda: table_handler(parse("\n".join(scope.module.lines))))
    for function, summary in summaries:
        # A private helper has failed at its call sites already. That leaves where it escapes.
        is_tracked = function.is_called or (
            function.escapes_on and is_private_helper(scope, function)
        )
        reached_on = function.escapes_on if is_tracked else scope.space.all
        for failure in summary.failures if summary else ():
            if is_tracked and not failure.is_typo and handler().catches(failure.error):
                continue
            if installs := scope.space.meet(failure.installs, reached_on):
                yield failure._replace(installs=installs)
        if not function.is_relevant:
            function.node.body.clear()  # the trees of a large project would fill the memory


def _scan_imports(text: str) -> dict[str, str]:
    """The dotted path of each name that a file imports at its top level."""
    imports = {}
    for module, names in _IMPORT.findall(text):
        prefix = module if module.endswith(".") or not module else f"{module}."
        for name, alias in re.findall(r"([\w.]+)(?: as (\w+))?", names):
            imports[alias or name] = prefix + name
    return imports
