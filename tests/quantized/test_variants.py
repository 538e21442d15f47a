"""What other libraries' weights bring: their own kinds of scale, and one each for gate and up."""

import pickle
from dataclasses import replace

import pytest
import torch

import compat
from compat._backends.quantized.weight import QuantizedWeight, quantized_as
from compat._quant import packed
from compat._quant.fnuz import exactly_in_variant
from compat._quant.formats import FORMATS, stored_format
from compat._quant.packed import Packed
from compat._quant.tensor import Layout, Quantized
from compat._selftest.cases.expert_block import in_float64, with_gradients
from compat._selftest.cases.experts import SMALL
from compat._selftest.cases.quantized import uneven, values
from compat._selftest.suite import error
from compat._utils.lazy import Lazy
from tests.quantized.comparing import same_bytes

VARIANTS = {
    **{scheme: FORMATS[scheme] for scheme in ("nvfp4", "nvfp4_factor", "nvfp4_divisor")},
    **{f"int4, {scale}": stored_format("int4", "int4", scale) for scale in ("float16", "float32")},
}


def lopsided(groups, k, n, **like):
    """Up is far smaller than gate."""
    weight = uneven(groups, k, n, **like)
    weight[..., n // 2 :] /= 8
    return weight


def published_fp8(n, k):
    """Every code that is a number, under scales that `quantize` would not choose."""
    qdata = torch.randint(0, 256, (n, k), dtype=torch.uint8)
    qdata[(qdata & 0x7F == 0x7F) | (qdata == 0x80)] = 1
    scales = torch.rand(FORMATS["block_2d"].grid(n, k))
    layout = Layout(Lazy.of(qdata), Lazy.of(scales))
    return Quantized((n, k), torch.float32, FORMATS["block_2d"], layout)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("format", ["nvfp4"])
@pytest.mark.parametrize("rows", [[5, 20], [430, 415]], ids=["few rows", "many rows"])
def test_the_gemm_and_its_dgrad(run, variant, rows):
    if variant.startswith("int4"):
        run = run._replace(format="int4")
        if run.backend.endswith("blaslt"):
            pytest.skip("TE has no INT4")
    if run.device == "cpu" and sum(rows) > 100 and variant != "nvfp4_divisor":
        pytest.skip("the interpreter is slow")
    x, _, offs, bias = run.operands(rows, 48, 64)
    weight = lopsided(2, 48, 64, device=run.device, dtype=run.dtype)
    run.check(x, quantized_as(weight, VARIANTS[variant], halves=True), offs, bias)


@pytest.mark.parametrize("format", ["nvfp4"])
def test_the_block_scales_gate_and_up_apart(run):
    case = replace(SMALL, is_transposed=True)
    tensors, routing = case.tensors(run.device, run.dtype), case.routing(run.device)
    tensors["up"].data[..., case.inner :] /= 8
    for name in case.weight_names:
        tensors[name] = quantized_as(tensors[name], FORMATS["nvfp4_factor"], halves=name == "up")
    exact = in_float64({name: compat.dequantize(tensor) for name, tensor in tensors.items()})
    actual = with_gradients(case.block(tensors, routing, run.backend), tensors)
    for name, wanted in with_gradients(case.reference(exact, routing), exact).items():
        assert error(actual[name], wanted) < (0.012 if run.device == "cpu" else 0.25), name


def test_each_half_is_quantized_as_it_would_be_alone():
    weight = lopsided(3, 48, 64)
    halves = [values(compat.quantize(half, "nvfp4")) for half in weight.chunk(2, 2)]
    assert torch.equal(values(quantized_as(weight, FORMATS["nvfp4"], True)), torch.cat(halves, 2))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_pickle_and_its_own_values_keep_its_bytes(variant):
    weight = quantized_as(lopsided(3, 48, 64), VARIANTS[variant], halves=True)
    loaded = pickle.loads(pickle.dumps(weight))
    assert loaded._format == weight._format
    assert same_bytes(loaded.copy_(compat.dequantize(weight)), weight)


def test_the_dgrad_option_is_for_fp8_and_stays_with_the_weight():
    weight = compat.quantize(uneven(2, 48, 64), "fp8", fp8_dgrad=True)
    assert same_bytes(weight, compat.quantize(weight, "fp8"))
    for other in (
        pickle.loads(pickle.dumps(weight)),
        weight.mT[1:].half(),
        torch.empty_like(weight),
    ):
        assert other._format.fp8_dgrad
    with pytest.raises(compat.Error, match="fp8_dgrad is for the format 'fp8'"):
        compat.quantize(uneven(2, 48, 64), "nvfp4", fp8_dgrad=True)


def test_another_kind_of_global_scale_keeps_the_codes():
    source = quantized_as(lopsided(3, 48, 64), FORMATS["nvfp4_divisor"], halves=True)
    target = quantized_as(torch.zeros(3, 48, 64), FORMATS["nvfp4"], halves=True).copy_(source)
    assert torch.equal(target._qdata, source._qdata)
    torch.testing.assert_close(values(target), values(source), rtol=1e-6, atol=0)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_ragged_fp8_blocks_of_gate_and_up_are_joined_and_given_back(arch, monkeypatch):
    monkeypatch.setattr(packed, "fp8_format", lambda **_: compat.fp8_format(arch=arch))
    halves = [published_fp8(200, 300) for _ in range(2)]
    joined = Packed.zeros(FORMATS["block_1d"], 1, 400, 300, torch.device("cpu"))
    assert joined.format.is_fnuz == (arch == "gfx942")
    assert all(joined.half(index).copy_qdata(half) for index, half in enumerate(halves))
    weight = QuantizedWeight(joined, torch.float32, True)
    assert torch.equal(compat.dequantize(weight)[0], torch.cat([half.read() for half in halves]))
    qdata, scales, _ = exactly_in_variant(joined.half(1).as_quantized(torch.float32), False).layout
    assert torch.equal(qdata.read(), halves[1].layout.qdata.read())
    assert torch.equal(scales.read()[::128], halves[1].layout.scales.read())


def test_values_that_it_holds_already_keep_their_published_scales():
    source = published_fp8(200, 300)
    weight = compat.quantize(torch.zeros(1, 300, 200), "fp8_block")
    assert weight._packed.copy_qdata(source)
    before = weight.clone()
    assert same_bytes(weight.copy_(compat.dequantize(before, dtype=torch.bfloat16)), before)


def test_fp8_that_was_saved_on_gfx942_gets_its_published_bytes_back(monkeypatch, tmp_path):
    def model():
        weight = compat.quantize(torch.zeros(1, 300, 200), "fp8_block")
        return torch.nn.ParameterList([torch.nn.Parameter(weight, requires_grad=False)])

    source, (here, expected) = published_fp8(200, 300), (model(), model())
    monkeypatch.setattr(packed, "fp8_format", lambda **_: compat.fp8_format(arch="gfx942"))
    there = model()
    assert all(each[0]._packed.copy_qdata(source) for each in (there, expected))
    compat.save_checkpoint(there, tmp_path / "file")
    monkeypatch.undo()
    assert not compat.load_checkpoint(here, tmp_path / "file").rounded
    assert same_bytes(here[0], expected[0])


def test_one_global_scale_fills_two_and_two_warn_that_one_rounds_them():
    weight = lopsided(3, 48, 64)
    one, two = (quantized_as(weight, FORMATS["nvfp4"], halves) for halves in (False, True))
    assert torch.equal(values(two.clone().copy_(one)), values(one))
    with pytest.warns(UserWarning, match="one global scale.*quantized again"):
        one.copy_(two)


def test_the_transpose_of_gate_and_up_has_no_halves():
    weight = quantized_as(lopsided(3, 7, 6), FORMATS["nvfp4"], halves=True).mT
    expected = compat.quantize(compat.dequantize(weight), "nvfp4")
    assert same_bytes(compat.quantize(weight, "nvfp4"), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_shard_of_no_experts_is_padded(variant):
    empty = torch.empty_like(quantized_as(lopsided(3, 48, 64), VARIANTS[variant])[:0])
    assert torch.nn.functional.pad(empty, (0, 0, 0, 0, 0, 2)).shape == (2, 48, 64)
