import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compat
from tests.lora.models import adapted, factors, snapshot, two_blocks


def test_a_merged_model_is_plain_and_computes_the_same():
    model, x = adapted(), torch.randn(4, 32)
    expected, weight = model(x), model[0].up.weight
    compat.merge_lora(model)
    assert_close(model(x), expected)
    assert not torch.allclose(two_blocks()(x), expected)
    assert snapshot(model)[0] == snapshot(two_blocks())[0]
    assert model[0].up.weight is weight
    assert weight.requires_grad


def test_a_bf16_weight_is_rounded_once_even_under_autocast():
    model = adapted(r=4, alpha=6).bfloat16()
    a, b = factors(model[0].up)
    expected = (model[0].up.weight.double() + 1.5 * b.double() @ a.double()).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        compat.merge_lora(model)
    assert torch.equal(model[0].up.weight, expected)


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
        (lambda model: factors(model[1].down)[1].data.fill_(torch.nan), "NaN"),
    ],
)
def test_if_one_layer_cannot_merge_none_does(spoil, message):
    model = adapted()
    spoil(model)
    before = snapshot(model)
    with pytest.raises(compat.Error, match=message):
        compat.merge_lora(model)
    assert snapshot(model) == before
