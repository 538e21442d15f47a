import pytest
import torch
import torch.nn.functional as F

from compat._backends.activations import FUNCTIONS, GATED, Activation, recognize
from compat._selftest.cases.expert_block import ACTIVATIONS, halves

EXPECTED = {
    **{name: Activation(name, "none") for name in FUNCTIONS},
    **{name: Activation(function, "halves") for name, function in GATED.items()},
    "gpt-oss": Activation("silu", "interleaved", 1.5, 1.702, 1.0),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_activation_is_told_from_the_others(name):
    assert recognize(ACTIVATIONS[name], limits=[7.0, 1.5], alphas=[1.702]) == EXPECTED[name]


def test_each_function_has_a_gated_name():
    assert set(GATED.values()) == set(FUNCTIONS)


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
