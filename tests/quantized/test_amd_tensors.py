"""Tensors as AMD's fork holds them, built on the CPU from the rules in its source."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compat
from compat._te import export, tensors, weights
from compat._te.tensors import from_fields
from compat._utils.lazy import Lazy
from tests.checkpoint.microscaled import E2M1
from tests.checkpoint.older_forms import Call, defined


class Rebuilt:
    @classmethod
    def _make_in_reduce_ex(cls):
        raise AssertionError("never called")


def held(kind, shape, **fields):
    tensor = torch.empty(shape).as_subclass(type(kind, (torch.Tensor,), {}))
    vars(tensor).update({f"_{name}": value for name, value in fields.items()})
    return tensor


@pytest.fixture
def on_mi300(monkeypatch):
    monkeypatch.setattr(tensors, "is_quantized", lambda tensor: True)
    monkeypatch.setattr(tensors, "gpu_uses_fnuz", lambda: True)


def nvfp4_on_mi300(qdata, scales, amax):
    """As the fork's GEMM decodes it."""
    elements = E2M1[torch.stack([qdata & 15, qdata >> 4], 2).flatten(1).long()]
    factors = scales.contiguous().view(torch.float8_e4m3fnuz).float() * amax / (6 * 240)
    return elements * factors.repeat_interleave(16, 1)


def test_an_mi300s_nvfp4_is_read_with_every_fnuz_scale(on_mi300):
    qdata, scales = torch.arange(1024).byte().view(16, 64), torch.arange(128).byte().view(16, 8)
    amax = torch.tensor([3.0])
    tensor = held(
        "NVFP4Tensor", (16, 128), rowwise_data=qdata, rowwise_scale_inv=scales, amax_rowwise=amax
    )
    values = tensors.as_quantized(tensor).read()
    torch.testing.assert_close(values, nvfp4_on_mi300(qdata, scales, amax), rtol=1e-6, atol=0)


def test_an_mi300s_pickled_nvfp4_is_refused_until_its_fp8_variant_is_given(tmp_path):
    class NVFP4Tensor(Rebuilt):
        pass

    qdata, scales = torch.arange(1024).byte().view(16, 64), torch.arange(128).byte().view(16, 8)
    amax, path = torch.tensor([3.0]), tmp_path / "w.pt"
    arguments = ((16, 128), qdata, scales, None, None, amax, None, None, torch.float32)
    with defined("transformer_engine.pytorch.tensor.nvfp4_tensor", NVFP4Tensor=NVFP4Tensor):
        torch.save({"w": Call(NVFP4Tensor._make_in_reduce_ex, *arguments)}, path)
    with pytest.raises(ValueError, match="Pass fnuz=True"):
        compat.read_checkpoint(path).tensors["w"]
    values = compat.read_checkpoint(path, fnuz=True).tensors["w"]
    torch.testing.assert_close(values, nvfp4_on_mi300(qdata, scales, amax), rtol=1e-6, atol=0)


def test_an_mi300s_te_is_handed_nvfp4_of_the_same_values():
    plain = torch.randn(1, 64, 16) * torch.logspace(-4, 0, 16)
    plain[0, 0, 0] = torch.nan
    weight = compat.quantize(plain, "nvfp4")
    qdata, scales, amax, *_ = export._for_fnuz(weight._packed)
    values, exact = nvfp4_on_mi300(qdata[0], scales[0].T, amax), compat.dequantize(weight)[0].T
    torch.testing.assert_close(values, exact, rtol=1e-6, atol=0, equal_nan=True)
    with pytest.raises(compat.Error, match="would read MXFP8's codes as FNUZ"):
        export._for_fnuz(compat.quantize(plain, "mxfp8")._packed)


@pytest.mark.parametrize(
    "option", ["shuffle_rowwise_data", "with_gemm_swizzled_scales", "use_hadamard"]
)
def test_mxfp4_laid_out_for_aiter_is_not_read_as_if_it_were_plain(option, on_mi300, tmp_path):
    class MXFP4Tensor(Rebuilt):
        pass

    class MXFP4Quantizer(SimpleNamespace):
        pass

    qdata, scales = (torch.zeros(shape, dtype=torch.uint8) for shape in ((32, 32), (256, 8)))
    layout = {"rowwise_data": qdata, "rowwise_scale_inv": scales}
    plain, special = (MXFP4Quantizer(**{option: value}) for value in (False, True))
    assert tensors.as_quantized(held("MXFP4Tensor", (32, 64), **layout, quantizer=plain))
    for fields in ({"quantizer": special}, {option: True}):
        assert tensors.as_quantized(held("MXFP4Tensor", (32, 64), **layout, **fields)) is None

    arguments = (qdata, scales, None, None, None, torch.bfloat16, torch.Size([32, 64]), special)
    classes = {"MXFP4Tensor": MXFP4Tensor, "MXFP4Quantizer": MXFP4Quantizer}
    with defined("transformer_engine.pytorch.tensor.mxfp4_tensor", **classes):
        torch.save({"w": Call(MXFP4Tensor._make_in_reduce_ex, *arguments)}, tmp_path / "w.pt")
    with pytest.raises(ValueError, match="shuffled or rotated for AMD's kernels"):
        compat.read_checkpoint(tmp_path / "w.pt")


def test_a_grouped_members_flat_scales_may_be_unpadded():
    qdata, scales = torch.ones(256, 768).to(torch.float8_e4m3fn), torch.arange(12.0)
    fields = {"rowwise_data": Lazy.of(qdata), "rowwise_scale_inv": Lazy.of(scales)}
    fields |= {"fp8_dtype": "e4m3", "is_2D_scaled": True}
    values = from_fields("Float8Blockwise", fields, (256, 768), torch.float32).read()
    assert torch.equal(values[::128, ::128], scales.view(2, 6))


@pytest.mark.parametrize("size", [0, 16])
def test_a_merge_does_not_fill_a_transpose_cache_that_te_emptied(size, monkeypatch):
    layer, asked = nn.Linear(4, 4), []
    layer.weight._transpose = torch.empty(size)
    monkeypatch.setattr(weights, "_is_te_quantized", lambda weight: True)
    monkeypatch.setattr(
        weights, "quantized_like", lambda _, values, columns: asked.append(columns) or values
    )
    weights.write_weight(layer, "weight", torch.ones(4, 4), requantize=True)
    assert asked == [size > 0]
