"""The argument types, checks and console that several commands share."""

import argparse
import tempfile
from pathlib import Path

from rich.console import Console

from compat._utils.errors import InvalidValue

_MAX_SECONDS = 24 * 60 * 60


def seconds(text: str) -> float:
    """The argparse type of a timeout."""
    try:
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds from above 0 to {_MAX_SECONDS}"
    )


def positive_int(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def check_writable(folder: Path, remedy: str) -> None:
    """Fail before a run, whose results would otherwise be lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidValue(f"{remedy} a folder that can be written: {error}") from error


class PlainConsole(Console):
    """Prints text as it is, with no markup or emoji codes, and leaves a closed pipe to `main`."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, markup=False, emoji=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means findings
