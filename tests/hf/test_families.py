"""MoE families outside transformers' experts registry."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from packaging.version import Version

import compat
from tests.hf import zoo
from tests.lora.models import as_if_trained

IDS = zoo.tokens()["input_ids"]


def llama4(top_k=2):
    fields = {"num_hidden_layers": 2, "initializer_range": 0.1, "num_experts_per_tok": top_k}
    return zoo.small_model("llama4_text", **fields)


def step(model):
    model.zero_grad()
    logits = model(IDS, use_cache=False).logits
    logits.square().mean().backward()
    return logits, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4_computes_only_its_routed_rows(top_k):
    model, rows = llama4(top_k), []
    expected, state = step(model), [set(vars(module)) for module in model.modules()]
    with compat.use_experts(model) as handle:
        assert len(handle.converted) == 2
        assert_close(step(pickle.loads(pickle.dumps(model))), expected)
        experts = model.get_submodule(handle.converted[0])
        experts.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
        assert_close(step(model), expected)
    assert rows == [IDS.numel() * top_k]
    assert [set(vars(module)) for module in model.modules()] == state
    assert not compat.use_experts(model.half(), backend="triton").unfused


@pytest.mark.parametrize("line", ["", "before", "after"])
def test_llama_4_s_lora(line, tmp_path):
    model, untrained = llama4(), step(llama4())[0]
    if line == "before":
        compat.use_experts(model)
    compat.apply_lora(model, ["experts", "router"], r=3)
    if line == "after":
        compat.use_experts(model)
    logits, grads = step(as_if_trained(model))
    assert all(grad.any() for grad in grads.values())
    with compat.disable_adapters(model), torch.no_grad():
        assert_close(model(IDS).logits, untrained)
    compat.save_adapter(model, tmp_path)
    compat.load_adapter(reloaded := llama4(), tmp_path)
    assert_close(step(reloaded)[0], logits)
    compat.merge_lora(model)
    stock = llama4()
    stock.load_state_dict(model.state_dict())
    assert_close(step(stock)[0], logits)


@pytest.mark.skipif(Version(peft.__version__) < Version("0.19.1"), reason="has another layout")
def test_llama_4_s_adapters_go_to_peft_and_back(tmp_path):
    compat.apply_lora(model := llama4(), "experts", r=3)
    compat.save_adapter(as_if_trained(model), tmp_path / "ours")
    with torch.no_grad():
        expected = model(IDS).logits
        theirs = peft.PeftModel.from_pretrained(llama4(), tmp_path / "ours")
        assert_close(theirs(IDS).logits, expected)
        theirs.save_pretrained(tmp_path / "theirs")
        compat.load_adapter(reloaded := llama4(), tmp_path / "theirs")
        assert_close(reloaded(IDS).logits, expected)


def test_llama_4_s_experts_called_as_transformers_calls_them():
    experts, x = llama4().model.layers[0].feed_forward.experts, torch.randn(4 * 5, 64)
    compat.apply_lora(experts, ["gate_up_proj", "down_proj"])
    compat.merge_lora(merged := copy.deepcopy(as_if_trained(experts)))
    assert_close(experts(x), merged(x))


def test_llama_4_s_router_is_a_linear_layer_like_any_other():
    for targets in ("all-linear", "*.feed_forward.*"):
        names = [layer.name for layer in compat.apply_lora(llama4(), targets).layers]
        assert "model.layers.0.feed_forward.router" in names


def test_llama_4_s_experts_unpatched_on_their_own():
    expected, model = step(llama4())[0], llama4()
    compat.apply_lora(model, "layers.0.feed_forward.experts")
    compat.remove_lora(model.model.layers[0].feed_forward.experts)
    assert_close(step(model)[0], expected)


def test_a_target_that_names_linear_layers_leaves_llama_4_s_experts_and_says_so():
    with pytest.warns(UserWarning, match="add 'experts.down_proj'"):
        report = compat.apply_lora(llama4(), "down_proj", dropout=0.1)
    assert {layer.base for layer in report.layers} == {"nn.Linear"}
    assert {layer.base for layer in compat.apply_lora(llama4(), "*").layers} == {"nn.Linear"}


@pytest.mark.parametrize(
    ("model_type", "name"), [("dbrx", "DbrxExperts"), ("jetmoe", r"JetMoe\w+")]
)
def test_another_family_is_refused_by_name(model_type, name):
    if model_type in zoo.EXPECTED_FAILURES:
        pytest.skip(zoo.EXPECTED_FAILURES[model_type])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(zoo.small_config(model_type))
    with pytest.raises(compat.Error, match=f"{name} at .* is not supported"):
        compat.use_experts(model)
