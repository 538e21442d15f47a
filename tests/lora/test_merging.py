import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compat
from compat._backends.lora import merging
from tests.lora.models import adapted, lora_weights, snapshot, two_blocks


def test_a_merged_model_is_plain_and_computes_the_same():
    model, x = adapted(), torch.randn(4, 32)
    expected, weight = model(x), model[0].up.weight
    assert compat.merge_lora(model).lost < 1e-5
    assert_close(model(x), expected)
    assert not torch.allclose(two_blocks()(x), expected)
    assert snapshot(model)[0] == snapshot(two_blocks())[0]
    assert model[0].up.weight is weight
    assert weight.requires_grad


def test_a_bf16_weight_is_rounded_once_even_under_autocast():
    model = adapted(r=4, alpha=6).bfloat16()
    a, b = lora_weights(model[0].up)
    expected = (model[0].up.weight.double() + 1.5 * b.double() @ a.double()).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        compat.merge_lora(model)
    assert torch.equal(model[0].up.weight, expected)


def test_the_report_says_how_much_rounding_lost():
    model = adapted(["0.up", "0.down"], alpha={"up": 1e-6, "down": 16}).bfloat16()
    a, b = lora_weights(model[0].down)
    update, before = 2 * b.double() @ a.double(), model[0].down.weight.double()
    report = compat.merge_lora(model)
    lost = (model[0].down.weight.double() - before - update).norm() / update.norm()
    assert report.layers == pytest.approx({"0.up": 1, "0.down": lost.item()}, rel=0.02)
    assert "in '0.up'" in str(report)


def test_a_reversible_merge_gives_back_the_same_bytes_and_parameters():
    model, x = adapted().bfloat16(), torch.randn(4, 32).bfloat16()
    before, parameters, expected = snapshot(model), lora_weights(model[0].up), model(x)
    compat.merge_lora(model, reversible=True)
    assert list(model.state_dict()) == list(two_blocks().state_dict())
    assert_close(model(x), expected, atol=0.1, rtol=0.05)
    assert not any(p.requires_grad for p in model.parameters())
    with pytest.raises(ValueError, match="still reversible"):
        compat.merge_lora(model)
    compat.unmerge_lora(model)
    assert snapshot(model) == before
    assert all(a is b for a, b in zip(lora_weights(model[0].up), parameters, strict=True))
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("is_made_final", [False, True])
def test_unmerging_needs_the_original_weights(is_made_final):
    model = adapted()
    compat.merge_lora(model, reversible=is_made_final)
    if is_made_final:
        compat.remove_lora(model)
    assert snapshot(model)[0] == snapshot(two_blocks())[0]
    assert all(p.requires_grad for p in model.parameters())
    with pytest.raises(ValueError, match="subtracting an update is not exact"):
        compat.unmerge_lora(model)


@pytest.mark.parametrize("reversible", [False, True])
def test_an_interrupted_merge_leaves_a_model_that_computes_the_same(reversible, monkeypatch):
    def merge_site(site, updates, requantize):
        if site.module is model[1].up:
            raise KeyboardInterrupt
        return real(site, updates, requantize)

    model, x, real = adapted(), torch.randn(4, 32), merging.merge_site
    expected, values = model(x), snapshot(model)[1]
    monkeypatch.setattr(merging, "merge_site", merge_site)
    with pytest.raises(KeyboardInterrupt):
        compat.merge_lora(model, reversible=reversible)
    assert_close(model(x), expected)
    assert (snapshot(model)[1] == values) == reversible


def test_unmerging_does_not_overwrite_a_newer_adapter():
    model = adapted()
    compat.merge_lora(model, reversible=True)
    compat.apply_lora(model, "up")
    with pytest.raises(ValueError, match="used again"):
        compat.unmerge_lora(model)
    compat.remove_lora(model, name="default")
    compat.unmerge_lora(model)
    assert snapshot(model)[1] == snapshot(adapted())[1]


@torch.inference_mode()
def make_inference_weight(model):
    model[1].down.weight = nn.Parameter(model[1].down.weight.clone(), requires_grad=False)


def tie(model):
    model[1].embedding = nn.Embedding(32, 64, _weight=model[1].down.weight)
    model[1].embedding.weight = model[1].down.weight


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (make_inference_weight, "inference_mode"),
        (tie, "tied to '1.embedding'"),
        (lambda model: nn.utils.parametrizations.weight_norm(model[1].down), "computed from"),
        (lambda model: lora_weights(model[1].down)[1].data.fill_(torch.nan), "NaN"),
    ],
)
def test_if_one_layer_cannot_merge_none_does(spoil, message):
    model = adapted()
    spoil(model)
    before = snapshot(model)
    with pytest.raises(compat.Error, match=message):
        compat.merge_lora(model)
    assert snapshot(model) == before


def test_a_merge_that_rounds_the_update_away_warns():
    model = adapted(alpha=1e-4).bfloat16()
    with pytest.warns(UserWarning, match=r"lost \d+% of the update. Call unmerge_lora"):
        assert compat.merge_lora(model, reversible=True).lost > 0.9


def test_unmerging_over_weights_that_were_loaded_since_warns():
    model = adapted()
    compat.merge_lora(model, reversible=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compat.unmerge_lora(model.double())
    compat.merge_lora(model, reversible=True)
    model.load_state_dict(two_blocks().state_dict())
    with pytest.warns(UserWarning, match="loaded or trained since the merge"):
        compat.unmerge_lora(model)
