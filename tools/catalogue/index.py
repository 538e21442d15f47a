"""Asks pip's package index which releases there are, and for their wheels.

Usage: python -m tools.catalogue.index FOLDER PACKAGE VERSION...
"""

import subprocess
import sys
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

COVERED = {
    "transformer_engine": SpecifierSet(">=2,<3"),
    "transformers": SpecifierSet(">=4.57"),
    "peft": SpecifierSet(">=0.17"),
    "megatron": SpecifierSet(">=0.12"),
}
_DISTRIBUTIONS = {"megatron": "megatron_core"}
# Megatron's wheels are each for one Python, and no Python has all of its releases.
_PYTHONS = ("3.12", "3.11")
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def published(package: str) -> list[Version]:
    """Those that the catalogue should cover. pip leaves out yanked releases and pre-releases."""
    name = _DISTRIBUTIONS.get(package, package)
    command = [*_PIP, "index", "versions", "--ignore-requires-python", name]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    versions = listing.partition("Available versions:")[2].splitlines()[0].split(",")
    return sorted(COVERED[package].filter(map(Version, versions)))


def wheel(package: str, version: Version | str, folder: Path) -> Path:
    """Downloads it, unless the folder has it already."""
    name, complaints = _DISTRIBUTIONS.get(package, package), []
    options = ("-qq", "--no-deps", "--only-binary=:all:", "--ignore-requires-python")
    command = [*_PIP, "download", *options, "--dest", folder, f"{name}=={version}"]
    pythons = iter(_PYTHONS)
    while not (found := next(folder.glob(f"{name}-{version}-*.whl"), None)):
        if not (python := next(pythons, None)):
            raise RuntimeError(f"pip cannot download {name} {version}:\n{complaints[-1]}")
        done = subprocess.run(
            [*command, "--python-version", python], capture_output=True, text=True
        )
        complaints.append(done.stderr)
    return found


if __name__ == "__main__":
    for release in sys.argv[3:]:
        wheel(sys.argv[2], release, Path(sys.argv[1]))
