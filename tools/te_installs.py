"""Builds installs of real Transformer Engine releases that import with no GPU.

TE's wheel on PyPI holds all of its Python source. Only the loading of compiled code is replaced.
"""

import re
import shutil
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from compat._registry.catalogue.queries import load
from tools.catalogue.index import wheel

RELEASES = tuple(map(str, load("transformer_engine").releases.versions))


class Install(NamedTuple):
    release: str
    version: str
    vendor: str
    distributions: tuple[str, ...]


def _rocm(release: str, version: str, *distributions: str) -> Install:
    return Install(release, version, "rocm", distributions)


_META, _BINDINGS = "transformer_engine", "transformer_engine_rocm_torch"
INSTALLS = {
    **{release: Install(release, release, "cuda", (_META,)) for release in RELEASES},
    # AMD's fork is nearly all additions, so NVIDIA's source under AMD's names stands in for it.
    "rocm-wheels": _rocm("2.4.0", "2.4.0", _META, f"{_META}_rocm", f"{_META}_torch"),
    "rocm-source": _rocm("2.8.0", "2.8.0.dev0+51f74fa7", _META),
    "rocm-lite": _rocm("2.12.0", "2.12.0.dev0+lite", "tealite"),
    "rocm7": _rocm(
        "2.15.0", "2.15.0.dev0+rocm7.15.0a20260716.a07e607", f"{_META}_rocm7", _BINDINGS
    ),
    "rocm10": _rocm("2.17.0", "2.17.0+rocm10.0.0", _META, f"{_META}_rocm10", _BINDINGS),
}


def build(name: str, root: Path) -> None:
    """Make `root/site`, to put on the path, and `root/stock`, the wheel as it is."""
    install, site, stock = INSTALLS[name], root / "site", root / "stock"
    for folder in (site, stock):
        shutil.rmtree(folder, ignore_errors=True)
    with zipfile.ZipFile(wheel("transformer_engine", install.release, root.parent)) as archive:
        archive.extractall(stock)

    package = site / "transformer_engine"
    shutil.copytree(stock / "transformer_engine", package, ignore=shutil.ignore_patterns("jax"))
    _edit(package / "common/__init__.py", r'^if "NVTE_PROJECT_BUILDING".*', "if False:")
    _edit(package / "pytorch/__init__.py", r"^(_load_library|load_framework_extension)\(.*", "")
    shutil.copy(
        Path(__file__).with_name("extension_stand_in.py"), site / "transformer_engine_torch.py"
    )
    for distribution in install.distributions:
        write_metadata(site, distribution, install.version)
    if install.vendor == "rocm":
        _edit(package / "common/__init__.py", r"\Z", "\nte_rocm_build = 1\n")
        _edit(package / "__init__.py", r"^__version__ = .*", f"__version__ = {install.version!r}")
        (package / "pytorch/triton_kernels").mkdir()


def write_metadata(site: Path, name: str, version: str) -> None:
    folder = site / f"{name}-0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def _edit(path: Path, pattern: str, replacement: str) -> None:
    edited, count = re.subn(pattern, replacement, path.read_text("utf-8"), flags=re.MULTILINE)
    if count != 1:
        raise RuntimeError(f"{path} has {count} lines that match {pattern!r}; expected one.")
    path.write_text(edited, "utf-8")


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
