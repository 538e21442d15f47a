import subprocess
import sys

import pytest

import compat
from compat._environment import gpus

pytestmark = pytest.mark.gpu


def test_the_probe_creates_no_context():
    code = "import compat, torch; compat.probe(); print(torch._C._cuda_hasPrimaryContext(0))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_torch_and_the_driver_name_the_same_architecture():
    listed = {gpu.arch for gpu in gpus._nvidia_gpus() + gpus._amd_gpus()}
    assert compat.probe().gpus[0].arch in listed


@pytest.mark.te
def test_the_blas_version_is_the_one_that_te_sees():
    report = compat.probe()
    if report.te.vendor != "cuda":
        pytest.skip("only NVIDIA's build reports it")
    major, minor, patch = report.blas.version.release
    seen = compat.resolve("transformer_engine_torch.get_cublasLt_version")()
    assert seen == major * 10000 + minor * 100 + patch


def test_the_cudnn_version_is_the_one_that_torch_sees():
    import torch

    if compat.probe().torch.vendor != "cuda":
        pytest.skip("ROCm has no cuDNN")
    # torch.backends.cudnn.version() raises where the loaded one is older than torch's own.
    assert compat.probe().cudnn.release[:3] == tuple(torch._C._cudnn.getRuntimeVersion())
