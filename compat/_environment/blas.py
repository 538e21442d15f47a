"""Names the BLAS library that this process has loaded."""

import ctypes
import functools
import re

from packaging.version import Version

from compat._environment.distributions import parse_version
from compat._environment.libraries import loaded_library
from compat._environment.packages import load_package
from compat._environment.report import Blas


@functools.cache
def find_blas() -> Blas | None:
    """Asks the loaded library, since pip's and the system's copies often differ."""
    torch = load_package("torch")
    if torch.state != "ready":
        return None
    if torch.vendor == "cuda":
        return Blas("cuBLASLt", _cublaslt_version())
    if torch.vendor == "rocm":
        # hipblasLtGetVersion needs a handle, and so a context. The file's name has the version.
        path = loaded_library("libhipblaslt")
        return Blas("hipBLASLt", parse_version(path.partition(".so.")[2]) if path else None)
    return _cpu_blas()


def _cublaslt_version() -> Version | None:
    path = loaded_library("libcublasLt")
    if path is None:
        return None
    try:
        number = ctypes.CDLL(path).cublasLtGetVersion()
    except (OSError, AttributeError):  # replaced on disk since it was loaded, or a stub
        return None
    return Version(f"{number // 10000}.{number // 100 % 100}.{number % 100}")


def _cpu_blas() -> Blas | None:
    import torch

    found = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
    return Blas(found[1]) if found else None
