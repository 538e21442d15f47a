"""The dense adapter's kernels against float64: on a GPU, and in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compat
from compat._backends.kernels.launch import Launch
from compat._backends.lora import gemm, one_node
from tests.lora.models import as_if_trained, lora_weights

pytest.importorskip("triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, dirty_memory):
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton does not interpret here")
        monkeypatch.setattr(gemm, "kernel_device", lambda *_: torch.device("cpu"))
        monkeypatch.setattr(gemm, "_MIN_ROWS", 1)
        for module in (gemm, one_node):  # so that no other test finds these plans
            monkeypatch.setattr(module, "_plan", module._plan.__wrapped__)
    elif compat.probe().gpus[0].arch != "sm_90":
        pytest.skip("other GPUs use torch's GEMMs")
    return request.param


@pytest.fixture(params=[1, 2])
def nodes(request, monkeypatch):
    monkeypatch.setattr(one_node, "_MAX_ELEMENTS", 2**62 if request.param == 1 else 0)
    return request.param


@pytest.fixture
def launched(monkeypatch):
    launches, call = [], Launch.__call__

    def recording_call(launch, *operands):
        launches.append(launch)
        call(launch, *operands)

    monkeypatch.setattr(Launch, "__call__", recording_call)
    return launches


def adapted(device, inputs, outputs, r, lora_dtype=None):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float16  # the interpreter lacks BF16
    layer = nn.Linear(inputs, outputs, device=device, dtype=dtype)
    compat.apply_lora(layer, "all-linear", r=r, alpha=3 * r, dtype=lora_dtype or dtype)
    return as_if_trained(layer)


def step(layer, x, grad, run=None):
    out = (run or layer)(x)
    wanted = [tensor for tensor in (x, *lora_weights(layer)) if tensor.requires_grad]
    return [out, *torch.autograd.grad(out, wanted, grad.to(out.dtype))]


def worst_error(layer, x, grad, run=None):
    a, b = lora_weights(layer)
    weight = layer.weight.double() + 3 * b.double() @ a.double()
    expected = step(layer, x, grad, lambda x: F.linear(x.double(), weight, layer.bias.double()))
    pairs = zip(step(layer, x, grad, run), expected, strict=True)
    return torch.stack([(own.double() - true).norm() / true.norm() for own, true in pairs]).max()


def sample(layer, *shape):
    return [layer.weight.new_empty(*shape, size).normal_() for size in layer.weight.shape[::-1]]


@pytest.mark.parametrize("r", [1, 8, 16, 24, 64, 65])
def test_every_rank_and_any_number_of_rows(device, nodes, launched, r):
    if r > 64 and device == "cpu":
        pytest.skip("the rank's limit is part of the GPU's plan")
    layer = adapted(device, *((528, 1040) if device == "cuda" else (272, 528)), r)
    launches = 0 if r > 64 else 3 if nodes == 1 else 4 if r <= 32 else 2
    for shape in [(1024,), (3, 701), (2, 4500)] if device == "cuda" else [(1,), (2, 67)]:
        x, grad = sample(layer, *shape)
        assert worst_error(layer, x.requires_grad_(), grad) < 0.008
        assert len(launched) == launches
        launched.clear()


@pytest.mark.parametrize("needs_dgrad", [True, False])
@pytest.mark.parametrize("trains_bias", [True, False], ids=["after the base", "with the base"])
@pytest.mark.parametrize("lora_dtype", [None, torch.float32])
def test_a_small_step_is_three_launches(device, launched, lora_dtype, trains_bias, needs_dgrad):
    layer = adapted(device, 144, 80, 16, lora_dtype)
    layer.bias.requires_grad_(trains_bias)
    run = torch.autocast(device, layer.weight.dtype, enabled=bool(lora_dtype))(layer)
    for shape in [(), (7,), (2, 131)]:
        x, grad = sample(layer, *shape)
        assert worst_error(layer, x.requires_grad_(needs_dgrad), grad, run) < 0.008
        assert len(launched) == 3
        launched.clear()


def test_few_rows_of_a_wide_layer_go_forward_on_cublas(device, launched):
    layer = adapted(device, 4096, 16, 64)
    x, grad = sample(layer, 2)
    assert worst_error(layer, x.requires_grad_(), grad) < 0.008
    assert len(launched) == 2


def test_strided_and_unaligned_operands(device, nodes):
    layer, rows = adapted(device, 32, 48, 16), 2048 if device == "cuda" else 40
    x, grad = sample(layer, rows)
    shifted = x.new_zeros(x.numel() + 1)[1:].view_as(x).copy_(x)
    for own_x, own_grad in [(shifted, grad), (x.T.contiguous().T, grad[:1].expand_as(grad))]:
        assert worst_error(layer, own_x.requires_grad_(), own_grad) < 0.008


@pytest.mark.gpu
def test_results_repeat_exactly_in_a_cuda_graph_too(nodes):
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
