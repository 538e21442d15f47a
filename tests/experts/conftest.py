import functools
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

import compat
from compat._backends.grouped_gemm import backend
from compat._environment.report import Gpu
from tests.experts.cases import error, in_float64, with_gradients

ON_CPU = ("triton", "torch")
# `triton/ARCH` runs the kernels on pointers, in that GPU's tiles, on the GPU at hand.
ON_GPU = ("auto", "torch", "cublaslt", "hipblaslt", "triton/gfx950")
TOLERANCES = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3}


class Runner(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def operands(self, case):
        return case.tensors(self.device, self.dtype), case.index(self.device)

    def check(self, case, tensors=None, index=None, block=None):
        if tensors is None:
            tensors, index = self.operands(case)
        block = block or functools.partial(case.block, backend=self.backend)
        actual, exact = with_gradients(block(tensors, index), tensors), in_float64(tensors)
        expected = with_gradients(case.reference(exact, index), exact)
        # Where rounding moves a value across a clamp or a kink, its slope jumps.
        jumps = case.gate in ("gpt-oss", "reglu")
        for name, value in actual.items():
            assert value.dtype == tensors.get(name, tensors["x"]).dtype
            limit = 0.12 if jumps and (name == "x" or "up" in name) else TOLERANCES[self.dtype]
            assert error(value, expected[name]) < limit, name
        return actual


@pytest.fixture(
    params=[
        *(f"cpu-{name}" for name in ON_CPU),
        *(pytest.param(f"cuda-{name}", marks=pytest.mark.gpu) for name in ON_GPU),
    ]
)
def run(request, monkeypatch, dirty_memory):
    device, _, variant = request.param.partition("-")
    name, _, arch = variant.partition("/")
    if arch:
        monkeypatch.setattr(backend, "torch_gpu", lambda index: Gpu(arch, arch, "rocm"))
    if request.param == "cpu-triton" and find_spec("triton"):  # it sums slots one by one
        monkeypatch.setattr("compat._backends.grouped_gemm.kernels.schedule._LEAST_SLOTS", 4)
    # Triton's interpreter has no BF16 arithmetic.
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    x, offs = torch.zeros(1, 16, 16, device=device, dtype=dtype), torch.tensor([16])
    explanation = compat.explain_grouped_mm(x[0], x, offs, backend=name)
    if explanation.backend is None:
        pytest.skip("; ".join(explanation.obstacles[name]))
    return Runner(name, device, dtype)
