"""Plans and applies the fixes of whole files."""

import ast
import difflib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import decode_source, find_spec
from pathlib import Path

from compat._check.diagnostics import Diagnostic, at_node, is_suppressed
from compat._check.fixes.context import Source, bound_name
from compat._check.fixes.edits import STYLE_KINDS, Fix
from compat._check.fixes.planning import plan
from compat._check.project import Project
from compat._check.settings import Group
from compat._check.sources import (
    NOTEBOOK_SUFFIX,
    Unreadable,
    absolute_path,
    check_syntax,
    parse,
    read_source,
)
from compat._utils.atomic import replacing_file
from compat._utils.errors import FileFailure, InvalidValue, printable

_MAX_PASSES = 20  # each takes at least one level of nested guards
_INDENTED_IMPORT = re.compile(r"^[ \t]+from ([\w.]+) import (\([^)]*|[^#\n]*)", re.MULTILINE)
_ATTRIBUTE_TEST = re.compile(r"""(?:has|get)attr\(\s*([\w.]+),\s*["'](\w+)""")


@dataclass(frozen=True)
class Change:
    path: Path
    old: bytes
    new: bytes
    count: int  # of fixes

    def diff(self) -> bytes:
        """A unified diff, in the file's own encoding and line ends, so that `patch` takes it."""
        old, new = self.old.splitlines(keepends=True), self.new.splitlines(keepends=True)
        name, no_end = os.fsencode(printable(str(self.path))), b"\n\\ No newline at end of file\n"
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
        return b"".join(line if line.endswith(b"\n") else line + no_end for line in lines)

    def write(self) -> None:
        if not os.access(self.path, os.W_OK):
            raise Unreadable("it is read-only")
        try:
            with replacing_file(self.path) as file:
                file.write(self.new)
        except FileFailure as error:
            reason = getattr(error.__cause__, "strerror", error)
            raise Unreadable(f"it cannot be replaced ({reason})") from error


def require_libcst() -> None:
    if find_spec("libcst") is None:
        raise InvalidValue("Fixing needs LibCST. Install it, or te-compat's `fix` extra.")


class Fixer:
    """For the files that share their settings."""

    def __init__(self, group: Group, kinds: Collection[str]) -> None:
        self._specifiers, self._kinds = group.specifiers, kinds
        self._project = Project(group.space)
        self.files: list[Path] = []  # that may have something to fix
        # By a module's last name, what other files import from it in a `try`, or ask it for.
        self._probed: dict[str, set[str]] = defaultdict(set)
        for path in group.files:
            with suppress(Unreadable, RecursionError):  # the check reports it
                text = "" if path.suffix == NOTEBOOK_SUFFIX else read_source(path)
                for module, names in _INDENTED_IMPORT.findall(text) + _ATTRIBUTE_TEST.findall(text):
                    self._probed[module.rpartition(".")[2]].update(re.findall(r"\w+", names))
                if text and self._project.may_reach_upstream(absolute_path(path), text):
                    check_syntax(text)
                    self.files.append(path)

    def style_findings(self) -> Iterator[Diagnostic]:
        for path in self.files:
            with suppress(Unreadable, RecursionError):
                fixes = self._plan(path, read_source(path))
                yield from (_describe(path, fix) for fix in fixes if fix.kind in STYLE_KINDS)

    def fix(self, path: Path, allows_unsafe: bool) -> Change:
        """Raises `Unreadable` if the file cannot be rewritten faithfully."""
        try:
            return self._fix(path, allows_unsafe)
        except RecursionError as error:
            raise Unreadable("it is nested too deeply") from error

    def _fix(self, path: Path, allows_unsafe: bool) -> Change:
        from compat._check.fixes.rewriting import rewrite

        old = new = path.read_bytes()
        count = 0
        for _ in range(_MAX_PASSES):
            text = decode_source(new)
            fixes = [fix for fix in self._plan(path, text) if allows_unsafe or not fix.risk]
            if not fixes:
                return Change(path, old, new, count)
            new, count = rewrite(new, text.split("\n"), fixes), count + len(fixes)
            try:
                check_syntax(decode_source(new))
            except Unreadable as error:
                raise Unreadable("the result would not be valid Python") from error
        raise Unreadable("its fixes do not come to an end")

    def _plan(self, path: Path, text: str) -> list[Fix]:
        path = absolute_path(path)
        scope, failures = self._project.analyze(path, text, parse(text))
        failing: dict[tuple[int, int], int] = defaultdict(int)
        for failure in failures:
            if failure.kind == "import" and isinstance(alias := failure.node, ast.alias):
                releases = scope.space.choices(failure.installs, failure.package)
                failing[alias.lineno, alias.col_offset] |= releases
        module = path.parent.name if path.stem == "__init__" else path.stem
        tree = parse(text)  # the checker empties the functions that it has no use for
        source = Source(scope, self._specifiers, failing, {*self._probed[module], *_probed(tree)})
        fixes = plan(source, tree)
        can_call = bool(fixes) and _may_import_compat(path, tree)
        return [
            fix
            for fix in fixes
            if fix.kind in self._kinds
            and (can_call or fix.replacement in ("True", "False"))
            and not is_suppressed(source.lines, *_suppressible(fix))
        ]


def _may_import_compat(path: Path, tree: ast.Module) -> bool:
    """Whether the name `compat` is ours in this file, or free to be."""
    if path.name == "setup.py":  # it runs before the project's dependencies are installed
        return False
    imports = (node for node in tree.body if isinstance(node, ast.Import))
    ours = {alias for node in imports for alias in node.names if not alias.asname}
    if any(bound_name(node) == "compat" and node not in ours for node in ast.walk(tree)):
        return False
    roots = (folder for folder in path.parents if not (folder / "__init__.py").exists())
    folders = [Path.cwd(), next(roots, path.parent)]
    if path.stem == "__init__":  # importing a submodule binds its name here
        folders.append(path.parent)
    return not any(map(_has_other_compat, folders))


def _has_other_compat(folder: Path) -> bool:
    is_package = (folder / "compat" / "__init__.py").exists()
    is_ours = (folder / "compat" / "_registry").exists()
    return (folder / "compat.py").exists() or (is_package and not is_ours)


def _probed(tree: ast.Module) -> Iterator[str]:
    """The names that the file itself tests for existence."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(ast.Constant(str(name)), _, [ast.Call(ast.Name(), [], [])]):
                yield name  # in `globals()` or the like
            case ast.Try(body, handlers):
                if any("NameError" in ast.dump(clause.type) for clause in handlers if clause.type):
                    parts = (part for statement in body for part in ast.walk(statement))
                    yield from (part.id for part in parts if isinstance(part, ast.Name))


def _suppressible(fix: Fix) -> list[ast.AST]:
    """The nodes on whose first lines a suppression keeps the fix away."""
    inner = (node for node in ast.walk(fix.node) if isinstance(node, ast.Import | ast.ImportFrom))
    return [fix.node, *(part for node in inner for part in (node, *node.names))]


def _describe(path: Path, fix: Fix) -> Diagnostic:
    how = f"`--fix --unsafe-fixes` does so, which {fix.risk}." if fix.risk else "`--fix` does so."
    finding = at_node(path, fix.node, fix.kind, fix.message, f"{fix.advice} {how}")
    return replace(finding, package=fix.package, name=fix.name)
