"""The expert block on quantised weights, against the plain reference on their values."""

import pytest
import torch

import compat
from compat._backends.grouped_gemm.backend import Problem
from compat._registry.kernel_support import has_matrix_units_for
from tests.experts.cases import Case, error, in_float64, with_gradients

SMALL = {"tokens": 24, "top_k": 2, "experts": 3, "hidden": 48, "inner": 80}
CASES = {
    "lora": Case(**SMALL, up_rank=8, down_rank=24),
    "gpt-oss": Case("gpt-oss", **SMALL, up_rank=16, has_bias=True, is_transposed=True),
    "ungated": Case("relu2", **SMALL),
    "wide": Case(tokens=700, hidden=416, inner=1856, up_rank=16, down_rank=16),
}


def operands(case, device, dtype, format):
    """With quantised weights, and with their values."""
    tensors = case.tensors(device, dtype)
    for name in ("up", "down"):
        stored = tensors[name]
        made = compat.quantize(stored if case.is_transposed else stored.mT, format)
        tensors[name] = made if case.is_transposed else made.mT
    return tensors, {name: compat.dequantize(each) for name, each in tensors.items()}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_block_of_the_values(run, name):
    if run.device == "cpu" and name == "wide":
        pytest.skip("takes minutes")
    case = CASES[name]
    tensors, plain = operands(case, run.device, run.dtype, run.format)
    index, exact = case.index(run.device), in_float64(plain)
    index[0, 0] = case.experts  # a placeholder
    actual = with_gradients(case.block(tensors, index, run.backend), tensors)
    expected = with_gradients(case.reference(exact, index), exact)
    gpu = Problem.of(tensors["x"], 0, 0).gpu
    rounds_rows = run.backend != "torch" and has_matrix_units_for(run.format, gpu)
    limit = (0.25 if run.format == "nvfp4" else 0.07) if rounds_rows else 0.012
    assert actual.keys() == expected.keys()
    for key, value in actual.items():
        jumps = name == "gpt-oss" and (key == "x" or "up" in key)  # at the clamp
        assert error(value, expected[key]) < limit + jumps * (0.12 + limit), key


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_compiles_as_one_graph(device, few_slots):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("needs the interpreter")
    case = CASES["lora"]
    tensors, _ = operands(case, device, torch.float16, "nvfp4")
    index, backend = case.index(device), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(case.block, backend=backend, fullgraph=True)
    results = [
        with_gradients(each(tensors, index, "triton"), tensors) for each in (compiled, case.block)
    ]
    torch.testing.assert_close(*results)
