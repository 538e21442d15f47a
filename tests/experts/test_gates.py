import pytest
import torch
import torch.nn.functional as F

from compat._backends.activations import recognise
from compat._selftest.fixtures.experts import GATES, halves


@pytest.mark.parametrize("name", [name for name in GATES if name != "unknown"])
def test_each_gate_is_told_from_the_others(name):
    gate, own = GATES[name]
    assert recognise(own, limits=[7.0, 1.5], sharpnesses=[1.702]) == gate


@pytest.mark.parametrize(
    "own",
    [
        halves(torch.tanh),
        halves(lambda x: F.silu(x).clamp(max=7.0)),  # clamps after the activation
        halves(lambda x: F.silu(x.clamp(max=2000))),
        halves(lambda x: F.silu(1.01 * x) / 1.01),
        lambda x: F.silu(x.chunk(2, -1)[1]) * x.chunk(2, -1)[0],  # up comes first
        lambda x: x @ torch.ones(3, 3),
    ],
)
def test_a_near_miss_is_not_recognised(own):
    assert recognise(own, limits=[7.0], sharpnesses=[]) is None
