"""Beside Liger, whose own kernels need a GPU: on a CPU, any call of them fails."""

import copy
import pickle

import pytest
import torch

import compat

liger = pytest.importorskip("liger_kernel.transformers")
from transformers.models.qwen3_moe import modeling_qwen3_moe  # noqa: E402

from tests.hf.test_experts import assert_close, experts_in, step  # noqa: E402
from tests.hf.test_experts_lora import base, logits  # noqa: E402
from tests.hf.test_large_models import offloaded  # noqa: E402
from tests.hf.test_peft_experts import folded_step, with_peft  # noqa: E402
from tests.lora.models import as_if_trained  # noqa: E402

ONLY_EXPERTS = {"rope": False, "rms_norm": False, "fused_linear_cross_entropy": False}


@pytest.fixture(autouse=True)
def restore_the_class(monkeypatch):
    monkeypatch.setattr(modeling_qwen3_moe, "Qwen3MoeExperts", modeling_qwen3_moe.Qwen3MoeExperts)


def add_liger(model):
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    liger.apply_liger_kernel_to_qwen3_moe(model=inner, **ONLY_EXPERTS)
    return model


def line(model):
    compat.use_experts(model)
    return model


def our_lora(model):
    torch.manual_seed(0)
    compat.apply_lora(model, "experts")
    return as_if_trained(model)


@pytest.mark.parametrize(
    "calls",
    [
        (line, add_liger),
        (add_liger, line),
        (line, with_peft, add_liger),
        (with_peft, add_liger, line),
        (add_liger, with_peft, line),
        (add_liger, line, with_peft),
        (our_lora, add_liger),
        (add_liger, our_lora),
        (our_lora, add_liger, line),
    ],
    ids=lambda calls: "-".join(call.__name__ for call in calls),
)
def test_our_experts_stay_whichever_came_first(calls):
    model, stock = base(), base()
    for call in calls:
        model = call(model)
        stock = stock if call in (line, add_liger) else call(stock)
    expected = step(stock)
    assert_close(step(copy.deepcopy(model)), expected)
    assert_close(step(model), expected)
    if with_peft in calls:
        folded_step(model)


@pytest.mark.parametrize("adapt", [our_lora, with_peft])
def test_a_model_that_was_built_with_liger_s_class(adapt):
    stock = base()
    liger.apply_liger_kernel_to_qwen3_moe(**ONLY_EXPERTS)
    model = type(stock)(copy.deepcopy(stock.config)).eval()
    assert not experts_in(model)
    model.load_state_dict(stock.state_dict())
    model, expected = adapt(line(model)), step(adapt(stock))
    assert_close(folded_step(model), expected)
    assert_close(step(pickle.loads(pickle.dumps(model))), expected)


@pytest.mark.parametrize("patch", [line, our_lora])
def test_offloaded_experts_get_their_hook_back(patch, tmp_path):
    base().save_pretrained(tmp_path)
    model = add_liger(patch(offloaded(tmp_path, "cpu", "disk")))
    assert_close(logits(model), logits(patch(base())))


def test_undoing_gives_liger_its_experts_back():
    model = add_liger(base())
    compat.use_experts(model).undo()
    assert all(e.forward.__func__ is liger.swiglu.LigerExperts.forward for e in experts_in(model))


@pytest.mark.slow
def test_compiled_layers_that_liger_patched_last():
    model, expected = with_peft(line(base())), step(with_peft(base()))
    for layer in add_liger(model).model.model.layers:
        layer.compile(backend="eager")
    assert_close(step(model), expected)
