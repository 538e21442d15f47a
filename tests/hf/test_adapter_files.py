"""Adapters as people publish them: with routers, with a head, by expert, and on the hub."""

import json
from contextlib import nullcontext

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import compat
from tests.hf.test_experts import IDS, assert_close, experts_in, step
from tests.hf.test_experts_lora import BOTH, base, logits, reads_the_present_layout
from tests.hf.test_peft_experts import with_peft
from tests.lora.models import as_if_trained

pytestmark = reads_the_present_layout
TENSORS = "adapter_model.safetensors"


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "target_parameters": None},
        {"target_parameters": ["gate.weight"], "rank_pattern": {"gate.weight": 2}},
        {"target_modules": ["lm_head"]},
    ],
    ids=["all-linear", "router", "head"],
)
def test_peft_s_adapter_loads_trains_and_goes_back(options, tmp_path):
    theirs = with_peft(base(), **options)
    theirs.save_pretrained(tmp_path / "theirs")
    compat.load_adapter(model := base(), tmp_path / "theirs")
    for net in (theirs, model):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
        step(net)
        optimizer.step()
    assert_close(logits(model), expected := logits(theirs))
    compat.save_adapter(model, tmp_path / "ours")
    assert_close(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "ours")), expected)
    compat.merge_lora(model)
    assert_close(model.state_dict(), theirs.merge_and_unload().state_dict())


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_router_s_adapter_outlasts_the_kernels_package(has_kernel):
    """On a GPU, transformers kernelizes the model again on each `train()` and `eval()`."""
    replace_forward = compat.resolve("kernels._internals.layer.layer._replace_forward", None)
    router = (model := base("qwen3_5_moe_text")).model.layers[0].mlp.gate
    if not (replace_forward and hasattr(router, "kernel_layer_name")):
        pytest.skip("this router takes no kernel")
    untrained = logits(model)
    compat.apply_lora(model, "gate")
    assert not torch.allclose(expected := logits(as_if_trained(model)), untrained, atol=1e-3)
    layer = type("Kernel", (type(router),), {}) if has_kernel else type(router)
    for _ in range(2):
        replace_forward(router, layer, repo=object() if has_kernel else None)
        assert torch.equal(logits(model), expected)
    compat.remove_lora(model)
    assert torch.equal(logits(model), untrained)


def test_only_its_name_selects_a_router():
    for targets, kinds in {"gate": {"router"}, "*": {"nn.Linear", "experts"}}.items():
        assert {layer.base for layer in compat.apply_lora(base(), targets).layers} == kinds


