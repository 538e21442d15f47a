"""The catalogue's text form, its records and what it leaves out. A set of releases is a bit mask.

A key is `module:name`, `module:Class.member`, or `module:` for the module itself. In the file,
indentation gives the nesting, and modules are relative to the package:

    letter name[@releases] token[@releases] ...

Releases are ranges, as in `2.1-2.8,2.10-`. An open range reaches the newest release, and where
none is given it is that of the enclosing line, so a new release changes only the lines it must.

    letter and kind   tokens
    M module          `open` if it has names that are not listed; `name?test` for a name
                      that it binds only if `test()` finds an optional package, `name?` for
                      one that it binds at run time, and `?` if any may come then
    c class           the bases' keys; `?` for a base from another package
    d def             parameters, as in `parameters.py`
    m method          the same, after `self`
    v value
    f from            the definition's key; none if it is the release's only one of that name
    o outside         none: it is imported from another package, or from a model by what is no model

Lines that start with `>` give the old and the new key of a definition that moved.

transformers' models are in a file of their own, in which a line `= folder` starts each one's part.
A part also holds the top-level exports that are named after its model.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

_FORMAT = "te-compat catalogue 1"
DEFINITIONS = ("module", "class", "def", "method", "value")
_KINDS = dict(zip("Mcdmvfo", (*DEFINITIONS, "from", "outside"), strict=True))
_LETTERS = {kind: letter for letter, kind in _KINDS.items()}
_LEFT_OUT = re.compile(
    r"transformers\.(models\.[\w.]+\.(modular|convert)_|utils\.dummy_)"
    r"|transformer_engine\.jax\b|megatron\.(?!core\b)"
)
_MODEL = re.compile(r"transformers\.models\.(?!auto\b)(\w+)")
# The one package whose imports from outside are exports: kernels of TE's compiled extension.
OFFERS_COMPILED = "transformer_engine.pytorch.optimizers"
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d")


class Releases:
    """A package's versions, oldest first. Bit `i` of a mask stands for `versions[i]`."""

    def __init__(self, versions: Iterable[str]) -> None:
        self.versions = tuple(map(Version, versions))
        self.newest = len(self.versions) - 1
        self.all = (1 << len(self.versions)) - 1

    def matching(self, wanted: SpecifierSet) -> int:
        return sum(1 << at for at, version in enumerate(self.versions) if version in wanted)

    def most_like(self, version: Version | None) -> int:
        """The release that an install most likely resembles. A dev build counts as its release."""
        if version is None:
            return self.newest
        base = Version(version.base_version)
        not_later = sum(Version(listed.base_version) <= base for listed in self.versions)
        return max(not_later - 1, 0)

    def spell(self, releases: int) -> str:
        """Such as "2.1.0 to 2.8.0, 2.10.0"."""
        return ", ".join(
            " to ".join(str(self.versions[index]) for index in dict.fromkeys(run))
            for run in runs(releases)
        )


class Fact(NamedTuple):
    """What a key is in one release."""

    kind: str
    tokens: tuple[str, ...] = ()


class Entry(NamedTuple):
    """What a key is in some releases. Each token has its own releases, or None for all of these."""

    kind: str
    releases: int
    tokens: tuple[tuple[str, int | None], ...]

    def at(self, release: int) -> Fact:
        present = (text for text, only in self.tokens if only is None or only >> release & 1)
        return Fact(self.kind, tuple(present))


class Records(NamedTuple):
    package: str
    releases: Releases
    entries: dict[str, list[Entry]]
    moves: list[tuple[str, str]]  # the old key and the new key of one object
    models: Mapping[str, "Records"] = {}  # by folder


def indices(releases: int) -> Iterator[int]:
    return (index for index in range(releases.bit_length()) if releases >> index & 1)


def runs(releases: int) -> Iterator[tuple[int, int]]:
    """The first and last index of each unbroken stretch."""
    for _, stretch in groupby(enumerate(indices(releases)), lambda pair: pair[1] - pair[0]):
        members = [index for _, index in stretch]
        yield members[0], members[-1]


def closest(releases: int, index: int) -> int:
    """The member nearest to the index; of two, the later."""
    return min(indices(releases), key=lambda member: (abs(member - index), -member))


def parent_key(key: str) -> str | None:
    module, _, name = key.partition(":")
    return f"{module}:{name.rpartition('.')[0]}" if name else None


def child_key(key: str, name: str) -> str:
    return f"{key}{name}" if key.endswith(":") else f"{key}.{name}"


def path_of(key: str) -> str:
    return key.replace(":", ".").rstrip(".")


def name_of(key: str) -> str:
    return path_of(key).rpartition(".")[2]


def read(folder: Path, package: str) -> Records:
    """A package's records. Those of a model are read when they are asked for."""
    records = parse((folder / f"{package}.txt").read_text(encoding="utf-8"))
    models = folder / f"{package}.models.txt"
    return records._replace(models=_Models(models, records)) if models.exists() else records


def write(folder: Path, records: Records) -> None:
    (folder / f"{records.package}.txt").write_text(render(records), "utf-8")
    if records.models:
        parts = ((f"= {name}", *_lines(records.models[name])) for name in sorted(records.models))
        text = "".join(f"{line}\n" for part in ([_FORMAT], *parts) for line in part)
        (folder / f"{records.package}.models.txt").write_text(text, "utf-8")


