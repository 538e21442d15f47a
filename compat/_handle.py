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
