"""Every name that any release defines, on the installed release, judged by plain imports.

`nox` names the package in UPSTREAM, and in UPSTREAM_WHEELS a folder of its releases' wheels.
"""

import contextlib
import functools
import importlib
import inspect
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
from packaging.version import Version

import compat
from compat._registry import names, symbols
from compat._registry.catalogue import by_hand, queries
from compat._registry.catalogue.parameters import of_signature
from compat._registry.catalogue.records import Records, name_of
from tests.registry.history import History

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif("UPSTREAM" not in os.environ, reason="run by nox, on each install"),
    pytest.mark.filterwarnings("ignore"),
]
PACKAGE = os.environ.get("UPSTREAM")
ABSENT, BROKEN, AMBIGUOUS = "absent", "broken", "ambiguous"
# transformers exports these only while an optional package is absent.
ACCIDENTS = ("requires_backends", "DummyObject")
TOP = {"transformer_engine": "transformer_engine.pytorch"}.get(PACKAGE, PACKAGE)


@pytest.fixture(scope="module")
def history():
    folder = Path(os.environ["UPSTREAM_WHEELS"])
    kept = folder / f"{PACKAGE}-{len(list(folder.glob(f'{PACKAGE}-*.whl')))}.pickle"
    if not kept.exists():
        kept.write_bytes(pickle.dumps(History(folder, PACKAGE)))
    return pickle.loads(kept.read_bytes())


@pytest.fixture(scope="module")
def release():
    return Version(os.environ["UPSTREAM_RELEASE"])


_modules = {}


def plain(module, name):
    """What `from module import name` gives."""
    # A module can outlive the failed import of its package, and then imports the second time.
    if module not in _modules or (_modules[module] is BROKEN and module in sys.modules):
        try:
            _modules[module] = importlib.import_module(module)
        except ModuleNotFoundError as error:
            _modules[module] = ABSENT if f"{module}.".startswith(f"{error.name}.") else BROKEN
        except Exception:
            _modules[module] = BROKEN
    if isinstance(_modules[module], str):
        return _modules[module]
    try:
        found = getattr(sys.modules[module], name)  # transformers replaces its own module
    except AttributeError:
        return ABSENT
    except Exception:
        return BROKEN
    return found


def resolved(name):
    try:
        return compat.resolve(name)
    except compat.Unavailable as error:
        return BROKEN if "fails:" in str(error) else ABSENT
    except ValueError:
        return AMBIGUOUS


def is_verdict(value, *verdicts):
    return isinstance(value, str) and value in verdicts


def assert_none(faults):
    lines = [f"{subject}: {fault}" for subject, fault in faults.items() if fault]
    assert not lines, "\n".join(sorted(lines))


def other_names(name):
    """From the table of renames, which `test_resolve_releases.py` checks row by row."""
    return {name_of(key) for row in by_hand.RENAMES if name in map(name_of, row) for key in row}


def load_homes(history, name):
    """So that no verdict depends on which import came first."""
    for module in sorted(history.homes[name]):
        plain(module, name)


def fault_of_path(history, release, module, name):
    load_homes(history, name)
    got, direct = resolved(f"{module}.{name}"), plain(module, name)
    if not is_verdict(direct, ABSENT):
        return None if got is direct or got == direct else f"gives {got!r}, not {direct!r}"
    here = history.releases[release]
    # A row by hand may say that what looks like a move is none.
    is_severed = any(":".join(home) in by_hand.ADVICE for home in history.same((module, name)))
    for home in () if is_severed else filter(here.__contains__, history.same((module, name))):
        return None if got is plain(*home) else f"gives {got!r}, not the object at {home[0]}"
    if is_verdict(got, ABSENT):
        return None
    # It was followed where the wheels' text leaves doubt. It must at least be no stranger.
    homes = [(other, name) for other in history.homes[name] if (other, name) in here]
    found = [home for home in homes if plain(*home) is got]
    if found and all(history.are_unrelated((module, name), home) for home in found):
        return f"gives the unrelated {found[0]}"
    return None if is_rightly_named(history, got, name) else f"gives {got!r}, of another name"


def is_rightly_named(history, found, name):
    own = getattr(found, "__name__", name)
    return own in (name, *other_names(name)) or history.are_spelled_with_each_other(name, own)


def test_every_path(history, release):
    paths = [(module, name) for name, modules in history.homes.items() for module in modules]
    faults = {path: fault_of_path(history, release, *path) for path in sorted(paths)}
    assert len(paths) > 1000
    assert_none(faults)


