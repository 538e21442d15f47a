"""Times every backend on one shape, in a child process."""

import statistics
from functools import partial

from compat._errors import Unavailable
from compat._isolation import Accident, run_steps
from compat._selftest.records import Race, Shape, Timing
from compat._selftest.running import in_child

_ROUNDS = 3


def race(shape: Shape, timeout: float) -> Race:
    (found,) = run_steps({"": partial(in_child, "timing", "explain", shape)}, timeout).values()
    if isinstance(found, Accident):
        raise Unavailable(f"The operands of {shape} could not be made: {found.description}")
    auto, obstacles = found
    timings = {name: Timing("skipped", "; ".join(each)) for name, each in obstacles.items() if each}
    while pending := [name for name in obstacles if name not in timings]:
        timings |= _rounds(shape, pending, timeout)
    return Race(shape, auto, {name: timings[name] for name in obstacles})


def _rounds(shape: Shape, backends: list[str], timeout: float) -> dict[str, Timing]:
    """Each backend's medians; or only the failure of one, which spoils its process."""
    # They take turns, since a GPU at its power limit slows down as it warms up.
    steps = {
        f"{name}/{turn}": partial(in_child, "timing", "measure", shape, name)
        for turn in range(_ROUNDS)
        for name in backends[turn:] + backends[:turn]
    }
    ended = run_steps(steps, timeout)
    step, last = list(ended.items())[-1]
    if isinstance(last, Accident):
        return {step.partition("/")[0]: Timing("failed", last.description)}
    turns = {name: [ended[f"{name}/{turn}"] for turn in range(_ROUNDS)] for name in backends}
    return {
        name: Timing(
            "passed",
            forward_ms=statistics.median(each.forward_ms for each in timings),
            training_ms=statistics.median(each.training_ms for each in timings),
        )
        for name, timings in turns.items()
    }
