"""The ways in which an import fails, each with its cause and a command that fixes it.

To recognize another error message, add a row to `_SYMPTOMS` at the end of this file.
"""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from compat._environment import libraries
from compat._environment.distributions import TRITON_NAMES, Owner, is_met, owner_named, owner_of
from compat._environment.importing import WITHOUT_A_GPU, module_file
from compat._environment.report import Package, TransformerEngine
from compat._environment.te_install import TE_PACKAGE

INSTALL_GPU_TORCH = "pip install --force-reinstall torch  # from your GPU vendor's index"
FROM_THE_VENDOR = ("torch", *TRITON_NAMES)
_BUILD = "pip install --no-build-isolation"
_TE_SOURCES = {
    "cuda": "git+https://github.com/NVIDIA/TransformerEngine.git@stable",
    "rocm": "git+https://github.com/ROCm/TransformerEngine.git",
}
_NOT_FOUND = ": cannot open shared object"
_TOOLKIT = "cudnn|nvrtc|curand|cublas|cudart"
_TITLES = {"libcudnn": "cuDNN", "libnccl": "NCCL"}  # those that a CUDA toolkit does not bring
_WHEEL_STEMS = {"cudart": "cuda-runtime", "nvrtc": "cuda-nvrtc"}
NO_GPU = (
    rf"{WITHOUT_A_GPU}|no (ROCm|CUDA)-capable device|No (HIP|CUDA) GPUs are available"
    rf"|Found no NVIDIA driver|libcuda\.so[.\d]*{_NOT_FOUND}"
)


class Remedies(NamedTuple):
    reinstall: str  # puts the same files back
    rebuild: str  # gives a build for the installed torch and CUDA or ROCm
    from_source: str  # compiles all of it here
    upgrade: str  # fails, and changes nothing, if there is no later release


class Diagnosis(NamedTuple):
    cause: str  # follows "It" or "which"
    remedy: str


class Culprit(NamedTuple):
    """The package whose code failed, which need not be the one that was asked for."""

    owner: Owner
    is_te: bool
    remedies: Remedies
    torch: Package
    cuda: str  # the major version


_Symptom = Callable[[Culprit, re.Match[str]], Diagnosis | None]


def recognize(culprit: Culprit, description: str) -> Diagnosis | None:
    """Applies the first row of `_SYMPTOMS` that matches the error and has an answer."""
    for pattern, symptom in _SYMPTOMS:
        if (match := re.search(pattern, description)) and (found := symptom(culprit, match)):
            return found
    return None


def culprit_at(module: str, file: Path | None, te: TransformerEngine, torch: Package) -> Culprit:
    owner, is_te = owner_of(module, file), module == TE_PACKAGE
    remedies = te_remedies(te, torch) if is_te else _package_remedies(owner, torch)
    names = " ".join(part.name for part in te.distributions)
    cuda = re.search(r"cu(1\d)", f"{names} {torch.version}")
    return Culprit(owner, is_te, remedies, torch, cuda[1] if cuda else "12")


def _package_remedies(owner: Owner, torch: Package) -> Remedies:
    """Commands for any package but TE. `--no-deps` keeps pip from replacing a vendor's torch."""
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


def te_remedies(te: TransformerEngine, torch: Package) -> Remedies:
    """Commands for TE. Its parts overwrite each other's files, so all are uninstalled first."""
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


def shadowed(owner: Owner, file: Path | None) -> Diagnosis | None:
    """Diagnose a module that another file of its name shadows. No reinstall would fix that."""
    if file is None or not owner.is_hidden_by(file):
        return None
    path = file.parent if file.stem == "__init__" else file
    rename = shlex.join(["mv", str(path), str(path.with_name(f"local_{path.name}"))])
    remedy = f"{rename}  # or take its folder off Python's path"
    return Diagnosis(f"gets {path} in place of the installed {owner}", remedy)


