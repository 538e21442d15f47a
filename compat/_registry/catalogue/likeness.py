"""Tells a definition that has moved from an unrelated one of the same name."""

from collections.abc import Iterable
from typing import NamedTuple


class Shape(NamedTuple):
    kind: str
    parts: frozenset[str]  # a function's parameters, or what a class or module defines


def shape_of(kind: str, parts: Iterable[str]) -> Shape:
    return Shape(kind, frozenset(part for part in parts if not part.startswith("_")))


def likeness(first: Shape, second: Shape) -> float:
    """From 0 to 1: the share of parts that the two have in common."""
    if first.kind != second.kind:
        return 0
    if first.parts == second.parts:
        return 1
    return 2 * len(first.parts & second.parts) / (len(first.parts) + len(second.parts))


def is_same_object(first: Shape, second: Shape, *, name_is_unique: bool) -> bool:
    """A name that the package gives to one thing only is evidence itself; a common one is none."""
    if name_is_unique:
        return likeness(first, second) >= 0.4
    return likeness(first, second) >= 0.8 and len(first.parts & second.parts) >= 3
