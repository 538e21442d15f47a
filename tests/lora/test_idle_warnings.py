"""An active adapter that the model bypasses gets one warning, and one that trains gets none."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import compat
from tests.lora.models import adapted, as_if_trained, two_blocks
from tests.ranks import on_two_ranks

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


class FusedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)

    def forward(self, x):
        return F.linear(x, self.fc.weight)


def warnings_of(run, steps=5):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(steps):
            run(X).square().mean().backward()
    return [str(warning.message) for warning in seen if "adapter" in str(warning.message)]


def build(is_fused):
    model = two_blocks().append(FusedMLP() if is_fused else nn.Linear(32, 32))
    compat.apply_lora(model, "all-linear")
    return model


def compiled_by_block(model):
    for block in model:
        block.compile(fullgraph=True, backend="aot_eager")
    return model


LOOPS = {
    "eager": lambda model: model,
    "copied": copy.deepcopy,
    "by hand": lambda model: lambda x: model[2](model[1](model[0](x))),
    "compiled": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "compiled by block": compiled_by_block,
    "recomputed": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
    "two forwards": lambda model: lambda x: model(x) - model(-x),
}


@pytest.mark.parametrize(
    "loop",
    [pytest.param(loop, marks=pytest.mark.slow) if "compiled" in loop else loop for loop in LOOPS],
)
def test_one_warning_names_the_layer_and_the_cause(loop):
    assert warnings_of(LOOPS[loop](build(is_fused=False))) == []
    run = LOOPS[loop](build(is_fused=True))
    (message,) = warnings_of(run, steps=2)
    assert "'2.fc': FusedMLP reads its weight" in message
    assert warnings_of(run) == []


@pytest.mark.parametrize("targets", ["0.up", ["0.up", "down"]])
def test_a_forward_that_is_replaced_after_a_trial_run(targets):
    model = adapted(targets)
    model(X)
    model[0].up.forward = nn.Linear.forward.__get__(model[0].up)
    (message,) = warnings_of(model)
    assert "'0.up': something, such as Liger" in message


def test_a_fused_loss():
    model = nn.ModuleDict({"body": two_blocks(), "lm_head": nn.Linear(32, 8)})
    compat.apply_lora(model, ["up", "lm_head"])
    (message,) = warnings_of(lambda x: F.linear(model.body(x), model.lm_head.weight))
    assert "'lm_head': a fused loss" in message


def test_an_expert_that_gets_no_tokens_is_not_idle():
    model = nn.ModuleDict({"experts": two_blocks()})
    compat.apply_lora(model, "all-linear")
    assert warnings_of(model.experts[0]) == []


def test_an_adapter_is_watched_once_it_is_active_and_enabled():
    model = two_blocks().append(FusedMLP())
    compat.apply_lora(model, "fc", name="bypassed")
    compat.apply_lora(model, "up", name="sound")
    assert warnings_of(model) == []
    compat.set_adapter(model, "bypassed")
    with compat.disable_adapters(model):
        assert warnings_of(model) == []
    assert len(warnings_of(model)) == 1


def test_no_hook_is_left_after_two_steps():
    model = build(is_fused=False)
    warnings_of(model, steps=2)
    assert not model._forward_hooks
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_the_end_of_the_watch_recompiles_nothing():
    graphs = []
    model = torch.compile(build(is_fused=False), backend=lambda g, _: graphs.append(g) or g)
    warnings_of(model)
    assert len(graphs) == 1


def under_fsdp_and_ddp():
    for is_fused in (False, True):
        model = build(is_fused)
        for module in (*model, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        assert len(warnings_of(model)) == is_fused

    model = two_blocks()
    for name in ("first", "second"):
        compat.apply_lora(model, "up", name=name)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    assert warnings_of(wrapped) == []
    compat.set_adapter(model, "first")  # which cannot see the wrapper
    (message,) = warnings_of(wrapped)
    assert "each rank would train this adapter apart" in message


@pytest.mark.slow
def test_under_fsdp_and_ddp():
    on_two_ranks(under_fsdp_and_ddp)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_switching_between_the_forward_pass_and_its_recomputation(use_reentrant):
    model = two_blocks()
    for name in ("first", "second"):
        compat.apply_lora(model, "up", name=name)
    as_if_trained(model)

    def preference_loss(x):
        policy = checkpoint(model, x, use_reentrant=use_reentrant)
        with compat.disable_adapters(model), torch.no_grad():
            reference = model(x)
        return policy - reference

    def switched(x):
        out = checkpoint(model, x, use_reentrant=use_reentrant)
        compat.set_adapter(model, "first")
        return out

    assert warnings_of(preference_loss) == []
    assert "the gradients are wrong" in warnings_of(switched, steps=1)[0]
