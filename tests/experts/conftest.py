import pytest
import torch

import compat
from compat._selftest.cases.expert_block import Runner

# `triton/ARCH` runs the kernels on pointers, in that GPU's tile configs, on the GPU at hand.
ON_GPU = ("auto", "torch", "cublaslt", "hipblaslt", "triton/gfx950")


@pytest.fixture(
    params=[
        "cpu-torch",
        pytest.param("cpu-triton", marks=pytest.mark.slow),  # in the interpreter
        *(pytest.param(f"cuda-{name}", marks=pytest.mark.gpu) for name in ON_GPU),
    ]
)
def run(request, pose_as, dirty_memory, quick_interpreter):
    device, _, variant = request.param.partition("-")
    name, _, arch = variant.partition("/")
    if arch:
        pose_as(arch)
    # Triton's interpreter has no BF16 arithmetic.
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    x, offs = torch.zeros(1, 16, 16, device=device, dtype=dtype), torch.tensor([16])
    explanation = compat.explain_grouped_mm(x[0], x, offs, backend=name)
    if explanation.backend is None:
        pytest.skip("; ".join(explanation.obstacles[name]))
    return Runner(name, device, dtype)
