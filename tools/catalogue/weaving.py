"""Joins the snapshots of all releases into the catalogue's entries, and takes them apart again."""

from collections import defaultdict
from difflib import SequenceMatcher

from compat._registry.catalogue.queries import Catalogue
from compat._registry.catalogue.records import Entry, Records, Releases
from tools.catalogue.moves import find_moves


def assemble(package: str, snapshots) -> Records:
    """A package's records, from a snapshot for each version."""
    versions = sorted(snapshots)
    ordered = [snapshots[version] for version in versions]
    records = Records(package, Releases(map(str, versions)), _weave(ordered), [])
    return records._replace(moves=find_moves(Catalogue(records), ordered))


def unweave(records: Records):
    """A snapshot for each version."""
    return {
        version: {
            key: entry.at(release)
            for key, entries in records.entries.items()
            for entry in entries
            if entry.releases >> release & 1
        }
        for release, version in enumerate(records.releases.versions)
    }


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
