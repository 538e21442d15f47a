"""Real PEFT as the independent reference, in both directions."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compat
from tests.lora.models import as_if_trained

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
IDS = torch.arange(24).view(2, 12)


@pytest.fixture
def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config).eval()


def load_in_peft(base, directory):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # missing tensors, unknown options
        return peft.PeftModel.from_pretrained(base, directory)


@pytest.mark.parametrize(
    "patches",
    [
        [("all-linear", {})],
        [("layers.1.mlp.up_proj", {"r": 3, "alpha": 0.5})],
        [(["q_proj", "v_proj"], {}), ("down_proj", {"r": 2, "alpha": 7}), ("lm_head", {"r": 1})],
    ],
)
def test_peft_loads_and_merges_our_adapter(llama, tmp_path, patches):
    model, plain = copy.deepcopy(llama), llama(IDS).logits
    for targets, options in patches:
        compat.apply_lora(model, targets, **options)
    logits = as_if_trained(model)(IDS).logits
    assert not torch.allclose(logits, plain, atol=1e-4)
    compat.save_adapter(model, tmp_path)
    theirs = load_in_peft(llama, tmp_path)
    assert_close(theirs(IDS).logits, logits)
    compat.merge_lora(model)
    assert_close(theirs.merge_and_unload().state_dict(), model.state_dict())


def test_all_linear_is_pefts_all_linear(llama, tmp_path):
    theirs = peft.get_peft_model(copy.deepcopy(llama), peft.LoraConfig(target_modules="all-linear"))
    report = compat.apply_lora(llama, "all-linear")
    assert [layer.name for layer in report.layers] == theirs.targeted_module_names
    compat.save_adapter(llama, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["task_type"], config["target_modules"][0]) == ("CAUSAL_LM", "down_proj")


def test_all_linear_leaves_out_a_classifiers_head(llama):
    report = compat.apply_lora(
        transformers.LlamaForSequenceClassification(llama.config), "all-linear"
    )
    assert all(layer.name.endswith("_proj") for layer in report.layers)


def test_a_name_that_ends_another_selects_only_its_own_layer(tmp_path):
    base = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
    model, x = copy.deepcopy(base), torch.randn(2, 4)
    compat.apply_lora(model.requires_grad_(False)[0], "all-linear")
    compat.save_adapter(as_if_trained(model), tmp_path)
    assert_close(load_in_peft(base, tmp_path)(x), model(x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "lora_dropout": 0.5, "layers_to_transform": [1]},
        {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"0\.self_attn\.q_proj": 40}},
    ],
)
def test_we_load_pefts_adapter_and_give_it_back(llama, tmp_path, options):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=12, **options)
    theirs, model = peft.get_peft_model(copy.deepcopy(llama), config), copy.deepcopy(llama)
    as_if_trained(theirs).save_pretrained(tmp_path / "theirs")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        compat.load_adapter(model, tmp_path / "theirs")

    def logits(module, training):
        torch.manual_seed(0)
        return module.train(training)(IDS).logits

    for training in (True, False):
        assert_close(logits(model, training), logits(theirs, training))
    compat.save_adapter(model, tmp_path / "ours")
    assert_close(load_in_peft(llama, tmp_path / "ours")(IDS).logits, logits(theirs, False))
