"""Our bytes against torchao's and TE's own quantizers."""

from types import SimpleNamespace

import pytest
import torch

import compat
from compat._selftest.cases.quantized import uneven, values

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ours(format, dtype):
    """Each expert as `[N,K]`, with its qdata, its grid of scales and its values."""
    torch.manual_seed(0)
    weight = uneven(3, 416, 160, dtype=dtype, device=DEVICE)
    weight[0, :32, 5] = 0
    made = compat.quantize(weight, format)
    qdata, scales, *_ = made._packed
    qdata = qdata.view(torch.uint8)[..., : 208 if format.endswith("4") else 416]
    return zip(weight.mT.contiguous(), qdata, scales.mT, values(made).mT, strict=True)


def same(ours, theirs):
    return torch.equal(ours, theirs.view(torch.uint8).view(ours.shape))


@dtypes
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_mx_is_torchaos(format, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    for matrix, qdata, scales, exact in ours(format, dtype):
        element = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
        theirs = mx.MXTensor.to_mx(matrix, element, 32, mx.ScaleCalculationMode.RCEIL)
        assert same(qdata, theirs.qdata)
        assert same(scales, theirs.scale)
        assert torch.equal(exact, theirs.dequantize(torch.float32).double())


@dtypes
def test_fp8_is_torchaos(dtype):
    rules = pytest.importorskip("torchao.float8.float8_utils")
    for matrix, qdata, scales, _ in ours("fp8", dtype):
        multiplier = rules.amax_to_scale(matrix.abs().amax(1, keepdim=True), torch.float8_e4m3fn)
        assert same(qdata, rules.to_fp8_saturated(matrix.float() * multiplier, torch.float8_e4m3fn))
        assert torch.equal(scales, 1 / multiplier)


def test_fp8_block_is_transformers():
    name = "transformers.integrations.finegrained_fp8.Fp8Quantize"
    config = pytest.importorskip("transformers").FineGrainedFP8Config()
    if not (operation := compat.resolve(name, None)):
        pytest.skip("needs transformers 5")
    weight = uneven(1, 384, 256, dtype=torch.float32)
    theirs = operation(SimpleNamespace(quantization_config=config)).convert(
        {"w.weight": [weight[0].T]}
    )
    qdata, scales, *_ = compat.quantize(weight, "fp8_block")._packed
    torch.testing.assert_close(scales[0].T[::128], theirs["w.weight_scale_inv"])
    assert (qdata[0].float() != theirs["w.weight"].float()).float().mean() < 1e-4  # its own ties


def test_nvfp4_is_torchaos_but_for_its_floor_on_scales():
    fp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    for matrix, qdata, scales, exact in ours("nvfp4", torch.float32):
        whole = fp4.per_tensor_amax_to_scale(matrix.abs().max())
        theirs = fp4.NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=whole)
        assert same(qdata, theirs.qdata)
        assert same(scales.clamp(min=8), theirs.scale)
        torch.testing.assert_close(exact.float(), theirs.dequantize(torch.float32))


@pytest.mark.te
@dtypes
def test_nvfp4_is_tes(dtype):
    if not (reference := compat.resolve("NVFP4QuantizerRef", None)):
        pytest.skip("needs TE 2.8")
    for matrix, qdata, scales, _ in ours("nvfp4", dtype):
        theirs = reference(compat.resolve("Fp4Formats").E2M1).quantize(matrix)
        assert same(qdata, theirs.data)
        assert same(scales, theirs.scale)


@pytest.mark.gpu
@pytest.mark.te
@dtypes
def test_fp8_is_tes_current_scaling_of_each_row(dtype):
    e4m3 = compat.resolve("transformer_engine_torch.DType").kFloat8E4M3
    quantizer = compat.resolve("Float8CurrentScalingQuantizer")(e4m3, "cuda", columnwise=False)
    matrix, qdata, scales, _ = next(ours("fp8", dtype))
    for row, theirs in enumerate(map(quantizer.quantize, matrix.split(1))):
        assert same(qdata[row], theirs._data)
        assert scales[row] == theirs._scale_inv
