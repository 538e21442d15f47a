"""The dense adapter's kernels against float64: on a GPU, and in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compat
from compat._backends.lora import gemm
from tests.lora.models import as_if_trained, lora_weights

pytest.importorskip("triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, dirty_memory):
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton does not interpret here")
        monkeypatch.setattr(
            gemm, "plan_for", lambda x, rank: gemm.Plan(x.device, x.shape[-1], rank)
        )
    elif compat.probe().gpus[0].arch != "sm_90":
        pytest.skip("other GPUs use torch's GEMMs")
    return request.param


@pytest.fixture
def launched(monkeypatch):
    names, run = [], gemm.Plan.run

    def recording_run(plan, name, *arguments):
        names.append(name)
        run(plan, name, *arguments)

    monkeypatch.setattr(gemm.Plan, "run", recording_run)
    return names


def adapted(device, inputs, outputs, r):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float16  # the interpreter lacks BF16
    layer = nn.Linear(inputs, outputs, device=device, dtype=dtype)
    compat.apply_lora(layer, "all-linear", r=r, alpha=3 * r, dtype=dtype)
    return as_if_trained(layer)


def step(layer, x, grad, run=None):
    out = (run or layer)(x)
    return [out, *torch.autograd.grad(out, [x, *lora_weights(layer)], grad.to(out.dtype))]


def worst_error(layer, x, grad):
    a, b = lora_weights(layer)
    weight = layer.weight.double() + 3 * b.double() @ a.double()
    expected = step(layer, x, grad, lambda x: F.linear(x.double(), weight, layer.bias.double()))
    pairs = zip(step(layer, x, grad), expected, strict=True)
    return torch.stack([(own.double() - true).norm() / true.norm() for own, true in pairs]).max()


def sample(layer, *shape):
    return [layer.weight.new_empty(*shape, size).normal_() for size in layer.weight.shape[::-1]]


@pytest.mark.parametrize(("r", "launches"), [(1, 4), (8, 4), (16, 4), (24, 4), (64, 2), (65, 0)])
def test_every_rank_and_any_number_of_rows(device, launched, r, launches):
    if launches == 0 and device == "cpu":
        pytest.skip("the rank's limit is part of the GPU's plan")
    layer = adapted(device, 528, 1040, r)
    for shape in [(1024,), (3, 701), (2, 4096)] if device == "cuda" else [(1,), (2, 67)]:
        x, grad = sample(layer, *shape)
        assert worst_error(layer, x.requires_grad_(), grad) < 0.008
        assert len(launched) == launches
        launched.clear()


def test_strided_and_unaligned_operands(device):
    layer, rows = adapted(device, 32, 48, 16), 2048 if device == "cuda" else 40
    x, grad = sample(layer, rows)
    shifted = x.new_zeros(x.numel() + 1)[1:].view_as(x).copy_(x)
    for own_x, own_grad in [(shifted, grad), (x.T.contiguous().T, grad[:1].expand_as(grad))]:
        assert worst_error(layer, own_x.requires_grad_(), own_grad) < 0.008


@pytest.mark.gpu
def test_results_repeat_exactly_in_a_cuda_graph_too():
    layer = adapted("cuda", 1024, 2048, 16)
    x, grad = sample(layer, 4096)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        expected = [tensor.detach() for tensor in step(layer, x.requires_grad_(), grad)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step(layer, x, grad)
    graph.replay()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_more_than_two_billion_elements():
    layer = adapted("cuda", 16, 8192, 16)
    x, grad = sample(layer, 1024)
    expected, count = step(layer, x.requires_grad_(), grad), 2**18 + 1024
    many = F.pad(x.detach(), (0, 0, count - 1024, 0)).requires_grad_()
    out, x_grad, *others = step(layer, many, F.pad(grad, (0, 0, count - 1024, 0)))
    for own, true in zip([out[-1024:], x_grad[-1024:], *others], expected, strict=True):
        assert (own - true).norm() < 0.01 * true.norm()
