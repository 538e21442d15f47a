"""What a name means by the catalogue alone: the object, and its paths in each release."""

import difflib
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from packaging.version import Version

from compat._environment.te_install import TE_MODULE, TE_PACKAGE
from compat._registry.catalogue import by_hand
from compat._registry.catalogue.parameters import Parameters
from compat._registry.catalogue.queries import FOLDER, TITLES, UNKNOWN, Catalogue, load, names_in
from compat._registry.catalogue.records import (
    OFFERS_COMPILED,
    closest,
    indices,
    is_left_out,
    model_of,
    name_of,
    path_of,
    runs,
)
from compat._registry.catalogue.successors import advice_for
from compat._utils.errors import InvalidType, InvalidValue

TE_PACKAGES = (TE_PACKAGE, "transformer_engine_torch")
PACKAGES = (*TE_PACKAGES, "transformers", "peft", "megatron")
# The packages that have bare names, in the order in which they get one that they share, and where
# their top-level exports are.
TOP_LEVEL = {TE_PACKAGE: TE_MODULE, "transformers": "transformers", "peft": "peft"}
PINNED = FOLDER / "pinned.txt"
# Bare names that are also other packages. A path from one means the package, unless it is listed.
ALSO_PACKAGES = ("kernels", "logging", "onnx", "tqdm", "triton")
# What `import ... as` usually binds. Taken for a package, each would be absent in silence.
_ALIASES = {
    "te": TE_MODULE,
    "tex": "transformer_engine_torch",
    "mcore": "megatron.core",
    "nn": "torch.nn",
    "dist": "torch.distributed",
    "tl": "triton.language",
    "np": "numpy",
}


class Meaning(NamedTuple):
    """A module or one of its definitions, and the attributes to read from that."""

    catalogue: Catalogue
    key: str
    attributes: tuple[str, ...] = ()

    @property
    def lineage(self) -> tuple[str, ...]:
        return self.catalogue.lineage(self.key)

    @property
    def spellings(self) -> list[tuple[str, ...]]:
        """The attributes as written, and under every name that they have had."""
        if not self.attributes:
            return [()]
        renames = [
            [tuple(key.partition(":")[2].split(".")[1:]) for key in keys]
            for keys in by_hand.RENAMES
            if "." in keys[0].partition(":")[2] and _outermost(keys[0]) in self.lineage
        ]
        found = [self.attributes]
        for spelling in found:  # grows, since a name can be renamed twice
            for names in renames:
                rests = (spelling[len(name) :] for name in names if spelling[: len(name)] == name)
                others = [name + rest for rest in rests for name in names]
                found += [other for other in others if other not in found]
        return found

    def definition(self, release: int) -> str | None:
        """Its key in that release, or UNKNOWN."""
        homes = (key for key in self.lineage if self.catalogue.defined_in(key) >> release & 1)
        # A former home may live on as an import of its replacement.
        replacements = (self.catalogue.definition(key, release) for key in self.lineage)
        home = next(homes, None) or next(filter(None, replacements), None)
        found = [self.catalogue.attributes(home, names, release) for names in self.spellings]
        described = (key for key in found if key not in (None, UNKNOWN))
        return next(described, UNKNOWN if UNKNOWN in found else None)

    @property
    def releases(self) -> int:
        """The mask of the releases that have it; 0 if the catalogue does not list it."""
        # A renamed attribute may lead into an object, of which the catalogue knows nothing.
        absent = (None, UNKNOWN) if len(self.spellings) == 1 else (None,)
        every = indices(self.catalogue.releases.all)
        return sum(1 << release for release in every if self.definition(release) not in absent)

    @property
    def is_rocm_only(self) -> bool:
        keys = (".".join((key, *self.attributes)).replace(":.", ":") for key in self.lineage)
        return any(key in by_hand.ROCM_ONLY for key in (*self.lineage, *keys))

    @property
    def is_unheard_of(self) -> bool:
        """No release has it, not even in a part that the catalogue leaves out."""
        every = indices(self.catalogue.releases.all)
        return not (self.is_rocm_only or any(map(self.definition, every)))

    @property
    def parameters(self) -> dict[int, Parameters]:
        """Its parameters in each release where they are known."""
        keys = {release: str(self.definition(release)) for release in indices(self.releases)}
        found = {release: self.catalogue.parameters(key, release) for release, key in keys.items()}
        return {release: parameters for release, parameters in found.items() if parameters}

    @property
    def advice(self) -> str:
        """What to use where it is absent. Empty if nothing is known."""
        if by_row := [by_hand.ADVICE[key] for key in self.lineage if key in by_hand.ADVICE]:
            return by_row[0]
        keys = dict.fromkeys(str(self.definition(release)) for release in indices(self.releases))
        return next(filter(None, (advice_for(self.catalogue, key) for key in keys)), "")


