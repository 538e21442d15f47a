"""Writes the pip commands that reinstall, rebuild or upgrade one package of this environment."""

import re
from typing import NamedTuple

from compat._environment.owners import Owner, owner_named
from compat._environment.report import Package, TransformerEngine

INSTALL_GPU_TORCH = "pip install --force-reinstall torch  # from your GPU vendor's index"
FROM_THE_VENDOR = ("torch", "triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
_BUILD = "pip install --no-build-isolation"
_TE_SOURCES = {
    "cuda": "git+https://github.com/NVIDIA/TransformerEngine.git@stable",
    "rocm": "git+https://github.com/ROCm/TransformerEngine.git",
}


class Remedies(NamedTuple):
    reinstall: str  # puts the same files back
    rebuild: str  # gives a build for the installed torch and CUDA or ROCm
    from_source: str  # compiles all of it here
    upgrade: str  # fails, and changes nothing, if there is no later release


def for_package(owner: Owner, torch: Package) -> Remedies:
    """A forced install leaves dependencies out, since it would replace a vendor's torch."""
    name = owner.name
    pinned = f"{name}=={owner.release}" if owner.release else name
    later = f'"{name}>{owner.release}"' if owner.release else name
    reinstall = f"pip install --force-reinstall --no-deps {pinned} && pip install {pinned}"
    if name in FROM_THE_VENDOR:
        index = "  # from your GPU vendor's index"
        other = f"pip install --upgrade {later}{index}"
        return Remedies(reinstall + index, other, other, other)
    if owner.installed is None:  # a package of this name on the index may be anyone's
        own = f"{_BUILD} --no-deps /path/to/its/source  # pip has no record of {name}"
        return Remedies(own, own, own, own)
    # flash-attn's setup script would download a wheel in place of compiling.
    force = "FLASH_ATTENTION_FORCE_BUILD=TRUE " * name.startswith("flash-attn")
    source = owner.source() or f"--no-binary {name} {pinned}"
    rebuild = from_source = f"{force}{_BUILD} --force-reinstall --no-deps --no-cache-dir {source}"
    upgrade = f"pip install --upgrade {later}"
    torch_pins = [wanted for wanted in owner.requirements() if wanted.name == "torch"]
    if torch.version and any(str(wanted.specifier).startswith("==") for wanted in torch_pins):
        # As torchvision, it has one release for each torch and no source on the index.
        rebuild = upgrade = (
            f'pip uninstall -y {name} && pip install {name} "torch=={torch.version.public}"'
            "  # from the index that torch came from"
        )
    return Remedies(reinstall, rebuild, from_source, upgrade)


def for_te(te: TransformerEngine, torch: Package) -> Remedies:
    """Its parts overwrite each other's files, so a reinstall removes all of them first."""
    vendor = torch.vendor or te.vendor or "cuda"
    names = " ".join(part.name for part in te.distributions)
    uninstall = f"pip uninstall -y {names} && " if names else ""
    compile_it = f"{uninstall}NVTE_FRAMEWORK=pytorch {_BUILD}"
    upstream = f"{compile_it} {_TE_SOURCES[vendor]}"
    meta = owner_named("transformer-engine")
    if vendor == te.vendor and meta and (source := meta.source()):
        own = f"{compile_it} --no-cache-dir {source}"
        return Remedies(own, own, own, upstream)
    if vendor == te.vendor and meta and te.version and "fork" in (te.version.local or ""):
        own = f"{compile_it} --no-cache-dir /path/to/the/fork  # a checkout of {meta.version}"
        return Remedies(own, own, own, f"{compile_it} /path/to/the/fork  # at a later release")
    # Only NVIDIA's releases are on PyPI.
    if vendor != "cuda" or not te.version or te.version.local or te.version.is_devrelease:
        return Remedies(upstream, upstream, upstream, upstream)
    release = f'"transformer-engine[pytorch]=={te.version}"'
    return Remedies(
        f"{uninstall}{_BUILD} {release}",
        f"{uninstall}NVTE_PYTORCH_FORCE_BUILD=TRUE {_BUILD} --no-cache-dir {release}",
        upstream,
        f"{_BUILD} --upgrade {release.replace('==', '>')}",
    )


def cuda_major(te: TransformerEngine, torch: Package) -> str:
    names = " ".join(part.name for part in te.distributions)
    found = re.search(r"cu(1\d)", f"{names} {torch.version}")
    return found[1] if found else "12"
