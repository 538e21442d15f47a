"""Finds one dotted path in the installed packages, as a plain import would."""

import importlib
import sys
from typing import Any

# A loaded module's name, and the attributes to read from it.
Home = tuple[str, tuple[str, ...]]


def read(home: Home) -> Any:
    module, attributes = home
    value = sys.modules[module]
    for attribute in attributes:
        value = getattr(value, attribute)
    return value


def find(path: str) -> Home | None:
    """None if the path does not exist.

    A module that exists and fails to import is not a missing name: its error propagates.
    """
    parts = path.split(".")
    # As Python does, trust a module that is loaded, even if a package around it failed to load.
    loaded = (at for at in range(len(parts) - 1, 1, -1) if ".".join(parts[:at]) in sys.modules)
    depth = next(loaded, 1)
    module, attributes = ".".join(parts[:depth]), parts[depth:]
    importlib.import_module(module)
    while attributes:
        # As in `from module import name`, an attribute hides a submodule of the same name.
        if len(attributes) == 1 and _if_readable((module, (attributes[0],))):
            break
        if not _imports(f"{module}.{attributes[0]}"):
            break
        module = f"{module}.{attributes.pop(0)}"
    return _if_readable((module, tuple(attributes)))


def find_in(module: str, attributes: tuple[str, ...]) -> Home | None:
    """The same, where it is known which part is the module."""
    return _if_readable((module, attributes)) if _imports(module) else None


def _if_readable(home: Home) -> Home | None:
    try:
        read(home)
    except AttributeError as error:
        if error.name not in (None, *home[1]):  # a lazy module's import has failed on another name
            raise
        return None
    return home


def _imports(module: str) -> bool:
    outer, _, own = module.rpartition(".")
    namespace = getattr(sys.modules.get(outer), "__dict__", {})
    export = {own: namespace[own]} if own in namespace else {}
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return False
        raise
    namespace.update(export)  # Python has put the submodule in the place of its namesake
    return True
