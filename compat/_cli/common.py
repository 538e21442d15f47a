"""The argument types and the console that several commands share."""

import argparse

from rich.console import Console

_A_DAY = 86400


def seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _A_DAY:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds from above 0 to {_A_DAY}"
    )


class PlainConsole(Console):
    """Takes no text for markup or emoji codes, and leaves a closed pipe to `main`."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, markup=False, emoji=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means findings
