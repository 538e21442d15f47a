"""Our adapters in transformers' models: they merge to what trained, or the user is told."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import compat
from tests.hf import zoo
from tests.lora.models import as_if_trained

NO_LINEAR_LAYERS = ("gpt2", "gpt-sw3", "openai-gpt")
QUICK_TYPES = ("llama", "mixtral", "phimoe")  # dense, experts, and a router that is an nn.Linear
TINY = {"num_hidden_layers": 2}
needs_stacked_experts = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="transformers 4 has a module for each expert"
)


def logits(model):
    return model(**zoo.tokens(), use_cache=False).logits


@pytest.mark.parametrize(
    "model_type",
    [
        name if name in QUICK_TYPES else pytest.param(name, marks=pytest.mark.slow)
        for name in zoo.decoder_only_types()
        if name not in NO_LINEAR_LAYERS
    ],
)
def test_all_linear_merges_to_what_trained(model_type):
    if model_type == "recurrent_gemma" and transformers.__version__.startswith("4."):
        pytest.skip("its recurrent state holds on to the last step's graph")
    try:
        model = zoo.small_model(model_type)
        base = logits(model).detach()
    except Exception:
        if model_type not in zoo.EXPECTED_FAILURES:
            raise
        pytest.skip(zoo.EXPECTED_FAILURES[model_type])
    compat.apply_lora(model, "all-linear")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            logits(model).square().mean().backward()
    lora_bs = {name: b for name, b in model.named_parameters() if "lora_B" in name}
    idle = [name for name, b in lora_bs.items() if b.grad is None and ".experts." not in name]
    assert sum("do not train" in str(warning.message) for warning in seen) == bool(idle)

    with torch.no_grad():
        for b in lora_bs.values():
            if b.grad is not None:
                b.normal_(std=0.05)
        adapted = logits(model)
        if model_type.startswith("zamba"):  # which ties its attention blocks together
            for module in model.modules():
                for name, tied in list(module.named_parameters(recurse=False)):
                    setattr(module, name, copy.deepcopy(tied))
        compat.merge_lora(model)
        assert (logits(model) - adapted).norm() < 1e-3 * (adapted - base).norm()


def train(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, use_cpu=True, report_to=[], save_strategy="no", **options
    )
    rows = [{"input_ids": row, "labels": row} for row in zoo.tokens()["input_ids"]]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return trainer


@needs_stacked_experts
@pytest.mark.parametrize("targets", [["q_proj", "experts"], ["experts"]])
def test_experts_whose_forward_is_replaced_when_training_starts(targets, tmp_path):
    model = zoo.small_model("mixtral", **TINY)
    compat.apply_lora(model, targets)
    model.enable_input_require_grads()
    for layer in model.model.layers:  # as Liger does
        layer.mlp.experts.forward = type(layer.mlp.experts).forward.__get__(layer.mlp.experts)
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.experts' and 1 more.*Liger"):
        train(model, tmp_path, gradient_checkpointing=True)


def test_trainer_warns_only_when_it_saves_the_adapters_into_the_model(tmp_path):
    model = zoo.small_model("llama", **TINY)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(LoRA|adapter)")
        compat.apply_lora(model, "all-linear")
        # transformers 4 defaults to the reentrant form, which refuses a frozen embedding.
        checkpointing = {
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"use_reentrant": False},
        }
        trainer = train(model, tmp_path, learning_rate=0.01, **checkpointing)
    with pytest.warns(UserWarning, match="Trainer.save_model.*save_adapter"):
        trainer.save_model()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(LoRA|adapter)")
        expected = logits(model.eval())
        compat.merge_lora(model)
        trainer.save_model()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    assert_close(logits(loaded), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", ["whole", "given state", "copy", "inner module"])
def test_save_pretrained_warns_once(way, tmp_path):
    model = zoo.small_model("llama", **TINY)
    compat.apply_lora(model.model.layers[1] if way == "inner module" else model, "q_proj")
    model = copy.deepcopy(model) if way == "copy" else model
    options = {"state_dict": model.state_dict()} if way == "given state" else {}
    with pytest.warns(UserWarning, match="as the base model") as seen:
        model.save_pretrained(tmp_path, **options)
    assert sum("as the base model" in str(warning.message) for warning in seen) == 1
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("peft_first", [True, False])
def test_ours_beside_pefts(peft_first, tmp_path):
    def build():
        model, config = zoo.small_model("llama", **TINY), peft.LoraConfig(target_modules=["v_proj"])
        if not peft_first:
            compat.apply_lora(model, "q_proj")
            return peft.get_peft_model(model, config)
        model = peft.get_peft_model(model, config)
        with pytest.warns(UserWarning, match="also PEFT's"):
            compat.apply_lora(model, "q_proj")
        return model

    model = as_if_trained(build())
    with pytest.warns(UserWarning, match="also PEFT's"):
        model.save_pretrained(tmp_path / "theirs")
    with pytest.warns(UserWarning, match="also PEFT's"):
        compat.save_adapter(model, tmp_path / "ours")
    compat.save_checkpoint(model, tmp_path / "whole")
    compat.load_checkpoint(resumed := build(), tmp_path / "whole")
    assert_close(logits(resumed.eval()), logits(model.eval()))


def test_a_new_head_that_would_be_frozen(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    zoo.small_model("llama", **TINY).save_pretrained(tmp_path / "lm")
    new = classifier.from_pretrained(tmp_path / "lm")
    new.save_pretrained(tmp_path / "trained")
    resized = classifier.from_pretrained(
        tmp_path / "trained", num_labels=5, ignore_mismatched_sizes=True
    )
    for model in (resized, copy.deepcopy(classifier.from_pretrained(tmp_path / "lm"))):
        with pytest.warns(UserWarning, match="'score.weight', which is newly initialized"):
            compat.apply_lora(model, "q_proj")
    with pytest.warns(UserWarning, match="'score.weight', which is newly initialized"):
        compat.apply_lora(classifier.from_pretrained(tmp_path / "lm"), "q_proj")

    trained = classifier.from_pretrained(tmp_path / "trained")
    language_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "lm")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for model in (copy.deepcopy(trained), trained, language_model):
            compat.apply_lora(model, "q_proj")


@needs_stacked_experts
@pytest.mark.parametrize("targets", [["gate_proj", "down_proj"], "up_proj", "*.gate_proj"])
def test_targets_that_miss_the_routed_experts(targets):
    with pytest.warns(UserWarning, match="experts.gate_up_proj'.*Add 'gate_up_proj'"):
        compat.apply_lora(zoo.small_model("qwen2_moe", **TINY), targets)


@needs_stacked_experts
@pytest.mark.filterwarnings("error:.*routed experts")
def test_targets_that_mean_what_they_get():
    for targets in (["gate_proj", "gate_up_proj"], "shared_expert.up_proj", "all-linear"):
        assert compat.apply_lora(zoo.small_model("qwen2_moe", **TINY), targets).layers
    with pytest.raises(ValueError, match="holds it in 'gate_up_proj'"):
        compat.apply_lora(zoo.small_model("mixtral", **TINY), "gate_proj")
