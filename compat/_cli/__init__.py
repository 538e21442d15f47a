"""The `compat` command. Exit status: 0 when all is well, 1 on findings, 2 on wrong usage."""

import argparse
from collections.abc import Sequence

from compat import __version__
from compat._cli import check, checkpoint, doctor, selftest, where
from compat._errors import InvalidValue, MissingFile

_COMMANDS = {
    "doctor": doctor,
    "where": where,
    "check": check,
    "checkpoint": checkpoint,
    "selftest": selftest,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="compat", description="te-compat's commands.")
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
