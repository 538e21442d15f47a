"""Describes the installed Transformer Engine: its state, vendor and version."""

import functools
import re
import sys
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from compat._environment.diagnosis import diagnose
from compat._environment.distributions import parse_version, te_distributions
from compat._environment.importing import import_failure, package_directory
from compat._environment.packages import load_package
from compat._environment.report import Distribution, TransformerEngine, Vendor

# The top package swallows this one's ImportError, so importing only the top proves little.
TE_MODULE = "transformer_engine.pytorch"


@functools.cache
def load_te() -> TransformerEngine:
    """Import Transformer Engine if it is there, and say how that went."""
    directory, distributions = package_directory("transformer_engine"), te_distributions()
    if directory is None and not distributions:
        return TransformerEngine("absent")
    # torch comes first: it loads pip's NCCL, which TE 2.21 needs and cannot find alone.
    torch = load_package("torch")
    failure = import_failure("torch") or import_failure(TE_MODULE)
    te = TransformerEngine(
        "broken" if failure else "ready",
        _version(distributions),
        _vendor(directory, distributions, torch.vendor),
        distributions=distributions,
    )
    if failure is None:
        return te
    problem, remedy = diagnose(te, directory, torch, failure.description)
    return replace(te, problem=problem, remedy=remedy)


def _version(distributions: tuple[Distribution, ...]) -> Version | None:
    # AMD's meta package is optional, and then any other part carries the version.
    declared = getattr(sys.modules.get("transformer_engine"), "__version__", None)
    spellings = (declared, *(each.version for each in distributions))
    return next(filter(None, map(parse_version, spellings)), None)


def _vendor(
    directory: Path | None, distributions: tuple[Distribution, ...], torch_vendor: Vendor | None
) -> Vendor:
    """From the best evidence to the weakest. A broken install offers only the files."""
    loaded = getattr(sys.modules.get("transformer_engine.common"), "te_rocm_build", None)
    if loaded is not None:  # a ctypes int
        return "rocm" if loaded else "cuda"
    labels = " ".join(f"{each.name} {each.version}" for each in distributions)
    if re.search(r"rocm|tealite|\+lite", labels, re.IGNORECASE):
        return "rocm"
    if re.search(r"-cu\d", labels):
        return "cuda"
    if directory is None:
        return torch_vendor or "cuda"
    if "ROCM_VERSION:" in _text(directory / "build_info.txt"):
        return "rocm"
    if _is_amd_source(directory):  # which also builds for CUDA
        return torch_vendor or "rocm"
    return (torch_vendor if TE_MODULE in sys.modules else None) or "cuda"


def _is_amd_source(directory: Path) -> bool:
    return (
        (directory / "pytorch/triton_kernels").is_dir()
        or (directory / "lib/ck_jit").is_dir()
        or "te_rocm_build" in _text(directory / "common/__init__.py")
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
