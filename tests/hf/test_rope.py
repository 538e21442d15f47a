import copy

import pytest
import torch
import transformers

import compat
from tests.hf import zoo

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
FACTORS = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
LARGE = {"initializer_range": 0.2}


def logits(model):
    return model(zoo.tokens()["input_ids"]).logits


def test_reading():
    config = transformers.LlamaConfig(rope_theta=5e5, rope_scaling=dict(LLAMA3))
    assert compat.rope_parameters(config) == {**LLAMA3, "rope_theta": 5e5}
    compat.rope_parameters(config)["factor"] = 1.0
    assert compat.rope_parameters(config)["factor"] == 8.0
    old = transformers.LlamaConfig(rope_scaling={"type": "linear", "factor": 2.0})
    assert compat.rope_parameters(old) == {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    neox = transformers.GPTNeoXConfig(rotary_emb_base=500, rotary_pct=0.5)
    assert compat.rope_parameters(neox) == {
        "rope_type": "default",
        "rope_theta": 500,
        "partial_rotary_factor": 0.5,
    }


def test_reading_by_layer_type():
    config = transformers.Gemma3Config()
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    full = {"rope_type": "default", "rope_theta": 1e6}
    assert compat.rope_parameters(config) == {"sliding_attention": sliding, "full_attention": full}
    assert compat.rope_parameters(config, layer_type="sliding_attention") == sliding
    with pytest.raises(ValueError, match="Pass layer_type"):
        compat.set_rope_parameters(config, rope_theta=5.0)


# The change, and the constructor's arguments for the same, which every release understands.
@pytest.mark.parametrize(
    ("model_type", "change", "fields"),
    [
        ("llama", {"rope_theta": 50.0}, {"rope_theta": 50.0}),
        ("llama", LLAMA3, {"rope_scaling": LLAMA3}),
        ("qwen3_moe", YARN, {"rope_scaling": YARN}),
        ("phi3", {"rope_theta": 50.0}, {"rope_theta": 50.0}),
        ("gpt_neox", {"rope_theta": 50}, {"rotary_emb_base": 50}),
        ("glm", {"partial_rotary_factor": 0.25}, {"partial_rotary_factor": 0.25}),
        ("bamba", {"rope_theta": 50.0}, {"rope_theta": 50.0}),
        ("recurrent_gemma", {"rope_theta": 50.0}, {"rope_theta": 50.0}),
        (
            "deepseek_v3",  # whose attention takes its scale from these
            {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
            {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
        ),
        (
            "gemma3_text",
            {"layer_type": "sliding_attention", "rope_theta": 50.0},
            {"rope_local_base_freq": 50.0},
        ),
        ("gemma3_text", {"layer_type": "full_attention", "rope_theta": 5.0}, {"rope_theta": 5.0}),
    ],
)
def test_a_write_takes_effect(model_type, change, fields, tmp_path):
    model = zoo.small_model(model_type, **LARGE)
    reference = zoo.small_model(model_type, **LARGE, **fields)
    config, before, state = copy.deepcopy(model.config), logits(model), torch.get_rng_state()
    compat.set_rope_parameters(model, **change)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.allclose(before, logits(reference), atol=1e-4)
    assert torch.equal(logits(model), logits(reference))

    compat.set_rope_parameters(config, **change)
    config.save_pretrained(tmp_path)
    torch.manual_seed(0)
    saved = transformers.AutoConfig.from_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_config(saved, attn_implementation="eager")
    assert torch.equal(logits(loaded.eval()), logits(reference))
    assert compat.rope_parameters(saved) == compat.rope_parameters(model)


@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_a_config_that_no_model_holds_is_changed_without_a_warning():
    model = zoo.small_model("llama")
    for config in (zoo.small_config("llama"), copy.deepcopy(model.config)):
        compat.set_rope_parameters(config, rope_theta=5e5)
        assert compat.rope_parameters(config)["rope_theta"] == 5e5


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_a_model_catches_up_with_its_config(model_type):
    scaling = {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}
    model = zoo.small_model(model_type, **LARGE)
    with pytest.warns(UserWarning, match="pass the model"):
        compat.set_rope_parameters(model.config, **scaling)
    compat.set_rope_parameters(model, **scaling)
    reference = zoo.small_model(model_type, **LARGE, rope_scaling=scaling)
    assert torch.equal(logits(model), logits(reference))


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("nemotron", {"rope_type": "linear", "factor": 4.0}),
        ("olmo3", YARN),
        ("phi3", {"rope_type": "longrope", "original_max_position_embeddings": 8} | FACTORS),
    ],
)
def test_scaling_changes_the_logits_unless_the_release_ignores_it(model_type, change):
    model = zoo.small_model(model_type, **LARGE)
    before, by_type = logits(model), "full_attention" in compat.rope_parameters(model)
    if model_type == "nemotron" and transformers.__version__.startswith("4."):
        with pytest.raises(NotImplementedError, match="ignores that change"):
            compat.set_rope_parameters(model, **change)
        assert compat.rope_parameters(model)["rope_type"] == "default"
    else:
        compat.set_rope_parameters(
            model, layer_type="full_attention" if by_type else None, **change
        )
        assert not torch.allclose(logits(model), before, atol=1e-3)


def test_a_new_type_drops_the_old_one_s_parameters():
    model = zoo.small_model("llama", **LARGE, rope_scaling=LLAMA3)
    compat.set_rope_parameters(model, rope_type="default")
    assert compat.rope_parameters(model) == {"rope_type": "default", "rope_theta": 1e4}
    assert torch.equal(logits(model), logits(zoo.small_model("llama", **LARGE)))


def test_a_multimodal_model_keeps_its_dtype_and_its_weights():
    model = zoo.small_model("llava", auto="AutoModelForImageTextToText").double()
    weights = list(model.parameters())
    compat.set_rope_parameters(model, rope_theta=256.0)
    expected = 2.0 ** -torch.arange(8, dtype=torch.float64)
    torch.testing.assert_close(model.model.language_model.rotary_emb.inv_freq, expected)
    assert compat.rope_parameters(model.config)["rope_theta"] == 256.0
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))


