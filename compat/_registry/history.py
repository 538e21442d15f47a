"""A name's homes and signatures over all releases, from the catalogue alone."""

from collections import defaultdict
from typing import NamedTuple

from compat._registry.catalogue.queries import TITLES, UNKNOWN, load
from compat._registry.catalogue.records import name_of, path_of
from compat._registry.catalogue.releases import indices, runs
from compat._registry.names import Meaning, bare_paths, is_path, meaning_of


class History(NamedTuple):
    meaning: Meaning
    kind: str
    definitions: dict[str, int]  # each path's releases
    exports: dict[str, int]
    signatures: list[tuple[tuple[str, ...], int]]  # each with one unbroken stretch of releases


def histories(name: str) -> list[History]:
    """One for each object that the name may mean."""
    bare, *attributes = name.split(".")
    starts = [bare] if is_path(name) else bare_paths(bare, map(load, TITLES))
    meanings = filter(None, (meaning_of(".".join((start, *attributes))) for start in starts))
    return [history(each) for each in meanings if each.releases or each.is_rocm_only]


def history(meaning: Meaning) -> History:
    catalogue, kind = meaning.catalogue, "name"
    definitions: dict[str, int] = defaultdict(int)
    signatures: dict[tuple[str, ...], int] = defaultdict(int)
    for release in indices(meaning.releases):
        key = str(meaning.definition(release))
        if key == UNKNOWN:  # an attribute of an object, which only the table of renames knows
            home = str(meaning._replace(attributes=()).definition(release))
            key = ".".join((home, *max(meaning.spellings, key=len)))
        definitions[path_of(key)] |= 1 << release
        kind = catalogue.kind(key, release) or kind
        if (tokens := catalogue.parameter_tokens(key, release)) is not None:
            signatures[tuple(token for token in tokens if token != "~")] |= 1 << release
    stretches = sorted((run, tokens) for tokens, held in signatures.items() for run in runs(held))
    return History(
        meaning,
        "function" if kind == "def" else kind,
        dict(definitions),
        {} if meaning.attributes else _exports(meaning),
        [(tokens, (2 << last) - (1 << first)) for (first, last), tokens in stretches],
    )


def _exports(meaning: Meaning) -> dict[str, int]:
    """Where a package or a former home imports it. Other modules import it for their own use."""
    catalogue, found = meaning.catalogue, {}
    for name in dict.fromkeys(map(name_of, meaning.lineage)):
        for key in catalogue.keys_by_name.get(name, ()):
            imported = catalogue.listed_in(key) & ~catalogue.defined_in(key)
            offered = indices(imported if key in meaning.lineage else catalogue.exported_in(key))
            held = (each for each in offered if catalogue.definition(key, each) in meaning.lineage)
            found[path_of(key)] = sum(1 << each for each in held)
    return {path: found[path] for path in sorted(found, key=len) if found[path]}
