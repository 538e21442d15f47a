"""Makes third-party imports of Transformer Engine's moved names work."""

import inspect
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from compat._environment.importing import Failure
from compat._environment.packages import load_te
from compat._registry.catalogue.by_hand import PACKAGE
from compat._registry.catalogue.parameters import of_signature
from compat._registry.catalogue.queries import Catalogue, load
from compat._registry.catalogue.records import closest, path_of
from compat._registry.locating import find, find_key, locate, read
from compat._utils.errors import Unavailable
from compat._utils.handle import Handle, set_attribute

ALIAS_MODULE_DOC = "Names that compat.install_aliases() serves from their homes in this release."
Getter = Callable[[], Any]


class Aliases(Handle):
    """`added` lists the paths that now work. `left_out` says why each other one still does not."""

    def __init__(
        self, undo: Callable[[], object], added: tuple[str, ...], left_out: dict[str, str]
    ) -> None:
        super().__init__(undo)
        self.added, self.left_out = added, left_out


def alias_te_names() -> Aliases:
    """Make each path that a moved name has had in any release give the installed object."""
    getters: dict[str, dict[str, Getter]] = defaultdict(dict)
    added, left_out = [], {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # we look into TE's shims
        for key in _moved_keys(load(PACKAGE)):
            path = path_of(key)
            try:
                if find(path):
                    continue
                home = locate(path)
            except Unavailable as error:
                left_out[path] = str(error)
                continue
            except Exception as error:  # its own module is there, and fails with or without us
                left_out[path] = f"its module fails to import ({Failure.of(error).description})"
                continue
            if home is None:
                left_out[path] = "this release has no such object"
            elif _is_called_differently(key, read(home)):
                left_out[path] = "its arguments differ in this release"
            else:
                module, _, name = key.partition(":")
                getters[module][name] = partial(read, home)
                added.append(path)
    with ExitStack() as changes:
        for path, names in getters.items():
            served = _module(path, changes)
            serve(served, names.get, changes)
            if served.__doc__ == ALIAS_MODULE_DOC:
                vars(served)["__all__"] = [name for name in names if not name.startswith("_")]
        return Aliases(changes.pop_all().close, tuple(added), left_out)


def _moved_keys(catalogue: Catalogue) -> Iterator[str]:
    """Each former or later home of a name: where it is defined, or where a package exports it."""
    for keys in catalogue.keys_by_name.values():
        for key in keys:
            has_moved = catalogue.defined_in(key) and len(catalogue.lineage(key)) > 1
            if has_moved or catalogue.exported_in(key):
                yield key


def _is_called_differently(key: str, installed: Any) -> bool:
    """Whether its parameters conflict with those in the nearest release that has the key."""
    catalogue = load(PACKAGE)
    release = closest(catalogue.listed_in(key), catalogue.releases.most_like(load_te().version))
    expected = catalogue.parameters(str(catalogue.definition(key, release)), release)
    if expected is None:
        return False
    while hasattr(installed, "fn"):  # a Triton kernel
        installed = installed.fn
    try:
        return not expected.is_called_like(of_signature(inspect.signature(installed)))
    except (TypeError, ValueError):  # no longer callable
        return True


def _module(name: str, changes: ExitStack) -> ModuleType:
    """Import the module, or create an empty one if this release lacks it."""
    if find_key(f"{name}:"):
        return sys.modules[name]
    outer, _, own = name.rpartition(".")
    parent = _module(outer, changes)
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    module.__doc__ = ALIAS_MODULE_DOC
    changes.callback(sys.modules.pop, name, None)
    if not hasattr(parent, own):
        changes.callback(set_attribute(parent, own, module))
    return module


def serve(
    module: ModuleType, getter_of: Callable[[str], Getter | None], changes: ExitStack
) -> None:
    """Add the names through `__getattr__`, so that a value that upstream rebinds is never stale."""
    own = vars(module).get("__getattr__")

    def get(name: str) -> Any:
        if getter := getter_of(name):
            return getter()
        if own:
            return own(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    changes.callback(set_attribute(module, "__getattr__", get))
