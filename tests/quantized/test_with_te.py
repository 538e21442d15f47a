"""Real TE: training in its recipes, and its tensors to and from ours."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import compat
from compat._backends.grouped_gemm import blaslt_backend
from compat._backends.grouped_gemm.groups import PaddedGroups
from compat._backends.quantized.weight import quantized_as
from compat._quant.formats import FORMATS
from compat._registry.kernel_support import GEMM_LIBRARIES
from compat._registry.precision import needs_power_of_two_scales, padding_multiple
from compat._selftest.cases.grouped_gemm import Runner, reference
from compat._selftest.cases.quantized import GROUPS, uneven, values
from compat._selftest.cases.recipes import IN_RECIPE, RECIPES, STATELESS, recipe_named
from compat._selftest.suite import assert_close
from compat._te import export
from compat._te.export import to_te
from compat._te.recipes import quantizers_of
from compat._te.tensors import as_quantized, gpu_uses_fnuz
from tests.checkpoint import microscaled
from tests.quantized.comparing import same_bytes

pytestmark = [pytest.mark.gpu, pytest.mark.te]
SIZES = pytest.mark.parametrize(("k", "n"), [(2880, 2880), (2688, 1856), (160, 416), (37, 21)])
BF16 = Runner("auto", "cuda", torch.bfloat16)


@pytest.fixture(params=RECIPES[1:])  # those with no state
def recipe(request, dirty_memory):
    return recipe_named(request.param)


@pytest.mark.parametrize("case", IN_RECIPE)
@pytest.mark.parametrize("name", STATELESS)
def test_the_selftests_cases(name, case, dirty_memory):
    IN_RECIPE[case]((BF16, name))


def step(operands, **options):
    """The result, the gradients of x and the weight, and the gradient that gave them."""
    x, weight, offs, _ = operands
    out = compat.grouped_mm(x, weight, offs, **options)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    grad[offs[-1] :] = torch.nan
    return out, *torch.autograd.grad(out, [x, weight], grad), grad


@SIZES
def test_fprop_dgrad_and_wgrad_are_those_of_tes_own_module(recipe, k, n):
    """Which has to be given padded groups and sizes."""
    operands = x, weight, offs, _ = BF16.operands(GROUPS, k, n, unused=3, transposed=True)
    assert "blaslt" in compat.explain_grouped_mm(x, weight, offs, recipe=recipe).backend
    *actual, grad = step(operands, recipe=recipe)

    def padded(matrix):
        rows, columns = (-size % padding_multiple(recipe, None) for size in matrix.shape)
        return F.pad(matrix, (0, columns, 0, rows))

    spans = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    wide_n, wide_k = padded(weight[0].T).shape
    layer = compat.resolve("GroupedLinear")(5, wide_k, wide_n, bias=False, params_dtype=x.dtype)
    for expert, matrix in enumerate(weight.detach()):
        getattr(layer, f"weight{expert}").data.copy_(padded(matrix.T))
    pieces = [padded(x[span]) for span in spans]
    with compat.adapt("autocast")(recipe=recipe):
        out = layer(torch.cat(pieces), sizes := [len(piece) for piece in pieces])
    out.backward(torch.cat([padded(grad[span]) for span in spans]))
    rows = [piece[:size, :n] for piece, size in zip(out.split(sizes), GROUPS, strict=True)]
    grads = [getattr(layer, f"weight{expert}").grad[:n, :k].T for expert in range(5)]
    assert torch.equal(actual[0], torch.cat([*rows, out.new_zeros(3, n)]))
    assert torch.equal(actual[1], x.grad)
    assert torch.equal(actual[2], torch.stack(grads))


@SIZES
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_current_scaling_against_float64_on_the_dequantized_operands(backend, k, n):
    def rounded(matrix, kind):
        dtype, limit = compat.fp8_format(kind).dtype, compat.fp8_format(kind).max
        multiplier = limit / matrix.abs().max().double() if matrix.numel() else 1
        return (matrix.float() * float(multiplier)).to(dtype).double() / multiplier

    operands = x, weight, offs, _ = BF16.operands(GROUPS, k, n)
    recipe = compat.resolve("Float8CurrentScaling")()
    *actual, grad = step(operands, recipe=recipe, backend=backend)
    exact = [
        torch.cat([rounded(rows, "e4m3") for rows in x.detach().split(GROUPS)]).requires_grad_(),
        torch.stack([rounded(matrix, "e4m3") for matrix in weight.detach()]).requires_grad_(),
    ]
    out = reference(*exact, offs)
    grad = torch.cat([rounded(rows, "e5m2") for rows in grad.split(GROUPS)])
    for ours, theirs in zip(actual, [out, *torch.autograd.grad(out, exact, grad)], strict=True):
        assert (ours.double() - theirs).norm() < 5e-3 * theirs.norm()


def test_a_compiled_function_leaves_a_recipe_to_python(recipe):
    x, weight, offs, _ = BF16.operands(GROUPS, 160, 416)

    def doubled(x):
        return 2 * compat.grouped_mm(x, weight, offs, recipe=recipe)

    assert torch.equal(torch.compile(doubled, backend="aot_eager")(x), doubled(x))


def skip_on_fnuz(format):
    if format != "fp8" and gpu_uses_fnuz():
        pytest.skip("TE's bytes mean other values there")


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "mxfp8", "nvfp4"])
def test_to_te_and_back_keeps_every_byte(format):
    skip_on_fnuz(format)
    if format.startswith("fp8") and needs_power_of_two_scales(torch.device("cuda")):
        pytest.skip("it is rounded again there")
    weight = compat.quantize(uneven(3, 416, 160, device="cuda"), format)
    tensors = weight.to_te()
    assert all(isinstance(tensor, compat.resolve("QuantizedTensor")) for tensor in tensors)
    assert same_bytes(compat.quantize(tensors, format), weight)
    if format.startswith("fp8") or compat.supports(format):  # else TE has no kernel for the values
        theirs = torch.stack([tensor.dequantize() for tensor in tensors])
        torch.testing.assert_close(theirs.mT, compat.dequantize(weight))


def test_to_te_says_what_te_cannot_hold():
    plain = uneven(2, 64, 32, device="cuda")
    with pytest.raises(compat.Error, match="does not make int4"):
        compat.quantize(plain, "int4").to_te()
    weight = quantized_as(plain, FORMATS["nvfp4_divisor"], halves=True)
    with pytest.warns(UserWarning, match="rounds the weight again"):
        again = compat.quantize(weight.to_te(), "nvfp4")
    assert_close(values(again), values(weight), 0.15)


def test_on_blackwell_to_te_gives_scales_that_are_powers_of_two(monkeypatch):
    monkeypatch.setattr(export, "needs_power_of_two_scales", lambda device: True)
    weight = compat.quantize(uneven(2, 256, 128, device="cuda"), "fp8")
    with pytest.warns(UserWarning, match="only the exponent"):
        tensors = weight.to_te()
    for tensor, exact in zip(tensors, values(weight), strict=True):
        assert not (tensor._rowwise_scale_inv.view(torch.int32) & 0x7FFFFF).any()
        assert (tensor.dequantize().double().T - exact).norm() < 0.04 * exact.norm()


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_scales_reach_tes_gemm_as_cublaslt_reads_them(format):
    skip_on_fnuz(format)
    weight = compat.quantize(uneven(2, 2880, 2880, device="cuda"), format)
    tensors = to_te(weight._packed, weight.dtype, swizzles=True)
    offsets = compat.scale_offsets([(2880, 2880)] * 2, format)
    for tensor, grid in zip(tensors, weight._scales.mT, strict=True):
        scales = tensor._rowwise_scale_inv.view(torch.uint8)
        assert scales.numel() == offsets[1]
        if getattr(tensor, "_with_gemm_swizzled_scales", False):
            assert torch.equal(scales.flatten(), microscaled.to_blocked(grid.contiguous()))
        else:
            assert torch.equal(scales[:2880, : grid.shape[1]], grid)
            assert scales.sum() == grid.sum()
    assert same_bytes(compat.quantize(tensors, format), weight)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_tes_microscaled_tensors_keep_their_values(format):
    skip_on_fnuz(format)
    tensors, exact, _ = zip(*map(getattr(microscaled, format), range(2)), strict=True)
    torch.testing.assert_close(
        values(compat.quantize(tensors, format)).mT.float(), torch.stack(exact)
    )


@pytest.mark.parametrize("name", ["DelayedScaling", "Float8BlockScaling"])
def test_a_grouped_linears_fp8_weights(name):
    with compat.adapt("quantized_model_init")(recipe=compat.resolve(name)()):
        layer = compat.resolve("GroupedLinear")(2, 512, 128, bias=False)
    weight = compat.quantize([layer.weight0, layer.weight1], "fp8")
    exact = torch.stack([values(param.detach().dequantize()) for param in layer.parameters()]).mT
    # One scale a tensor is one a row too. Blocks have to be rounded again.
    assert (values(weight) - exact).norm() <= (0.04 if "Block" in name else 0) * exact.norm()


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "nvfp4_factor"])
@pytest.mark.parametrize("multiple", [32, 128])
def test_what_tes_microscaled_gemm_is_handed_holds_the_right_operands(
    format, multiple, monkeypatch
):
    """Only that GEMM and its quantizer need Blackwell. The weights are TE's own, read back."""
    if format == "mxfp8":
        skip_on_fnuz(format)

    def multiply(weights, rows, results):
        for weight, x, result in zip(weights, rows, results, strict=True):
            assert not any(size % multiple for size in (*weight.shape, *x.shape))
            result.copy_(x.double() @ as_quantized(weight).read(torch.float64).T)

    unchanged = SimpleNamespace(quantize=torch.clone)
    monkeypatch.setattr(blaslt_backend, "rowwise_quantizer", lambda _: unchanged)
    x, plain, offs, _ = BF16.operands(GROUPS, 150, 410, unused=3)
    weight = quantized_as(plain, FORMATS[format], halves=format == "nvfp4_factor")
    groups = PaddedGroups(offs, len(x), multiple, x.device)
    library = GEMM_LIBRARIES["cublaslt"]
    out = blaslt_backend._microscaled_gemm(x.detach(), weight._packed, groups, multiply, library)
    assert_close(out, reference(x.double(), values(weight), offs))


def test_a_recipes_option_for_weights_alone_reaches_their_quantizer():
    if not compat.accepts("MXFP8BlockScaling", "enable_2d_quantization"):
        pytest.skip("needs a later TE")
    made = quantizers_of(compat.resolve("MXFP8BlockScaling")(enable_2d_quantization=True))
    assert [quantizer.with_2d_quantization for quantizer in made] == [False, True, False]


def test_sizes_that_te_cannot_hold():
    with pytest.raises(compat.Error, match="multiples of 32, and these experts are 48 x 64"):
        compat.quantize(torch.ones(1, 64, 48, device="cuda"), "mxfp8").to_te()
