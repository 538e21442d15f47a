"""Gathers the whole report."""

import functools
import sys
from dataclasses import replace

from packaging.version import Version

from compat._environment.blas import find_blas
from compat._environment.gpus import CHECK_THE_DRIVER, find_gpus
from compat._environment.importing import Failure
from compat._environment.packages import find_package, load_package
from compat._environment.report import Report
from compat._environment.te_build import load_te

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
    )
