"""Reads a Python file or a notebook as the interpreter would, and parses it.

A notebook's code cells become one Python text, in which each line and column keeps its place.
"""

import ast
import bisect
import json
import keyword
import os
import re
import symtable
import warnings
from collections.abc import Callable, Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

NOTEBOOK_SUFFIX = ".ipynb"
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAX_SOURCE_BYTES = 4 * 2**20
_MAX_NOTEBOOK_BYTES = 256 * 2**20  # most of a notebook is outputs
# Decorators that change neither what a function returns nor who calls it.
_TRANSPARENT = ("cache", "lru_cache", "cached_property", "property", "staticmethod", "classmethod")
_Result = TypeVar("_Result")

_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*%%(?P<name>\w+)(?P<arguments>.*)")
_PYTHON_MAGICS = ("time", "timeit", "capture", "prun", "debug", "python", "python3")
_OTHER_MAGICS = ("bash", "sh", "script", "sx", "system", "markdown", "html", "latex", "sql")
# IPython runs these without their `%` in a cell of one line.
_BARE_MAGIC = re.compile(
    r"\s*(pip|conda|mamba|uv|cd|ls|ll|pwd|cat|cp|mv|rm|mkdir|env|run|time|timeit|load_ext"
    r"|autoreload|matplotlib) .*\s*"
)
_TARGET = r"(?P<indent>[ \t]*)(?P<target>(?:[\w.,()* \t]|\[[^]=\n]*\])+=[ \t]*)?"
_TIMED = re.compile(
    _TARGET + r"(?P<magic>%(?:time|timeit|prun)(?: +-(?:[nrpls] *\w+|[\w-]+))* +)(?P<word>\w+)"
)
_ESCAPED = re.compile(_TARGET + r"(?:[%!?]|[\w.*]+\?\??[ \t]*$)(?:\\\n|.)*", re.MULTILINE)
# What decides where a statement ends: comments, strings, brackets and continued lines.
_TOKEN = re.compile(
    r"#.*|\\\n|[()\[\]{}\n]"
    r"|(?P<long>'''|\"\"\")(?:\\[\s\S]|[^\\])*?(?:(?P=long)|\Z)"
    r"|(?P<short>['\"])(?:\\[\s\S]|[^\\\n])*?(?:(?P=short)|$)",
    re.MULTILINE,
)


class Unreadable(Exception):
    """A file or cell cannot be checked. The message completes "It was not checked, since"."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line or 1


class Notebook(NamedTuple):
    text: str
    starts: list[int]  # each cell's first line in the text; Markdown cells count too
    errors: list[Unreadable]  # of the cells that are left blank since they do not parse

    def cell_of(self, line: int) -> int:
        return bisect.bisect_right(self.starts, line)

    def locate(self, line: int) -> tuple[int, int]:
        """The cell that holds a line of the text, and the line within it. Both count from 1."""
        cell = self.cell_of(line)
        return cell, line - self.starts[cell - 1] + 1


def absolute_path(path: Path) -> Path:
    """Without `..`, and with its links left as they are."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def read_source(path: Path) -> str:
    """The file's text, decoded by its BOM or coding line, with line ends normalized."""
    try:
        return decode_source(_read_bytes(path, _MAX_SOURCE_BYTES))
    except (SyntaxError, ValueError, LookupError) as error:
        raise Unreadable(f"it cannot be read ({error})") from error


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise Unreadable(f"it is larger than {limit >> 20} MiB")
        if not path.is_file():
            raise Unreadable("it is neither a regular file nor a folder that can be listed")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror or error})") from error


def parse(text: str) -> ast.Module:
    return _compile(lambda: ast.parse(text))


def check_syntax(text: str) -> None:
    """Raise as `parse` would. It is twice as fast, since it builds no tree."""
    _compile(lambda: symtable.symtable(text, "<file>", "exec"))


def _compile(step: Callable[[], _Result]) -> _Result:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about invalid escapes in its strings
            return step()
    except (SyntaxError, ValueError) as error:
        reason = f"this Python cannot parse it ({getattr(error, 'msg', error)})"
        raise Unreadable(reason, getattr(error, "lineno", None)) from error
    except (RecursionError, MemoryError) as error:
        raise Unreadable("it is nested too deeply") from error


