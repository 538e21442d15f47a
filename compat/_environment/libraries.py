"""Finds shared libraries: the copy that is loaded, and those in wheels and toolkits."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

_ROOT_VARIABLES = (
    "CUDNN_HOME",
    "CUDNN_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
    "NCCL_HOME",
    "ROCM_PATH",
    "ROCM_HOME",
    "CONDA_PREFIX",
)
_SYSTEM_ROOTS = (sys.prefix, "/usr/local/cuda*", "/opt/cuda", "/opt/rocm*")
# Neither list reaches `stubs` or `compat`, whose libraries load and then do not work.
_IN_SITE = ("nvidia/*/lib", "nvidia/*/*/lib", "*/lib")
_IN_ROOT = ("lib64", "lib", "targets/*/lib")


def loaded_library(name: str) -> str | None:
    """The path from which this process has loaded a library, such as "libcublasLt"."""
    try:
        mappings = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return None
    found = re.search(rf"/.*/{name}\.so[.\d]*", mappings)
    return found[0] if found else None


def installed_copies(name: str) -> list[Path]:
    """Every version of a library, such as "libcudnn", in wheels and then in toolkits."""
    files = (file for folder in _folders() for file in sorted(folder.glob(f"{name}.so*")))
    return list(dict.fromkeys(filter(os.path.isfile, files)))


def put_on_path(library: Path) -> str:
    """A shell command after which the loader takes this copy of a library."""
    folders = [Path(folder) for folder in os.getenv("LD_LIBRARY_PATH", "").split(":") if folder]
    if library.parent in folders[:1]:  # already first, so an RPATH overrides it
        return f"export {_prepend('LD_PRELOAD', library)}"
    return f"export {_prepend('LD_LIBRARY_PATH', library.parent)}"


def show_to_te(library: Path) -> str:
    """Like `put_on_path`, for a library that TE searches for itself, under a toolkit's root."""
    in_wheels = [folder for folder in library.parents[:4] if folder.name == "nvidia"]
    root, variable = library.parent.parent, "CUDNN_HOME"
    if not library.name.startswith("libcudnn"):
        # CUDA 12 has a wheel for each library, and TE looks for all of them under one root.
        root, variable = in_wheels[0] if in_wheels else root, "CUDA_HOME"
    return f"{put_on_path(library)} {variable}={shlex.quote(str(root))}"


def _prepend(variable: str, path: Path) -> str:
    return f"{variable}={shlex.quote(str(path))}${{{variable}:+:${variable}}}"


def _folders() -> Iterator[Path]:
    roots = [Path(root) for root in map(os.getenv, _ROOT_VARIABLES) if root]
    compilers = filter(None, map(shutil.which, ("nvcc", "hipcc")))
    roots += [Path(compiler).resolve().parents[1] for compiler in compilers]
    for pattern in _SYSTEM_ROOTS:
        roots += _matches(Path("/"), pattern.lstrip("/"))
    sites = [Path(site).absolute() for site in map(str, sys.path)]
    for base, pattern in (*product(sites, _IN_SITE), *product(roots, _IN_ROOT)):
        yield from _matches(base, pattern)


def _matches(base: Path, pattern: str) -> list[Path]:
    try:
        return [path for path in sorted(base.glob(pattern)) if os.access(path, os.R_OK | os.X_OK)]
    except (OSError, ValueError):
        return []
