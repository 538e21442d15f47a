"""Large groups: weights decoded or transposed into scratch memory, some experts at a time."""

from dataclasses import replace

import pytest
import torch

import compat
from compat._backends.kernels import configs
from compat._selftest.cases.expert_block import in_float64, with_gradients
from compat._selftest.cases.experts import SMALL, with_quantized_weights
from compat._selftest.cases.quantized import Runner, uneven, values
from compat._selftest.suite import error

pytest.importorskip("triton")
HAS_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if HAS_GPU else ("cpu", torch.float16)
pytestmark = pytest.mark.gpu if HAS_GPU else pytest.mark.slow


@pytest.fixture
def staged(monkeypatch, new_plans, dirty_memory, quick_interpreter):
    """Stages groups of any size, and lists the range of experts in each pass."""
    from compat._backends.kernels.staging import Staging

    for name in ("MANY_ROWS", "MANY_ROWS_FOR_FP8_DGRAD"):
        monkeypatch.setattr(configs, name, 0)
    ranges, call = [], Staging.__call__

    def spy(*arguments):
        for part in call(*arguments):
            ranges.append(part[1:])
            yield part

    monkeypatch.setattr(Staging, "__call__", spy)
    return ranges


def test_experts_take_turns_in_the_scratch_memory(format, staged, monkeypatch):
    monkeypatch.setattr(configs, "MAX_STAGED_BYTES", 2 * 40 * 128 * 2)
    run = Runner("triton", DEVICE, DTYPE, format)
    run.check(*run.operands([7, 0, 70, 1, 13], 100, 40, unused=3))
    assert staged[-3:] == [(0, 2), (2, 4), (4, 5)]


def test_an_expert_too_large_for_it_is_decoded_in_the_main_loop(staged, monkeypatch):
    monkeypatch.setattr(configs, "MAX_STAGED_BYTES", 100)
    run = Runner("triton", DEVICE, DTYPE, "int4")
    run.check(*run.operands([5, 20], 48, 64))
    assert not staged


@pytest.mark.parametrize("format", ["mxfp4", "fp8_dgrad"])
@pytest.mark.parametrize("activation", ["swiglu", "gpt-oss"])
def test_the_block_keeps_its_epilogues_and_lora(format, activation, staged, monkeypatch, pose_as):
    monkeypatch.setattr(configs, "MAX_STAGED_BYTES", 2 * 160 * 128 * 2)
    case = replace(SMALL, activation=activation, has_bias=True)
    tensors = with_quantized_weights(case, DEVICE, DTYPE, format.removesuffix("_dgrad"))
    if format == "fp8_dgrad":
        pose_as("sm_90", tma=HAS_GPU)
        for name in case.weight_names:
            tensors[name] = compat.quantize(tensors[name].mT, "fp8", fp8_dgrad=True).mT
    exact = in_float64({name: compat.dequantize(tensor) for name, tensor in tensors.items()})
    routing = case.routing(DEVICE)
    routing[0, 0] = case.experts  # a placeholder
    actual = with_gradients(case.block(tensors, routing, "triton"), tensors)
    limit = 0.1 if format == "fp8_dgrad" else 0.012
    for name, wanted in with_gradients(case.reference(exact, routing), exact).items():
        assert error(actual[name], wanted) < limit + case.jumps(name) * (0.12 + limit), name
    assert len(staged) >= 2


def test_the_fp8_dgrad_rounds_only_the_scaled_gradient(staged, monkeypatch, pose_as):
    monkeypatch.setattr(configs, "MAX_STAGED_BYTES", 2 * 256 * 256)
    pose_as("sm_90", tma=HAS_GPU)
    sizes, torch_dtype = [7, 0, 70, 1, 13], {"device": DEVICE, "dtype": DTYPE}
    x, _, offs, _ = Runner("triton", DEVICE, DTYPE, "fp8").operands(sizes, 144, 136, unused=3)
    weight = compat.quantize(uneven(5, 144, 136, **torch_dtype), "fp8", fp8_dgrad=True)
    grad = torch.randn(len(x), 136, **torch_dtype)
    (actual,) = torch.autograd.grad(compat.grouped_mm(x, weight, offs, backend="triton"), x, grad)
    assert staged == [(0, 2), (2, 4), (4, 5)]
    assert not actual[-3:].any()
    groups = zip(actual[:-3].split(sizes), grad[:-3].split(sizes), strict=True)
    for (ours, rows), matrix, scales in zip(groups, values(weight), weight._scales, strict=True):
        if len(rows):
            rounded = values(compat.quantize((rows * scales)[:, :, None], "fp8"))[:, :, 0] / scales
            # The interpreter rounds FP8 in its own way.
            assert error(ours, rounded @ matrix.T) < (4e-3 if HAS_GPU else 0.2)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_column_of_zeros_costs_the_fp8_dgrad_no_precision(is_loaded, staged, pose_as):
    pose_as("sm_90", tma=HAS_GPU)
    x, _, offs, _ = Runner("triton", DEVICE, DTYPE, "fp8").operands([20], 64, 128)
    plain = torch.randn(1, 64, 128, device=DEVICE, dtype=DTYPE) * 2e-4
    plain[..., -1] = 0
    source = compat.quantize(plain, "fp8") if is_loaded else plain
    weight, grad = compat.quantize(source, "fp8", fp8_dgrad=True), x.new_ones(20, 128).normal_()
    (actual,) = torch.autograd.grad(compat.grouped_mm(x, weight, offs, backend="triton"), x, grad)
    assert staged == [(0, 1)]
    assert error(actual, grad.double() @ values(weight)[0].T) < (0.04 if HAS_GPU else 0.2)
