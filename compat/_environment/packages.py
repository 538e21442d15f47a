"""Imports torch, Transformer Engine and the packages on top of them, and describes their state."""

import functools
import sys
from dataclasses import replace

from compat._environment.diagnosis import describe_mix, diagnose
from compat._environment.distributions import owner_named, parse_version
from compat._environment.importing import (
    import_failure,
    known_failure,
    package_directory,
    try_without_gpu,
)
from compat._environment.report import (
    Distribution,
    FlashAttention,
    Package,
    TransformerEngine,
    Vendor,
)
from compat._environment.te_install import TE_MODULE, TE_PACKAGE, find_te
from compat._environment.versions import find_install
from compat._utils.errors import Unavailable


def find_package(name: str) -> Package:
    """The package as its files describe it, without importing it."""
    found = find_install(name) if package_directory(name) else None
    return Package("installed", found.version) if found else Package("absent")


def find_flash_attn() -> FlashAttention:
    """The module `flash_attn`, and the distributions of later generations that TE also uses."""
    found, owners = find_package("flash_attn"), map(owner_named, ("flash-attn-3", "flash-attn-4"))
    later = tuple(Distribution(owner.name, owner.version) for owner in owners if owner)
    return FlashAttention("installed" if later else found.state, found.version, distributions=later)


@functools.cache
def load_package(name: str) -> Package:
    """The package as importing it shows it to be."""
    found = find_package(name)
    if found.state == "absent":
        return found
    if name == "peft" and te_crashes():  # most releases of PEFT import it
        try_without_gpu(name)
    if failure := import_failure(name):
        torch = found if name == "torch" else load_package("torch")
        problem, remedy = diagnose(name, failure, torch)
        return Package("broken", found.version, problem=problem, remedy=remedy)
    if name == "torch":
        # The metadata lacks the local part, such as "+cu130", that tells builds apart.
        version = parse_version(getattr(sys.modules[name], "__version__", found.version))
        return Package("ready", version, _torch_vendor())
    return Package("ready", found.version)


def require_torch(wanted_by: str) -> None:
    torch = load_package("torch")
    if torch.state == "absent":
        why = "is not installed. Install your vendor's build, or te-compat's `torch` extra."
    elif torch.state == "broken":
        why = f"fails to import: {torch.problem}. To fix it: {torch.remedy}"
    else:
        return
    raise Unavailable(f"{wanted_by} needs torch, which {why}", name="torch")


@functools.cache
def te_crashes() -> bool:
    """Whether importing TE would end this process, as some of AMD's builds do with no GPU.

    Only that case costs a trial in a child process. The outcome is kept for `import_failure`.
    """
    if TE_PACKAGE in sys.modules or package_directory(TE_PACKAGE) is None:
        return False
    torch = load_package("torch")
    is_for_amd = "rocm" in (torch.vendor, find_te(torch.vendor).vendor)
    if torch.state != "ready" or not is_for_amd or _sees_amd_gpu():
        return False
    try_without_gpu(TE_MODULE)
    return known_failure(TE_MODULE) is not None


def _sees_amd_gpu() -> bool:
    try:
        return _torch_vendor() == "rocm" and sys.modules["torch"].cuda.device_count() > 0
    except Exception:  # `probe` reports it
        return False


def _torch_vendor() -> Vendor | None:
    build = getattr(sys.modules["torch"], "version", None)
    if getattr(build, "hip", None):
        return "rocm"
    return "cuda" if getattr(build, "cuda", None) else None


@functools.cache
def load_te() -> TransformerEngine:
    """Import Transformer Engine if it is there, and say how that went."""
    if (te := find_te(None)).state == "absent":
        return te
    # torch comes first: it loads pip's NCCL, which TE 2.21 needs and cannot find alone.
    torch = load_package("torch")
    te_crashes()
    failure = import_failure("torch") or import_failure(TE_MODULE)
    te = find_te(torch.vendor)
    if failure:
        problem, remedy = diagnose(TE_PACKAGE, failure, torch)
        return replace(te, state="broken", problem=problem, remedy=remedy)
    if mix := describe_mix(te, torch):
        return replace(te, state="ready", problem=f"It {mix.cause}", remedy=mix.remedy)
    return replace(te, state="ready")
