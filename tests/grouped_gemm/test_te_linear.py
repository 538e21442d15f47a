"""What `use_te` decides by itself. A subclass of `nn.Linear` stands in for TE's layer."""

import warnings

import pytest
import torch
from packaging.version import Version
from torch import nn

import compat
from compat._backends import te_linear
from compat._environment.report import Package
from compat._registry import kernel_support
from compat._utils import modules


class Linear(nn.Linear):
    pass


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(te_linear, "resolve", lambda name: Linear)
    monkeypatch.setattr(te_linear, "device_obstacle", lambda weight: None)
    monkeypatch.setattr(te_linear, "_te_attributes", lambda layer: {})
    monkeypatch.setattr(te_linear, "current_gpu", lambda: None, raising=False)


def assert_warns_of_tf32_only_when_it_is_unasked(device):
    model, x = nn.Sequential(nn.Linear(16, 16)).to(device), torch.ones(16, 16, device=device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*TF32, although")
        with compat.use_te(model):
            with pytest.warns(UserWarning, match="rounds FP32 operands to TF32"):
                model(x)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(kernel_support, "tf32_is_allowed", lambda: True)
                model(x)
            model.bfloat16()(x.bfloat16())
        model.float()(x)


def test_fp32_that_te_would_round_gets_a_warning(stand_in, monkeypatch):
    on_nvidia = Package("ready", Version("2.11"), "cuda")
    monkeypatch.setattr(kernel_support, "load_package", lambda name: on_nvidia)
    assert_warns_of_tf32_only_when_it_is_unasked("cpu")


@pytest.mark.gpu
@pytest.mark.te
def test_on_a_gpu_fp32_gets_that_warning_unless_autocast_is_on(recwarn):
    if compat.probe().te.vendor != "cuda":
        pytest.skip("AMD's TE keeps FP32")
    assert_warns_of_tf32_only_when_it_is_unasked("cuda")
    model, x = nn.Sequential(nn.Linear(16, 16)).cuda(), torch.ones(16, 16, device="cuda")
    compat.use_te(model)
    for scope in (torch.autocast("cuda", torch.bfloat16), compat.adapt("autocast")()):
        with scope:
            model(x)
    assert not [warning for warning in recwarn if "TF32, although" in str(warning.message)]


def test_excluding_many_layers_does_not_compare_each_name_with_each(stand_in, monkeypatch):
    def block():
        return nn.ModuleDict({name: nn.Linear(16, 16, device="meta") for name in ("up", "down")})

    model, calls, real = nn.Sequential(*(block() for _ in range(40))), [], modules.is_named_by
    monkeypatch.setattr(modules, "is_named_by", lambda *args: calls.append(1) or real(*args))
    exclude = ["down", *(f"{layer}.up" for layer in range(2, 40)), "1"]
    assert compat.use_te(model, exclude=exclude).converted == ("0.up",)
    assert len(calls) < 1000
    with pytest.raises(ValueError, match="'gate' matches no module"):
        compat.use_te(model, exclude=["up", "gate"])
