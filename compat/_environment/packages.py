"""Describes torch and the packages that build on it, other than Transformer Engine."""

import functools
import sys

from compat._environment.distributions import find_distribution, parse_version
from compat._environment.importing import import_failure, package_directory
from compat._environment.report import Distribution, Package, Vendor
from compat._errors import Unavailable

_DISTRIBUTION_NAMES = {
    "triton": ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"),
}


def find_package(name: str) -> Package:
    """The package as its metadata describes it, without importing it."""
    if package_directory(name) is None:
        return Package("absent")
    distribution = _distribution(name)
    return Package("installed", parse_version(distribution.version) if distribution else None)


@functools.cache
def load_package(name: str) -> Package:
    """The package as importing it shows it to be."""
    found = find_package(name)
    if found.state == "absent":
        return found
    if failure := import_failure(name):
        return Package("broken", found.version, problem=failure.description, remedy=_remedy(name))
    if name == "torch":
        # The metadata lacks the local part, such as "+cu130", that tells builds apart.
        version = parse_version(getattr(sys.modules[name], "__version__", found.version))
        return Package("ready", version, _torch_vendor())
    return Package("ready", found.version)


def require_torch(wanted_by: str) -> None:
    torch = load_package("torch")
    if torch.state == "absent":
        raise Unavailable(
            f"{wanted_by} needs torch, which is not installed. "
            "Install your vendor's build, or te-compat's `torch` extra.",
            name="torch",
        )
    if torch.state == "broken":
        raise Unavailable(
            f"{wanted_by} needs torch, which fails to import: {torch.problem}. "
            f"To fix it: {torch.remedy}",
            name="torch",
        )


def _distribution(name: str) -> Distribution | None:
    return find_distribution(*_DISTRIBUTION_NAMES.get(name, (name,)))


def _remedy(name: str) -> str:
    """Mends its files, then its dependencies. One forced install would replace a vendor's torch."""
    found = _distribution(name)
    wanted = f"{found.name}=={found.version}" if found else name
    source = "  # from your GPU vendor's index" if name in ("torch", "triton") else ""
    return f"pip install --force-reinstall --no-deps {wanted} && pip install {wanted}{source}"


def _torch_vendor() -> Vendor | None:
    build = getattr(sys.modules["torch"], "version", None)
    if getattr(build, "hip", None):
        return "rocm"
    return "cuda" if getattr(build, "cuda", None) else None
