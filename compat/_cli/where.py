"""Show a name's homes and signatures by release. Needs nothing installed."""

import argparse
import json
import sys
from collections.abc import Iterator

from compat._registry.catalogue.records import indices, name_of, path_of
from compat._registry.names import History, check_name, histories, is_known
from compat._registry.signatures import adapted_form
from compat._registry.symbols import suggestions

_JSON_VERSION = 1
_LEFT_OUT = " It may be in what is left out: compiled code, a newer model or another package."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a bare name, or any path that it has had")


def run(options: argparse.Namespace) -> int:
    check_name(options.name)
    found = histories(options.name)
    if not found:  # before any JSON, since this raises for a name that cannot be one
        hint = suggestions(options.name) or (_LEFT_OUT if is_known(options.name) else "")
        print(f"The catalogue has no {options.name!r}.{hint}", file=sys.stderr)
    if options.json:
        objects = [_as_json(history) for history in found]
        print(json.dumps({"format_version": _JSON_VERSION, "objects": objects}, indent=2))
    elif found:
        print("\n\n".join("\n".join(_lines(history)) for history in found))
    return 0 if found else 1


def _path(history: History) -> str:
    """The path of its latest definition."""
    fallback = ".".join((path_of(history.meaning.key), *history.meaning.attributes))
    return max(history.definitions, key=history.definitions.__getitem__, default=fallback)


def _as_json(history: History) -> dict[str, object]:
    meaning = history.meaning

    def versions(releases: int) -> list[str]:
        return [str(meaning.catalogue.releases.versions[at]) for at in indices(releases)]

    return {
        "path": _path(history),
        "package": meaning.catalogue.package,
        "kind": history.kind,
        "rocm_only": meaning.is_rocm_only,
        "releases": versions(meaning.releases),
        "definitions": {path: versions(releases) for path, releases in history.definitions.items()},
        "exports": {path: versions(releases) for path, releases in history.exports.items()},
        "signatures": [
            {"parameters": tokens, "releases": versions(releases)}
            for tokens, releases in history.signatures
        ],
        "advice": _advice(history),
    }


def _lines(history: History) -> Iterator[str]:
    meaning = history.meaning
    name = ".".join((name_of(meaning.key), *meaning.attributes))
    spell = meaning.catalogue.releases.spell
    if not meaning.releases:
        yield f"{_path(history)}: only in some builds of AMD's fork"
        return
    yield f"{name}: {history.kind} in {meaning.catalogue.describe(meaning.releases)}"
    earlier = [None, *(tokens for tokens, _ in history.signatures)]
    steps = zip(earlier, history.signatures, strict=False)
    sections = {
        "Defined at": list(history.definitions.items()),
        "Exported as": list(history.exports.items()),
        "Parameters": [(_change(old, new), releases) for old, (new, releases) in steps],
    }
    width = max(len(spell(releases)) for rows in sections.values() for _, releases in rows)
    for title, rows in sections.items():
        if rows:
            yield title
            yield from (f"  {spell(releases):{width}}  {text}" for text, releases in rows)
    if advice := _advice(history):
        yield advice


def _change(before: tuple[str, ...] | None, after: tuple[str, ...]) -> str:
    if before is not None:
        gone = [f"-{token}" for token in before if token not in after]
        new = [f"+{token}" for token in after if token not in before]
        is_reordered = [t for t in before if t in after] != [t for t in after if t in before]
        if (gone or new) and not is_reordered:
            return " ".join(gone + new)
    return f"({', '.join(after)})"


def _advice(history: History) -> str:
    name = adapted_form(_path(history))
    adapted = f"compat.adapt({name!r}) has one signature." if name else ""
    return history.meaning.advice or adapted
