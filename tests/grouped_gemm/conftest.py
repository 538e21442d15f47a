import pytest
import torch

import compat
from compat._selftest.cases.grouped_gemm import Runner

ON_CPU = ("auto", "torch", "registered")
# `triton/ARCH` runs the kernels without TMA, in that GPU's tile configs, on the GPU at hand.
ON_GPU = (
    *("auto", "torch", "triton", "cublaslt", "hipblaslt", "cublaslt_grouped", "registered"),
    *("triton/sm_90", "triton/sm_80", "triton/gfx942", "triton/gfx950"),
)


def careless_matmul(x, weight, offs):
    """A third party's backend, which does no more than `register_backend` asks."""
    out = x.new_empty(1, len(x), weight.shape[2])[0]
    for group, (start, end) in enumerate(zip([0, *offs], offs, strict=False)):
        out[start:end] = x[start:end] @ weight[group]
    return out


def careless_wgrad(left, right, offs):
    out = left.new_empty(len(offs), right.shape[1], left.shape[1]).mT
    for group, (start, end) in enumerate(zip([0, *offs], offs, strict=False)):
        if end > start:
            out[group] = left[start:end].T @ right[start:end]
    return out


@pytest.fixture(
    params=[
        *(f"cpu-{name}" for name in ON_CPU),
        pytest.param("cpu-triton", marks=pytest.mark.slow),  # in the interpreter
        *(pytest.param(f"cuda-{name}", marks=pytest.mark.gpu) for name in ON_GPU),
    ]
)
def run(request, pose_as, dirty_memory, quick_interpreter):
    """Each backend in turn; one that lists an obstacle is skipped for that reason."""
    device, _, variant = request.param.partition("-")
    name, _, arch = variant.partition("/")
    if arch:
        pose_as(arch, tma=False)
    # Triton's interpreter has no BF16 arithmetic.
    runner = Runner(name, device, torch.bfloat16 if device == "cuda" else torch.float16)
    with compat.register_backend("registered", careless_matmul, careless_wgrad):
        explanation = compat.explain_grouped_mm(*runner.operands([1])[:3], backend=name)
        if explanation.backend is None:
            pytest.skip("; ".join(explanation.obstacles[name]))
        yield runner
