"""Decides what to check: which files, against which installs.

The command's options override the defaults in `pyproject.toml`.
"""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from compat._check.sources import NOTEBOOK_SUFFIX, absolute_path
from compat._check.values import PACKAGES, VENDORS, InstallSpace
from compat._registry.catalogue.queries import load
from compat._utils.errors import InvalidValue, MissingFile, did_you_mean

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TABLE = "[tool.compat.check]"
_TYPES = {**dict.fromkeys(PACKAGES, str), "vendor": str, "exclude": list}
_DEFAULT_RANGES = {"te": "", "transformers": "", "peft": ""}
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


class Group(NamedTuple):
    """The paths that share their settings."""

    space: InstallSpace
    specifiers: dict[str, SpecifierSet]  # by package, as given: they may outlast the catalog
    files: list[Path]  # also the folders that cannot be listed, so that reading reports them
    excluded: int
    empty: list[Path]  # the given folders that hold no file to check or to exclude
    links: list[Path]  # to packages outside the given paths; links are not followed


def group_by_settings(paths: Sequence[Path], options: Mapping[str, Any]) -> list[Group]:
    """Group the paths by the nearest `pyproject.toml` above each that has our table."""
    by_file: dict[Path | None, list[Path]] = defaultdict(list)
    table_of = functools.cache(_read_table)
    for path in paths:
        start = absolute_path(path)
        files = (folder / "pyproject.toml" for folder in (start, *start.parents))
        by_file[next((file for file in files if table_of(file) is not None), None)].append(path)
    groups = []
    for file, members in by_file.items():
        root, table = (file.parent, table_of(file) or {}) if file else (Path.cwd(), {})
        given = {key: options[key] for key in _TYPES if options.get(key) is not None}
        exclude = [*table.get("exclude", ()), *given.get("exclude", ())]
        groups.append(_find_files(members, table | given, exclude, root))
    return groups


def _read_table(file: Path) -> dict[str, Any] | None:
    if not file.is_file():
        return None
    try:
        table: Any = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidValue(f"{file} cannot be read: {error}") from error
    for key in ("tool", "compat", "check"):
        table = table.get(key) if isinstance(table, dict) else None
    if not isinstance(table, dict):
        return None
    for key, value in table.items():
        if key not in _TYPES:
            known = did_you_mean(key, _TYPES) or f" It takes {', '.join(_TYPES)}."
            raise InvalidValue(f"{_TABLE} in {file} has no setting {key!r}.{known}")
        if not (isinstance(value, _TYPES[key]) and all(isinstance(item, str) for item in value)):
            what = "a list of strings" if key == "exclude" else "a string"
            raise InvalidValue(f"{key} in {_TABLE} of {file} must be {what}; got {value!r}.")
    return table


def _specifiers(chosen: Mapping[str, Any]) -> dict[str, SpecifierSet]:
    """Only the packages that have a range are checked. If none has, all but Megatron are."""
    wanted = {key: chosen[key] for key in PACKAGES if key in chosen} or _DEFAULT_RANGES
    return {PACKAGES[key]: _specifier(key, text) for key, text in wanted.items()}


def _specifier(key: str, text: str) -> SpecifierSet:
    catalog = load(PACKAGES[key])
    try:
        specifier = SpecifierSet(text)
    except InvalidSpecifier as error:
        raise InvalidValue(
            f"{key}: {text!r} is not a range, such as '>=2.8,<2.16' or '==2.9.*'."
        ) from error
    if not catalog.releases.matching(specifier):
        known = catalog.releases.spell(catalog.releases.all)
        raise InvalidValue(
            f"{key}: no release that te-compat knows is in {text!r}. It knows {catalog.title} "
            f"{known}; widen the range, or upgrade te-compat."
        )
    return specifier


def _install_space(specifiers: Mapping[str, SpecifierSet], vendor: str) -> InstallSpace:
    if vendor not in VENDORS:
        raise InvalidValue(f"vendor is one of {', '.join(VENDORS)}; got {vendor!r}.")
    ranges = {
        package: load(package).releases.matching(specifiers[package]) for package in specifiers
    }
    return InstallSpace(ranges, vendor)


def _find_files(
    paths: list[Path], chosen: Mapping[str, Any], exclude: list[str], root: Path
) -> Group:
    specifiers = _specifiers(chosen)
    space = _install_space(specifiers, chosen.get("vendor", "any"))
    patterns = [os.path.normpath(pattern) for pattern in exclude]

    def is_excluded(path: Path) -> bool:
        relative = Path(os.path.relpath(path, root))
        parts = (relative, *relative.parents[:-1])
        return any(fnmatch(part.as_posix(), pattern) for part in parts for pattern in patterns)

    found: dict[Path, Path] = {}  # by real path, so that no file counts twice
    links: list[Path] = []
    excluded, empty = 0, []
    for path in paths:
        if not os.path.lexists(path):
            raise MissingFile(f"There is no file or folder {str(path)!r}.")
        files = list(_walk(path, links)) if path.is_dir() else [path]
        if not files and not is_excluded(path):
            empty.append(path)
        for file in files:
            if is_excluded(file):
                excluded += 1
            else:
                found.setdefault(Path(os.path.realpath(file)), file)
    inits = ((link, Path(os.path.realpath(link / "__init__.py"))) for link in links)
    unread = [link for link, init in inits if os.access(init, os.F_OK) and init not in found]
    links = [link for link in unread if not is_excluded(link)]
    return Group(space, specifiers, list(found.values()), excluded, empty, links)


def _walk(top: Path, links: list[Path]) -> Iterator[Path]:
    """The source files under a folder. Links to folders are added to `links`."""
    errors: list[OSError] = []
    for folder, subfolders, files in os.walk(top, onerror=errors.append):
        subfolders[:] = sorted(name for name in subfolders if _holds_source(Path(folder, name)))
        links += filter(os.path.islink, (Path(folder, name) for name in subfolders))
        names = (name for name in sorted(files) if name.endswith((".py", NOTEBOOK_SUFFIX)))
        yield from (Path(folder, name) for name in names)
    yield from (Path(error.filename) for error in errors)


def _holds_source(folder: Path) -> bool:
    is_venv = os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 (Path's can raise)
    return not (folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS or is_venv)
