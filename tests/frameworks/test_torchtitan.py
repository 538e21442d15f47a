import runpy
from pathlib import Path

import pytest
import torch

import compat
from compat._selftest.suite import error

if not (compat.installed("torchtitan", ">=0.4") and compat.installed("torch", ">=2.13")):
    pytest.skip("needs torchtitan 0.4, and a torch that it imports on", allow_module_level=True)
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

EXAMPLE = Path(__file__).parents[2] / "examples/torchtitan_experts.py"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def results(cls):
    module = cls.Config(
        w13=GroupedLinear.Config(group_size=4, in_features=64, out_features=32, num_linears=2),
        w2=GroupedLinear.Config(group_size=4, in_features=32, out_features=64),
        token_dispatcher=LocalTokenDispatcher.Config(num_experts=4, top_k=2),
    ).build()
    assert type(module) is cls
    torch.manual_seed(0)
    for parameter in module.to(DEVICE).parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x = torch.randn(40, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    scores, ids = torch.rand(40, 4, device=DEVICE).topk(2)
    with torch.compiler.set_stance("force_eager"):
        out = module(x, scores.requires_grad_(), ids, ids.flatten().bincount(minlength=4))
    return out, *torch.autograd.grad(out.square().sum(), [x, scores, *module.parameters()])


def test_the_example_gives_torchtitan_s_outputs_and_gradients():
    fused = runpy.run_path(str(EXAMPLE))["FusedExperts"]
    assert max(map(error, results(fused), results(RoutedExperts))) < 0.02
