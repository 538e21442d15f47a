"""Turns a notebook's code cells into one Python text, in which each line keeps its place."""

import bisect
import json
import keyword
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compat._check.reading import LARGEST_FILE, Unreadable, parse, read_bytes

_LARGEST_NOTEBOOK = 256 * 2**20  # most of it is outputs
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


class Notebook(NamedTuple):
    text: str
    starts: list[int]  # each cell's first line in the text; Markdown cells count too
    errors: list[Unreadable]  # of the cells that are left blank since they do not parse

    def place(self, line: int) -> tuple[int, int]:
        """The cell and the line in it, both from 1, of a line of the text."""
        cell = bisect.bisect_right(self.starts, line)
        return cell, line - self.starts[cell - 1] + 1


def read_notebook(path: Path) -> Notebook | None:
    """None if its kernel is not Python."""
    try:
        document = json.loads(read_bytes(path, _LARGEST_NOTEBOOK))
        if not _is_python(document.get("metadata") or {}):
            return None
        sources = list(map(_code_of, document["cells"]))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unreadable(f"it is not a notebook in Jupyter's format 4 ({error!r})") from error
    if sum(map(len, sources)) > LARGEST_FILE:
        raise Unreadable(f"its code is larger than {LARGEST_FILE >> 20} MiB")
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


def _is_python(metadata: dict[str, Any]) -> bool:
    kernel, info = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
    return "python" in (kernel.get("language") or info.get("name") or "python").lower()


def _code_of(cell: dict[str, Any]) -> str:
    editor = (cell.get("metadata") or {}).get("vscode") or {}
    if cell["cell_type"] != "code" or editor.get("languageId", "python") != "python":
        return ""
    return re.sub(r"\r\n?", "\n", "".join(cell["source"])).removeprefix("\ufeff")


def _comments_of(source: str) -> str:
    """Keeps the lines, and any suppression comment on them."""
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
    """A `%` or `!` is IPython's only at the start of a statement, or right after its `=`."""
    at = 0
    while at < len(source):
        if timed := _TIMED.match(source, at):  # what it times is checked, in the same columns
            at, width = timed.end("magic"), len(timed["magic"])
            filler = " " * width if timed["target"] else "0;".ljust(width)
            is_compound = keyword.iskeyword(timed["word"]) and not timed["target"]
            yield timed["indent"] + (timed["target"] or "") + ("" if is_compound else filler)
        elif escaped := _ESCAPED.match(source, at):
            at = escaped.end()
            yield f"{escaped['indent']}{escaped['target'] or ''}get_ipython()"
            yield "\n" * escaped[0].count("\n")
        end = _statement_end(source, at)
        yield source[at:end]
        at = end


def _statement_end(source: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(source)
