"""The kernels under wrong offsets, which the public call lets through only from a GPU."""

import os

import pytest
import torch

import compat
from compat._backends.kernels.configs import TileConfig
from compat._selftest.cases.grouped_gemm import spread
from tests.grouped_gemm.test_on_gpu import BAD_OFFSETS

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.mark.parametrize("ends", BAD_OFFSETS, ids=str)
@pytest.mark.parametrize(
    ("device", "variant"),
    [
        ("cpu", "pointers"),
        pytest.param("cuda", "pointers", marks=pytest.mark.gpu),
        pytest.param("cuda", "tma", marks=pytest.mark.gpu),
    ],
)
def test_the_whole_output_is_written_and_nothing_around_it(device, variant, ends):
    if (device == "cpu") != INTERPRETED:
        pytest.skip("Triton either interprets or compiles")
    if variant == "tma" and compat.probe().gpus[0].arch != "sm_90":
        pytest.skip("needs Hopper")
    from compat._backends.kernels.gemm import Gemm
    from compat._backends.kernels.wgrad import Wgrad

    def fenced(*shape, value=1.0):
        return spread(torch.full(shape, value, device=device, dtype=torch.float16), 0, margin=256)

    offs = torch.tensor(ends, device=device)
    config, tma = TileConfig(64, 64, 32, num_warps=4, num_stages=2), variant == "tma"
    rows, matrices = fenced(150, 48, value=torch.nan), fenced(3, 32, 48, value=torch.nan)
    Gemm(fenced(150, 32), fenced(3, 32, 48), offs, fenced(3, 48), rows).launch_with(config, tma)
    Wgrad(fenced(150, 32), fenced(150, 48), offs, matrices).launch_with(config, tma)
    for out in (rows, matrices):
        assert out.isfinite().all()
        assert out._base.isfinite().sum() == out.numel()
