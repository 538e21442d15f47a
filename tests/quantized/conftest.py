from importlib import import_module

import pytest
import torch

import compat
from compat._environment.gpus import torch_gpu
from compat._selftest.cases.quantized import FORMATS, Runner

# `triton/ARCH` runs that GPU's kernels and tiles on an H100, with its scaled instruction emulated.
ON_GPU = (
    *("triton", "torch", "cublaslt", "hipblaslt"),
    *("triton/sm_80", "triton/sm_100", "triton/gfx942", "triton/gfx950"),
)


def emulate_scaled_instructions(monkeypatch):
    if torch_gpu(0).arch != "sm_90":
        pytest.skip("other GPUs' kernels are tried on Hopper")
    stand_in = import_module("tests.quantized.emulation").dot_scaled  # which needs Triton
    monkeypatch.setattr("compat._backends.kernels.mainloops._dot_scaled", stand_in)


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture(
    params=[
        "cpu-torch",
        pytest.param("cpu-triton", marks=pytest.mark.slow),  # in the interpreter
        *(pytest.param(f"cuda-{name}", marks=pytest.mark.gpu) for name in ON_GPU),
    ]
)
def run(request, format, monkeypatch, pose_as, dirty_memory, quick_interpreter):
    device, _, variant = request.param.partition("-")
    name, _, arch = variant.partition("/")
    if arch:
        emulate_scaled_instructions(monkeypatch)
        pose_as(arch)
    # Triton's interpreter has no BF16 arithmetic.
    runner = Runner(name, device, torch.bfloat16 if device == "cuda" else torch.float16, format)
    explanation = compat.explain_grouped_mm(*runner.operands([1])[:3], backend=name)
    if explanation.backend is None:
        pytest.skip("; ".join(explanation.obstacles[name]))
    return runner
