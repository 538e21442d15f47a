"""Measures how a call's work grows with its input, by counting lines of Python and not by time."""

import sys


def lines_run(call):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return count


def assert_linear(prepare, size=20):
    """`prepare(size)` gives the call. Ten times the size may run twelve times the lines."""
    prepare(2)()  # imports and first-call caches
    small, large = (lines_run(prepare(count)) for count in (size, 10 * size))
    assert large <= 12 * small
