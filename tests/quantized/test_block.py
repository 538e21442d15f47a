"""The expert block on quantized weights, under torch.compile."""

import pytest
import torch

from compat._selftest.cases.expert_block import with_gradients
from compat._selftest.cases.experts import SMALL, with_quantized_weights


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_it_compiles_as_one_graph(device, quick_interpreter):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("needs the interpreter")
    case = SMALL
    tensors = with_quantized_weights(case, device, torch.float16, "nvfp4")
    topk_ids, backend = case.topk_ids(device), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(case.block, backend=backend, fullgraph=True)
    results = [
        with_gradients(block(tensors, topk_ids, "triton"), tensors)
        for block in (compiled, case.block)
    ]
    torch.testing.assert_close(*results)
