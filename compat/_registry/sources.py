"""Finds definitions by reading an installed package's files, and imports none of them.

The files may be source or bytecode, in a folder or in a zip file.
"""

import ast
import dis
import functools
import pkgutil
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import NamedTuple
from zipimport import zipimporter

from compat._environment import bytecode
from compat._environment.importing import package_directory
from compat._registry.catalogue.parameters import Shape, shape_of
from compat._registry.catalogue.records import is_left_out, model_of, root_module

UNREADABLE = shape_of("unreadable", ())
# Finds the few files worth parsing. Indented lines count, for what is defined under an `if`.
_DEFINITION = re.compile(rb"^(?: *(?:class|def) (\w+)|(?:    )?(\w+) *[:=])", re.MULTILINE)
_Folder = Path | zipfile.Path


class _File(NamedTuple):
    folder: _Folder
    stem: str

    def read(self) -> bytes | CodeType:
        """Its source, or else its bytecode. Empty for a file that Python cannot load either."""
        with suppress(OSError, KeyError):  # KeyError from a zip file on Python 3.10
            return (self.folder / f"{self.stem}.py").read_bytes()
        return bytecode.code_in(str(self.folder), self.stem) or b""


def definitions(package: str, name: str) -> dict[str, Shape]:
    """By key, each class, function or value of that name at a module's top level."""
    shapes = {module: _shapes(package, module) for module in _modules_by_name(package)[name]}
    return {f"{module}:{name}": found[name] for module, found in shapes.items() if name in found}


def modules(package: str, name: str) -> dict[str, Shape]:
    """By key, each module whose last name this is."""
    found = (module for module in _files(package) if module.endswith(f".{name}"))
    return {f"{module}:": shape_of("module", _shapes(package, module)) for module in found}


def is_searchable(package: str) -> bool:
    """False for a frozen install, whose modules are no files."""
    return bool(_files(package))


@functools.cache
def _files(package: str) -> dict[str, _File]:
    package = root_module(package)
    if (root := package_directory(package)) is None:
        return {}
    if isinstance(finder := pkgutil.get_importer(str(root)), zipimporter):
        return dict(_walk(zipfile.Path(finder.archive, finder.prefix), package))
    return dict(_walk(root, package))


def _walk(folder: _Folder, package: str) -> Iterator[tuple[str, _File]]:
    with suppress(OSError):
        for entry in folder.iterdir():
            stem, _, suffix = entry.name.partition(".")
            module = f"{package}.{stem}".removesuffix(".__init__")
            is_skipped = is_left_out(module) or model_of(module)
            if not stem.isidentifier() or stem == "__pycache__" or is_skipped:
                continue
            if suffix in ("py", "pyc"):
                yield module, _File(folder, stem)
            elif not suffix and entry.is_dir() and not Path(str(entry)).is_symlink():
                yield from _walk(entry, module)


@functools.cache
def _modules_by_name(package: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    for module, file in _files(package).items():
        for name in _likely_names(file.read()):
            found[name].append(module)
    return found


def _likely_names(content: bytes | CodeType) -> set[str]:
    if isinstance(content, CodeType):
        return set(content.co_names)
    return {(keyword or plain).decode() for keyword, plain in _DEFINITION.findall(content)}


@functools.cache
def _shapes(package: str, module: str) -> dict[str, Shape]:
    content = _files(package)[module].read()
    if isinstance(content, CodeType):
        return _compiled_shapes(content)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes in its strings
            return {name: _shape(node) for name, node in _defined(ast.parse(content).body)}
    except (SyntaxError, ValueError):
        # Its names still count, so that the import can show what is wrong with it.
        return dict.fromkeys(_likely_names(content), UNREADABLE)


def _defined(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    for node in statements:
        match node:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                yield node.name, node
            case ast.Assign():
                yield from ((to.id, node) for to in node.targets if isinstance(to, ast.Name))
            case ast.AnnAssign(target=ast.Name(name), value=value) if value is not None:
                yield name, node
            case ast.If() | ast.Try():
                yield from _defined(node.orelse + node.body)


def _shape(node: ast.stmt) -> Shape:
    match node:
        case ast.ClassDef():
            return shape_of("class", (name for name, _ in _defined(node.body)))
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return shape_of("def", (arg.arg for arg in node.args.args + node.args.kwonlyargs))
    return shape_of("value", ())


def _compiled_shapes(body: CodeType) -> dict[str, Shape]:
    """What `_defined` and `_shape` find in the source of a module or class, from its bytecode."""
    steps = (step for step in dis.get_instructions(body) if step.opname != "EXTENDED_ARG")
    stores = [(last.opname, to.argval) for last, to in pairwise(steps) if to.opname == "STORE_NAME"]
    borrowed = {name for op, name in stores if op.startswith(("IMPORT_", "FOR_ITER"))}
    shapes = {name: shape_of("value", ()) for _, name in stores if name not in borrowed}
    for code in reversed(bytecode.children(body)):  # so that an `if` wins over its `else`
        if not code.co_name.isidentifier():
            continue
        if bytecode.is_function(code):
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            shapes[code.co_name] = shape_of("def", parameters[code.co_posonlyargcount :])
        else:
            shapes[code.co_name] = shape_of("class", _compiled_shapes(code))
    return shapes
