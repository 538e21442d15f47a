"""Reads Transformer Engine's version and vendor from its install, without importing it."""

import re
import sys
from pathlib import Path

from packaging.version import Version

from compat._environment.distributions import parse_version, te_distributions
from compat._environment.importing import package_directory, text_of
from compat._environment.report import Distribution, TransformerEngine, Vendor

TE_PACKAGE = "transformer_engine"
# The top package swallows this one's ImportError, so importing only the top proves little.
TE_MODULE = "transformer_engine.pytorch"
# The distributions that make up one build for PyTorch.
_PART = re.compile(r"transformer-engine(-cu\d+|-rocm\d*|(-rocm)?-torch)?")


def find_te(torch_vendor: Vendor | None) -> TransformerEngine:
    """Describes it as "absent" or "installed". What an earlier import has loaded counts too."""
    directory, distributions = package_directory(TE_PACKAGE), te_distributions()
    if directory is None and not distributions:
        return TransformerEngine("absent")
    # AMD's meta package is optional, and then any other part carries the version.
    declared = getattr(sys.modules.get(TE_PACKAGE), "__version__", None)
    spellings = (declared, *(part.version for part in distributions))
    version = next(filter(None, map(upstream_version, spellings)), None)
    vendor = _vendor(directory, distributions, torch_vendor)
    return TransformerEngine("installed", version, vendor, distributions=distributions)


def mixed_parts(te: TransformerEngine) -> str:
    """Lists its parts if they are from different releases, and is empty otherwise."""
    parts = [part for part in te.distributions if _PART.fullmatch(part.name)]
    versions = filter(None, (upstream_version(part.version) for part in parts))
    is_mix = len({version.release for version in versions}) > 1
    return ", ".join(f"{part.name} {part.version}" for part in parts) if is_mix else ""


def upstream_version(spelling: object) -> Version | None:
    """The version in NVIDIA's numbering: a fork's "0.1.0+te2.9.0" is "2.9.0+fork0.1.0"."""
    version = parse_version(spelling)
    base = re.search(r"\bte\.?v?(\d+\.\d+(\.\d+)?)", version.local or "") if version else None
    return Version(f"{base[1]}+fork{version.base_version}") if version and base else version


def _vendor(
    directory: Path | None, distributions: tuple[Distribution, ...], torch_vendor: Vendor | None
) -> Vendor:
    """Who built it, trying the best evidence first. A broken install has only its files."""
    loaded = getattr(sys.modules.get("transformer_engine.common"), "te_rocm_build", None)
    if loaded is not None:  # a ctypes int
        return "rocm" if loaded else "cuda"
    labels = " ".join(f"{part.name} {part.version}" for part in distributions)
    if re.search(r"rocm|tealite|\+lite", labels, re.IGNORECASE):
        return "rocm"
    if re.search(r"-cu\d", labels):
        return "cuda"
    if directory is None:
        return torch_vendor or "cuda"
    if "ROCM_VERSION:" in text_of(directory / "build_info.txt"):
        return "rocm"
    if _is_amd_source(directory):  # which also builds for CUDA
        return torch_vendor or "rocm"
    return (torch_vendor if TE_MODULE in sys.modules else None) or "cuda"


def _is_amd_source(directory: Path) -> bool:
    return (
        (directory / "pytorch/triton_kernels").is_dir()
        or (directory / "lib/ck_jit").is_dir()
        # Bytecode holds its names as plain text too.
        or any("te_rocm_build" in text_of(file) for file in directory.glob("common/__init__.py*"))
    )