def _says(cause: str, remedy: str, only_te: bool = False) -> _Symptom:
    """A fixed diagnosis. Both texts can name the pattern's groups and the fields of `Remedies`."""

    def symptom(culprit: Culprit, match: re.Match[str]) -> Diagnosis | None:
        words = culprit.remedies._asdict() | match.groupdict()
        applies = culprit.is_te or not only_te
        return Diagnosis(cause.format(**words), remedy.format(**words)) if applies else None

    return symptom


def _too_old(cause: str, library: str, wheel: str, advised: str = "") -> _Symptom:
    """A library older than `wheel` allows. If pip has a new enough one, another copy loads."""

    def symptom(culprit: Culprit, match: re.Match[str]) -> Diagnosis:
        words = {"cuda": culprit.cuda, **match.groupdict()}
        why, least = cause.format(**words), wheel.format(**words)
        best = advised or least
        if library == "libcublasLt" and culprit.cuda == "12":  # from 13, its name has no suffix
            least = best = "nvidia-cublas-cu12"
        owner = owner_named(Requirement(least).name)
        if owner is None or not is_met(Requirement(least)):
            return Diagnosis(why, _install(best))
        copies = libraries.installed_copies(library)
        copy = owner.recorded_file(f"{library}.so") or next(iter(copies), None)
        if copy is None or not copy.is_file():
            return Diagnosis(f"{why}, and {owner} has lost its files", _restore(owner))
        loaded = libraries.loaded_library(library)
        if loaded and Path(loaded).resolve() == copy.resolve():
            later = Requirement(best)
            later.specifier &= f">{owner.release}"
            return Diagnosis(why, _install(later))
        prefer = libraries.show_to_te if library == "libcudnn" else libraries.put_on_path
        other = loaded or "another copy"
        return Diagnosis(f"{why}. {owner} is installed, but {other} comes first", prefer(copy))

    return symptom


def _missing_library(culprit: Culprit, match: re.Match[str]) -> Diagnosis:
    name, version = f"lib{match['name']}", match.groupdict().get("version") or ""
    toolkit = re.match(_TOOLKIT, match["name"])
    title = f"the CUDA library {toolkit[0]}" if toolkit else f"{name}.so{version}"
    cause = f"cannot find {_TITLES.get(name, title)}"
    copies = libraries.installed_copies(name)
    # With no version in the name, it is TE's own search that has failed, and not the loader's.
    is_searched = bool(culprit.is_te and toolkit and not version)
    for copy in copies:
        if is_searched or copy.name == f"{name}.so{version}":
            remedy = libraries.show_to_te(copy) if is_searched else libraries.put_on_path(copy)
            cause += f", since {copy} is installed but off the loader's path"
            return Diagnosis(cause, remedy)

    stem = toolkit[0] if toolkit else match["name"].lower()
    wheel = f"nvidia-{_WHEEL_STEMS.get(stem, stem)}"
    for wanted in culprit.owner.unmet_requirements():
        if wanted.name.startswith(wheel):
            return Diagnosis(cause, _install(wanted))
    if others := [copy for copy in copies if version and copy.suffix != ".so"]:
        cause = f"was built against {name}.so{version}, and only {others[0]} is installed"
        return Diagnosis(cause, culprit.remedies.rebuild)
    if owner := owner_named(f"{wheel}-cu{culprit.cuda}") or owner_named(wheel):
        return Diagnosis(f"{cause}, which {owner} has lost", _restore(owner))
    if name in _TITLES:
        remedy = f"pip install {wheel}-cu{culprit.cuda}"
    elif is_searched:
        remedy = f"export CUDA_HOME=/path/to/cuda-{culprit.cuda}  # a CUDA toolkit that has {name}"
    else:
        folder = "a CUDA toolkit's $CUDA_HOME/lib64" if toolkit else f"the folder with {title}"
        remedy = f"export LD_LIBRARY_PATH=/path/to/lib:$LD_LIBRARY_PATH  # {folder}"
    return Diagnosis(cause, remedy)


