"""`resolve`: upstream's own object wherever this release keeps it, or why it is absent."""

import sys
import threading
import warnings
from typing import Any

from compat._environment.te_install import TE_PACKAGE
from compat._registry import sources
from compat._registry.catalogue.queries import load
from compat._registry.catalogue.records import child_key, name_of, path_of
from compat._registry.locating import Absent, Broken, Home, locate, read, require_package
from compat._registry.names import TOP_LEVEL, check_name, meaning_of, path_for
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import Unavailable, did_you_mean


class _Required:
    def __repr__(self) -> str:
        return "<required>"


_REQUIRED: Any = _Required()
_homes: dict[str, Home] = {}
# For each name not found, how many modules were loaded then: a later import may bring it.
_missed_at: dict[str, int] = {}
_warned_of: set[str] = set()
# Upstream's modules have import cycles, which two threads must not enter at once.
_searching = threading.RLock()


def resolve(name: str, default: Any = _REQUIRED) -> Any:
    """Return upstream's own object for a bare name, or for a dotted path in any package.

    A name of Transformer Engine, transformers, PEFT or Megatron Core is followed if it has moved.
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


def owner_of(name: str) -> Any:
    """The module, class or object that holds a name which has just resolved."""
    module, attributes = _homes[name]
    return read((module, attributes[:-1]))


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
            raise Absent(_why_absent(name), name=name)
        else:
            _missed_at[name] = len(sys.modules)
    return home


def _why_absent(name: str) -> str:
    """The error message for a name that `locate` did not find."""
    path = path_for(name) or (name if name.partition(".")[0] in sys.modules else None)
    if path is None:
        return unknown_name(name) + _not_searched(TE_PACKAGE)
    package, installed = require_package(name, path)
    meaning = meaning_of(path, package.version)
    if meaning and meaning.is_rocm_only:
        why = " Only some builds of AMD's fork have it."
    elif meaning and (releases := meaning.releases):
        why = f" It is in {meaning.catalogue.releases.spell(releases)}. {meaning.advice}".rstrip()
        if releases >> meaning.catalogue.releases.most_like(package.version) & 1:
            why += " This build has removed it, or defines it only under some condition."
    else:
        parent, _, last = name.rpartition(".")
        why = did_you_mean(last, dir(sys.modules[parent])) if parent in sys.modules else ""
        why = why or suggestions(name)
    note = _not_searched(meaning.catalogue.package) if meaning else ""
    return f"{name!r} does not exist in {installed}.{why}".rstrip() + note


def _not_searched(package: str) -> str:
    if package not in sys.modules or sources.is_searchable(package):
        return ""
    return (
        f" The files of {package} cannot be searched, as in a frozen install, so a name that is "
        "new or has moved in this build would be missed: give its full path."
    )


def unknown_name(name: str) -> str:
    return (
        f"{name!r} is not a name that te-compat knows, nor in an installed package."
        f"{suggestions(name)} A full path works for any name in any package."
    )


def suggestions(name: str) -> str:
    """A sentence that suggests similar names, with a leading space. Empty if there are none."""
    path = path_for(name)
    if path is None:
        known = (n for c in map(load, TOP_LEVEL) for n in c.keys_by_name if c.definitions_named(n))
        return did_you_mean(name.partition(".")[0], known)
    meaning = meaning_of(path)
    if meaning is None or not meaning.attributes:
        return ""
    catalogue, missing = meaning.catalogue, meaning.attributes[0]
    namesakes = catalogue.keys_near(child_key(meaning.key, missing), name_of(name))
    if meaning.key.endswith(":") and (keys := list(filter(catalogue.defined_in, namesakes))):
        return f" Did you mean {path_of(max(keys, key=catalogue.defined_in))!r}?"
    members = (key for home in meaning.lineage for key in catalogue.members(home))
    others = (name_of(key) for key in members if key != child_key(meaning.key, missing))
    return did_you_mean(missing, others)
