"""Reads package metadata, without importing anything."""

import functools
import re
from importlib import metadata

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from compat._environment.report import Distribution

# A pattern, since AMD adds a distribution name with nearly every ROCm release.
_TE_NAME = re.compile(r"transformer-engine(-.+)?|tealite")


def parse_version(spelling: object) -> Version | None:
    """The version, or its leading numbers where a vendor's spelling breaks PEP 440."""
    try:
        return Version(str(spelling))
    except InvalidVersion:
        numbers = re.search(r"\d+(\.\d+)+", str(spelling))
        return Version(numbers[0]) if numbers else None


def find_distribution(*names: str) -> Distribution | None:
    """The first of these distributions that is installed."""
    for name in names:
        for found in metadata.distributions(name=name):
            return Distribution(name, metadata_field(found, "Version"))
    return None


@functools.cache
def te_distributions() -> tuple[Distribution, ...]:
    """Every distribution that is a part of Transformer Engine, from either vendor, by name."""
    versions: dict[str, str] = {}
    for found in metadata.distributions():
        name = canonicalize_name(metadata_field(found, "Name"))
        if _TE_NAME.fullmatch(name):
            versions.setdefault(
                name, metadata_field(found, "Version")
            )  # the first on the path is in use
    return tuple(Distribution(*entry) for entry in sorted(versions.items()))


def metadata_field(distribution: metadata.Distribution, key: str) -> str:
    try:
        return str(distribution.metadata.get_all(key, [""])[0])
    except (OSError, ValueError, TypeError):  # what an interrupted install leaves behind
        return ""