def _torch_library(culprit: Culprit, match: re.Match[str]) -> Diagnosis | None:
    needs = "rocm" if match["kind"] == "hip" else "cuda"
    if culprit.owner.name == "torch":
        return None
    if culprit.torch.vendor not in (None, needs):
        cause = f"is built for {needs} and torch for {culprit.torch.vendor}"
        return Diagnosis(cause, culprit.remedies.rebuild)
    return Diagnosis("needs a GPU build of torch, and this is not one", INSTALL_GPU_TORCH)


def _missing_module(culprit: Culprit, match: re.Match[str]) -> Diagnosis | None:
    module = match["module"]
    owner = owner_of(module)
    cause = f"needs the Python package {module}"
    if module.startswith("transformer_engine"):
        return None
    if owner.installed and owner.damaged_files() == []:  # a build that left its extension out
        rebuild = _package_remedies(owner, culprit.torch).rebuild
        return Diagnosis(f"{cause}, which this build of {owner} lacks", rebuild)
    if owner.installed:
        return Diagnosis(f"{cause}, which {owner} has lost", _restore(owner))
    # A module's name need not be its distribution's, as with yaml and PyYAML.
    unmet = culprit.owner.unmet_requirements()
    if absent := [wanted for wanted in unmet if not owner_named(wanted.name)]:
        return Diagnosis(cause, _install(*absent))
    if culprit.owner.name in FROM_THE_VENDOR and culprit.owner.damaged_files() != []:
        return None
    return Diagnosis(cause, f"pip install {module}")


def _missing_name(culprit: Culprit, match: re.Match[str]) -> Diagnosis | None:
    """One package uses a name that the installed release of another lacks."""
    module = match["module"]
    top = module.partition(".")[0]
    provider = owner_of(top)
    if found := shadowed(provider, module_file(top)):
        return found
    is_from_te = top.startswith("transformer_engine")
    if provider.name == culprit.owner.name or (culprit.is_te and is_from_te):
        return None
    if provider.installed is None:  # the standard library, say
        return Diagnosis(f"uses a name that {top} lacks here", culprit.remedies.upgrade)
    path = module.replace(".", "/")
    if {f"{path}.py", f"{path}/__init__.py"} & set(provider.damaged_files() or ()):
        return Diagnosis(f"needs {module}, which {provider} has lost", _restore(provider))
    cause, upgrade = f"does not work with {provider}", culprit.remedies.upgrade
    if provider.name in FROM_THE_VENDOR or is_from_te:
        return Diagnosis(cause, f"{upgrade}  # or the release that was made for {provider}")
    for wanted in culprit.owner.unmet_requirements():
        if wanted.name == provider.name:
            return Diagnosis(f"needs {wanted}, and {provider} is installed", _install(wanted))
    # The error does not say which of the two is too old. An upgrade with nothing newer fails.
    remedy = _package_remedies(provider, culprit.torch).upgrade
    if not (culprit.is_te or culprit.owner.name in FROM_THE_VENDOR):
        remedy = f"{upgrade} || {remedy}"
    return Diagnosis(cause, f"{remedy}  # or install an older {provider.name}")


def _unmet_requirement(culprit: Culprit, match: re.Match[str]) -> Diagnosis | None:
    """A requirement that the error names. Others, like torch's cuBLAS pin, do no harm."""
    words = re.split(r"[^\w-]+", match.string.lower().replace("_", "-"))
    for wanted in culprit.owner.unmet_requirements():
        if wanted.name in words:
            found = owner_named(wanted.name)
            cause = f"needs {wanted}, and {found or 'none'} is installed"
            keeps_torch = wanted.name == "torch" and found
            return Diagnosis(cause, culprit.remedies.rebuild if keeps_torch else _install(wanted))
    return None


