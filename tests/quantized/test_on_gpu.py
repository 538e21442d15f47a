"""What only a GPU shows: memory, syncs, graphs, and the kernel that quantizes rows."""

import pytest
import torch

import compat
from compat._selftest.cases.quantized import GROUPS, Runner, uneven
from tests.quantized.comparing import same_bytes

pytestmark = pytest.mark.gpu


@pytest.fixture
def auto(format):
    return Runner("auto", "cuda", torch.bfloat16, format)


def test_the_gpu_quantizes_as_the_cpu_does(format):
    weight = uneven(3, 416, 160)
    weight[0, 5, 5] = torch.inf
    on_cpu = compat.quantize(weight, format)
    assert same_bytes(compat.quantize(weight.cuda(), format), on_cpu)
    assert same_bytes(on_cpu.cuda(), on_cpu)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("k", [7, 2880, 14336])
def test_rows_are_quantized_as_weights_are(format, k):
    from compat._backends.kernels.operands import Packing
    from compat._backends.kernels.quantize import QuantizeRows

    x = uneven(1, k, 37, device="cuda")[0].T.contiguous()
    x[3], offs = 0, torch.tensor([37], device="cuda")
    packed = compat.quantize(x[:, :, None], format)._packed
    qdata, scales = packed.qdata, packed.scales
    packing = Packing(packed.format, qdata.shape[2], scales.shape[1])
    rows, block_scales, row_scales = QuantizeRows(x.device, 1, k, packing)(x, offs)
    ours = rows, row_scales[:, None] if format == "fp8" else block_scales
    assert torch.equal(ours[0].view(torch.uint8), qdata[:, 0].view(torch.uint8))
    assert torch.equal(ours[1], scales[..., 0])


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_weight_is_never_expanded_whole(auto, backend):
    run = auto._replace(backend=backend)
    x, weight, offs, _ = run.operands([2] * 64, 2048, 1536, bias=False)
    run(x, weight, offs).sum().backward()  # so that BLAS has its workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(x, weight, offs).sum().backward()
    one_expert = 2048 * 1536 * 2
    assert torch.cuda.max_memory_allocated() - before < one_expert * (
        1 if backend == "auto" else 12
    )


@pytest.mark.parametrize("rows", [24, 200, 500])
def test_a_full_gpu_gives_the_same_bits_every_time(auto, rows):
    """A race between a step's decoding and the last one's MMA shows only under load."""
    x, weight, offs, _ = operands = auto.operands([rows] * 32, 2048, 1536, bias=False)
    auto.check(*operands)
    steps = [(out := auto(x, weight, offs), *torch.autograd.grad(out, x, out)) for _ in range(20)]
    assert all(all(map(torch.equal, step, steps[0])) for step in steps)


def test_float16_and_a_long_sum(auto):
    half = auto._replace(dtype=torch.float16)
    half.check(*half.operands(GROUPS, 416, 160))
    auto.check(*auto.operands([70, 130], 14336, 256))


def test_a_cuda_graph_follows_new_offsets(auto):
    x, weight, offs, bias = auto.operands()

    def step():
        out = auto(x, weight, offs, bias)
        return out.detach(), torch.autograd.grad(out.square().sum(), [x, bias])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    offs.copy_(torch.tensor([20, 20, 21, 40, 60]))
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


def test_wrong_offsets_reach_nothing_out_of_bounds(auto):
    x, weight, offs, _ = auto.operands(bias=False)
    expected = auto(x, weight, offs)
    auto(x, weight, offs.new_tensor([10**9, -5, 70, 3, 10**6])).sum().backward()
    assert torch.equal(auto(x, weight, offs), expected)


@pytest.mark.xdist_group("huge")
def test_more_than_2_to_the_31_elements(auto):
    x, last, offs, _ = auto.operands([40], 4096, 4096, bias=False)
    many = compat.quantize(x.new_zeros(1, 1, 1).expand(260, 4096, 4096), auto.format)
    many[-1:].copy_(last)
    rows = torch.cat([x.new_zeros(2**19, 4096), x])
    ends = torch.cat([offs.new_full((259,), 2**19), offs + 2**19])
    results = auto(rows, many, ends)[-40:], auto(x, last, offs)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in results))
