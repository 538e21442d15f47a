"""The argument types and the console that several commands share."""

import argparse

from rich.console import Console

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


class PlainConsole(Console):
    """Prints text as it is, with no markup or emoji codes, and leaves a closed pipe to `main`."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, markup=False, emoji=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means findings