def test_a_head_that_differs_is_refused_and_one_in_another_dtype_is_not(tmp_path):
    with_peft(base(), target_modules=["lm_head"]).save_pretrained(tmp_path)
    compat.load_adapter(base().bfloat16(), tmp_path)
    with_peft(base().bfloat16(), target_modules=["lm_head"]).save_pretrained(tmp_path)
    compat.load_adapter(base().half(), tmp_path)
    (other := base()).lm_head.weight.data[3] += 1
    with pytest.raises(compat.Error, match="weight of 'lm_head', which differs"):
        compat.load_adapter(other, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "leaves"),
    [
        ("qwen3_moe", ("gate_proj", "up_proj", "down_proj", "gate", "q_proj")),
        ("qwen3_moe", ("up_proj",)),
        ("qwen2_moe", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", ("w1", "w2", "w3", "gate", "v_proj")),
        ("phimoe", ("w2", "gate")),
        ("mixtral", ("gate", "q_proj")),
    ],
)
def test_an_adapter_of_transformers_4_s_layers(model_type, leaves, tmp_path):
    """A checkpoint has those layers too, so the reference adds each update to its weight there."""
    base(model_type).save_pretrained(tmp_path)
    state, tensors = load_file(tmp_path / "model.safetensors"), {}
    for key, weight in state.items():
        if (layer := key.removesuffix(".weight")).rpartition(".")[2] in leaves:
            lora_a, lora_b = torch.randn(3, weight.shape[1]) / 9, torch.randn(len(weight), 3) / 9
            weight += 2 * lora_b @ lora_a
            tensors[f"base_model.model.{layer}.lora_A.weight"] = lora_a
            tensors[f"base_model.model.{layer}.lora_B.weight"] = lora_b
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    save_file(tensors, tmp_path / TENSORS)
    peft.LoraConfig(r=3, lora_alpha=6, lora_dropout=0.05, target_modules=leaves).save_pretrained(
        tmp_path
    )
    has_experts = any(".experts." in key for key in tensors)
    with pytest.warns(UserWarning, match="dropout on single") if has_experts else nullcontext():
        compat.load_adapter(model := base(model_type), tmp_path)
    assert_close(logits(model), expected)
    if not has_experts:
        return

    del tensors[last := max(key for key in tensors if ".experts.3." in key)]
    del tensors[last.replace("lora_B", "lora_A")]
    save_file(tensors, tmp_path / TENSORS)
    with pytest.raises(compat.Error, match=r"experts\.3\..*differently"):
        compat.load_adapter(base(model_type), tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    "unfused",
    [
        {"experts": "experts.{}"},
        {
            "experts.gate_up_proj": ["experts.{}.gate_proj", "experts.{}.up_proj"],
            "experts.down_proj": "experts.{}.down_proj",
        },
    ],
    ids=["fused", "apart"],
)
def test_saving_one_pair_for_each_expert(unfused, model_type, tmp_path):
    model, stock = base(model_type), experts_in(base(model_type))[1]
    compat.apply_lora(model, "experts", r=3, alpha=3)
    with pytest.warns(UserWarning, match="a layer for each expert"):
        compat.save_adapter(as_if_trained(model), tmp_path, unfused=unfused)
    compat.load_adapter(reloaded := base(model_type), tmp_path, unfused=unfused)
    assert_close(logits(reloaded), logits(model))

    compat.merge_lora(model)
    tensors, updates = load_file(tmp_path / TENSORS), {}
    for name in ("gate_up_proj", "down_proj"):
        update = (getattr(experts_in(model)[1], name) - getattr(stock, name))[2].detach()
        updates[name] = update.T if stock.is_transposed else update
    if len(unfused) > 1:
        both = updates.pop("gate_up_proj")
        halves = (both[::2], both[1::2]) if model_type == "gpt_oss" else both.chunk(2)
        updates |= zip(("gate_proj", "up_proj"), halves, strict=True)
    assert len(tensors) == 2 * 4 * len(updates) * 2
    for name, update in updates.items():
        layer = f"base_model.model.model.layers.1.mlp.experts.2.{name}"
        assert_close(tensors[f"{layer}.lora_B.weight"] @ tensors[f"{layer}.lora_A.weight"], update)


@pytest.mark.parametrize("dropout", [{"all-linear": 0.5}, {"experts": 0, "q_proj": 0.2, "*": 0.5}])
def test_dropout_by_target_survives_a_save(dropout, tmp_path):
    def noisy(model):
        torch.manual_seed(0)
        return model.train()(IDS).logits

    compat.apply_lora(model := base(), ["all-linear", "experts"], dropout=dropout)
    assert not torch.allclose(logits(as_if_trained(model)), expected := noisy(model), atol=1e-2)
    with pytest.warns(UserWarning, match="PEFT has one dropout"):
        compat.save_adapter(model, tmp_path)
    compat.load_adapter(resumed := base(), tmp_path)
    assert torch.equal(noisy(resumed), expected)
    assert_close(logits(peft.PeftModel.from_pretrained(base(), tmp_path)), logits(model.eval()))


def test_a_hub_id(tmp_path, monkeypatch):
    """Through the hub's own client, offline, from its cache."""
    repo, commit = tmp_path / "models--someone--adapter", "a" * 40
    theirs = with_peft(base(), target_parameters=BOTH)
    theirs.save_pretrained(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    compat.load_adapter(model := base(), "someone/adapter")
    assert_close(logits(model), logits(theirs))
    with pytest.raises(FileNotFoundError, match="does not exist here, and cannot be downloaded"):
        compat.load_adapter(base(), "someone/other")

    (local := tmp_path / "someone/adapter").mkdir(parents=True)
    (local / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(compat.Error, match="IA3"):
        compat.load_adapter(base(), "someone/adapter")
