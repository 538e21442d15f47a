"""Checks files, and looks into the others of their project for the names that they import."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from compat._check.findings import Finding, describe, unreadable
from compat._check.reading import Unreadable, check_syntax, parse, read
from compat._check.space import Space
from compat._check.state import Failure, State
from compat._check.values import Imported, Upstream, Value
from compat._check.walker import File, Walker

_SUPPRESSION = re.compile(r"#\s*compat:\s*ignore\b")
_REBOUND = re.compile(r" (?:global|nonlocal) ([\w, ]+)")
_FROM_IMPORT = re.compile(r"from ([\w.]+) import (\([^)]*|.*)")
_GATE = re.compile(r"\b\w+_(?:te|transformer_engine|transformers|peft)_(?:min_)?version")
# A flag is followed even through a file that does not name upstream.
_FLAG = re.compile(r"_?(HAVE|HAS)_\w+|\w+_(AVAILABLE|SUPPORTED)")


class Project:
    def __init__(self, space: Space) -> None:
        self.space = space
        self._packages = frozenset((*space.ranges, "compat"))
        self._mention = re.compile(rf"""[ "'](?:{"|".join(self._packages)})\b""")
        self._modules: dict[Path, Walker | None] = {}
        self._values: dict[Imported, Value | None] = {}
        self._locate = functools.cache(self._locate_file)
        self._names_upstream = functools.cache(self._file_names_upstream)

    def check(self, path: Path) -> list[Finding]:
        try:
            text = read(path)
            failures = list(self._failures(Path(os.path.abspath(path)), text))  # noqa: PTH100
        except RecursionError:
            return [unreadable(path, Unreadable("it is nested too deeply"))]
        except Unreadable as error:
            return [unreadable(path, error)]
        lines = text.split("\n")

        def is_suppressed(failure: Failure) -> bool:
            numbers = (getattr(node, "lineno", 1) for node in (failure.node, failure.statement))
            return any(_SUPPRESSION.search(lines[number - 1]) for number in numbers)

        return describe(path, [each for each in failures if not is_suppressed(each)], self.space)

    def _failures(self, path: Path, text: str) -> Iterator[Failure]:
        if not (self._names_upstream(path) or self._borrows_upstream(path, text)):
            check_syntax(text)
            return
        module = self._modules.get(path) or self._run(path, text)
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
        lines = text.split("\n")
        gates = _GATE.findall(" ".join(line for line in lines if "_version" in line))
        rebound = set(re.findall(r"\w+", " ".join(_REBOUND.findall(text))))
        words = self._packages.union(gates)
        file = File(path, lines, self.space, self._value_of, words, rebound)
        module = Walker(file, State(self.space.all, {}))
        module.run(parse(text).body)
        self._modules[path] = module
        return module

    def _file_names_upstream(self, path: Path) -> bool:
        try:
            text = read(path)
        except Unreadable:
            return False
        return "_min_version" in text or self._mention.search(text) is not None

    def _borrows_upstream(self, path: Path, text: str) -> bool:
        """Whether it imports one of upstream's objects through another file."""
        for module, names in _FROM_IMPORT.findall(text):
            prefix = module if module.endswith(".") else f"{module}."
            for name in re.findall(r"\w+", names):
                value = self._value_of(Imported(prefix + name, str(path.parent))) or {}
                if any(isinstance(each, Upstream) for each in value):
                    return True
        return False

    def _value_of(self, imported: Imported) -> Value | None:
        if imported not in self._values:
            self._values[imported] = None
            self._values[imported] = self._look_up(*imported)
        return self._values[imported]

    def _look_up(self, dotted: str, seen_from: str) -> Value | None:
        module_name, dot, name = dotted.rpartition(".")
        path = self._locate(module_name if module_name.strip(".") else module_name + dot, seen_from)
        if path is None or not (self._names_upstream(path) or _FLAG.fullmatch(name)):
            return None
        try:
            module = self._modules[path] if path in self._modules else self._run(path, read(path))
        except (Unreadable, RecursionError):  # it is reported if it is among the files to check
            return None
        if module is None or name in module.file.rebound or name not in module.state.names:
            return None
        return module.follow(module.state.names[name])

    def _locate_file(self, module: str, folder: str) -> Path | None:
        """That of a module which is imported from the folder. Any folder above may be its root."""
        if not module:
            return None
        above = os.path.dirname(folder)  # noqa: PTH120 (strings are several times faster here)
        if module.startswith(".."):
            return self._locate(module[1:], above)
        base = f"{folder}/{module.lstrip('.').replace('.', '/')}"
        for candidate in (f"{base}.py", f"{base}/__init__.py"):
            if os.path.isfile(candidate):  # noqa: PTH113
                return Path(candidate)
        is_last = module.startswith(".") or above == folder
        return None if is_last else self._locate(module, above)
