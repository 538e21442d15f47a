"""Reads compiled Python code, which is there even where an install has no source text."""

import dis
import pkgutil
from collections.abc import Iterable, Iterator
from inspect import CO_OPTIMIZED
from types import CodeType
from typing import Any


def module_code(spec: Any) -> CodeType | None:
    """A module's code from its loader, without running it. None if the loader has none to give."""
    try:
        code: CodeType | None = spec.loader.get_code(spec.name)
    except (AttributeError, EOFError, ImportError, OSError, SyntaxError, ValueError):
        return None
    return code


def code_in(folder: str, module: str) -> CodeType | None:
    """The same for a module in this folder, which may be inside a zip file."""
    finder = pkgutil.get_importer(folder)
    return module_code(finder.find_spec(module)) if finder else None


def children(code: CodeType) -> list[CodeType]:
    """The functions, classes and comprehensions that it defines."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def walk(code: CodeType) -> Iterator[CodeType]:
    yield code
    for child in children(code):
        yield from walk(child)


def is_function(code: CodeType) -> bool:
    """False for the body of a class or module."""
    return bool(code.co_flags & CO_OPTIMIZED)


def names_used(code: CodeType) -> Iterator[str]:
    """The variables, attributes, keywords and strings in it. An unused parameter is left out."""
    for part in walk(code):
        yield from _strings(part.co_consts)
        yield from _strings(instruction.argval for instruction in dis.get_instructions(part))


def _strings(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple | frozenset):
            yield from _strings(value)
