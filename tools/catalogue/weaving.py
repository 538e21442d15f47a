"""Joins the snapshots of all releases into the catalogue's entries, and takes them apart again."""

from collections import defaultdict
from difflib import SequenceMatcher

from compat._registry.catalogue.queries import Catalogue
from compat._registry.catalogue.records import (
    Entry,
    Records,
    Releases,
    indices,
    model_names,
    model_of,
    name_of,
    named_after,
)
from tools.catalogue.moves import find_moves


def assemble(package: str, snapshots) -> Records:
    """A package's records, from a snapshot for each version."""
    versions = sorted(snapshots)
    releases = Releases(map(str, versions))
    by_model = _split(package, [snapshots[version] for version in versions])
    woven = {model: Records(package, releases, _weave(own), []) for model, own in by_model.items()}
    main = woven.pop(None)
    catalogue = Catalogue(main._replace(models=woven))
    moves = {model: find_moves(catalogue, own) for model, own in by_model.items()}
    models = {model: records._replace(moves=moves[model]) for model, records in woven.items()}
    return main._replace(moves=moves[None], models=models)


def unweave(records: Records):
    """A snapshot for each version."""
    versions = records.releases.versions
    snapshots, shared = {version: {} for version in versions}, {}
    for part in (*records.models.values(), records):
        for key, entries in part.entries.items():
            for entry in entries:
                for release in indices(entry.releases):
                    fact = entry.at(release)
                    snapshots[versions[release]][key] = shared.setdefault(fact, fact)
    return snapshots


def _split(package, snapshots):
    """The snapshots of each model, and under None those of the rest."""
    root = f"{package}:"
    keys = set().union(*snapshots)
    models = model_names(keys)

    def parts_with(key):
        if key == root:  # each part has top-level exports
            return (None, *models.values())
        if not key.startswith(root):
            model = model_of(key)
            return (model, None) if key == f"{package}.models.{model}:" else (model,)
        facts = {snapshot[key] for snapshot in snapshots if key in snapshot}
        is_models = all(f.kind == "from" and f.tokens and model_of(f.tokens[0]) for f in facts)
        return (named_after(name_of(key), models) if is_models else None,)

    parts = {key: parts_with(key) for key in keys}
    by_model = {model: [{} for _ in snapshots] for model in (None, *models.values())}
    for release, snapshot in enumerate(snapshots):
        for key, fact in snapshot.items():
            for model in parts[key]:
                by_model[model][release][key] = fact
    return by_model


def _weave(snapshots):
    facts = defaultdict(lambda: defaultdict(dict))
    for release, snapshot in enumerate(snapshots):
        for key, fact in snapshot.items():
            facts[key][fact.kind][release] = fact.tokens
    # A class comes last of a key's entries, so that its members' lines follow it.
    return {
        key: [_entry(kind, kinds[kind]) for kind in sorted(kinds, key="class".__eq__)]
        for key, kinds in facts.items()
    }


def _entry(kind, tokens_by_release):
    releases_by_tokens = defaultdict(int)
    for release, tokens in tokens_by_release.items():
        releases_by_tokens[tokens] |= 1 << release
    woven = []
    for tokens, releases in releases_by_tokens.items():
        matcher = SequenceMatcher(None, [text for text, _ in woven], tokens, autojunk=False)
        merged = []
        for tag, start, end, new_start, new_end in matcher.get_opcodes():
            if tag == "equal":
                merged += [(text, earlier | releases) for text, earlier in woven[start:end]]
            else:
                merged += woven[start:end] + [(t, releases) for t in tokens[new_start:new_end]]
        woven = merged
    present = sum(releases_by_tokens.values())
    return Entry(kind, present, tuple((t, None if only == present else only) for t, only in woven))