# Syntax trees


def last_name(node: ast.expr | None) -> str:
    """`c` for `a.b.c` or `c`, and empty for any other expression."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def callee_name(node: ast.expr | None) -> str:
    """`c` for `a.c(...)` or `a.c`: a decorator or an exception may be written either way."""
    return last_name(getattr(node, "func", node))


def parameters_of(arguments: ast.arguments) -> list[ast.arg]:
    named = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
    return [*named, *filter(None, (arguments.vararg, arguments.kwarg))]


def is_wrapped(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Whether a decorator may change what the function returns, or call it unseen."""
    return any(callee_name(decorator) not in _TRANSPARENT for decorator in node.decorator_list)


# Notebooks


def read_notebook(path: Path) -> Notebook | None:
    """The notebook's code, or None if its kernel is not Python."""
    try:
        document = json.loads(_read_bytes(path, _MAX_NOTEBOOK_BYTES))
        metadata = document.get("metadata") or {}
        kernel, info = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
        if "python" not in (kernel.get("language") or info.get("name") or "python").lower():
            return None
        sources = list(map(_code_of, document["cells"]))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unreadable(f"it is not a notebook in Jupyter's format 4 ({error!r})") from error
    if sum(map(len, sources)) > _MAX_SOURCE_BYTES:
        raise Unreadable(f"its code is larger than {_MAX_SOURCE_BYTES >> 20} MiB")
    texts, starts, errors, line = [], [], [], 1
    for source in sources:
        starts.append(line)
        try:
            texts.append(_as_python(source))
        except Unreadable as error:
            errors.append(Unreadable(str(error), line + min(error.line - 1, source.count("\n"))))
            texts.append(_comments_of(source))
        line += texts[-1].count("\n") + 1
    return Notebook("\n".join(texts), starts, errors)


def _code_of(cell: dict[str, Any]) -> str:
    editor = (cell.get("metadata") or {}).get("vscode") or {}
    if cell["cell_type"] != "code" or editor.get("languageId", "python") != "python":
        return ""
    return re.sub(r"\r\n?", "\n", "".join(cell["source"])).removeprefix("\ufeff")


def _comments_of(source: str) -> str:
    """Blank the code, but keep its lines and any suppression comment on them."""
    return "\n".join(re.sub(r"^[^#]*|[^ -~]", "", line) for line in source.split("\n"))


def _as_python(source: str) -> str:
    """The cell with IPython's own syntax replaced. Raises if it should be Python and is not."""
    must_parse = not _BARE_MAGIC.fullmatch(source)
    if magic := _CELL_MAGIC.match(source):
        name = magic["name"]
        writes_file = name in ("writefile", "file")
        must_parse = name in _PYTHON_MAGICS or (
            writes_file and magic["arguments"].strip(" \t'\"").endswith(".py")
        )
        if name in _OTHER_MAGICS or (writes_file and not must_parse):
            return ""
        source = "\n" * magic[0].count("\n") + source[magic.end() :]
    # IPython takes the first line's indent off every line.
    if indent := re.match(r"(?:[ \t]*\n)*([ \t]+)\S", source):
        source = re.sub(f"(?m)^{indent[1]}", "", source)
    text = "".join(_without_magics(source))
    try:
        parse(text)
    except Unreadable:
        if must_parse:
            raise
        return ""
    return text


def _without_magics(source: str) -> Iterator[str]:
    """Replace `%` and `!` where they are IPython's: at a statement's start, or after its `=`."""
    position = 0
    while position < len(source):
        if timed := _TIMED.match(source, position):  # what it times is checked, in the same columns
            position, width = timed.end("magic"), len(timed["magic"])
            filler = " " * width if timed["target"] else "0;".ljust(width)
            is_compound = keyword.iskeyword(timed["word"]) and not timed["target"]
            yield timed["indent"] + (timed["target"] or "") + ("" if is_compound else filler)
        elif escaped := _ESCAPED.match(source, position):
            position = escaped.end()
            yield f"{escaped['indent']}{escaped['target'] or ''}get_ipython()"
            yield "\n" * escaped[0].count("\n")
        end = _statement_end(source, position)
        yield source[position:end]
        position = end


def _statement_end(source: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(source)
