"""Meta device, `to_empty` and `load_checkpoint`, against the model that was saved."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import compat
from tests.hf import zoo
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
SOUND = "Loaded as it was saved."


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def llama(**fields):
    return zoo.small_model("llama", num_hidden_layers=1, **fields)


def longrope():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = zoo.small_model("phi3", num_hidden_layers=1, original_max_position_embeddings=8)
    compat.set_rope_parameters(model, rope_type="longrope", **factors)
    return type(model)(model.config).eval()


def dynamic():
    return llama(max_position_embeddings=8, rope_scaling={"rope_type": "dynamic", "factor": 4.0})


def llava():
    return zoo.small_model("llava", auto="AutoModelForImageTextToText")


def gemma():
    return zoo.small_model("gemma3_text", tie_word_embeddings=False)


def with_peft():
    return peft.get_peft_model(gemma(), peft.LoraConfig(target_modules=["embed_tokens"])).eval()


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = torch.compile(llama(), backend="eager")

    def forward(self, **inputs):
        return self.policy._orig_mod(**inputs)


def emptied(model):
    """With values that look sound, as reused memory can hold."""
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.copy_(1 + 2 * torch.rand(buffer.shape))
    return model


def logits(model, length=12):
    with torch.no_grad():
        return model(**zoo.tokens(length)).logits


def assert_same_model(model, saved):
    buffers = [dict(module.named_buffers()) for module in (model, saved)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
    for length in (12, 4):  # beyond the original length of scaled RoPE, and within it again
        assert torch.equal(logits(model, length), logits(saved, length))


@pytest.mark.parametrize("build", [llama, dynamic, gemma, llava, with_peft, Wrapper])
def test_buffers_are_restored(build, path):
    compat.save_checkpoint(saved := build(), path)
    with torch.device("meta"):
        model = build()
    report = compat.load_checkpoint(emptied(model), path)
    assert any(key.endswith("inv_freq") for key in report.converted)
    assert_same_model(model, saved)
    assert str(compat.load_checkpoint(model, path)) == SOUND


def test_also_when_the_weights_were_initialized_after_to_empty(path):
    compat.save_checkpoint(saved := llama(), path)
    with torch.device("meta"):
        model = llama()
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.zero_()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    compat.load_checkpoint(model, path)
    assert_same_model(model, saved)


def test_resuming_restores_them_too(path):
    saved = llama()
    optimizer = torch.optim.SGD(saved.parameters())
    torch.save({"model": saved.state_dict(), "optimizer": optimizer.state_dict()}, path)
    model = emptied(llama().to("meta"))
    compat.low_memory_resume(model, torch.optim.SGD(model.parameters()), path)
    assert_same_model(model, saved)


@pytest.mark.parametrize("build", [llama, dynamic, longrope, gemma])
@pytest.mark.parametrize("change", [lambda model: model, copy.deepcopy], ids=["built", "copied"])
def test_sound_buffers_are_left_alone(build, change, path):
    model = build().bfloat16().float()
    logits(model)  # which makes scaled RoPE change its frequencies
    model = change(model)
    before, random_state = copy.deepcopy(dict(model.named_buffers())), torch.get_rng_state()
    compat.save_checkpoint(model, path)
    assert str(compat.load_checkpoint(model, path)) == SOUND
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_frequencies_that_the_user_set_are_kept_and_named(path):
    compat.save_checkpoint(model := llama(), path)
    rotary = model.model.rotary_emb
    expected = (rotary.inv_freq / 4).clone()
    rotary.inv_freq = expected.clone()
    with pytest.warns(UserWarning, match=r"'model\.rotary_emb\.inv_freq'"):
        compat.load_checkpoint(model, path)
    assert torch.equal(rotary.inv_freq, expected)


class WithRandomFeatures(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("features", torch.randn(8), persistent=False)


class NeedsMore(transformers.LlamaForCausalLM):
    def __init__(self, config, size):
        super().__init__(config)
        self.register_buffer("features", torch.arange(size), persistent=False)


@pytest.mark.parametrize("build", [WithRandomFeatures, lambda config: NeedsMore(config, 8)])
def test_a_buffer_that_the_config_does_not_give_is_named(build, path):
    compat.save_checkpoint(saved := build(llama().config), path)
    assert str(compat.load_checkpoint(saved, path)) == SOUND
    model = emptied(build(saved.config).to("meta"))
    model.features.zero_()
    with pytest.warns(UserWarning, match="buffers 'features', and"):
        compat.load_checkpoint(model, path)
    assert torch.equal(model.model.rotary_emb.inv_freq, saved.model.rotary_emb.inv_freq)


def test_embeddings_that_to_empty_untied_are_named(path):
    compat.save_checkpoint(llama(tie_word_embeddings=True), path)
    model = emptied(llama(tie_word_embeddings=True).to("meta"))
    with pytest.warns(UserWarning, match=r"'lm_head\.weight' are tied.*tie_weights"):
        compat.load_checkpoint(model, path)
    model = emptied(llama(tie_word_embeddings=True).to("meta"))
    model.tie_weights()
    compat.load_checkpoint(model, path)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def sharded(path):
    mesh, saved = init_device_mesh("cpu", (2,)), llama(vocab_size=129)
    with torch.device("meta"):
        model = llama(vocab_size=129)
    compat.apply_fsdp(model, units=["model", "model.layers.0"], mesh=mesh)
    emptied(model).lm_head.weight.detach().to_local().data.zero_()  # as fresh memory is
    compat.load_checkpoint(model, path)
    assert_same_model(model, saved)
    built = nn.Sequential(nn.Linear(4, 4))
    built.register_buffer("counter", torch.zeros(4), persistent=False)
    compat.apply_fsdp(built, mesh=mesh)
    compat.save_checkpoint(built, path.with_name("built"))
    assert str(compat.load_checkpoint(built, path.with_name("built"))) == SOUND


@pytest.mark.slow
def test_under_fsdp(path):
    compat.save_checkpoint(llama(vocab_size=129), path)
    on_two_ranks(sharded, path)
