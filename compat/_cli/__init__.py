"""The `compat` command. Exit status: 0 when all is well, 1 on findings, 2 on wrong usage."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from compat import __version__
from compat._cli import check, checkpoint, doctor, selftest, tune, where
from compat._utils.errors import InvalidValue, MissingFile, printable

# Each module has `add_arguments` and `run`, and its docstring is the command's help.
_COMMANDS = {
    "doctor": doctor,
    "where": where,
    "check": check,
    "checkpoint": checkpoint,
    "selftest": selftest,
    "tune": tune,
}
_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ends


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Escape control characters, since the message may quote a file's name."""
        super().error(printable(message))


def main(arguments: Sequence[str] | None = None) -> int:
    streams = [
        stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)
    ]
    try:
        try:
            for stream in streams:  # a file's name need not be valid in the terminal's encoding
                stream.reconfigure(errors="backslashreplace")
            return _run(arguments)
        finally:
            for stream in streams:
                stream.flush()
    except BrokenPipeError:
        for stream in streams:  # Python flushes them again when it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _CLOSED_PIPE


def _run(arguments: Sequence[str] | None) -> int:
    parser = _Parser(prog="compat", description="te-compat's commands.")
    parser.add_argument("--version", action="version", version=f"te-compat {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except (InvalidValue, MissingFile) as error:
        commands.choices[options.command].error(str(error))
    return status
