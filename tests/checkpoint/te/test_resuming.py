"""`low_memory_resume` with TE's FusedAdam."""

import gc

import pytest
import torch
from torch import nn

import compat
from compat._selftest.cases.checkpoints import BF16, Case, held_by, te
from compat._selftest.cases.recipes import forget_other_models
from compat._selftest.suite import assert_same
from tests.checkpoint.cases import CASES

pytestmark = [pytest.mark.gpu, pytest.mark.te]
OPTIONS = {
    "master": {"master_weights": True},
    "plain": {},
    "bf16 moments": {"master_weights": True, "exp_avg_dtype": torch.bfloat16},
    "fp16 moments": {"master_weights": True, "exp_avg_sq_dtype": torch.float16},
    "remainders": {"master_weights": True, "store_param_remainders": True},
    "capturable": {"capturable": True},
}


def adam(model, **options):
    return te("optimizers.FusedAdam", model.parameters(), lr=1e-2, **options)


def train(case, model, optimizer, steps, seed=5):
    torch.manual_seed(seed)
    for _ in range(steps):
        case.passes(model)
        optimizer.step()
        model.zero_grad()


def saved_run(case, path, **options):
    optimizer = adam(model := case.build(seed=0), **options)
    train(case, model, optimizer, 3)
    torch.save({"step": 3, "net": model.state_dict(), "adam": optimizer.state_dict()}, path)
    return model, optimizer


def state_of(optimizer):
    state = optimizer.state_dict()
    moments = {i: {k: v.cpu() for k, v in saved.items()} for i, saved in state["state"].items()}
    return moments, [
        {k: v for k, v in group.items() if k != "params"} for group in state["param_groups"]
    ]


@pytest.mark.parametrize("name", OPTIONS)
def test_training_continues_as_it_would_have(name, path):
    case = CASES["delayed"]
    model, optimizer = saved_run(case, path, **OPTIONS[name])
    train(case, model, optimizer, 2)
    expected = held_by(model), state_of(optimizer)
    forget_other_models()
    optimizer = adam(model := case.build(seed=1), **OPTIONS[name])
    assert compat.low_memory_resume(model, optimizer, path).prefix == "net"
    train(case, model, optimizer, 2)
    assert_same((held_by(model), state_of(optimizer)), expected)


@pytest.mark.parametrize("other", ["plain", "remainders"])
def test_another_kind_of_state_is_refused_and_nothing_changes(other, path):
    saved_run(CASES["delayed"], path, master_weights=True)
    model, optimizer = saved_run(CASES["bf16"], path.with_name("other"), **OPTIONS[other])
    before = held_by(model), state_of(optimizer)
    with pytest.raises(ValueError, match="FusedAdam"):
        compat.low_memory_resume(model, optimizer, path)
    with pytest.raises(ValueError, match="AdamW needs"):
        compat.low_memory_resume(model, torch.optim.AdamW(model.parameters()), path)
    assert_same((held_by(model), state_of(optimizer)), before)


def stack():
    model = nn.Sequential(*(te("Linear", 1024, 1024, **BF16) for _ in range(12)))
    model.width = 1024
    return model


@pytest.mark.parametrize("has_stepped", [False, True], ids=["new", "used"])
@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_fp8_weights_resume_within_a_tenth_of_the_steady_memory(recipe, has_stepped, path):
    case = Case(stack, recipe, True)
    model, optimizer = saved_run(case, path, master_weights=True)
    expected = held_by(model), state_of(optimizer)
    del model, optimizer
    forget_other_models()
    gc.collect()
    others = torch.cuda.memory_allocated()  # cuBLAS's workspaces, which would flatter the ratio
    optimizer = adam(model := case.build(seed=1), master_weights=True)
    train(case, model, optimizer, int(has_stepped))
    torch.cuda.reset_peak_memory_stats()
    compat.low_memory_resume(model, optimizer, path)
    peak, steady = (
        torch.cuda.max_memory_allocated() - others,
        torch.cuda.memory_allocated() - others,
    )
    assert peak < 1.1 * steady
    assert_same((held_by(model), state_of(optimizer)), expected)


@pytest.mark.parametrize("refreshes", [False, True])
def test_a_loop_that_leaves_transposes_stale_is_warned(refreshes, path, recwarn):
    case = CASES["delayed-fp8weights"]
    saved_run(case, path, master_weights=True)
    forget_other_models()
    optimizer = adam(model := case.build(seed=1), master_weights=True)
    compat.low_memory_resume(model, optimizer, path)
    for _ in range(3):
        train(case, model, optimizer, 1)
        for parameter in model.parameters():
            if refreshes and hasattr(parameter, "_create_transpose"):
                parameter._create_transpose()
    is_warned = any("cached transposes" in str(warning.message) for warning in recwarn)
    keeps_transposes = getattr(model.linear.weight, "_transpose", None) is not None
    assert is_warned == (keeps_transposes and not refreshes)