def fault_of_bare_name(history, release, name):
    load_homes(history, name)
    got, exported = resolved(name), plain(TOP, name)
    homes = {(module, name) for module in history.homes[name]}
    here = [home for home in homes if home in history.releases[release]]
    if got is exported and not is_verdict(got, ABSENT):
        return None
    if here and not is_verdict(exported, ABSENT) and not isinstance(exported, ModuleType):
        return f"gives {got!r}, not the top-level export"
    is_importable = here and not is_verdict(plain(*here[0]), BROKEN)
    if is_importable and homes <= history.same(here[0]) and not has_unseen_namesake(name):
        return None if got is plain(*here[0]) else f"gives {got!r}, not the only {name}"
    if is_verdict(got, ABSENT, AMBIGUOUS, BROKEN):
        return None
    chosen = [home for home in here if plain(*home) is got]
    rivals = [home for home in here if home not in chosen]
    if chosen and any(history.are_unrelated(chosen[0], home) for home in rivals):
        return f"gives {chosen[0]}, although {rivals} have the name too"
    return None if chosen or is_rightly_named(history, got, name) else f"gives {got!r}"


def has_unseen_namesake(name):
    """One that `History` misses: under an `if`, or in a release that it was not given."""
    catalogue = queries.load(PACKAGE)
    return len({catalogue.lineage(key) for key in catalogue.definitions_named(name)}) > 1


def test_every_bare_name(history, release):
    packages = list(names.TOP_LEVEL)
    earlier = [queries.load(package) for package in packages[: packages.index(PACKAGE)]]
    own = [name for name in history.homes if not names.bare_paths(name, earlier)]
    assert_none({name: fault_of_bare_name(history, release, name) for name in own})


def test_the_catalogue_agrees_with_plain_imports(history, release):
    """`compat check` relies on it alone."""
    catalogue = queries.load(PACKAGE)
    here = history.releases[release]
    index, faults = catalogue.releases.versions.index(release), {}
    for key in catalogue.entries:
        module, _, name = key.partition(":")
        if not name.isidentifier() or (module == TOP and name in ACCIDENTS):
            continue
        listed, direct = catalogue.follow(f"{module}.{name}", index), plain(module, name)
        if listed is None and not is_verdict(direct, ABSENT, BROKEN):
            faults[key] = "it imports, and is not listed"
        elif listed == key and (module, name) in here and is_verdict(direct, ABSENT):
            faults[key] = None if name.startswith("_") else "it is listed, and does not import"
    faults |= {
        definition: "it is defined, and is not listed"
        for definition in here
        if not is_verdict(plain(*definition), ABSENT, BROKEN)
        and not catalogue.follow(".".join(definition), index)
    }
    exports = filter(str.isidentifier, getattr(importlib.import_module(TOP), "__all__", ()))
    unlisted = (name for name in exports if not catalogue.follow(f"{TOP}.{name}", index))
    faults |= {
        name: "it is exported, and is not listed"
        for name in unlisted
        if name not in ACCIDENTS and not is_verdict(plain(TOP, name), ABSENT, BROKEN)
    }
    assert_none(faults)


def test_the_catalogue_refuses_no_keyword_that_a_signature_has(release):
    catalogue = queries.load(PACKAGE)
    index, faults = catalogue.releases.versions.index(release), {}
    for key in catalogue.entries:
        listed, (module, _, name) = catalogue.parameters(key, index), key.partition(":")
        if listed is None or listed.more_keywords or listed.drops_keywords:
            continue
        own, *members = name.split(".")
        found = functools.reduce(lambda a, b: getattr(a, b, None), members, plain(module, own))
        found = vars(found).get("__init__", found) if inspect.isclass(found) else found
        if inspect.isfunction(found) or inspect.ismethod(found) or inspect.isclass(found):
            with contextlib.suppress(ValueError):  # it has no signature
                real = of_signature(inspect.signature(found))
                is_unbound = inspect.isfunction(found) and catalogue.kind(key, index) != "def"
                faults[key] = real.keywords - listed.keywords - {*real.positional[:is_unbound]}
    assert len(faults) > 300
    assert_none(faults)


def test_moved_names_resolve_in_a_release_newer_than_the_catalogue(history, release, monkeypatch):
    full = queries.load(PACKAGE)
    index = full.releases.versions.index(release)
    if index == 0:
        pytest.skip("no release is older")
    from tools.catalogue.weaving import assemble, unweave

    snapshots = unweave(Records(PACKAGE, full.releases, full.entries, full.moves))
    older = queries.Catalogue(
        assemble(PACKAGE, {v: s for v, s in snapshots.items() if v < release})
    )
    monkeypatch.setattr(
        names, "load", lambda name: older if name == PACKAGE else queries.load(name)
    )
    monkeypatch.setattr(symbols, "_homes", {})
    known = {
        definition
        for v, defined in history.releases.items()
        if v < release
        for definition in defined
    }
    faults = {path: fault_of_path(history, release, *path) for path in sorted(known)}
    assert_none(faults)
