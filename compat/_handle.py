"""What every call that patches or registers something returns."""

from collections.abc import Callable
from typing import TypeVar

_Self = TypeVar("_Self", bound="Handle")


class Handle:
    """Takes a change back, through `undo()` or at the end of a `with` block."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo: Callable[[], object] | None = undo

    def undo(self) -> None:
        """Take the change back. A second call does nothing."""
        if self._undo is not None:
            self._undo()
            self._undo = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def set_attribute(owner: object, name: str, value: object) -> Callable[[], None]:
    """Sets it on this instance or class, and returns what puts back its own value, or none."""
    had, before = name in vars(owner), vars(owner).get(name)
    if had and before is value:  # so that two handles can be undone in either order
        return lambda: None
    setattr(owner, name, value)

    def restore() -> None:
        if had:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)

    return restore
