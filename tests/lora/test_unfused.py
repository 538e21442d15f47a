"""Stated row layouts, on a plain layer that holds queries, keys and values together."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compat
from tests.lora.models import as_if_trained, snapshot

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
ROWS = {"q": 8, "k": 4, "v": 4}
LAYOUTS = {1: ROWS, 2: {"q": 4, "k": 2, "v": 2}}  # by the number of groups


def without_weights(modules):
    return nn.ModuleDict(modules).requires_grad_(False).apply(zero)


def zero(module):
    for parameter in module.parameters(recurse=False):
        parameter.zero_()


def fused():
    return without_weights({"block": nn.ModuleDict({"qkv": nn.Linear(6, 16)})})


def separate():
    layers = nn.ModuleDict({name: nn.Linear(6, rows) for name, rows in ROWS.items()})
    return without_weights({"layer": layers})


def assert_alike(ours, theirs, groups):
    by_group = [layer(X).unflatten(1, (groups, -1)) for layer in theirs.layer.values()]
    assert_close(ours.block.qkv(X), torch.cat(by_group, 2).flatten(1))
    assert ours.block.qkv(X).any()


@pytest.mark.parametrize("groups", LAYOUTS)
def test_export_and_back_at_the_same_rank(groups, tmp_path):
    ours, unfused = fused(), {"block": "layer", "qkv": LAYOUTS[groups]}
    compat.apply_lora(ours, "qkv", r=3)
    compat.save_adapter(as_if_trained(ours), tmp_path, unfused=unfused)
    compat.load_adapter(theirs := separate(), tmp_path)
    assert_alike(ours, theirs, groups)
    compat.load_adapter(again := fused(), tmp_path, unfused=unfused)
    assert snapshot(again) == snapshot(ours)


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("groups", LAYOUTS)
def test_separate_adapters_fuse_into_one_whose_rank_is_their_sum(groups, rslora, tmp_path):
    theirs = separate()
    compat.apply_lora(theirs, ["q", "v"], r={"q": 2, "v": 3}, alpha={"q": 1, "v": 7}, rslora=rslora)
    compat.save_adapter(as_if_trained(theirs), tmp_path)
    unfused = {"block": "layer", "qkv": LAYOUTS[groups]}
    report = compat.load_adapter(ours := fused(), tmp_path, unfused=unfused)
    assert report.layers[0].r == 5
    assert_alike(ours, theirs, groups)


@pytest.mark.parametrize(
    ("unfused", "message"),
    [
        ({"qkv": ["q", "k", "v"]}, "State their rows"),
        ({"qkv": {"q": 8, "k": 4, "v": 5}}, "do not fill its 16"),
        ({"qkv": {"q": 0}}, "numbers of rows"),
        ({"qkv": ["q", "q"]}, "twice"),
        ({"qkv": "experts.{}.up"}, "names for experts"),
        ({"qvk": ROWS}, "'qvk', which the model lacks"),
        (["qkv"], "maps the model's names"),
    ],
)
def test_a_wrong_layout_writes_nothing(unfused, message, tmp_path):
    compat.apply_lora(model := fused(), "qkv")
    with pytest.raises(compat.Error, match=message):
        compat.save_adapter(model, tmp_path, unfused=unfused)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("unfused", "message"),
    [
        ({"qkv": ROWS}, "layers that the model lacks"),
        ({"block": "layer", "qkv": {"q": 4, "k": 8, "v": 4}}, "Check the stated rows"),
    ],
)
def test_a_wrong_layout_loads_nothing(unfused, message, tmp_path):
    compat.apply_lora(theirs := separate(), "all-linear")
    compat.save_adapter(theirs, tmp_path)
    with pytest.raises(ValueError, match=message):
        compat.load_adapter(model := fused(), tmp_path, unfused=unfused)
    assert snapshot(model) == snapshot(fused())
