"""Finds one dotted path in the installed packages, as a plain import would."""

import importlib
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

Reader = Callable[[], Any]


def find(path: str) -> Reader | None:
    """A function that reads the path's current value, or None if the path does not exist.

    A module that exists and fails to import is not a missing name: its error propagates.
    """
    parts = path.split(".")
    module, depth = importlib.import_module(parts[0]), 1
    while depth < len(parts):
        # As in `from module import name`, an attribute hides a submodule of the same name.
        if depth == len(parts) - 1 and hasattr(module, parts[-1]):
            break
        child = _submodule(".".join(parts[: depth + 1]))
        if child is None:
            break
        module, depth = child, depth + 1
    if depth == len(parts):
        return lambda: module
    read = partial(attrgetter(".".join(parts[depth:])), module)
    try:
        read()
    except AttributeError:
        return None
    return read


def _submodule(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == name:
            return None
        raise
