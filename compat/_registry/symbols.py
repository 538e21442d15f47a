"""`resolve`: upstream's own object, wherever this release keeps it."""

import sys
import threading
import warnings
from typing import Any

from compat._errors import Unavailable
from compat._registry.absence import why_absent
from compat._registry.compiling import constant_when_compiled
from compat._registry.locating import Broken, locate
from compat._registry.lookup import Home, read
from compat._registry.names import check_name


class _Required:
    def __repr__(self) -> str:
        return "<required>"


_REQUIRED: Any = _Required()
_homes: dict[str, Home] = {}
# For each name not found, how many modules were loaded then: a later import may bring it.
_missed_at: dict[str, int] = {}
_warned_of: set[str] = set()
# Upstream's modules import each other in circles, which two threads must not enter at once.
_searching = threading.RLock()


def resolve(name: str, default: Any = _REQUIRED) -> Any:
    """Return upstream's own object for a bare name, or for any dotted path that it has had.

    Raises `Unavailable` if the name or its package is absent or broken. With `default`, returns
    that instead, and warns once of a broken package.
    """
    home = _home(name, default is _REQUIRED)
    if home is None:
        return default
    try:
        return read(home)
    except (AttributeError, KeyError):  # deleted since
        _homes.pop(name, None)
    return resolve(name, default)


@constant_when_compiled
def _home(name: str, is_required: bool) -> Home | None:
    if isinstance(name, str):
        home = _homes.get(name)
        if home or (not is_required and _missed_at.get(name) == len(sys.modules)):
            return home
    check_name(name)
    with _searching:
        try:
            home = locate(name)
        except Unavailable as error:
            if is_required:
                raise
            if isinstance(error, Broken) and error.cause not in _warned_of:
                _warned_of.add(error.cause)
                warnings.warn(f"{error}\nUsing the default instead.", RuntimeWarning, stacklevel=3)
        if home:
            _homes[name] = home
        elif is_required:
            raise Unavailable(why_absent(name), name=name)
        else:
            _missed_at[name] = len(sys.modules)
    return home
