"""Merging into TE's modules, and into their FP8 weights."""

import pytest
import torch

import compat
from compat._selftest.cases.lora import (
    LEAVES,
    USUAL,
    Reference,
    build,
    call,
    plain,
    sample,
    trained,
    under,
)
from compat._selftest.cases.recipes import FP8_RECIPES
from compat._selftest.suite import error

pytestmark = [pytest.mark.gpu, pytest.mark.te]


def output_and_gradient(run, module, x):
    """The dgrad reads a weight's column-wise layout."""
    out = run(module, x)
    return out, torch.autograd.grad(out, x, out.detach())[0]


def matrices(module):
    return [p for p in module.parameters(recurse=False) if p.ndim == 2]


def stored(module):
    """Every buffer of every quantized weight."""
    return [
        {name: value.clone() for name, value in vars(weight).items() if torch.is_tensor(value)}
        for weight in matrices(module)
    ]


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in USUAL), ("TransformerLayer", {"fuse_qkv_params": False})],
    ids=str,
)
def test_in_bf16_merged_equals_unmerged(kind, options):
    module, x = trained(build(kind, **options)), sample(kind)
    expected = call(module, x)
    assert compat.merge_lora(module).lost < 0.005
    assert list(module.state_dict()) == list(build(kind, **options).state_dict())
    assert error(call(module, x), expected) < 0.02
    assert error(call(build(kind, **options), x), expected) > 0.2


@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.parametrize("recipe", FP8_RECIPES)
@pytest.mark.parametrize("kind", LEAVES)
def test_into_fp8_weights_and_back(kind, recipe, requantize):
    module, x, run = trained(build(kind, recipe)), sample(kind), under(recipe)
    for _ in range(2):
        output_and_gradient(run, module, x)
    weights, before = matrices(module), stored(module)
    expected, old = output_and_gradient(Reference(), module, x), list(map(plain, weights))
    updates = [Reference().update(module, key) for key in module.lora_A["default"]._parameters]
    updates = list(updates[0]) if kind == "GroupedLinear" else updates

    report = compat.merge_lora(module, reversible=True, requantize=requantize)
    quantized = compat.resolve("QuantizedTensor")
    assert {isinstance(weight, quantized) for weight in matrices(module)} == {requantize}
    changes = [plain(new) - previous for new, previous in zip(matrices(module), old, strict=True)]
    lost = error(*(torch.cat([matrix.flatten() for matrix in both]) for both in (changes, updates)))
    assert report.lost == pytest.approx(lost, rel=0.05)
    assert 0.02 < lost < 0.06 if requantize else lost < 0.005
    assert max(map(error, output_and_gradient(run, module, x), expected)) < 0.15
    if not requantize:
        assert max(map(error, output_and_gradient(call, module, x), expected)) < 0.02
        assert not any(
            e.is_cuda
            for fields in map(vars, weights)
            for e in fields.values()
            if torch.is_tensor(e)
        )

    compat.unmerge_lora(module)
    assert all(a is b for a, b in zip(matrices(module), weights, strict=True))
    torch.testing.assert_close(stored(module), before, rtol=0, atol=0, equal_nan=True)
    assert max(map(error, output_and_gradient(run, module, x), expected)) < 0.15


def test_after_an_evaluation_under_inference_mode():
    module, x = trained(build("LayerNormMLP")), sample()
    with torch.inference_mode():
        under("DelayedScaling")(module, x)
    expected = call(module, x)
    compat.merge_lora(module, reversible=True)
    assert error(call(module, x), expected) < 0.02
    compat.unmerge_lora(module)
    assert torch.equal(call(module, x), expected)


@pytest.mark.parametrize("kind", LEAVES)
def test_cached_copies_and_delayed_scales_follow_a_much_larger_weight(kind):
    module, x = build(kind), sample(kind)
    compat.apply_lora(module, "fc2" if kind == "LayerNormMLP" else "all-linear", alpha=160)
    torch.nn.init.normal_(next(module.lora_B.parameters()), std=0.2)
    for _ in range(2):
        output_and_gradient(under("DelayedScaling", is_first_microbatch=True), module, x)
    expected = Reference(20)(module, x)
    compat.merge_lora(module)
    with torch.no_grad():
        assert error(under("DelayedScaling", is_first_microbatch=False)(module, x), expected) < 0.1
