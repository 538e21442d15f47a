"""Inspect, convert, strip or hash a checkpoint, with no TE and without running what it names."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compat._environment.packages import require_torch
from compat._utils.errors import Error, MissingFile, printable

_JSON_VERSION = 1
_LARGE = 2**28  # bytes, from which progress is shown
_IS_FNUZ = {"ocp": False, "fnuz": True, None: None}
_ACTIONS = {
    "inspect": "List what it holds, without reading the tensors.",
    "convert": "Write it in the portable form.",
    "strip": "Write its tensors alone, dequantized, as plain safetensors.",
    "hash": "Digest its values; or compare two, and exit with 1 if they differ.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name, text in _ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        add = action.add_argument
        add("source", type=Path, help="a file, or a folder of shards")
        if name in ("convert", "strip"):
            add("destination", type=Path, help="a file, replaced once the new one is whole")
        if name == "convert":
            add("--to", choices=("ocp", "fnuz"), help="the FP8 variant to write")
        if name == "hash":
            add("other", type=Path, nargs="?", help="a second checkpoint")
        add("--from", dest="variant", choices=("ocp", "fnuz"), help="if the source does not say")
        add("--prefix", default="", metavar="KEY", help="only this part of a nested state")
        add("--allow", action="append", default=[], metavar="NAME", help="read as plain data")
        add("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")


def run(options: argparse.Namespace) -> int:
    try:
        require_torch("compat checkpoint")
        # These import torch.
        from compat._checkpoint.io.limits import allocating
        from compat._cli import checkpoint_actions as actions

        fnuz = _IS_FNUZ[options.variant]
        source = actions.Source(options.source, fnuz, options.allow, options.prefix)
        with (
            _warnings_as_text() as warned,
            _progress(options.action) as progress,
            allocating(options.source),
        ):
            match options.action:
                case "inspect":
                    result = actions.inspect(source)
                case "convert":
                    to_fnuz = _IS_FNUZ[options.to]
                    result = actions.convert(source, options.destination, to_fnuz, progress)
                case "strip":
                    result = actions.strip(source, options.destination, progress)
                case _:
                    result = actions.hash_values(source, options.other, progress)
    except MissingFile:
        raise
    except Error as error:
        if options.json:
            _print_json({"error": str(error)})
        print(printable(f"compat checkpoint: {error}"), file=sys.stderr)
        return 1
    if options.json:
        _print_json(result.document | ({"warnings": warned} if warned else {}))
    else:
        for line in result.lines:
            print(printable(line))
    return 1 if result.document.get("differences") else 0


@contextmanager
def _warnings_as_text() -> Iterator[list[str]]:
    """Prints the warnings on stderr at the end, and puts them in the list."""
    texts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            yield texts
        finally:
            texts += dict.fromkeys(str(warning.message) for warning in caught)
            for text in texts:
                print(printable(f"compat checkpoint: warning: {text}"), file=sys.stderr)


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps({"format_version": _JSON_VERSION} | document, indent=2))


@contextmanager
def _progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress on stderr: a bar on a terminal, or in a log a line for each tenth."""
    from rich.console import Console
    from rich.progress import Progress

    console, last_tenth = Console(stderr=True), 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, visible=False)

        def advance(done: int, total: int) -> None:
            nonlocal last_tenth
            if total < _LARGE:
                return
            bar.update(task, completed=done, total=total, visible=True)
            if not console.is_terminal and last_tenth != (tenth := 10 * done // total):
                last_tenth = tenth
                print(f"{title}: {done / 1e9:.1f} of {total / 1e9:.1f} GB", file=sys.stderr)

        yield advance
