"""Habits of the Hub's authors that upstream's files lack. Most also run on transformers 4."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

import compat
from tests.hf import zoo
from tests.hf.remote_code.conftest import needs_5

pytestmark = pytest.mark.usefixtures("aliases")
IDS = torch.tensor([[3, 1, 4, 1, 5]])


class ToyConfig(transformers.PretrainedConfig):
    model_type = "toy"

    def __init__(self, rope_theta=100.0, rope_scaling=None, **kwargs):
        self.hidden_size, self.num_attention_heads, self.num_hidden_layers = 8, 1, 1
        self.vocab_size, self.max_position_embeddings = 16, 32
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        super().__init__(**kwargs)


class Ramp(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("ramp", torch.arange(8.0), persistent=False)
        self.register_buffer("steps", torch.full((8,), 2.0))
        self.plain = torch.full((8,), 3.0)

    def forward(self, x):
        return super().forward(x) + self.ramp * self.steps * self.plain / 50


class Toy(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Each token's state is the sum of all so far. It lists no tied weights."""

    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(16, 8, config.pad_token_id)
        self.ramp, self.lm_head = Ramp(), nn.Linear(8, 16, bias=False)
        self.finish()

    def finish(self):
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_()

    def forward(
        self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, **kwargs
    ):
        x = self.embed_tokens(input_ids)
        x = (x if position_ids is None else x * position_ids[..., None].cos())[:, None]
        if past_key_values is not None:
            x, _ = past_key_values.update(x, x, 0)
        x = x[:, 0] if attention_mask is None else x[:, 0] * attention_mask[..., None]
        logits = self.lm_head(self.ramp(x.cumsum(1)[:, -input_ids.shape[1] :]))
        return CausalLMOutputWithPast(logits=logits, past_key_values=past_key_values)


class WithoutPostInit(Toy):
    def finish(self):
        pass


class TiesItself(Toy):
    def tie_weights(self):
        self.lm_head.weight = self.embed_tokens.weight


class PreparesItsInputs(Toy):
    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, **kwargs
    ):
        past = 0 if past_key_values is None else past_key_values.get_seq_length()
        position_ids = kwargs.get("position_ids")
        if position_ids is None:
            position_ids = (attention_mask.cumsum(-1) - 1)[:, past:]
        return {
            "input_ids": input_ids[:, past:],
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "past_key_values": past_key_values,
        }


class PreparesThroughSuper(Toy):
    def prepare_inputs_for_generation(self, input_ids, past_key_values, cache_position, **_):
        prepare = super().prepare_inputs_for_generation
        mask = torch.ones_like(input_ids)
        return prepare(input_ids, past_key_values, mask, cache_position=cache_position)


def checkpoint(folder, **extra):
    """As transformers 4 saved it: without the head, and without a word about tying."""
    shapes = {"embed_tokens.weight": (16, 8), "ramp.weight": (8, 8), "ramp.bias": (8,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    save_file(weights | extra, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "toy"}))
    return weights


def by_hand(weights, states):
    hidden = states.cumsum(1) @ weights["ramp.weight"].T + weights["ramp.bias"]
    return (hidden + torch.arange(8) * 6 / 50) @ weights["embed_tokens.weight"].T


@pytest.mark.parametrize("model_class", [Toy, WithoutPostInit, TiesItself])
def test_loading_keeps_what_constructors_computed_and_ties_the_head(model_class, tmp_path):
    weights = checkpoint(tmp_path)
    model = model_class.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.embed_tokens.weight
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model.lm_head.weight, weights["embed_tokens.weight"])
    assert (model.ramp.ramp.tolist(), model.ramp.steps.tolist()) == ([*range(8)], [2] * 8)


@pytest.mark.parametrize("model_class", [Toy, WithoutPostInit, TiesItself])
def test_no_loaded_weight_is_initialized_again(model_class, tmp_path):
    weights = checkpoint(tmp_path, **{"ramp.steps": torch.full((8,), 2.0)})
    expected = by_hand(weights, weights["embed_tokens.weight"][IDS])
    torch.testing.assert_close(model_class.from_pretrained(tmp_path)(IDS).logits, expected)


def test_tying_wins_over_a_stored_head(tmp_path):
    weights = checkpoint(tmp_path, **{"lm_head.weight": torch.zeros(16, 8)})
    assert torch.equal(Toy.from_pretrained(tmp_path).lm_head.weight, weights["embed_tokens.weight"])
    assert not Toy.from_pretrained(tmp_path, tie_word_embeddings=False).lm_head.weight.any()


@needs_5
def test_a_head_that_transformers_5_saved_is_kept(tmp_path):
    weights = checkpoint(tmp_path, **{"lm_head.weight": torch.zeros(16, 8)})
    (tmp_path / "config.json").write_text(json.dumps({"transformers_version": "5.3.0"}))
    model = Toy.from_pretrained(tmp_path)
    model.tie_weights()
    assert not model.lm_head.weight.any()
    assert torch.equal(model.embed_tokens.weight, weights["embed_tokens.weight"])


def test_copies_stay_tied():
    model = Toy(ToyConfig())
    expected = model(IDS).logits
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.lm_head.weight is other.embed_tokens.weight
        assert torch.equal(other(IDS).logits, expected)


