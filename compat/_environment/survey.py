"""`probe`: the whole report, and the versions of the loaded BLAS and cuDNN."""

import ctypes
import functools
import re
import sys
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from compat._environment.distributions import parse_version
from compat._environment.gpus import CHECK_THE_DRIVER, find_gpus
from compat._environment.importing import Failure, text_of
from compat._environment.libraries import loaded_library
from compat._environment.packages import find_flash_attn, find_package, load_package, load_te
from compat._environment.report import Blas, Report

PYTHON = Version(".".join(map(str, sys.version_info[:3])))


@functools.cache
def probe() -> Report:
    """Report what is installed, and whether Transformer Engine works. Never raises.

    The first call imports torch and TE and queries the GPUs; later calls return the same report.
    """
    te, torch = load_te(), load_package("torch")
    try:
        gpus = find_gpus()
    except Exception as error:
        problem = f"It cannot query its GPUs ({Failure.of(error).description})"
        gpus, torch = (), replace(torch, problem=problem, remedy=CHECK_THE_DRIVER)
    return Report(
        python=PYTHON,
        te=te,
        torch=torch,
        triton=find_package("triton"),
        transformers=find_package("transformers"),
        peft=find_package("peft"),
        blas=find_blas(),
        gpus=gpus,
        flash_attn=find_flash_attn(),
        cudnn=find_cudnn(),
        megatron_core=find_package("megatron.core"),
    )


@functools.cache
def find_blas() -> Blas | None:
    """The BLAS that torch has loaded. Asks the library, since installed copies often differ."""
    torch = load_package("torch")
    if torch.state != "ready":
        return None
    if torch.vendor == "cuda":
        return Blas("cuBLASLt", _cublaslt_version())
    if torch.vendor == "rocm":
        # hipblasLtGetVersion needs a handle, and so a context. The file's name has the version.
        path = loaded_library("libhipblaslt")
        return Blas("hipBLASLt", parse_version(path.partition(".so.")[2]) if path else None)
    on_cpu = re.search(r"BLAS_INFO=(\w+)", sys.modules["torch"].__config__.show())
    return Blas(on_cpu[1]) if on_cpu else None


def find_cudnn() -> Version | None:
    """The cuDNN that torch has loaded. It is not asked: a damaged one aborts the process."""
    path = loaded_library("libcudnn") if load_package("torch").vendor == "cuda" else None
    if path is None:
        return None
    number = path.rpartition(".so")[2].lstrip(".")
    if number.count(".") < 2:  # a wheel's file has only the major version in its name
        header = text_of(Path(path).parent.parent / "include/cudnn_version.h")
        parts = re.findall(r"#define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) (\d+)", header)
        number = ".".join(parts) or number
    return parse_version(number)


def _cublaslt_version() -> Version | None:
    path = loaded_library("libcublasLt")
    if path is None:
        return None
    try:
        number = ctypes.CDLL(path).cublasLtGetVersion()
    except (OSError, AttributeError):  # replaced on disk since it was loaded, or a stub
        return None
    return Version(f"{number // 10000}.{number // 100 % 100}.{number % 100}")
