"""A loop over the layers with `layer_masks` gives the model's own logits."""

import copy
import inspect

import pytest
import torch
import transformers

import compat
from tests.hf import zoo

ATTENTION_ONLY = (
    "llama mistral phi3 qwen2 qwen2_moe qwen3_moe gemma2 gemma3_text gpt_oss llama4_text smollm3 "
    "gpt_neox deepseek_v3 deepseek_v32"
)
HYBRIDS = (
    "qwen3_next qwen3_5_text lfm2 jamba bamba falcon_h1 granitemoehybrid minimax nemotron_h "
    "inkling_text zamba mamba mamba2"
)
FAMILIES = f"{ATTENTION_ONLY} {HYBRIDS}".split()
# Large weights, so that a wrong mask shows in the logits.
FIELDS = {"initializer_range": 0.2}
EXTRA = {"nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mamba"]}}


def build(family, attention):
    try:
        return zoo.small_model(family, attention=attention, **FIELDS, **EXTRA.get(family, {}))
    except ValueError as error:
        if "scaled_dot_product_attention" not in str(error):
            raise
        pytest.skip("has no SDPA")


def other_arguments(text, index, embeds, position_ids):
    """All that a layer takes beside its masks and cache."""
    takes = inspect.signature(text.layers[index].forward).parameters
    arguments = {"position_ids": position_ids, "original_hidden_states": embeds, "layer_idx": index}
    if rotary := getattr(text, "rotary_emb", None):
        by_type = "layer_type" in inspect.signature(rotary.forward).parameters
        layer_type = [text.config.layer_types[index]] if by_type else []
        axes = position_ids.expand(3, -1, -1) if hasattr(rotary, "mrope_section") else position_ids
        arguments["position_embeddings"] = rotary(embeds, axes, *layer_type)
    if hasattr(text, "rotary_emb_local"):
        arguments["position_embeddings_global"] = arguments["position_embeddings"]
        arguments["position_embeddings_local"] = text.rotary_emb_local(embeds, position_ids)
    return {name: value for name, value in arguments.items() if name in takes}


@torch.no_grad()
def by_hand(model, input_ids, attention_mask, position_ids, cache=None):
    text = getattr(model, "model", model.base_model)
    hidden = embeds = model.get_input_embeddings()(input_ids)
    if hasattr(text, "embed_norm"):
        hidden = text.embed_norm(hidden)
    if model.config.model_type == "gemma2" and type(text.embed_tokens) is torch.nn.Embedding:
        hidden = hidden * model.config.hidden_size**0.5  # later the embedding's own work
    masks = compat.layer_masks(
        model, embeds, attention_mask, cache=cache, position_ids=position_ids
    )
    for index, (layer, keywords) in enumerate(zip(text.layers, masks, strict=True)):
        hidden = layer(hidden, **other_arguments(text, index, embeds, position_ids), **keywords)
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
    norms = ("norm", "norm_f", "final_layernorm", "final_layer_norm", "embedding_norm")
    hidden = next(getattr(text, name) for name in norms if hasattr(text, name))(hidden)
    hidden = hidden / getattr(model.config, "logits_mup_width_multiplier", 1)
    logits = model.get_output_embeddings()(hidden)
    cap = getattr(model.config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


def positions(attention_mask):
    return (attention_mask.cumsum(-1) - 1).clamp(min=0)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("is_padded", [True, False], ids=["padded", "unpadded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family, is_padded, attention):
    model, (input_ids, mask) = build(family, attention), zoo.tokens().values()
    position_ids = torch.arange(12)[None]
    expected = model(input_ids, attention_mask=mask if is_padded else None, use_cache=False).logits
    actual = by_hand(model, input_ids, mask if is_padded else None, position_ids)
    torch.testing.assert_close(actual[mask.bool()], expected[mask.bool()], rtol=1e-4, atol=1e-4)


def generate(model, inputs):
    """What the model generates, and its cache as it was while still empty."""
    caches = []

    def keep_cache(_, args, kwargs):
        values = (*args, *kwargs.values())
        caches.extend(copy.deepcopy(value) for value in values if "Cache" in type(value).__name__)

    first = getattr(model, "model", model.base_model).layers[0]
    with first.register_forward_pre_hook(keep_cache, with_kwargs=True):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        generated = model.generate(**inputs, max_new_tokens=4, eos_token_id=127, **options)
    return generated, caches[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_with_a_cache(family):
    model, inputs = build(family, "eager"), zoo.tokens()
    generated, cache = generate(model, inputs)
    input_ids, mask = inputs.values()
    for step, expected in enumerate(generated.logits):
        position_ids = positions(mask)[:, -input_ids.shape[1] :]
        actual = by_hand(model, input_ids, mask, position_ids, cache)[:, -1]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        input_ids = generated.sequences[:, 12 + step, None]
        mask = torch.cat([mask, torch.ones_like(input_ids)], 1)
    assert len(generated.logits) == 4


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen2"])
def test_a_later_pipeline_stage_with_a_cache_of_its_own(family):
    model, (input_ids, mask) = build(family, "eager"), zoo.tokens().values()
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    stage = copy.deepcopy(model)
    stage.model.layers = stage.model.layers[3:]
    by_hand(model, input_ids[:, :9], mask[:, :9], positions(mask)[:, :9], caches[0])
    for layer in stage.model.layers:
        states = torch.zeros(2, 4, 9, 16)
        caches[1].update(states, states, layer.self_attn.layer_idx)
    whole, own = (
        compat.layer_masks(part, torch.zeros(2, 3, 64), mask, cache=cache)
        for part, cache in zip((model, stage), caches, strict=True)
    )
    for expected, actual in zip(whole[3:], own, strict=True):
        assert torch.equal(actual["attention_mask"], expected["attention_mask"])
    with pytest.raises(ValueError, match="9 in the cache and 3 new"):
        compat.layer_masks(stage, torch.zeros(2, 3, 64), mask[:, 9:], cache=caches[1])


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_packed_sequences_do_not_see_each_other(family):
    model, input_ids = build(family, "sdpa"), zoo.tokens()["input_ids"][:1]
    position_ids = torch.tensor([[*range(7), *range(5)]])
    actual = by_hand(model, input_ids, None, position_ids)
    torch.testing.assert_close(actual[:, 7:], model(input_ids[:, 7:]).logits, rtol=1e-4, atol=1e-4)
