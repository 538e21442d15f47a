"""Looks dotted names up by their last parts, in a time that does not grow with their number."""

from collections import defaultdict
from collections.abc import Iterable


def endings_of(name: str) -> list[str]:
    """All that name it by PEFT's rule, longest first: itself, and its last dotted parts."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def by_ending(names: Iterable[str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for name in names:
        for ending in endings_of(name):
            index[ending].append(name)
    return dict(index)
