"""`adapt`: one frozen signature for each callable whose arguments changed between releases."""

from collections.abc import Callable
from typing import Any

from compat._errors import InvalidValue, did_you_mean
from compat._registry.adapting import masks, te
from compat._registry.adapting.calling import ADAPTED, installed
from compat._registry.names import is_path

__all__ = ["ADAPTED", "adapt", "masks", "te"]


def adapt(name: str) -> Callable[..., Any]:
    """Return a callable with the same, documented signature on every release.

    An argument that the installed release cannot honour is an error, unless it has its default.
    """
    if isinstance(name, str) and is_path(name):
        name = name.rpartition(".")[2]
    if not isinstance(name, str) or name not in ADAPTED:
        raise InvalidValue(
            f"There is no adapted form of {name!r}; there is one for {', '.join(sorted(ADAPTED))}."
            f"{did_you_mean(str(name), ADAPTED)} For any other name, use compat.resolve."
        )
    installed(name)
    return ADAPTED[name].function
