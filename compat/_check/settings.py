"""What to check against: the command's options, over the defaults in `pyproject.toml`."""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from compat._check.reading import Listing, list_files
from compat._check.space import PACKAGES, VENDORS, Space
from compat._registry.catalogue.queries import load
from compat._utils.errors import InvalidValue, did_you_mean

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TYPES = {**dict.fromkeys(PACKAGES, str), "vendor": str, "exclude": list}
_TABLE = "[tool.compat.check]"


class Settings(NamedTuple):
    listing: Listing
    space: Space


def group_by_settings(paths: Sequence[Path], options: Mapping[str, Any]) -> list[Settings]:
    """Each path goes by the nearest table above it, whatever other paths are given."""
    groups: dict[Path | None, list[Path]] = defaultdict(list)
    table = functools.cache(_table)
    for path in paths:
        start = Path(os.path.abspath(path))  # noqa: PTH100
        files = (folder / "pyproject.toml" for folder in (start, *start.parents))
        groups[next((each for each in files if table(each) is not None), None)].append(path)
    return [
        _settings(
            members, file.parent if file else Path.cwd(), (file and table(file)) or {}, options
        )
        for file, members in groups.items()
    ]


def _settings(
    paths: list[Path], root: Path, stored: dict[str, Any], options: Mapping[str, Any]
) -> Settings:
    chosen = stored | {key: options[key] for key in _TYPES if options.get(key) is not None}
    wanted = {key: chosen[key] for key in PACKAGES if key in chosen} or dict.fromkeys(PACKAGES, "")
    ranges = {PACKAGES[key]: _releases(key, text) for key, text in wanted.items()}
    vendor = chosen.get("vendor", "any")
    if vendor not in VENDORS:
        raise InvalidValue(f"vendor is one of {', '.join(VENDORS)}; got {vendor!r}.")
    exclude = [*stored.get("exclude", ()), *(options.get("exclude") or ())]
    return Settings(list_files(paths, exclude, root), Space(ranges, vendor))


def _releases(key: str, text: str) -> int:
    catalogue = load(PACKAGES[key])
    try:
        releases = catalogue.releases.matching(SpecifierSet(text))
    except InvalidSpecifier as error:
        raise InvalidValue(
            f"{key}: {text!r} is not a range, such as '>=2.8,<2.16' or '==2.9.*'."
        ) from error
    if not releases:
        known = catalogue.releases.spell(catalogue.releases.all)
        raise InvalidValue(
            f"{key}: no release that te-compat knows is in {text!r}. It knows {catalogue.title} "
            f"{known}; widen the range, or upgrade te-compat."
        )
    return releases


def _table(file: Path) -> dict[str, Any] | None:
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
        if not (isinstance(value, _TYPES[key]) and all(isinstance(each, str) for each in value)):
            what = "a list of strings" if key == "exclude" else "a string"
            raise InvalidValue(f"{key} in {_TABLE} of {file} must be {what}; got {value!r}.")
    return table
