import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import compat
from tests.hf import zoo
from tests.hf.observing import kind_of

QWEN2 = ["full", "full", "sliding", "sliding", "sliding", "sliding"]
EMBEDS = torch.zeros(2, 12, 64)
PADDING = zoo.tokens()["attention_mask"]


class CustomConfig(transformers.PretrainedConfig):
    model_type = "custom"


class CustomLayer(nn.Module):
    def forward(self, hidden_states, attention_mask=None, past_key_value=None):
        return hidden_states


class CustomModel(nn.Module):
    """Names its layers' types on the layers alone, as code for older releases does."""

    def __init__(self, field, types):
        super().__init__()
        self.config = CustomConfig(num_hidden_layers=len(types), sliding_window=zoo.WINDOW)
        self.config._attn_implementation = "eager"
        self.layers = nn.ModuleList(CustomLayer() for _ in types)
        for layer, layer_type in zip(self.layers, types, strict=True):
            setattr(layer, field, layer_type)


@pytest.mark.parametrize(
    ("model_type", "fields", "kinds"),
    [
        ("llama", {"sliding_window": 4}, ["full"] * 6),
        ("mistral", {"sliding_window": None}, ["full"] * 6),
        ("mistral", {}, ["sliding"] * 6),
        ("qwen2", {"use_sliding_window": False}, ["full"] * 6),
        ("qwen2_moe", {"use_sliding_window": False}, ["full"] * 6),
        ("minimax", {"sliding_window": None}, ["full", "padding_2d"] * 3),
        (
            "inkling_text",
            {"layer_types": ["hybrid_sliding", "hybrid"] * 3},
            ["sliding", "full"] * 3,
        ),
        ("inkling_mm_model", {}, ["sliding"] * 5 + ["full"]),
        ("gemma3", {}, ["sliding"] * 5 + ["full"]),
    ],
)
def test_a_config_is_enough(model_type, fields, kinds):
    assert compat.mask_kinds(zoo.small_config(model_type, **fields)) == kinds


@pytest.mark.parametrize("model_type", ["gemma3", "llava", "mistral3", "got_ocr2"])
def test_a_multimodal_model_gives_its_text_model_s(model_type):
    model = zoo.small_model(model_type, auto="AutoModelForImageTextToText")
    seen = []
    for layer in model.model.language_model.layers:
        layer.register_forward_pre_hook(lambda _, __, k: seen.append(kind_of(k)), with_kwargs=True)
    model(**zoo.tokens())
    assert compat.mask_kinds(model) == compat.mask_kinds(model.config) == seen
    assert [kind_of(keywords) for keywords in compat.layer_masks(model, EMBEDS, PADDING)] == seen


@pytest.mark.parametrize("field", ["attention_type", "layer_type", "block_type"])
def test_custom_code_is_read_from_its_layers(field):
    model = CustomModel(field, ["sliding_attention", "mamba", "full_attention", "mlp"])
    kinds = ["sliding", "padding_2d", "full", "none"]
    assert compat.mask_kinds(model) == kinds
    cache = transformers.DynamicCache()
    built = compat.layer_masks(model, EMBEDS, PADDING, cache=cache)
    assert [kind_of(keywords) for keywords in built] == kinds
    assert all(keywords.keys() == {"attention_mask", "past_key_value"} for keywords in built)
    assert all(keywords["past_key_value"] is cache for keywords in built)


def test_an_unknown_type_is_an_error_until_it_is_registered():
    config = zoo.small_config("llama")
    config.layer_types = ["full_attention", "striped_attention"] * 3
    remedy = r"register_layer_type\('striped_attention', kind\)"
    with pytest.raises(ValueError, match=remedy):
        compat.mask_kinds(config)
    with compat.register_layer_type("striped_attention", "sliding"):
        with compat.register_layer_type("striped_attention", "none"):
            assert compat.mask_kinds(config) == ["full", "none"] * 3
        assert compat.mask_kinds(config) == ["full", "sliding"] * 3
    with pytest.raises(ValueError, match=remedy):
        compat.mask_kinds(config)
    with pytest.raises(ValueError, match="not a kind"):
        compat.register_layer_type("striped_attention", "causal")


@pytest.mark.parametrize(
    ("prune", "kinds"),
    [
        (lambda layers: layers[1:4], QWEN2[1:4]),
        (lambda layers: nn.ModuleDict({"1": layers[1], "5": layers[5]}), ["full", "sliding"]),
        (lambda layers: nn.ModuleList([None, nn.Identity(), *layers[2:]]), QWEN2),
        (lambda layers: nn.ModuleList(), []),
    ],
    ids=["slice", "dict", "placeholders", "empty"],
)
def test_a_pipeline_stage_gives_the_layers_that_it_holds(prune, kinds):
    model = zoo.small_model("qwen2")
    model.model.layers, model.model.embed_tokens = prune(model.model.layers), None
    assert compat.mask_kinds(model) == kinds
    built = compat.layer_masks(model, EMBEDS, PADDING)
    assert len(built) == len(kinds)
    assert all(
        kind_of(keywords) == kind for keywords, kind in zip(built, kinds, strict=True) if keywords
    )


