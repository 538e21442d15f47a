"""Targets, sizes, dropout, dtypes and the meta device."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import compat
from tests.lora.models import adapted, as_if_trained, lora_weights, snapshot, two_blocks

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("targets", "names"),
    [
        ("0.*", ["0.up", "0.down"]),
        ("*p", ["0.up", "1.up"]),
        (["[1-9].down", "0.up"], ["0.up", "1.down"]),
        (re.compile(r"1\..*"), ["1.up", "1.down"]),
    ],
)
def test_patterns(targets, names):
    assert [layer.name for layer in compat.apply_lora(two_blocks(), targets).layers] == names


def test_the_first_matching_rank_and_alpha_count_and_are_saved(tmp_path):
    model, sizes = two_blocks(), {"r": {"0.up": 1, "up": 2, "*": 3}, "alpha": {"1.*": 5, "*": 7}}
    report = compat.apply_lora(model, "all-linear", **sizes, rslora=True)
    assert [(layer.r, layer.alpha) for layer in report.layers] == [(1, 7), (3, 7), (2, 5), (3, 5)]
    layer = as_if_trained(model)[1].up
    a, b = lora_weights(layer)
    assert_close(layer(X), F.linear(X, layer.weight + 5 / 2**0.5 * b @ a, layer.bias))
    compat.save_adapter(model, tmp_path)
    compat.load_adapter(again := two_blocks(), tmp_path)
    assert torch.equal(again(X), model(X))


def test_dropout_applies_to_the_adapter_s_input_and_only_in_training():
    layer, x = adapted(dropout=0.25)[0].up, X.clone().requires_grad_()
    a, b = lora_weights(layer)

    def expected(p):
        return F.linear(x, layer.weight, layer.bias) + 2 * F.dropout(x, p) @ a.T @ b.T

    def seeded(forward):
        torch.manual_seed(0)
        out = forward()
        return out, *torch.autograd.grad(out.square().mean(), [x, a, b])

    assert_close(seeded(lambda: layer(x)), seeded(lambda: expected(0.25)))
    assert_close(layer.eval()(x), expected(0))


def test_fp32_adapters_over_a_bf16_base_keep_steps_that_bf16_would_lose():
    def moved(dtype):
        model = two_blocks().bfloat16()
        compat.apply_lora(model, "up", dtype=dtype)
        a = lora_weights(as_if_trained(model)[0].up)[0]
        before, out = a.detach().clone(), model(X.bfloat16())
        assert out.dtype == torch.bfloat16
        out.square().mean().backward()
        torch.optim.Adam(model.parameters(), 1e-6).step()
        return (a != before).float().mean()

    assert moved(torch.float32) > 0.9 > 0.1 > moved(None)


def test_lora_b_s_wgrad_may_exceed_the_range_of_an_fp16_base():
    layer = nn.Linear(32, 4).half()
    compat.apply_lora(layer, "all-linear")
    layer(X[:1].expand(4096, 32).half() * 30).float().sum().backward()
    assert 65504 < lora_weights(layer)[1].grad.abs().max() < torch.inf


def test_an_adapter_made_on_the_meta_device_is_initialized_like_any_other():
    def patched(device):
        model = two_blocks().to(device)
        compat.apply_lora(model, "all-linear")
        return model

    model = patched("meta")
    assert model(X.to("meta")).shape == X.shape
    model.to_empty(device="cpu").load_state_dict(two_blocks().state_dict(), strict=False)
    assert snapshot(model) == snapshot(patched("cpu"))
    for module in as_if_trained(model)[0].up.lora_B.values():
        module.reset_parameters()
    assert not lora_weights(model[0].up)[1].any()


def test_an_adapter_left_on_the_meta_device_is_caught(tmp_path):
    model = two_blocks().to("meta")
    compat.apply_lora(model, "up")
    model.load_state_dict(two_blocks().state_dict(), strict=False, assign=True)
    with pytest.raises(ValueError, match="Call to_empty"):
        model(X)
    with pytest.raises(NotImplementedError, match="has no values"):
        compat.save_adapter(model, tmp_path)


def test_lora_a_is_initialized_as_in_peft_and_differs_between_layers():
    model = nn.Sequential(nn.Linear(400, 4), nn.Linear(400, 4))
    compat.apply_lora(model, "all-linear", r=32)
    first, second = (lora_weights(layer)[0] for layer in model)
    theirs = nn.init.kaiming_uniform_(torch.empty(32, 400), a=5**0.5)
    assert_close([first.std(), first.max()], [theirs.std(), theirs.max()], rtol=0.02, atol=0)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(("dtype", "still"), [(None, 0.98), (torch.float32, 0)])
def test_the_report_says_when_small_steps_would_round_away(dtype, still):
    torch.manual_seed(0)
    layer = nn.Linear(4096, 8, dtype=torch.bfloat16)
    report = compat.apply_lora(layer, "all-linear", dtype=dtype)
    a = lora_weights(as_if_trained(layer))[0]
    before, optimizer = a.detach().clone(), torch.optim.AdamW([a], lr=1e-6, weight_decay=0)
    for _ in range(5):
        layer(torch.randn(8, 4096, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
    assert (a == before).float().mean().item() == pytest.approx(still, abs=0.02)
    assert ("98% of A never moves" in str(report)) == (dtype is None)
