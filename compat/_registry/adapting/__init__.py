"""`adapt`: one frozen signature for each callable whose arguments changed between releases."""

from collections.abc import Callable
from typing import Any

from compat._errors import InvalidValue, did_you_mean
from compat._registry.adapting import masks, te
from compat._registry.adapting.calling import ADAPTED, installed
from compat._registry.names import is_path

__all__ = ["ADAPTED", "adapt", "adapted_name", "masks", "te"]


def adapt(name: str) -> Callable[..., Any]:
    """Return a callable with the same, documented signature on every release.

    An argument that the installed release cannot honour is an error, unless it has its default.
    """
    name = adapted_name(name)
    installed(name)
    return ADAPTED[name].function


def adapted_name(name: str) -> str:
    """Its key in `ADAPTED`."""
    if isinstance(name, str) and is_path(name):
        name = name.rpartition(".")[2]
    if not isinstance(name, str) or name not in ADAPTED:
        raise InvalidValue(_why_not(name))
    return name


def _why_not(name: object) -> str:
    for present, (_, route, _) in ADAPTED.items():
        if name in route.names[1:]:
            renamed = [f"{new!r} for {old!r}" for new, old in route.former_keywords.items()]
            keywords = f", with {' and '.join(renamed)}" if renamed else ""
            return (
                f"{name!r} is adapted by its later name: use compat.adapt({present!r}){keywords}."
            )
    return (
        f"There is no adapted form of {name!r}; there is one for {', '.join(sorted(ADAPTED))}."
        f"{did_you_mean(str(name), ADAPTED)} For any other name, use compat.resolve."
    )
