"""Reads what pip recorded about each distribution, without importing anything."""

import contextlib
import csv
import functools
import json
import os
import re
import shlex
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from compat._environment.report import Distribution

# A pattern, since AMD adds a distribution name with nearly every ROCm release.
TE_NAME = re.compile(r"transformer-engine(-.+)?|tealite")
TRITON_NAMES = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")


def parse_version(spelling: object) -> Version | None:
    """The version, or its leading numbers where a vendor's spelling breaks PEP 440."""
    try:
        return Version(str(spelling))
    except InvalidVersion:
        numbers = re.search(r"\d+(\.\d+)+", str(spelling))
        return Version(numbers[0]) if numbers else None


@functools.cache
def te_distributions() -> tuple[Distribution, ...]:
    """Every distribution that is a part of Transformer Engine, from either vendor, by name."""
    owners = reversed(installed_owners())  # the first on the path is the one in use, so it wins
    versions = {owner.name: owner.version for owner in owners if TE_NAME.fullmatch(owner.name)}
    return tuple(Distribution(*entry) for entry in sorted(versions.items()))


@dataclass(frozen=True)
class Owner:
    """An installed distribution. For a module that has none, `installed` is None."""

    name: str
    version: str = ""
    installed: metadata.Distribution | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def release(self) -> str:
        """The version without its local part, as an index knows it."""
        version = parse_version(self.version)
        return version.public if version else ""

    def requirements(self) -> list[Requirement]:
        """Its requirements on this platform, without extras."""
        found = []
        with contextlib.suppress(OSError, ValueError, TypeError):  # damaged metadata
            for line in (self.installed.requires or ()) if self.installed else ():
                requirement = Requirement(line)
                if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                    requirement.name, requirement.marker = canonicalize_name(requirement.name), None
                    found.append(requirement)
        return found

    def unmet_requirements(self) -> list[Requirement]:
        return [requirement for requirement in self.requirements() if not is_met(requirement)]

    def damaged_files(self) -> list[str] | None:
        """Code that is missing or has changed size since the install. None if pip kept no list."""
        rows = [row for row in csv.reader(self._text("RECORD").splitlines()) if len(row) == 3]
        if not (rows and self.installed):
            return None
        site = str(self.installed.locate_file(""))
        code = ((file, size) for file, _, size in rows if file.endswith(".py") or ".so" in file)
        return [file for file, size in code if not _has_size(f"{site}/{file}", size)]

    def recorded_file(self, name: str) -> Path | None:
        """Its first recorded file whose name starts with `name`, even if that is gone."""
        files = (line.partition(",")[0] for line in self._text("RECORD").splitlines())
        file = next((file for file in files if file.rpartition("/")[2].startswith(name)), None)
        if not (file and self.installed):
            return None
        return Path(str(self.installed.locate_file(file))).absolute()

    def is_hidden_by(self, file: Path) -> bool:
        """Whether the module was loaded from this file in place of the one that pip installed."""
        tops = (top_module(file), _parts_in_site(file)[0])  # the second may be a namespace
        return any(map(self._lists, tops)) and not self._is_beside(file)

    def has_installed(self, file: Path) -> bool:
        """Whether pip put this module's file there for it, as source or as bytecode."""
        return self._is_beside(file) and self._lists(
            "/".join(_parts_in_site(file)).removesuffix(file.suffix)
        )

    def source(self) -> str | None:
        """The arguments that make pip build it again from the same checkout or commit."""
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            origin = json.loads(self._text("direct_url.json"))
            if vcs := origin.get("vcs_info"):
                return shlex.quote(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
            folder = unquote(urlsplit(origin["url"]).path)
            if os.path.isdir(folder):  # noqa: PTH112 (Path's can raise)
                return "-e " * bool(origin["dir_info"].get("editable")) + shlex.quote(folder)
        return None

    def _is_beside(self, file: Path) -> bool:
        """Whether the file is in the site folder that holds this distribution."""
        if self.installed is None:
            return False
        own = self.installed.locate_file("/".join(_parts_in_site(file)))
        return Path(str(own)).resolve() == file.resolve()

    def _lists(self, path: str) -> bool:
        """Whether its record has this module, package or file."""
        record = "\n" + self._text("RECORD")
        return any(f"\n{path}{end}" in record for end in "/.,")

    def _text(self, name: str) -> str:
        try:
            return (self.installed.read_text(name) if self.installed else None) or ""
        except (OSError, ValueError):
            return ""


def installed_owners() -> list[Owner]:
    return [owner for owner in map(_owner, metadata.distributions()) if owner.name]


def owner_named(name: str) -> Owner | None:
    return next(map(_owner, metadata.distributions(name=name)), None)


def owner_of(module: str, file: Path | None = None) -> Owner:
    """The distribution of a top-level module. The file decides where several share a folder."""
    if named := owner_named(module):
        return named
    owners = installed_owners()
    paths = ["/".join(_parts_in_site(file)), module] if file else [module]
    listing = (owner for path in paths for owner in owners if owner._lists(path))
    declaring = (owner for owner in owners if module in owner._text("top_level.txt").split())
    # With no record, the name tells: flash_attn_2_cuda is flash-attn's, triton is triton-rocm's.
    stem = re.sub(r"(-\d+)?-cuda$", "", canonicalize_name(module))
    alike = (owner for owner in owners if re.sub("^pytorch-|-rocm$", "", owner.name) == stem)
    return next(listing, None) or next(declaring, None) or next(alike, None) or Owner(module)


def top_module(file: Path) -> str:
    """The top-level module or package that holds a file."""
    parts = _parts_in_site(file)
    packages = list(filter(_is_package, file.absolute().parents[: len(parts) - 1]))
    return packages[-1].name if packages else parts[0].partition(".")[0]


def is_met(requirement: Requirement) -> bool:
    found = owner_named(requirement.name)
    version = parse_version(found.version) if found else None
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _owner(installed: metadata.Distribution) -> Owner:
    try:
        fields = installed.metadata
        name, version = (str(fields.get_all(key, [""])[0]) for key in ("Name", "Version"))
    except (OSError, ValueError, TypeError):  # what an interrupted install leaves behind
        name = version = ""
    return Owner(canonicalize_name(name), version, installed)


def _parts_in_site(file: Path) -> tuple[str, ...]:
    """Its path below the nearest folder of `sys.path`; for an editable install, its package's."""
    sites = {Path(site).absolute() for site in map(str, sys.path)}
    folders = file.absolute().parents
    packages = list(filter(_is_package, folders))
    above_package = packages[-1].parent if packages else folders[0]
    site = next((folder for folder in folders if folder in sites), above_package)
    return file.absolute().relative_to(site).parts


def _is_package(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in ("__init__.py", "__init__.pyc"))


def _has_size(path: str, size: str) -> bool:
    try:
        return size in ("", str(Path(path).stat().st_size))
    except OSError:  # an install that was stripped to bytecode is not damaged
        return path.endswith(".py") and os.access(f"{path}c", os.F_OK)
