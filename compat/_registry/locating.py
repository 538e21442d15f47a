"""Finds where the installed package keeps a name: the catalogue suggests, an import confirms."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from types import ModuleType
from typing import Any

from compat._environment.importing import Failure, import_failure, module_file
from compat._environment.packages import load_package, load_te
from compat._environment.report import Package
from compat._environment.te_install import TE_MODULE, TE_PACKAGE
from compat._registry import sources
from compat._registry.catalogue.parameters import is_same_object
from compat._registry.catalogue.queries import TITLES
from compat._registry.catalogue.records import (
    closest,
    indices,
    model_of,
    name_of,
    path_of,
    root_module,
)
from compat._registry.names import (
    ALSO_PACKAGES,
    TE_PACKAGES,
    TOP_LEVEL,
    Meaning,
    ambiguity,
    meaning_of,
    path_for,
    path_from_bare,
)
from compat._utils.errors import Unavailable

# A loaded module's name, and the attributes to read from it. A plain tuple, which Dynamo can
# treat as a constant.
Home = tuple[str, tuple[str, ...]]
_MEGATRON = root_module("megatron")
_TITLES = {TE_MODULE: TITLES[TE_PACKAGE], "peft": TITLES["peft"], _MEGATRON: TITLES["megatron"]}


class Absent(Unavailable, ModuleNotFoundError):
    """The name or its package is missing. A handler for the plain import catches this too."""


class Broken(Unavailable):
    """The name may well exist, but the code that would define it fails to import."""

    cause: str


def locate(name: str) -> Home | None:
    """Find a name wherever it has moved. None if absent; raises if its package is unusable."""
    path, (first, *_) = path_for(name), name.split(".")
    if path is None:
        is_package = module_file(first) and not sources.definitions(TE_PACKAGE, first)
        return _locate_path(name, name) if is_package else _locate_unlisted(name)
    if path != name or first not in ALSO_PACKAGES:
        return _locate_path(name, path)
    if _exists(first) and (home := _locate_path(name, name)):
        return home
    with suppress(Unavailable):  # it may be new in the module that has this bare name
        return _locate_path(name, str(path_from_bare(name)))
    return None


def _locate_path(name: str, path: str) -> Home | None:
    package, installed = require_package(name, path)
    attempt = partial(_attempt, name, installed)
    if path == name and (home := attempt(path, partial(find, path))):
        return home
    meaning, failure = meaning_of(path, package.version), None
    if meaning and path != name and not _is_definition(path, meaning):
        home = attempt(path, partial(find, path))
        # Importing a submodule can put it in the place of an export of the same name.
        if home and not isinstance(read(home), ModuleType):
            return home
    for key in _keys_to_try(meaning, package) if meaning else ():
        try:
            home = attempt(path_of(key), partial(find_key, key))
        except Broken as error:  # an abandoned home may fail, while the present one works
            failure = failure or error
            continue
        if home and meaning:
            module, outer = home
            for attributes in meaning.spellings:
                inner = partial(find, ".".join((module, *outer, *attributes)))
                if found := attempt(path, inner) if attributes else home:
                    return found
            break
    if failure:
        raise failure
    return None


def require_package(name: str, path: str) -> tuple[Package, str]:
    """Import the path's package, and return it with its name and version for messages."""
    is_te = path.partition(".")[0] in TE_PACKAGES
    module = TE_MODULE if is_te else _package_of(path)
    package, title = load_te() if is_te else _load(module), _TITLES.get(module, module)
    if package.state == "absent":
        extra = "te" if is_te else "hf" if module in TOP_LEVEL else None
        remedy = f"Install it, or te-compat's `{extra}` extra." if extra else "Install it."
        raise Absent(f"{name!r} needs {title}, which is not installed. {remedy}", name=name)
    installed = f"{title} {package.version or '(unknown version)'}"
    installed += f" for {package.vendor}" if package.vendor else ""
    if package.state == "broken":
        failure = import_failure(module)
        cause = f"{installed} is broken. {package.problem}.\nTo fix it: {package.remedy}"
        raise _broken(name, cause) from (failure.error if failure else None)
    return package, installed


def _package_of(path: str) -> str:
    """The top-level package, or within a namespace such as `megatron` the first regular one."""
    starts = list(accumulate(path.split("."), "{}.{}".format))
    return _MEGATRON if _MEGATRON in starts else next(filter(module_file, starts), starts[0])


def _load(module: str) -> Package:
    if module in TOP_LEVEL:
        return load_package(module)
    if module_file(module) is None:  # not cached, since launchers add checkouts to `sys.path`
        return Package("ready" if _exists(module) else "absent")
    package = load_package(module)
    # An import cycle through the caller fails once, and may have been imported since.
    return package if sys.modules.get(module) is None else replace(package, state="ready")


def _exists(module: str) -> bool:
    """Unlike `module_file`, also true of a namespace and of what a program or a hook supplies."""
    try:
        return sys.modules.get(module) is not None or find_spec(module) is not None
    except ImportError:  # of the namespace around it
        return False