@pytest.mark.parametrize("model_class", [Toy, PreparesItsInputs, PreparesThroughSuper])
def test_generation_sees_the_past(model_class, tmp_path):
    weights = checkpoint(tmp_path, **{"ramp.steps": torch.full((8,), 2.0)})
    result = model_class.from_pretrained(tmp_path).generate(
        IDS, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    states = weights["embed_tokens.weight"][result.sequences] * torch.arange(9)[:, None].cos()
    torch.testing.assert_close(torch.stack(result.logits, 1), by_hand(weights, states)[:, 4:8])


def test_a_config_keeps_its_fields_as_they_were_given(tmp_path):
    fields = {"rope_scaling": {"type": "linear", "factor": 2.0}, "use_cache": False}
    ToyConfig(layer_types=["mamba"], **fields).save_pretrained(tmp_path)
    config = ToyConfig.from_pretrained(tmp_path)
    assert {name: getattr(config, name) for name in fields} == fields
    assert (config.layer_types, config.pad_token_id, config.is_decoder) == (["mamba"], None, False)
    assert ToyConfig().rope_scaling is None


def test_a_config_without_a_constructor_inherits_one():
    class Bare(transformers.PretrainedConfig):
        model_type = "bare"

    class Renamed(ToyConfig):
        model_type = "renamed"

    assert (Bare(width=3).width, Bare().tie_word_embeddings) == (3, True)
    assert (Renamed(5.0).rope_theta, Renamed().hidden_size) == (5.0, 8)


def test_a_subclass_of_a_stock_model_generates_as_that_does(tmp_path):
    class Wrapped(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, position_ids, past_key_values, **kwargs):
            kwargs |= {"position_ids": position_ids, "past_key_values": past_key_values}
            return super().forward(input_ids, attention_mask, **kwargs)

    stock = zoo.small_model("llama", tie_word_embeddings=True)
    stock.save_pretrained(tmp_path)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected = stock.generate(**zoo.tokens(), **options).logits
    actual = Wrapped.from_pretrained(tmp_path).generate(**zoo.tokens(), **options).logits
    torch.testing.assert_close(actual, expected)


def test_the_default_rope_and_our_setter_agree():
    config = ToyConfig()
    functions = transformers.ROPE_INIT_FUNCTIONS
    torch.testing.assert_close(functions["default"](config)[0], 100 ** -torch.arange(0, 1, 0.25))
    compat.set_rope_parameters(config, rope_theta=16.0, rope_type="linear", factor=2.0)
    assert functions["linear"](config, "cpu")[0].tolist() == [1 / 2, 1 / 4, 1 / 8, 1 / 16]
    assert (config.rope_theta, config.rope_scaling["type"]) == (16.0, "linear")


def test_the_helpers_for_masks():
    model = Toy(ToyConfig())
    mask, hidden = torch.tensor([[0, 1, 1]]), torch.finfo().min
    assert model.get_extended_attention_mask(mask, (1, 3)).tolist() == [[[[hidden, 0, 0]]]]
    assert model.invert_attention_mask(mask[None]).tolist() == [[[[hidden, 0, 0]]]]
    model.config.is_decoder = True
    causal = [[hidden, 0, hidden], [hidden, 0, 0]]
    assert model.get_extended_attention_mask(mask, (1, 2)).tolist() == [[causal]]
    assert model.get_head_mask(None, 2) == [None, None]
    heads = model.get_head_mask(mask[0], 2)
    assert (heads.shape, heads.flatten().tolist()) == ((2, 1, 3, 1, 1), [0, 1, 1] * 2)


def test_the_helpers_are_not_taken_for_the_models_own_way_to_mask():
    class Layered(transformers.LlamaModel):
        def forward(self, input_ids, past_key_values=None):
            return super().forward(input_ids, past_key_values=past_key_values)

    assert compat.mask_kinds(Layered(zoo.small_config("llama", is_decoder=False))) == ["full"] * 6


def test_a_cache_converts_to_tuples_and_back():
    layers = tuple((torch.randn(1, 2, 3, 4), torch.randn(1, 2, 3, 4)) for _ in range(2))
    cache = transformers.DynamicCache.from_legacy_cache(layers)
    torch.testing.assert_close((cache.to_legacy_cache(), cache[1]), (layers, layers[1]))
    assert (cache.get_seq_length(), cache.get_max_cache_shape()) == (3, -1)


@needs_5
def test_rope_parameters_that_transformers_5_saved_are_read():
    config = ToyConfig(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 7.0})
    assert (config.rope_theta, config.rope_scaling) == (7.0, {"rope_type": "linear", "factor": 2.0})
    with pytest.raises(NotImplementedError, match="by layer type"):
        config.rope_parameters = {"full_attention": {"rope_theta": 1.0}}


@needs_5
def test_a_cache_under_its_new_name_is_not_swallowed():
    cache = transformers.DynamicCache()
    Toy(ToyConfig())(IDS, cache=cache)
    assert cache.get_seq_length() == 5


@needs_5
def test_buffers_that_were_built_on_the_meta_device_get_a_warning():
    with torch.device("meta"):
        model = Toy(ToyConfig())
    with pytest.warns(RuntimeWarning, match="Ramp computes its buffers in its constructor"):
        model.to_empty(device="cpu").initialize_weights()


def test_a_mask_follows_cache_position_or_is_refused():
    config = ToyConfig(attn_implementation="eager")
    build = transformers.masking_utils.create_causal_mask
    mask = build(config, torch.zeros(1, 2, 8), None, torch.arange(2), None)
    assert (mask == 0).tolist() == [[[[True, False], [True, True]]]]
    if not compat.accepts("transformers.masking_utils.create_causal_mask", "cache_position"):
        with pytest.raises(NotImplementedError, match="right after the 0 cached ones"):
            build(config, torch.zeros(1, 2, 8), None, torch.tensor([4, 5]), None)
