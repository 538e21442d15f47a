"""Says why a name was not found, and what may have been meant."""

import sys

from compat._errors import did_you_mean
from compat._registry.catalogue.queries import TITLES, load
from compat._registry.catalogue.records import child_key, name_of, path_of
from compat._registry.locating import require_package
from compat._registry.names import PACKAGES, meaning_of, path_for


def why_absent(name: str) -> str:
    """For a name that `locate` did not find."""
    path = path_for(name)
    if path is None:
        return unknown_name(name)
    package, installed = require_package(name, path.partition(".")[0])
    meaning = meaning_of(path, package.version)
    if meaning and meaning.is_rocm_only:
        why = " Only some builds of AMD's fork have it."
    elif meaning and (releases := meaning.releases):
        why = f" It is in {meaning.catalogue.releases.spell(releases)}. {meaning.advice}"
        if releases >> meaning.catalogue.releases.most_like(package.version) & 1:
            why += "This build has removed it, or defines it only under some condition."
    else:
        parent, _, last = name.rpartition(".")
        why = did_you_mean(last, dir(sys.modules[parent])) if parent in sys.modules else ""
        why = why or suggestions(name)
    return f"{name!r} does not exist in {installed}.{why}".rstrip()


def unknown_name(name: str) -> str:
    return (
        f"{name!r} is not a name that te-compat knows.{suggestions(name)} "
        f"A full path that starts with one of {', '.join(PACKAGES)} works for any name."
    )


def suggestions(name: str) -> str:
    """A sentence that offers near names, with a space before it, or nothing."""
    path = path_for(name)
    if path is None:
        catalogues = list(map(load, TITLES))
        known = (n for each in catalogues for n in each.keys_by_name if each.definitions_named(n))
        return did_you_mean(name.partition(".")[0], known)
    meaning = meaning_of(path)
    if meaning is None or not meaning.attributes:
        return ""
    catalogue, missing = meaning.catalogue, meaning.attributes[0]
    if meaning.key.endswith(":") and (keys := catalogue.definitions_named(name_of(name))):
        return f" Did you mean {path_of(max(keys, key=catalogue.defined_in))!r}?"
    members = (key for home in meaning.lineage for key in catalogue.members(home))
    others = (name_of(key) for key in members if key != child_key(meaning.key, missing))
    return did_you_mean(missing, others)