def _no_gpu(culprit: Culprit, match: re.Match[str]) -> Diagnosis:
    names = [f"{prefix}_VISIBLE_DEVICES" for prefix in ("HIP", "ROCR", "CUDA")]
    remedy = (
        "rocm-smi || nvidia-smi  # run where this lists a GPU; a container needs "
        "--device /dev/kfd --device /dev/dri, or --gpus all"
    )
    if hiding := [name for name in names if name in os.environ]:
        remedy = f"unset {' '.join(hiding)}  # or run on a machine with a GPU"
    return Diagnosis("needs a GPU to import, and no GPU is visible", remedy)


def _install(*requirements: Requirement | str) -> str:
    return "pip install " + " ".join(f'"{wanted}"' for wanted in requirements)


def _restore(owner: Owner) -> str:
    return f"pip install --force-reinstall --no-deps {owner.name}=={owner.release}"


# Each row is a pattern for the error and its diagnosis. The first row that answers wins.
_SYMPTOMS: tuple[tuple[str, _Symptom], ...] = (
    (NO_GPU, _no_gpu),
    (
        r"undefined symbol: cublas",
        _too_old(
            "was built against a newer cuBLAS than the one that is loaded",
            "libcublasLt",
            "nvidia-cublas>=13.2,<14",
            advised="nvidia-cublas>=13.8.1,<14",  # those before it have known faults
        ),
    ),
    (
        r"requires cuDNN (?P<least>\d+(\.\d+)*)",
        _too_old("needs cuDNN {least} or later", "libcudnn", "nvidia-cudnn-cu{cuda}>={least}"),
    ),
    (
        r"undefined symbol: nccl",
        _too_old(
            "needs a newer NCCL than the one that is loaded", "libnccl", "nvidia-nccl-cu{cuda}"
        ),
    ),
    (
        r"undefined symbol: __nvJitLink\w+_12_",
        _too_old(
            "needs a newer nvJitLink than the one that is loaded",
            "libnvJitLink",
            "nvidia-nvjitlink-cu12",
        ),
    ),
    (r"lib(torch|c10)_(?P<kind>cuda|hip)\.so", _torch_library),
    (
        r"undefined symbol: _Z\w*?(3c10|2at|5torch)|operator \w+::\w+ does not exist",
        _says("was compiled for another torch (an ABI mismatch)", "{rebuild}"),
    ),
    (
        r"version mismatch|Multiple\s+(core packages|files) found|find `transformer.engine` PyPI",
        _says("is a mix of different Transformer Engine builds", "{reinstall}", only_te=True),
    ),
    (
        r"^StopIteration|shared object file for Transformer Engine torch|PyPI package but not",
        _says("is incomplete: its PyTorch extension is not installed", "{reinstall}", only_te=True),
    ),
    (
        r"ROCm [\d.]+ is detected but the library is built for (?P<built>\d+(\.\d+)*)",
        _says("was built for ROCm {built}, and another major version is installed", "{rebuild}"),
    ),
    (
        r"(?P<needed>GLIBC(XX)?_[\d.]+)' not found",
        _says("needs {needed}, which this system lacks", "{from_source}"),
    ),
    (rf"\blib(?P<name>[\w.+-]+?)\.so(?P<version>[.\d]*){_NOT_FOUND}", _missing_library),
    (rf"(?P<name>{_TOOLKIT}) shared object", _missing_library),
    (rf"ldconfig -p \| grep \\?'lib(?P<name>{_TOOLKIT})", _missing_library),
    (r"No module named '(?P<module>\w+)'", _missing_module),
    (r"No module named '(?P<module>\w+\.[\w.]+)'", _missing_name),
    (r"cannot import name '\w+' from (partially \w+ module )?'(?P<module>[\w.]+)'", _missing_name),
    (r"module '(?P<module>[\w.]+)' has no attribute", _missing_name),
    (
        r"it hung for",
        _says(
            "does not finish importing",
            "compat doctor --timeout 600  # if the disk is slow; otherwise: {rebuild}",
        ),
    ),
    ("", _unmet_requirement),
)
