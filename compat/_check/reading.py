"""Finds a project's Python files and notebooks, and reads each as the interpreter would."""

import ast
import os
import symtable
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple, TypeVar

from compat._utils.errors import MissingFile

LARGEST_FILE = 4 * 2**20
NOTEBOOK = ".ipynb"
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")
_Result = TypeVar("_Result")


class Unreadable(Exception):
    def __init__(self, why: str, line: int | None = None) -> None:
        super().__init__(why)
        self.line = line or 1


class Listing(NamedTuple):
    files: list[Path]  # with the folders that cannot be listed, so that reading reports them
    excluded: int
    empty: list[Path]  # the given folders that hold no file to check or to exclude
    links: list[Path]  # to packages outside the given paths; links are not followed


def list_files(paths: Sequence[Path], exclude: Iterable[str], root: Path) -> Listing:
    def is_excluded(path: Path) -> bool:
        relative = Path(os.path.relpath(path, root))
        parts = (relative, *relative.parents[:-1])
        return any(fnmatch(each.as_posix(), os.path.normpath(p)) for each in parts for p in exclude)

    found: dict[Path, Path] = {}
    links: list[Path] = []
    excluded, empty = 0, []
    for path in paths:
        if not os.path.lexists(path):
            raise MissingFile(f"There is no file or folder {str(path)!r}.")
        files = list(_walk(path, links)) if path.is_dir() else [path]
        if not files and not is_excluded(path):
            empty.append(path)
        for file in files:
            if is_excluded(file):
                excluded += 1
            else:
                found.setdefault(Path(os.path.realpath(file)), file)
    inits = ((link, Path(os.path.realpath(link / "__init__.py"))) for link in links)
    unread = [link for link, init in inits if os.access(init, os.F_OK) and init not in found]
    return Listing(
        list(found.values()), excluded, empty, [link for link in unread if not is_excluded(link)]
    )


def _walk(top: Path, links: list[Path]) -> Iterator[Path]:
    errors: list[OSError] = []
    for folder, inner, files in os.walk(top, onerror=errors.append):
        inner[:] = sorted(name for name in inner if _holds_source(Path(folder, name)))
        links += filter(os.path.islink, (Path(folder, name) for name in inner))
        names = (name for name in sorted(files) if name.endswith((".py", NOTEBOOK)))
        yield from (Path(folder, name) for name in names)
    yield from (Path(error.filename) for error in errors)


def _holds_source(folder: Path) -> bool:
    is_environment = os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 (Path's can raise)
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or is_environment)


def read(path: Path) -> str:
    """Its text, with its BOM, coding line and line ends dealt with."""
    try:
        return decode_source(read_bytes(path, LARGEST_FILE))
    except (SyntaxError, ValueError, LookupError) as error:
        raise Unreadable(f"it cannot be read ({error})") from error


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise Unreadable(f"it is larger than {limit >> 20} MiB")
        if not path.is_file():
            raise Unreadable("it is neither a regular file nor a folder that can be listed")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror or error})") from error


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