class History(NamedTuple):
    """An object across releases, for `compat where`. Each int is a mask of releases."""

    meaning: Meaning
    kind: str
    definitions: dict[str, int]  # each path's releases
    exports: dict[str, int]
    signatures: list[tuple[tuple[str, ...], int]]  # each with one unbroken stretch of releases


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidType(f"A name must be a string, such as 'Linear'; got {name!r}.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise InvalidValue(f"{name!r} is neither a name nor a dotted path, such as 'Linear'.")


def is_path(name: str) -> bool:
    return name.partition(".")[0] in PACKAGES


def path_for(name: str) -> str | None:
    """The name as a full path. None for a bare name that our data lacks."""
    if is_path(name):
        return name
    first, dot, rest = name.partition(".")
    path = path_from_bare(name)
    if not dot or not first.islower():
        return path
    if path is None and first in _ALIASES:
        raise InvalidValue(
            f"{name!r} starts with {first!r}, which is an alias and no package. Give a bare name, "
            f"such as 'Linear', or a full path, such as '{_ALIASES[first]}.{rest}'."
        )
    if path and first in ALSO_PACKAGES:
        meaning = meaning_of(path)
        return path if meaning and meaning.releases else name
    return path or name


def path_from_bare(name: str) -> str | None:
    """The full path, if the name starts with a bare name that our data has."""
    bare, *attributes = name.split(".")
    # TE has names by hand, and a model's are in no list. Other names spare us a catalog or two.
    asked = (p for p in TOP_LEVEL if p == TE_PACKAGE or bare[0].isupper() or bare in names_in(p))
    paths = [_pinned()[bare]] if bare in _pinned() else bare_paths(bare, map(load, asked))
    if len(paths) > 1:
        raise ambiguity(bare, paths)
    return ".".join((paths[0], *attributes)) if paths else None


def may_be_a_package(name: str) -> bool:
    """Whether a name that our data lacks looks like a package's, and not like a typo."""
    known = (other for package in TOP_LEVEL for other in names_in(package) if other != name)
    return name.islower() and not difflib.get_close_matches(name, known, n=1, cutoff=0.9)


def bare_paths(name: str, catalogues: Iterable[Catalogue]) -> list[str]:
    """A path for each object that has the name, in the first package that has any."""
    for catalogue in catalogues:
        top, keys = TOP_LEVEL[catalogue.package], catalogue.definitions_named(name)
        imports = list(filter(catalogue.imported_in, catalogue.keys_by_name.get(name, ())))
        is_submodule = not keys and f"{top}.{name}:" in catalogue.entries
        if is_submodule or f"{top}:{name}" in (*imports, *keys):
            return [f"{top}.{name}"]
        if not (keys or imports):
            if catalogue.package == "transformers" and _belongs_to_a_model(catalogue, name):
                return [f"{top}.{name}"]
            if f"{OFFERS_COMPILED}:{name}" in catalogue.entries:
                return [f"{OFFERS_COMPILED}.{name}"]
        # An alias for a module, as in `import ... as te`, does not count.
        keys = keys or [
            key for key in imports if not _meaning_of_key(catalogue, key).key.endswith(":")
        ]
        if not keys and catalogue.package == by_hand.PACKAGE:
            keys = [key for key in by_hand.ROCM_ONLY if key.endswith(f":{name}")][:1]
        # Of an object's keys, the one that lasts longest.
        keys = sorted(keys, key=catalogue.listed_in)
        by_object = {_meaning_of_key(catalogue, key).lineage: key for key in keys}
        if by_object:
            return sorted(map(path_of, by_object.values()))
    return []


def _belongs_to_a_model(catalogue: Catalogue, name: str) -> bool:
    if f"{catalogue.root}{name}" in catalogue.main.entries:
        return True
    return catalogue.may_belong_to_a_model(name) and name not in load("peft").keys_by_name


def _meaning_of_key(catalogue: Catalogue, key: str) -> Meaning:
    last = catalogue.listed_in(key).bit_length() - 1
    return Meaning(catalogue, catalogue.definition(key, max(last, 0)) or key)


def meaning_of(path: str, version: Version | None = None) -> Meaning | None:
    """The object at this path in the latest release up to `version`, or else the earliest.

    None if no release has the path.
    """
    parts = path.split(".")
    if parts[0] not in TITLES or (parts[0] == "megatron" and is_left_out(path)):
        return None
    catalogue = load(parts[0])
    near = catalogue.releases.most_like(version)
    # The longest known prefix decides, so that an attribute of a moved class moves with it.
    for length in range(len(parts), 0, -1):
        start, attributes = ".".join(parts[:length]), tuple(parts[length:])
        keys = {at: catalogue.follow(start, at) for at in indices(catalogue.releases.all)}
        known = sum(1 << at for at, key in keys.items() if _is_outermost(key))
        if known:
            release = closest(known & ((2 << near) - 1) or known, near)
            return Meaning(catalogue, str(keys[release]), attributes)
        for key in (*by_hand.ROCM_ONLY, *(key for keys in by_hand.RENAMES for key in keys)):
            if path_of(key) == start and _is_outermost(key):
                return Meaning(catalogue, key, attributes)
    return None


def is_known(name: str) -> bool:
    """Whether some release has the name, or may have it."""
    path = path_for(name)
    meaning = meaning_of(path) if path else None
    if meaning is None:
        return path is not None
    catalogue = meaning.catalogue
    is_unlisted = meaning.key.endswith(":") and meaning.definition(catalogue.releases.newest)
    # Each release of transformers brings new models, and new classes for old ones.
    is_exported = meaning.key == catalogue.root and meaning.attributes
    is_models = model_of(str(path)) or (
        is_exported and catalogue.may_belong_to_a_model(meaning.attributes[0])
    )
    return bool(meaning.is_rocm_only or meaning.releases or is_unlisted or is_models)


def ambiguity(name: str, paths: Iterable[str]) -> InvalidValue:
    listing = "".join(f"\n  {path}" for path in sorted(paths))
    return InvalidValue(f"{name!r} names several objects. Give one's full path:{listing}")


def _is_outermost(key: str | None) -> bool:
    return key is not None and key != UNKNOWN and key == _outermost(key)


def _outermost(key: str) -> str:
    module, _, name = key.partition(":")
    return f"{module}:{name.partition('.')[0]}"


@functools.cache
def _pinned() -> dict[str, str]:
    return read_pins(PINNED.read_text(encoding="utf-8"))


def read_pins(text: str) -> dict[str, str]:
    return dict(line.split() for line in text.splitlines() if not line.startswith("#"))


def histories(name: str) -> list[History]:
    """A history for each object that the name may mean."""
    bare, *attributes = name.split(".")
    starts = [bare] if is_path(name) else bare_paths(bare, map(load, TOP_LEVEL))
    meanings = filter(None, (meaning_of(".".join((start, *attributes))) for start in starts))
    return [history(meaning) for meaning in meanings if meaning.releases or meaning.is_rocm_only]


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
    stretches = sorted((run, tokens) for tokens, mask in signatures.items() for run in runs(mask))
    return History(
        meaning,
        "function" if kind == "def" else kind,
        dict(definitions),
        {} if meaning.attributes else _exports(meaning),
        [(tokens, (2 << last) - (1 << first)) for (first, last), tokens in stretches],
    )


def _exports(meaning: Meaning) -> dict[str, int]:
    """The packages and former homes that import it. Other modules' imports are no exports."""
    catalogue, found = meaning.catalogue, {}
    for name in dict.fromkeys(map(name_of, meaning.lineage)):
        for key in catalogue.keys_near(meaning.key, name):
            imported = catalogue.listed_in(key) & ~catalogue.defined_in(key)
            offered = indices(imported if key in meaning.lineage else catalogue.exported_in(key))
            same = (at for at in offered if catalogue.definition(key, at) in meaning.lineage)
            found[path_of(key)] = sum(1 << at for at in same)
    return {path: found[path] for path in sorted(found, key=len) if found[path]}
