"""What `quantize` makes: its values, its size, and its life as a tensor."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compat
from compat._quant import packed
from compat._selftest.cases.quantized import FORMATS, Runner, uneven, values
from compat._te import export
from tests.quantized.comparing import same_bytes

BLOCKS = {"fp8": 96, "fp8_block": 96, "mxfp8": 32, "nvfp4": 16, "mxfp4": 32, "int4": 32}


@given(st.sampled_from(FORMATS), st.integers(1, 99), st.integers(1, 9), st.integers(-90, 90))
def test_each_value_is_within_half_a_step_at_any_size_and_magnitude(format, k, n, power):
    torch.manual_seed(0)
    weight = torch.randn(2, k, n) * 2.0**power
    error = (values(compat.quantize(weight, format)) - weight).abs()
    largest = weight.abs().amax((1, 2), keepdim=True)
    steps = {"nvfp4": 5.6, "mxfp4": 4, "int4": 13.8}
    bound = largest / steps[format] if format in steps else weight.abs() / 16 + largest * 2**-17
    assert (error <= bound).all()


def test_values_that_the_format_holds_come_back_exactly():
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    weight = (torch.cat([fp4, -fp4]) * 448 / 1024).view(1, 16, 1)
    torch.testing.assert_close(values(compat.quantize(weight, "nvfp4")), weight.double())
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).view(1, 8, 1) * 448
    rounded = values(compat.quantize(ties, "nvfp4")).flatten() / 448
    assert rounded.round(decimals=4).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_what_is_not_finite_makes_its_own_block_nan_and_changes_no_other(format, bad):
    clean = uneven(2, 96, 3)
    clean[0, 40, 1] = 0
    corrupted, block = clean.clone(), torch.zeros(2, 96, 3, dtype=torch.bool)
    corrupted[0, 40, 1] = bad
    block[0, 40 // BLOCKS[format] * BLOCKS[format] :][: BLOCKS[format], 1] = True
    block[0] |= format == "fp8_block"
    expected = values(compat.quantize(clean, format)).masked_fill(block, torch.nan)
    actual = values(compat.quantize(corrupted, format))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [0.0, 1e-44])
def test_zeros_and_the_smallest_numbers_give_no_nan(format, size):
    weight = torch.full((2, 64, 3), size)
    weight[1, :32, 0] = -1
    torch.testing.assert_close(values(compat.quantize(weight, format)), weight.double())


@pytest.mark.parametrize(("k", "n"), [(2048, 1536), (2880, 5760), (1856, 2688)])
def test_its_share_of_the_bytes(format, k, n):
    most = {"fp8": 0.52, "fp8_block": 0.54, "mxfp8": 0.53}.get(format, 0.29)
    weight = torch.empty(32, k, n, dtype=torch.bfloat16, device="meta")
    assert 0.25 < compat.quantize(weight, format).nbytes / weight.nbytes <= most


def test_neither_strides_nor_slabs_change_the_bytes(format, monkeypatch):
    weight = uneven(5, 40, 6)
    whole = compat.quantize(weight, format)
    monkeypatch.setattr(packed, "_SLAB", 500)
    assert same_bytes(compat.quantize(weight.mT.contiguous().mT, format), whole)
    assert same_bytes(compat.quantize(whole, format), whole)


def test_its_own_values_round_to_the_same_values(format):
    weight = compat.quantize(uneven(3, 80, 24), format)
    assert torch.equal(values(compat.quantize(compat.dequantize(weight), format)), values(weight))


def test_it_is_described_as_the_tensor_it_stands_for(format):
    weight = compat.quantize(uneven(3, 40, 8).requires_grad_(), format)
    assert (weight.shape, weight.dtype, weight.format) == ((3, 40, 8), torch.bfloat16, format)
    assert compat.is_quantized(weight)
    assert not weight.requires_grad
    assert format in repr(nn.Parameter(weight, requires_grad=False))
    assert compat.dequantize(weight).dtype == torch.bfloat16
    assert torch.equal(values(weight.mT), values(weight).mT)
    assert torch.equal(values(weight[1:]), values(weight)[1:])


def test_copies_are_apart_and_views_are_not(format):
    weight, other = (compat.quantize(uneven(3, 40, 8), format) for _ in range(2))
    before, copies = values(weight), [weight.clone(), copy.deepcopy(weight), weight.float()]
    weight.mT[1:].copy_(other.mT[1:])
    assert all(torch.equal(values(copied), before) for copied in copies)
    assert torch.equal(values(weight), torch.cat([before[:1], values(other)[1:]]))
    assert torch.equal(torch.empty(3, 40, 8).copy_(weight).double(), values(weight))


def test_a_module_casts_and_pickles_it(format):
    module = nn.Module()
    module.weight = nn.Parameter(compat.quantize(uneven(3, 41, 8), format).mT, False)
    before = module.weight.clone()
    assert module.half().weight.dtype == torch.float16
    torch.save(module.weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert isinstance(loaded, nn.Parameter)
    assert (loaded.shape, loaded.dtype) == ((3, 8, 41), torch.float16)
    assert same_bytes(loaded, before)


def test_its_data_can_be_assigned_and_shared():
    weight = nn.Parameter(compat.quantize(uneven(3, 40, 8), "fp8"), requires_grad=False)
    weight.data = other = compat.quantize(uneven(2, 32, 8), "nvfp4")
    assert (weight.shape, weight.format) == (other.shape, "nvfp4")
    assert torch.equal(values(weight.share_memory_().data), values(other))
    assert weight._qdata.is_shared()
    with pytest.raises(compat.Error, match="copy_"):
        weight.data = torch.zeros(weight.shape)


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_under_inference_mode(is_made_inside):
    plain = uneven(3, 40, 8)
    weight = compat.quantize(plain, "mxfp8")
    expected = values(weight).mT[1:]
    with torch.inference_mode():
        weight = compat.quantize(plain, "mxfp8") if is_made_inside else weight
        assert torch.equal(values(weight.detach().mT[1:].half().to("cpu")), expected)
    assert torch.equal(values(weight.mT[1:]), expected)


def test_fp8_takes_the_variant_of_the_gpu(monkeypatch):
    weight = uneven(2, 64, 8)
    ocp = compat.quantize(weight, "fp8")
    monkeypatch.setattr(packed, "fp8_format", lambda arch: compat.fp8_format(arch="gfx942"))
    fnuz = compat.quantize(weight, "fp8")
    assert fnuz._qdata.dtype == torch.float8_e4m3fnuz
    assert fnuz._qdata.float().abs().amax(2).unique().tolist() == [240]
    assert torch.equal(values(fnuz.copy_(ocp)), values(ocp))


def test_it_compiles_as_one_graph(format):
    run = Runner("auto", "cpu", torch.float32, format)
    compiled = torch.compile(compat.grouped_mm, backend="aot_eager", fullgraph=True)
    run.check(*run.operands(), function=lambda x, w, offs, bias: compiled(x, w, offs, bias=bias))


@pytest.mark.parametrize(
    ("weight", "format", "message"),
    [
        (torch.ones(2, 4, 4), "nvfp8", "got 'nvfp8'"),
        (torch.ones(2, 4, 4), None, "got None"),
        (torch.ones(4, 4), "fp8", r"\[E, K, N\]"),
        (None, "fp8", "NoneType"),
        (torch.ones(2, 4, 4).int(), "fp8", "torch.int32"),
        (torch.ones(2, 4, 4).to(torch.float8_e4m3fn), "fp8", "16 bits"),
        ([torch.ones(4, 4), torch.ones(4, 4)], "fp8", "Stack plain matrices"),
        ([], "fp8", "Stack plain matrices"),
    ],
)
def test_bad_arguments(weight, format, message):
    with pytest.raises(compat.Error, match=message):
        compat.quantize(weight, format)


def test_what_it_cannot_do_says_what_to_do():
    weight, x, offs = (
        compat.quantize(torch.ones(1, 4, 4), "fp8"),
        torch.ones(2, 4),
        torch.tensor([2]),
    )
    for call, message in [
        (lambda: weight * 2, "compat.dequantize"),
        (lambda: weight[:, :2], "compat.dequantize"),
        (lambda: weight.copy_(x), "own shape"),
        (weight.to_te, "on a GPU"),
        (lambda: compat.grouped_mm(x, nn.Parameter(weight), offs), r"requires_grad_\(False\)"),
        (lambda: compat.grouped_mm(x, weight, offs, recipe=object()), "quantized already"),
    ]:
        with pytest.raises(compat.Error, match=message):
            call()


def test_fp8_for_blackwells_te_loses_nothing_when_only_exponents_are_kept():
    plain = torch.randn(2, 128, 16) * torch.logspace(-3, 3, 16)
    plain[0, :, 0], plain[0, 0, 1] = 0, torch.nan
    weight = compat.quantize(plain, "fp8")
    with pytest.warns(UserWarning, match="only the exponent"):
        packed = export._with_power_of_two_scales(weight._packed)
    exponents = (packed.scales.view(torch.int32) & 0x7F800000).view(torch.float32)
    read, exact = packed.qdata.float().mT * exponents, compat.dequantize(weight)
    assert torch.equal(read.isfinite(), exact.isfinite())
    errors = (read - exact).norm(dim=1).nan_to_num()
    assert (errors <= 0.04 * exact.norm(dim=1).nan_to_num()).all()
    assert export._with_power_of_two_scales(packed) is packed