def read(home: Home) -> Any:
    module, attributes = home
    value = sys.modules[module]
    for attribute in attributes:
        value = getattr(value, attribute)
    return value


def find(path: str) -> Home | None:
    """Import a dotted path exactly as written. None if it does not exist.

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
        if len(attributes) == 1 and _if_readable(module, (attributes[0],)):
            break
        if not _imports(f"{module}.{attributes[0]}"):
            break
        module = f"{module}.{attributes.pop(0)}"
    return _if_readable(module, tuple(attributes))


def find_key(key: str) -> Home | None:
    """Like `find`, for a key of the catalogue, which tells which part is the module."""
    module, _, name = key.partition(":")
    return _if_readable(module, (name,) if name else ()) if _imports(module) else None


def _if_readable(module: str, attributes: tuple[str, ...]) -> Home | None:
    try:
        read((module, attributes))
    except AttributeError as error:
        if error.name not in (None, *attributes):  # a lazy module's import failed on another name
            raise
        return None
    return module, attributes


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


def _is_definition(path: str, meaning: Meaning) -> bool:
    """False for an export or an alias, where whatever upstream puts at the path is right."""
    return any(path == ".".join((path_of(key), *meaning.attributes)) for key in meaning.lineage)


def _keys_to_try(meaning: Meaning, package: Package) -> Iterator[str]:
    """Likely homes first and costly searches last, so a deprecated shim is rarely imported."""
    catalogue, lineage = meaning.catalogue, meaning.lineage
    release = catalogue.releases.most_like(package.version)

    def distance(key: str) -> int:
        releases = catalogue.defined_in(key)
        return abs(closest(releases, release) - release) if releases else 0

    yield from sorted(lineage, key=distance)
    if not meaning.key.endswith(":"):
        yield from _loaded_importers(meaning)
    if not model_of(meaning.key):  # models share too many names with each other
        yield from _look_alikes(meaning, release)


def _loaded_importers(meaning: Meaning) -> Iterator[str]:
    """Loaded modules that import this object in every release, and so follow its moves."""
    catalogue = meaning.catalogue
    for name in dict.fromkeys(map(name_of, meaning.lineage)):
        for key in catalogue.keys_by_name.get(name, ()):
            if key.partition(":")[0] in sys.modules and key not in meaning.lineage:
                releases = indices(catalogue.listed_in(key))
                if all(catalogue.definition(key, at) in meaning.lineage for at in releases):
                    yield key


def _look_alikes(meaning: Meaning, release: int) -> Iterator[str]:
    """The one definition in the installed sources that has the name and resembles the object."""
    catalogue = meaning.catalogue
    read_sources = sources.modules if meaning.key.endswith(":") else sources.definitions
    for name in dict.fromkeys(map(name_of, meaning.lineage)):
        installed = read_sources(catalogue.package, name)
        keys = [key for key in meaning.lineage if name_of(key) == name]
        others = set(catalogue.namesakes(keys[0])) - set(keys)
        is_unique = len(installed) == 1 and not others
        known = [(key, catalogue.defined_in(key)) for key in keys]
        shapes = [catalogue.shape(key, closest(mask, release)) for key, mask in known if mask]
        # For an object that this release should lack, a matching name alone is not enough.
        if shapes and not any(mask >> release & 1 for _, mask in known):
            shapes = [shape for shape in shapes if shape.parts]
            is_unique = is_unique and bool(shapes)
        matches = [
            key
            for key, shape in installed.items()
            if any(is_same_object(shape, listed, name_is_unique=is_unique) for listed in shapes)
            or (is_unique and (shape == sources.UNREADABLE or not shapes))
        ]
        if len(matches) == 1 and matches[0] not in others:
            yield matches[0]


def _locate_unlisted(name: str) -> Home | None:
    """Search TE's files for a bare name that no listed release has: it is new, or a fork's."""
    bare, *attributes = name.split(".")
    if load_te().state == "absent":
        return None
    _, installed = require_package(name, TE_PACKAGE)
    defined = list(sources.definitions(TE_PACKAGE, bare))
    if not defined:
        return None
    if hasattr(sys.modules[TE_MODULE], bare):
        defined = [f"{TE_MODULE}:{bare}"]
    if len(defined) > 1:
        raise ambiguity(bare, map(path_of, defined))
    path = ".".join((path_of(defined[0]), *attributes))
    return _attempt(name, installed, path, partial(find, path))


def _attempt(name: str, installed: str, path: str, step: Callable[[], Home | None]) -> Home | None:
    try:
        return step()
    except Exception as error:
        cause = Failure.of(error).description
        raise _broken(name, f"importing {path} from {installed} fails: {cause}") from error


def _broken(name: str, cause: str) -> Broken:
    error = Broken(f"{name!r} is unavailable: {cause}", name=name)
    error.cause = cause
    return error
