"""Finds definitions by reading an installed package's files, and imports none of them."""

import ast
import functools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from compat._environment.importing import package_directory
from compat._registry.catalogue.coverage import is_left_out
from compat._registry.catalogue.parameters import Shape, shape_of

UNREADABLE = shape_of("unreadable", ())
# Finds the few files worth parsing. Indented lines count, for what is defined under an `if`.
_DEFINITION = re.compile(rb"^(?: *(?:class|def) (\w+)|(?:    )?(\w+) *[:=])", re.MULTILINE)


def definitions(package: str, name: str) -> dict[str, Shape]:
    """By key, each class, function or value of that name at a module's top level."""
    shapes = ((each, _shapes(_files(package)[each])) for each in _modules_by_name(package)[name])
    return {f"{module}:{name}": defined[name] for module, defined in shapes if name in defined}


def modules(package: str, name: str) -> dict[str, Shape]:
    """By key, each module whose last name this is."""
    return {
        f"{module}:": shape_of("module", _shapes(file))
        for module, file in _files(package).items()
        if module.endswith(f".{name}")
    }


@functools.cache
def _files(package: str) -> dict[str, Path]:
    root, found = package_directory(package), {}
    for folder, inner, files in os.walk(root) if root else ():
        name = ".".join((package, *Path(folder).relative_to(str(root)).parts))
        inner[:] = [each for each in inner if each.isidentifier()]
        inner[:] = [each for each in inner if not is_left_out(f"{name}.{each}")]
        for file in (Path(folder, each) for each in files if each.endswith(".py")):
            module = f"{name}.{file.stem}".removesuffix(".__init__")
            if file.stem.isidentifier() and not is_left_out(module):
                found[module] = file
    return found


@functools.cache
def _modules_by_name(package: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    for module, file in _files(package).items():
        for name in _likely_names(_source(file)):
            found[name].append(module)
    return found


def _source(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""


def _likely_names(source: bytes) -> set[str]:
    return {(keyword or plain).decode() for keyword, plain in _DEFINITION.findall(source)}


@functools.cache
def _shapes(file: Path) -> dict[str, Shape]:
    source = _source(file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes in its strings
            return {name: _shape(node) for name, node in _defined(ast.parse(source).body)}
    except (SyntaxError, ValueError):
        # Its names still count, so that the import can show what is wrong with it.
        return dict.fromkeys(_likely_names(source), UNREADABLE)


def _defined(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    for node in statements:
        match node:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                yield node.name, node
            case ast.Assign():
                yield from ((each.id, node) for each in node.targets if isinstance(each, ast.Name))
            case ast.AnnAssign(target=ast.Name(name), value=value) if value is not None:
                yield name, node
            case ast.If() | ast.Try():
                yield from _defined(node.orelse + node.body)


def _shape(node: ast.stmt) -> Shape:
    match node:
        case ast.ClassDef():
            return shape_of("class", (name for name, _ in _defined(node.body)))
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return shape_of("def", (each.arg for each in node.args.args + node.args.kwonlyargs))
    return shape_of("value", ())
