"""Gathers the whole report."""

import functools
import sys

from packaging.version import Version

from compat._environment.blas import find_blas
from compat._environment.gpus import find_gpus
from compat._environment.packages import find_package, load_package
from compat._environment.report import Report
from compat._environment.te_build import load_te

PYTHON = Version(".".join(map(str, sys.version_info[:3])))


@functools.cache
def probe() -> Report:
    """Report what is installed, and whether Transformer Engine works. Never raises.

    The first call imports torch and TE and queries the GPUs; later calls return the same report.
    """
    return Report(
        python=PYTHON,
        te=load_te(),
        torch=load_package("torch"),
        triton=find_package("triton"),
        transformers=find_package("transformers"),
        peft=find_package("peft"),
        blas=find_blas(),
        gpus=find_gpus(),
    )
