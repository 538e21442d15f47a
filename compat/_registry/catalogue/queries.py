"""Answers questions about one package's releases. A release is an index into `releases`."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from compat._registry.catalogue.by_hand import ADVICE, RENAMES
from compat._registry.catalogue.parameters import Parameters, Shape, shape_of
from compat._registry.catalogue.records import (
    DEFINITIONS,
    Entry,
    Fact,
    Records,
    child_key,
    indices,
    is_left_out,
    lists_member,
    model_names,
    model_of,
    name_of,
    named_after,
    parent_key,
    path_of,
    read,
)

FOLDER = Path(__file__).parent
TITLES = {
    "transformer_engine": "Transformer Engine",
    "transformers": "transformers",
    "peft": "PEFT",
    "megatron": "Megatron Core",
}
# Given in place of a key where something may exist that the catalogue does not describe.
UNKNOWN = "?"
# transformers' lazy modules answer to these with a related class, if they lack the one asked for.
_SUBSTITUTED = ("Tokenizer", "TokenizerFast", "ImageProcessorFast")


@functools.cache
def load(package: str) -> "Catalogue":
    return Catalogue(read(FOLDER, package))


@functools.cache
def names_in(package: str) -> frozenset[str]:
    """What its main part defines or re-exports, and its top modules. Far quicker than `load`."""
    text = (FOLDER / f"{package}.txt").read_text(encoding="utf-8")
    return frozenset(re.findall(r"\n(?: [cdvf] |M \.)(\w+)", text))


class Part:
    """The records of a package without its models, or of one model, with their indexes."""

    def __init__(self, records: Records) -> None:
        self.entries, self.moves = records.entries, records.moves

    def defined_in(self, key: str) -> int:
        return _defined_in(self.entries.get(key, ()))

    def definitions_named(self, name: str) -> list[str]:
        return [key for key in self.keys_by_name.get(name, ()) if self.defined_in(key)]

    @functools.cached_property
    def keys_by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for key in self.entries:
            name = key.partition(":")[2]
            if name.isidentifier():
                found[name].append(key)
        return dict(found)

    @functools.cached_property
    def children(self) -> dict[str | None, list[str]]:
        found = defaultdict(list)
        for key in self.entries:
            found[parent_key(key)].append(key)
        return found

    @functools.cached_property
    def packages(self) -> dict[str, int]:
        found: dict[str, int] = defaultdict(int)
        for module in self.children[None]:
            for entry in self.entries[module]:
                found[module.rpartition(".")[0]] |= entry.releases
        return found

    @functools.cached_property
    def lineages(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        for pair in (*(move for move in self.moves if move[0] not in ADVICE), *RENAMES):
            keys = sorted({home for key in pair for home in found.get(key, (key,))})
            joined = tuple(sorted(keys, key=self._first_release, reverse=True))
            found |= dict.fromkeys(joined, joined)
        return found

    def _first_release(self, key: str) -> int:
        return next(indices(self.defined_in(key)), 0)


class _Entries(Mapping[str, list[Entry]]):
    """Looks a key up in its own part, and iterates over the main part only."""

    def __init__(self, catalogue: "Catalogue") -> None:
        self._catalogue = catalogue

    def __getitem__(self, key: str) -> list[Entry]:
        return self._catalogue.main.entries.get(key) or self._catalogue.part(key).entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalogue.main.entries)

    def __len__(self) -> int:
        return len(self._catalogue.main.entries)


def _defined_in(entries: Iterable[Entry]) -> int:
    return sum(entry.releases for entry in entries if entry.kind in DEFINITIONS)


class Catalogue:
    """A query by key loads the model that the key is in. One by name alone sees no model."""

    def __init__(self, records: Records) -> None:
        self.package, self.releases, self.moves = records.package, records.releases, records.moves
        self.title = TITLES[self.package]
        self.root = f"{self.package}:"
        self.main = Part(records)
        self._records, self._parts = records, dict[str, Part]()
        self.entries = _Entries(self) if self.package == "transformers" else records.entries

    def describe(self, releases: int) -> str:
        """Such as "PEFT 0.17.0 to 0.18.1"."""
        return f"{self.title} {self.releases.spell(releases)}"

    def part(self, key: str) -> Part:
        """The part that holds the key, or for a module its members."""
        model = model_of(key)
        if key.startswith(self.root) and key not in self.main.entries:
            model = named_after(name_of(key), self.models)
        if model is None:
            return self.main
        if model not in self._parts:
            records = self._records.models.get(model)
            self._parts[model] = Part(records) if records else self.main
        return self._parts[model]

    @functools.cached_property
    def models(self) -> dict[str, str]:
        """The folder of each of transformers' models, by its name without underscores."""
        return model_names(self.main.children[None])

    @property
    def keys_by_name(self) -> dict[str, list[str]]:
        return self.main.keys_by_name

    def fact(self, key: str, release: int) -> Fact | None:
        for entry in self.entries.get(key, ()):
            if entry.releases >> release & 1:
                return entry.at(release)
        return None

    def kind(self, key: str, release: int) -> str | None:
        fact = self.fact(key, release)
        return fact.kind if fact else None

    def defined_in(self, key: str) -> int:
        """The releases in which the key is a definition, and not an import."""
        return _defined_in(self.entries.get(key, ()))

    def imported_in(self, key: str) -> int:
        return sum(entry.releases for entry in self.entries.get(key, ()) if entry.kind == "from")

    def listed_in(self, key: str) -> int:
        return sum(entry.releases for entry in self.entries.get(key, ()))

    def exported_in(self, key: str) -> int:
        """The releases in which the key is an import that a package's `__init__` makes."""
        module = key.partition(":")[0]
        return self.imported_in(key) & self.part(f"{module}:").packages.get(module, 0)

    def members(self, key: str) -> list[str]:
        """Keys of all that the module or class holds in any release."""
        return self.part(key).children.get(key, [])

    def follow(self, path: str, release: int) -> str | None:
        """The key of the definition that a plain import of the path gives."""
        key: str | None = self.root
        names = path.split(".")[1:]
        for at, name in enumerate(names, 1):
            if key is None or key == UNKNOWN:
                break
            module = self.submodule(key, name, release) if at < len(names) else None
            key = module or self.attribute(key, name, release)
        return key

    def submodule(self, key: str, name: str, release: int) -> str | None:
        child = f"{key[:-1]}.{name}:"
        if key == UNKNOWN or (key == "megatron:" and is_left_out(child)):  # another distribution's
            return UNKNOWN
        return self.definition(child, release) if key.endswith(":") else None

    def attributes(self, key: str | None, names: Iterable[str], release: int) -> str | None:
        for name in names:
            key = self.attribute(key, name, release) if key else None
        return key

    def attribute(self, key: str, name: str, release: int) -> str | None:
        """The key of the definition that `getattr` gives."""
        fact = self.fact(key, release)
        if fact is None or fact.kind not in ("module", "class"):
            return UNKNOWN
        if fact.kind == "module":
            member = child_key(key, name)
            if found := self.definition(member, release) or self.submodule(key, name, release):
                return found
            if self._may_substitute(key, name):
                return UNKNOWN
            if member in self.entries or f"{path_of(member)}:" in self.entries:
                return None  # other releases list it, so this one would too
            is_open = "open" in fact.tokens and key != self.root
            return UNKNOWN if is_open or name.startswith("__") else None
        ancestors = self.ancestors(key, release)
        members = (self.definition(child_key(base, name), release) for base in ancestors)
        is_unlisted = UNKNOWN in ancestors or not lists_member(self.package, name)
        return next(filter(None, members), UNKNOWN if is_unlisted else None)

    def _may_substitute(self, module: str, name: str) -> bool:
        if self.package != "transformers" or not name.endswith(_SUBSTITUTED):
            return False
        is_former_fast_module = ".image_processing_" in module and name.endswith("Fast")
        return is_former_fast_module or module[:-1] in self.part(module).packages

    def definition(self, key: str, release: int) -> str | None:
        """The key itself, or that of the definition which it imports."""
        fact = self.fact(key, release)
        if fact is None:
            return None
        if fact.kind == "from":
            namesakes = fact.tokens or self.keys_near(key, name_of(key))
            return next((to for to in namesakes if self.defined_in(to) >> release & 1), UNKNOWN)
        return UNKNOWN if fact.kind == "outside" else key

    def may_belong_to_a_model(self, name: str) -> bool:
        """Whether it starts with the name of one of transformers' models."""
        return named_after(name, self.models) is not None

    def ancestors(self, key: str, release: int) -> list[str]:
        """The class and its bases, in an order close to Python's."""
        fact = self.fact(key, release)
        bases = fact.tokens if fact and fact.kind == "class" else ()
        listed = [key, *(ancestor for base in bases for ancestor in self.ancestors(base, release))]
        return list(dict.fromkeys(reversed(listed)))[::-1]

    def parameter_tokens(self, key: str, release: int) -> tuple[str, ...] | None:
        """The parameter tokens of a function or of a class's constructor. None if unknown."""
        fact = self.fact(key, release)
        if fact and fact.tokens[:1] == ("+",):
            return self.parameter_tokens(str(parent_key(key)), release)
        if fact is None or fact.kind != "class":
            return fact.tokens if fact and fact.kind in ("def", "method") else None
        ancestors = self.ancestors(key, release)
        for constructor in ("__init__", "__new__"):
            for ancestor in ancestors:
                if found := self.fact(child_key(ancestor, constructor), release):
                    return self._with_inherited_fields(found.tokens, ancestors, release)
                if ancestor == UNKNOWN:
                    break
        return None

    def _with_inherited_fields(
        self, tokens: tuple[str, ...], ancestors: list[str], release: int
    ) -> tuple[str, ...]:
        if tokens[:1] != ("+",):
            return tokens
        fields: dict[str, str] = {}
        for ancestor in reversed(ancestors):
            found = self.fact(child_key(ancestor, "__init__"), release)
            if found and found.tokens[:1] == ("+",):
                fields |= {token.rstrip("="): token for token in found.tokens[1:]}
        # A hook can replace the constructor, as that of transformers' configs does.
        hooked = any(self.fact(child_key(base, "__init_subclass__"), release) for base in ancestors)
        return ("*args", *fields.values(), "**kwargs") if hooked else tuple(fields.values())

    def parameters(self, key: str, release: int) -> Parameters | None:
        tokens = self.parameter_tokens(key, release)
        return None if tokens is None else Parameters.read(tokens)

    def shape(self, key: str, release: int) -> Shape:
        kind = self.kind(key, release) or ""
        if kind in ("module", "class"):
            defined = (part for part in self.members(key) if self.defined_in(part) >> release & 1)
            return shape_of(kind, map(name_of, defined))
        parameters = self.parameters(key, release)
        return shape_of(kind, parameters.keywords if parameters else ())

    def lineage(self, key: str) -> tuple[str, ...]:
        """Every key at which some release defines this object, the latest home first."""
        return self.part(key).lineages.get(key, (key,))

    def definitions_named(self, name: str) -> list[str]:
        """Keys of the classes, functions and values, at a module's top level, with this name."""
        return self.main.definitions_named(name)

    def keys_near(self, key: str, name: str) -> list[str]:
        """Keys with this name at a module's top level, in the key's part and in the main one."""
        parts = dict.fromkeys((self.part(key), self.main))
        return [other for part in parts for other in part.keys_by_name.get(name, ())]

    def namesakes(self, key: str) -> list[str]:
        """All definitions, of modules if this is one, that have its name and are in its part."""
        name, part = name_of(key), self.part(key)
        if key.endswith(":"):
            return [module for module in part.children[None] if module.endswith(f".{name}:")]
        return part.definitions_named(name)
