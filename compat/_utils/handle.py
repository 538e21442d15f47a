"""What every call that patches or registers something returns."""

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
    """Of one attribute, latest last. Only its handles hold it, and they hold its owner too."""


_histories: "WeakValueDictionary[tuple[int, str], _History]" = WeakValueDictionary()


def set_attribute(owner: object, name: str, value: object) -> Callable[[], None]:
    """Sets it on this instance or class, and returns what undoes that, to be called once.

    Of several changes the latest counts, and they can be undone in any order.
    """
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    history, change = _histories.setdefault((id(owner), name), _History()), _Change(before)
    history.append(change)

    def restore() -> None:
        at = history.index(change)
        del history[at]
        if at < len(history):  # a later change stays, and will put back what this one found
            history[at].before = change.before
        elif change.before is not _ABSENT:
            setattr(owner, name, change.before)
        elif name in vars(owner):
            delattr(owner, name)

    return restore
