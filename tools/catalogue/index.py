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
}
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def published(package: str) -> list[Version]:
    """Those that the catalogue should cover. pip leaves out yanked releases and pre-releases."""
    command = [*_PIP, "index", "versions", "--ignore-requires-python", package]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    versions = listing.partition("Available versions:")[2].splitlines()[0].split(",")
    return sorted(COVERED[package].filter(map(Version, versions)))


def wheel(package: str, version: Version | str, folder: Path) -> Path:
    """Downloads it, unless the folder has it already."""
    pattern = f"{package}-{version}-*.whl"
    if not any(folder.glob(pattern)):
        options = ("-qq", "--no-deps", "--only-binary=:all:", "--ignore-requires-python")
        command = [*_PIP, "download", *options, "--dest", folder, f"{package}=={version}"]
        subprocess.run(command, check=True)
    return next(folder.glob(pattern))


if __name__ == "__main__":
    for release in sys.argv[3:]:
        wheel(sys.argv[2], release, Path(sys.argv[1]))
