"""What the public calls do not reach: wrong offsets on a CPU, and a wgrad that accumulates."""

import pytest
import torch

import compat
from compat._selftest.cases.grouped_gemm import placed, spread
from tests.conftest import HAS_GPU
from tests.grouped_gemm.test_on_gpu import BAD_OFFSETS

pytest.importorskip("triton")
from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.operands import Layout, Weight, layout_of, listed
from compat._backends.kernels.wgrad import Wgrad

HALF = torch.float16


@pytest.fixture(
    params=[
        "cpu-pointers",
        "cpu-tma",
        *(pytest.param(f"cuda-{access}", marks=pytest.mark.gpu) for access in ("pointers", "tma")),
    ]
)
def device(request, pose_as, quick_interpreter):
    kind, access = request.param.split("-")
    if (kind == "cuda") != HAS_GPU:
        pytest.skip("Triton either interprets or compiles")
    if request.param == "cuda-tma" and compat.probe().gpus[0].arch != "sm_90":
        pytest.skip("needs Hopper")
    if request.param != "cuda-pointers" or compat.probe().gpus[0].arch == "sm_90":
        pose_as("sm_90", tma=access == "tma")
    return torch.empty(0, device=kind).device


@pytest.mark.parametrize("ends", BAD_OFFSETS, ids=str)
def test_the_whole_output_is_written_and_nothing_around_it(device, ends):
    def fenced(*shape, value=1.0):
        return spread(torch.full(shape, value, device=device, dtype=HALF), 0, margin=256)

    offs, weight = torch.tensor(ends, device=device), fenced(3, 32, 48)
    rows, matrices = fenced(150, 48, value=torch.nan), fenced(3, 32, 48, value=torch.nan)
    x, grad = Layout.of_rows(32, HALF), Layout.of_rows(48, HALF)
    gemm = Gemm(device, x, layout_of(weight), zeroes_unused=True)
    gemm(fenced(150, 32), Weight(weight), offs, rows, bias=fenced(3, 48))
    wgrad = Wgrad(device, x, grad, layout_of(matrices))
    wgrad(fenced(150, 32), fenced(150, 48), offs, Weight(matrices))
    for out in (rows, matrices):
        assert out.isfinite().all()
        assert out._base.isfinite().sum() == out.numel()


@pytest.mark.parametrize("placement", ["stacked", "apart", "reversed"])
def test_a_wgrad_accumulates_into_float32(request, device, placement):
    if "cpu-tma" in request.node.name:
        pytest.skip("Triton's interpreter has no TMA reduction")
    torch.manual_seed(0)
    sizes, x, grad = [70, 0, 21], *(torch.randn(99, n, device=device).to(HALF) for n in (48, 272))
    start = torch.randn(3, 272, 48, device=device).mT * 1e3  # FP16 would lose the terms beside it
    buffers = start.clone() if placement == "stacked" else placed(start, placement)
    layout, out = (
        (layout_of(buffers), Weight(buffers)) if placement == "stacked" else listed(buffers)
    )
    wgrad = Wgrad(device, *(Layout.of_rows(n, HALF) for n in (48, 272)), layout, accumulates=True)
    for _ in range(2):
        wgrad(x, grad, torch.tensor(sizes, device=device).cumsum(0), out)
    groups = zip(x[:91].double().split(sizes), grad[:91].double().split(sizes), strict=True)
    expected = start + 2 * torch.stack([a.T @ b for a, b in groups])
    torch.testing.assert_close(torch.stack(list(buffers)).double(), expected, rtol=0, atol=2e-3)