def test_custom_code_that_reads_the_old_fields():
    class OldConfig(transformers.PretrainedConfig):
        model_type = "old"

        def __init__(self, rope_theta=1e4, rope_scaling=None, **kwargs):
            self.max_position_embeddings = 64
            self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
            super().__init__(**kwargs)

    config = OldConfig()
    compat.set_rope_parameters(config, rope_theta=50.0, rope_type="linear", factor=2.0)
    assert config.rope_theta == compat.rope_parameters(config)["rope_theta"] == 50.0
    assert (config.rope_scaling["type"], config.rope_scaling["factor"]) == ("linear", 2.0)
    with pytest.raises(ValueError, match="rope_type=None is unknown"):
        compat.set_rope_parameters(config, rope_type=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_teta": 5.0}, "Did you mean 'rope_theta'"),
        ({"rope_theta": -1.0}, "positive"),
        ({"rope_theta": None}, "positive"),
        ({"rope_type": "yran", "factor": 2.0}, "unknown"),
        ({"rope_type": "llama3", "factor": 2.0}, "rejects"),
        ({"factor": 2.0}, "would do nothing"),
        ({"partial_rotary_factor": 0.5}, "no RoPE parameter"),
        ({"layer_type": "full_attention", "rope_theta": 5.0}, "share"),
    ],
)
def test_a_bad_write_changes_nothing(change, message):
    model = zoo.small_model("llama")
    before, config = logits(model), model.config.to_dict()
    with pytest.raises(ValueError, match=message):
        compat.set_rope_parameters(model, **change)
    assert torch.equal(logits(model), before)
    assert model.config.to_dict() == config


def test_a_model_without_rope():
    with pytest.raises(ValueError, match="no RoPE parameters"):
        compat.rope_parameters(transformers.GPT2Config())
