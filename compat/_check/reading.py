"""Finds a project's Python files, and reads each as the interpreter would."""

import ast
import os
import symtable
import warnings
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from importlib.util import decode_source
from pathlib import Path
from typing import TypeVar

from compat._errors import MissingFile

LARGEST_FILE = 4 * 2**20
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")
_Result = TypeVar("_Result")


class Unreadable(Exception):
    def __init__(self, why: str, line: int | None = None) -> None:
        super().__init__(why)
        self.line = line or 1


def python_files(paths: Iterable[Path], exclude: Iterable[str], root: Path) -> list[Path]:
    """Folders that cannot be listed are among them, so that reading reports them."""

    def is_excluded(path: Path) -> bool:
        relative = Path(os.path.relpath(path, root))
        parts = (relative, *relative.parents[:-1])
        return any(fnmatch(each.as_posix(), os.path.normpath(p)) for each in parts for p in exclude)

    found: dict[Path, Path] = {}
    for path in paths:
        if not os.path.lexists(path):
            raise MissingFile(f"There is no file or folder {str(path)!r}.")
        for file in _walk(path) if path.is_dir() else (path,):
            if not is_excluded(file):
                found.setdefault(Path(os.path.realpath(file)), file)
    return list(found.values())


def _walk(top: Path) -> Iterator[Path]:
    errors: list[OSError] = []
    for folder, inner, files in os.walk(top, onerror=errors.append):
        inner[:] = sorted(name for name in inner if _holds_source(Path(folder, name)))
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
    yield from (Path(error.filename) for error in errors)


def _holds_source(folder: Path) -> bool:
    is_environment = os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 (Path's can raise)
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or is_environment)


def read(path: Path) -> str:
    """Its text, with its BOM, coding line and line ends dealt with."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise Unreadable(f"it is larger than {LARGEST_FILE >> 20} MiB")
        if not path.is_file():
            raise Unreadable("it is neither a regular file nor a folder that can be listed")
        return decode_source(path.read_bytes())
    except (OSError, SyntaxError, ValueError, LookupError) as error:
        why = getattr(error, "strerror", None) or error
        raise Unreadable(f"it cannot be read ({why})") from error


def parse(text: str) -> ast.Module:
    return _compiled(lambda: ast.parse(text))


def check_syntax(text: str) -> None:
    """Twice as fast as `parse`, since it makes no tree."""
    _compiled(lambda: symtable.symtable(text, "<file>", "exec"))


def _compiled(step: Callable[[], _Result]) -> _Result:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes in its strings
            return step()
    except (SyntaxError, ValueError) as error:
        why = f"this Python cannot parse it ({getattr(error, 'msg', error)})"
        raise Unreadable(why, getattr(error, "lineno", None)) from error
    except (RecursionError, MemoryError) as error:
        raise Unreadable("it is nested too deeply") from error
