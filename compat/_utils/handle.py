"""`Handle`, which every patching call returns, and attribute changes that can be undone."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

_Self = TypeVar("_Self", bound="Handle")
_ABSENT = object()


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


class _Change:
    def __init__(self, before: object) -> None:
        self.before = before


class _History(list[_Change]):
    """The changes to one attribute, latest last. It lives only as long as their handles do."""


_histories: "WeakValueDictionary[tuple[int, str], _History]" = WeakValueDictionary()


def set_attribute(owner: object, name: str, value: object) -> Callable[[], None]:
    """Set an attribute of an instance or class, and return a function that undoes it, once.

    Of several changes the latest counts, and they can be undone in any order.
    """
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    history, change = _histories.setdefault((id(owner), name), _History()), _Change(before)
    history.append(change)

    def restore() -> None:
        index = history.index(change)
        del history[index]
        if index < len(history):  # a later change stays, and will put back what this one found
            history[index].before = change.before
        elif change.before is not _ABSENT:
            setattr(owner, name, change.before)
        elif name in vars(owner):
            delattr(owner, name)

    return restore