def test_wrappers_are_seen_through():
    peft = pytest.importorskip("peft")
    model = zoo.small_model("qwen2")
    expected = compat.layer_masks(model, EMBEDS, PADDING)
    model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    wrapped = torch.compile(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    assert compat.mask_kinds(wrapped) == QWEN2
    torch.testing.assert_close(compat.layer_masks(wrapped, EMBEDS, PADDING), expected)


def test_a_framework_s_own_wrapper_gets_both_of_a_hybrid_s_masks():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    model = zoo.small_model("falcon_h1")
    expected = compat.layer_masks(model, EMBEDS, PADDING)
    model.model.layers = nn.ModuleList(map(Wrapper, model.model.layers))
    assert "mamba_attention_mask" in expected[0]
    torch.testing.assert_close(compat.layer_masks(model, EMBEDS, PADDING), expected)


def test_a_replaced_forward_changes_no_answer(monkeypatch):
    model = zoo.small_model("qwen2")
    monkeypatch.setattr(type(model.model), "forward", lambda self: compat.mask_kinds(self))
    assert model.model() == QWEN2


def test_inside_compiled_code():
    model = zoo.small_model("qwen2")
    compiled = torch.compile(lambda x: compat.layer_masks(model, x, PADDING), backend="eager")
    assert [kind_of(keywords) for keywords in compiled(EMBEDS)] == QWEN2


def test_finished_masks_are_handed_on():
    model = zoo.small_model("qwen2")
    full, sliding = torch.zeros(2, 1, 12, 12), torch.ones(2, 1, 12, 12)
    built = compat.layer_masks(
        model, EMBEDS, {"full_attention": full, "sliding_attention": sliding}
    )
    assert built[0]["attention_mask"] is full
    assert built[5]["attention_mask"] is sliding
    assert compat.layer_masks(model, EMBEDS, full)[5]["attention_mask"] is full
    with pytest.raises(ValueError, match="needs 'sliding_attention'"):
        compat.layer_masks(model, EMBEDS, {"full_attention": full})


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("bert", {}),
        ("t5", {}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("vit", {}),
    ],
)
def test_what_is_no_causal_decoder_is_refused(model_type, fields):
    with pytest.raises(NotImplementedError, match="own forward"):
        compat.mask_kinds(transformers.AutoConfig.for_model(model_type, **fields))


def test_bad_input():
    model = zoo.small_model("llama")
    for wrong in ("llama", {"layer_types": []}, nn.Linear(2, 2)):
        with pytest.raises(TypeError, match="model or config"):
            compat.mask_kinds(wrong)
    with pytest.raises(TypeError, match="Module"):
        compat.layer_masks(model.config, EMBEDS, None)
    with pytest.raises(TypeError, match="not the token ids"):
        compat.layer_masks(model, zoo.tokens()["input_ids"], None)
    with pytest.raises(ValueError, match="2 rows of 12"):
        compat.layer_masks(model, EMBEDS, PADDING[:, :5])
    with pytest.raises(ValueError, match="position_ids"):
        compat.layer_masks(model, EMBEDS, None, position_ids=torch.zeros(3, 2, 12))
    with pytest.raises(NotImplementedError, match="ALiBi"):
        compat.layer_masks(zoo.small_model("falcon", alibi=True), EMBEDS, None)


@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_a_window_that_only_custom_code_could_confirm_warns():
    assert compat.mask_kinds(CustomConfig(num_hidden_layers=2)) == ["full"] * 2
    with pytest.warns(UserWarning, match="Pass the model"):
        kinds = compat.mask_kinds(CustomConfig(num_hidden_layers=2, sliding_window=4))
    assert kinds == ["sliding"] * 2


@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_masks_that_are_built_after_a_layer_has_run_warn():
    model, cache = zoo.small_model("llama").model, transformers.DynamicCache()
    rope = model.rotary_emb(EMBEDS, torch.arange(12)[None])
    keywords = compat.layer_masks(model, EMBEDS, None, cache=cache)
    model.layers[0](EMBEDS, position_embeddings=rope, **keywords[0])
    with pytest.warns(UserWarning, match="before the first layer runs"):
        compat.layer_masks(model, EMBEDS, None, cache=cache)


@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_packed_sequences_warn_where_the_model_builds_a_mask_of_its_own():
    model = zoo.small_model("llama").model
    model._update_causal_mask = lambda attention_mask, input_tensor: None
    compat.layer_masks(model, EMBEDS, None, position_ids=torch.arange(12)[None])
    with pytest.warns(UserWarning, match="packed sequences"):
        compat.layer_masks(model, EMBEDS, None, position_ids=torch.arange(12)[None] % 6)
