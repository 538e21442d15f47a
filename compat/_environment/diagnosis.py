"""Turns a failed Transformer Engine import into a cause and the command that fixes it."""

import re
from pathlib import Path
from typing import NamedTuple

from compat._environment.report import Package, TransformerEngine


class _Symptom(NamedTuple):
    pattern: str
    cause: str
    remedy: str


INSTALL_GPU_TORCH = "pip install --force-reinstall torch  # from your GPU vendor's index"
_REINSTALL = "{reinstall}"
_REBUILD = "{rebuild}"

# The first match wins. Causes and remedies can name a pattern's groups.
_SYMPTOMS = (
    _Symptom(
        r"undefined symbol: cublas",
        "It was built against a newer cuBLAS than the one that is loaded",
        'pip install "nvidia-cublas>=13.2,<14"',
    ),
    _Symptom(
        r"lib(torch|c10)_(cuda|hip)\.so",
        "Its PyTorch extension needs a GPU build of torch, and this is not one",
        INSTALL_GPU_TORCH,
    ),
    _Symptom(
        r"undefined symbol: _Z\w*?(3c10|2at|5torch)",
        "Its PyTorch extension was compiled for another torch (an ABI mismatch)",
        _REBUILD,
    ),
    _Symptom(
        r"version mismatch|Multiple\s+(core packages|files) found",
        "Parts of different Transformer Engine builds are installed together",
        _REINSTALL,
    ),
    _Symptom(
        r"^StopIteration|shared object file for Transformer Engine torch|PyPI package but not",
        "Its PyTorch extension is not installed",
        _REINSTALL,
    ),
    _Symptom(
        r"requires cuDNN (?P<least>\d+(\.\d+)*)",
        "It needs cuDNN {least} or later",
        'pip install "nvidia-cudnn-cu{cuda}>={least}"',
    ),
    _Symptom(
        r"libnccl\.so|undefined symbol: nccl",
        "It cannot load a recent enough NCCL",
        "pip install --upgrade nvidia-nccl-cu{cuda}  # and import torch before TE",
    ),
    _Symptom(
        r"libcudnn|cudnn shared object",
        "It cannot find cuDNN",
        "pip install nvidia-cudnn-cu{cuda}",
    ),
    _Symptom(
        r"(?P<library>nvrtc|curand|cublas|cudart)(\w*\.so| shared object|')",
        "It cannot find the CUDA library {library}",
        "export CUDA_HOME=/path/to/cuda-{cuda}  # a CUDA toolkit that has lib{library}",
    ),
    _Symptom(
        r"ROCm [\d.]+ is detected but the library is built for (?P<built>\d+(\.\d+)*)",
        "It was built for ROCm {built}, and another major version is installed",
        _REINSTALL,
    ),
    _Symptom(
        r"(?P<needed>GLIBC(XX)?_[\d.]+)' not found",
        "Its wheel needs {needed}, which this system lacks",
        "{from_source}",
    ),
    _Symptom(
        r"(?P<library>lib[\w.+-]+): cannot open shared object",
        "It cannot find {library}",
        "export LD_LIBRARY_PATH=/path/to/lib:$LD_LIBRARY_PATH  # the folder with {library}",
    ),
    _Symptom(
        r"No module named '(?!transformer_engine|torch\b)(?P<module>\w+)'",
        "It needs the Python package {module}",
        "pip install {module}",
    ),
    _Symptom(
        r"^it hung",
        "Importing it does not finish",
        "compat doctor --timeout 600  # if the disk is slow; otherwise: {reinstall}",
    ),
    _Symptom("", "It fails to import", _REINSTALL),
)

_SOURCES = {
    "cuda": "git+https://github.com/NVIDIA/TransformerEngine.git@stable",
    "rocm": "git+https://github.com/ROCm/TransformerEngine.git",
}


def diagnose(
    te: TransformerEngine, directory: Path | None, torch: Package, failure: str
) -> tuple[str, str]:
    """The problem, with upstream's own words at its end, and a shell command that fixes it."""
    words = _commands(te, torch)
    symptom = _visible_symptom(te, directory, torch)
    if symptom is None:
        matches = ((each, re.search(each.pattern, failure)) for each in _SYMPTOMS)
        symptom, match = next((each, match) for each, match in matches if match)
        words |= match.groupdict()
    return f"{symptom.cause.format(**words)} ({failure})", symptom.remedy.format(**words)


def _visible_symptom(
    te: TransformerEngine, directory: Path | None, torch: Package
) -> _Symptom | None:
    """Causes that the install shows directly; each release words their errors differently."""
    if torch.state != "ready":
        remedy = torch.remedy or INSTALL_GPU_TORCH
        return _Symptom("", f"It needs torch, which is {torch.state}", remedy)
    if torch.vendor not in (None, te.vendor):
        return _Symptom("", f"It is built for {te.vendor} and torch for {torch.vendor}", _REINSTALL)
    if directory is None:
        return _Symptom("", "Its Python package is missing", _REINSTALL)
    folders = (directory, directory / "wheel_lib", directory.parent)
    has_core = any(any(folder.glob("libtransformer_engine*.so")) for folder in folders)
    if not has_core and [each.name for each in te.distributions] == ["transformer-engine"]:
        return _Symptom("", "Only its empty meta package is installed", _REINSTALL)
    return None


def _commands(te: TransformerEngine, torch: Package) -> dict[str, str]:
    """The commands and values that remedies are made of, for this install."""
    vendor = torch.vendor or te.vendor or "cuda"
    names = " ".join(each.name for each in te.distributions)
    uninstall = f"pip uninstall -y {names} && " if names else ""
    install = "pip install --no-build-isolation"
    from_source = f"{uninstall}NVTE_FRAMEWORK=pytorch {install} {_SOURCES[vendor]}"
    reinstall = rebuild = from_source
    # Only NVIDIA's releases are on PyPI.
    if vendor == "cuda" and te.version and not (te.version.local or te.version.is_devrelease):
        release = f'"transformer-engine[pytorch]=={te.version}"'
        reinstall = f"{uninstall}{install} {release}"
        rebuild = f"{uninstall}NVTE_PYTORCH_FORCE_BUILD=TRUE {install} --no-cache-dir {release}"
    cuda = re.search(r"cu(1\d)", f"{names} {torch.version}")
    return {
        "reinstall": reinstall,
        "rebuild": rebuild,
        "from_source": from_source,
        "cuda": cuda[1] if cuda else "12",
    }
