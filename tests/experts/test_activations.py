import pytest
import torch
import torch.nn.functional as F

from compat._backends.activations import recognize
from compat._selftest.cases.experts import ACTIVATIONS, halves


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "unknown"])
def test_each_activation_is_told_from_the_others(name):
    activation, function = ACTIVATIONS[name]
    assert recognize(function, limits=[7.0, 1.5], alphas=[1.702]) == activation


@pytest.mark.parametrize(
    "function",
    [
        halves(torch.tanh),
        halves(lambda x: F.silu(x).clamp(max=7.0)),  # clamps after the activation
        halves(lambda x: F.silu(x.clamp(max=2000))),
        halves(lambda x: F.silu(1.01 * x) / 1.01),
        lambda x: F.silu(x.chunk(2, -1)[1]) * x.chunk(2, -1)[0],  # up comes first
        lambda x: x @ torch.ones(3, 3),
    ],
)
def test_a_near_miss_is_not_recognized(function):
    assert recognize(function, limits=[7.0], alphas=[]) is None