class _Models(Mapping[str, Records]):
    def __init__(self, file: Path, main: Records) -> None:
        self._file, self._main = file, main

    def __getitem__(self, name: str) -> Records:
        with self._file.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as text:
            if (start := text.find(f"\n= {name}\n".encode())) < 0:
                raise KeyError(name)
            part = text[start + 1 : text.find(b"\n= ", start + 1)]
        return _parse_lines(self._main.package, self._main.releases, part.decode().splitlines()[1:])

    def __iter__(self) -> Iterator[str]:
        return iter(re.findall(r"\n= (\w+)", self._file.read_text(encoding="utf-8")))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def parse(text: str) -> Records:
    form, package, listing, *lines = text.splitlines()
    if form != _FORMAT:
        raise ValueError(f"The catalogue starts with {form!r}, not {_FORMAT!r}.")
    return _parse_lines(package, Releases(listing.split()), lines)


def _parse_lines(package: str, releases: Releases, lines: list[str]) -> Records:
    index = {_brief(version): at for at, version in enumerate(releases.versions)}

    @functools.cache
    def read_ranges(ranges: str) -> int:
        found = 0
        for span in ranges.split(","):
            first, dash, last = span.partition("-")
            end = index[last] if last else releases.newest if dash else index[first]
            found |= (2 << end) - (1 << index[first])
        return found

    @functools.cache
    def read_word(word: str) -> tuple[str, int | None]:
        text, _, ranges = word.partition("@")
        only = read_ranges(ranges) if ranges else None
        return package + text if ":" in text else text, only

    records = Records(package, releases, {}, [])
    enclosing = [("", releases.all)]
    for line in lines:
        letter, *words = line.split()
        (name, only), *tokens = map(read_word, words)
        if letter == ">":
            records.moves.append((name, tokens[0][0]))
            continue
        depth = line.index(letter)
        outer_key, outer_releases = enclosing[depth]
        key = child_key(outer_key, name) if depth else name
        present = outer_releases if only is None else only
        records.entries.setdefault(key, []).append(Entry(_KINDS[letter], present, tuple(tokens)))
        enclosing[depth + 1 :] = [(key, present)]
    return records


def render(records: Records) -> str:
    head = (_FORMAT, records.package, " ".join(map(str, records.releases.versions)))
    return "".join(f"{line}\n" for line in (*head, *_lines(records)))


def _lines(records: Records) -> Iterator[str]:
    package, releases = records.package, records.releases

    def word(text: str, only: int | None) -> str:
        text = text.removeprefix(package) if ":" in text else text
        return text if only is None else f"{text}@{_ranges(only, releases)}"

    def order(key: str) -> list[str]:
        module, _, name = key.partition(":")
        return [module, *name.split(".")]

    for key in sorted(records.entries, key=order):
        outer = parent_key(key)
        outer_releases = records.entries[outer][-1].releases if outer else releases.all
        indent, name = (" " * (len(order(key)) - 1), name_of(key)) if outer else ("", key)
        for kind, present, tokens in records.entries[key]:
            words = ((name, None if present == outer_releases else present), *tokens)
            yield " ".join((indent + _LETTERS[kind], *(word(text, only) for text, only in words)))
    for old, new in sorted(records.moves):
        yield f"> {word(old, None)} {word(new, None)}"


def _ranges(present: int, releases: Releases) -> str:
    def spell(first: int, last: int) -> str:
        start, end = _brief(releases.versions[first]), _brief(releases.versions[last])
        if last == releases.newest:
            return f"{start}-"
        return start if first == last else f"{start}-{end}"

    return ",".join(spell(*run) for run in runs(present))


def _brief(version: Version) -> str:
    return str(version).removesuffix(".0")


def root_module(package: str) -> str:
    """The module that a package's catalog is about. Other distributions share `megatron`."""
    return "megatron.core" if package == "megatron" else package


def is_left_out(module: str) -> bool:
    """True of transformers' scripts and placeholders, TE's JAX side, and Megatron beyond Core."""
    return _LEFT_OUT.match(module) is not None


def lists_member(package: str, name: str) -> bool:
    """Whether a class's attribute of this name is listed."""
    return not name.startswith("_" if package in ("transformers", "peft") else "__")


def model_of(path: str) -> str | None:
    """The folder of the model that a module, path or key is in. The Auto classes are no model."""
    match = _MODEL.match(path)
    return match[1] if match else None


def model_names(modules: Iterable[str]) -> dict[str, str]:
    """Each model's folder, by its name without underscores."""
    return {name.replace("_", ""): name for name in sorted(filter(None, map(model_of, modules)))}


def named_after(name: str, models: Mapping[str, str]) -> str | None:
    """The folder of the longest model name that it starts with, as `Qwen3MoeConfig` does."""
    syllables = _SYLLABLE.findall(re.sub("^(TF|Flax)", "", name)) if name[:1].isupper() else ()
    starts = [start.lower() for start in accumulate(syllables)]
    return next((models[start] for start in reversed(starts) if start in models), None)
