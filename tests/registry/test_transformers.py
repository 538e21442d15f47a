"""`adapt`, `accepts` and `resolve` on whichever transformers is installed."""

import inspect

import pytest
from packaging.version import Version

import compat
from compat._registry.signatures import ADAPTED

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
MASKS = [name for name in ADAPTED if name.startswith("create_")]
WINDOW, CHUNK, LENGTH = 3, 4, 6
# Each function's first release, and whether a query at `q` may see the key at `k`.
RULES = {
    "create_causal_mask": ("4.57", lambda q, k: k <= q),
    "create_sliding_window_causal_mask": ("4.57", lambda q, k: q - WINDOW < k <= q),
    "create_chunked_causal_mask": ("4.57", lambda q, k: k <= q and k // CHUNK == q // CHUNK),
    "create_bidirectional_mask": ("5.0", lambda q, k: True),
    "create_bidirectional_sliding_window_mask": ("5.1", lambda q, k: abs(q - k) <= WINDOW),
}


def since(version):
    return Version(transformers.__version__) >= Version(version)


def make_config(**fields):
    config = transformers.LlamaConfig(num_hidden_layers=1, **fields)
    config._attn_implementation = "eager"
    return config


def visible(mask):
    return (mask[:, 0] == 0).tolist()


def expected(rule, padding, queries=range(LENGTH)):
    return [
        [[rule(q, k) and bool(row[k]) for k in range(LENGTH)] for q in queries] for row in padding
    ]


CONFIG = make_config(sliding_window=WINDOW, attention_chunk_size=CHUNK)
EMBEDS = torch.zeros(2, LENGTH, 8)
PADDING = torch.tensor([[1] * LENGTH, [1] * (LENGTH - 2) + [0, 0]])


@pytest.mark.parametrize("name", MASKS)
def test_the_frozen_signature_is_that_of_transformers_5_27(name):
    if Version(transformers.__version__).release[:2] != (5, 27):
        pytest.skip("needs transformers 5.27")

    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert parameters(compat.adapt(name)) == parameters(compat.resolve(name))


@pytest.mark.parametrize("name", RULES)
def test_each_mask_follows_its_rule(name):
    first, rule = RULES[name]
    if not since(first):
        with pytest.raises(compat.Unavailable, match=f"It is in {first}"):
            compat.adapt(name)
        return
    mask = compat.adapt(name)(CONFIG, EMBEDS, PADDING, cache=None)
    assert visible(mask) == expected(rule, PADDING)


def test_new_tokens_stand_after_those_in_the_cache():
    cache = transformers.DynamicCache()
    cache.update(torch.zeros(2, 1, 4, 8), torch.zeros(2, 1, 4, 8), 0)
    mask = compat.adapt("create_causal_mask")(make_config(), EMBEDS[:, 4:], PADDING, cache)
    assert visible(mask) == expected(lambda q, k: k <= q, PADDING, queries=(4, 5))


def test_packed_sequences_do_not_see_each_other():
    positions = torch.tensor([[0, 1, 2, 3, 0, 1]])
    mask = compat.adapt("create_causal_mask")(CONFIG, EMBEDS[:1], None, None, positions)
    assert visible(mask) == expected(RULES["create_chunked_causal_mask"][1], PADDING[:1])


def test_the_masks_for_generation_follow_the_layer_types():
    config = make_config(sliding_window=WINDOW, layer_types=["sliding_attention"])
    masks = compat.adapt("create_masks_for_generate")(config, EMBEDS, PADDING, None)
    rule = RULES["create_sliding_window_causal_mask"][1]
    assert visible(masks["sliding_attention"]) == expected(rule, PADDING)


def test_the_recurrent_mask_is_the_padding():
    if not since("5.13"):
        pytest.skip("needs transformers 5.13")
    mask = compat.adapt("create_recurrent_attention_mask")(CONFIG, EMBEDS, PADDING)
    assert mask.tolist() == PADDING.tolist()


def test_an_argument_that_the_release_lacks_is_refused():
    def mask():
        blocks = torch.tensor([[0, 0, -1, -1, -1, -1]] * 2)
        return compat.adapt("create_causal_mask")(
            CONFIG, EMBEDS, PADDING, None, block_sequence_ids=blocks
        )

    if since("5.9"):
        assert visible(mask()) == expected(lambda q, k: k <= max(q, 1), PADDING)
    else:
        with pytest.raises(NotImplementedError, match=r"transformers .* 'block_sequence_ids'"):
            mask()


def test_a_mask_longer_than_the_input_is_never_cut_in_silence():
    def mask():
        return compat.adapt("create_causal_mask")(CONFIG, EMBEDS[:, :4], PADDING, None)

    if since("5.4"):
        assert mask().shape == (2, 1, 4, LENGTH)
    else:
        with pytest.raises(NotImplementedError, match="needs a cache"):
            mask()


def test_a_wrong_call_gets_pythons_own_error():
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'cache'"):
        compat.adapt("create_causal_mask")(CONFIG, EMBEDS, PADDING)


def test_an_adapted_call_compiles_whole():
    def make(embeds):
        return compat.adapt("create_causal_mask")(CONFIG, embeds, PADDING, None)

    compiled = torch.compile(make, fullgraph=True, backend="eager")
    assert visible(compiled(EMBEDS)) == expected(lambda q, k: k <= q, PADDING)


@pytest.mark.parametrize("keyword", ["input_embeds", "inputs_embeds", "past_key_values", "cache"])
def test_accepts_agrees_with_calling(keyword):
    try:
        compat.resolve("create_causal_mask")(**{keyword: None})
    except TypeError as error:
        is_taken = "unexpected keyword" not in str(error)
    assert compat.accepts("create_causal_mask", keyword) is is_taken


def test_keywords_that_take_effect_through_kwargs_are_accepted():
    assert compat.accepts("AutoModelForCausalLM.from_config", "dtype")
    assert compat.accepts("LlamaConfig", "num_labels")
    assert compat.resolve("LlamaConfig") is transformers.LlamaConfig


def test_names_that_moved_or_came_back():
    home = "initialization" if since("5.0") else "modeling_utils"
    moved = getattr(__import__(f"transformers.{home}", fromlist=["_"]), "no_init_weights")  # noqa: B009
    for start in ("", "transformers.initialization.", "transformers.modeling_utils."):
        assert compat.resolve(f"{start}no_init_weights") is moved
    assert compat.resolve("PreTrainedConfig") is transformers.PretrainedConfig
    assert compat.resolve("AutoModelForCausalLM") is transformers.AutoModelForCausalLM
    if since("5.0") and not since("5.5.1"):
        with pytest.raises(compat.Unavailable, match=r"4\.57\.6, 5\.5\.1 to"):
            compat.resolve("SlidingWindowCache")
