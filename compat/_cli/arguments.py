"""Argument types that several commands share."""

import argparse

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
