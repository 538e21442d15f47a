import pytest
import torch
import transformers
from safetensors import safe_open
from torch import nn

import compat

READS_A_DICT = not transformers.__version__.startswith("4.")


class Config(transformers.PretrainedConfig):
    model_type = "written_for_4"


def old_class(calls_post_init=True):
    class Model(transformers.PreTrainedModel):
        config_class = Config
        _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012

        def __init__(self, config):
            super().__init__(config)
            self.wte, self.lm_head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
            if calls_post_init:
                self.post_init()
            elif config.tie_word_embeddings:
                self.lm_head.weight = self.wte.weight

        def get_input_embeddings(self):
            return self.wte

        def get_output_embeddings(self):
            return self.lm_head

    return Model


def saved_names(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


@pytest.mark.parametrize(("is_tied", "calls_post_init"), [(False, True), (True, False)])
def test_a_built_model_saves_again(is_tied, calls_post_init, tmp_path):
    model = old_class(calls_post_init)(Config(tie_word_embeddings=is_tied))
    if READS_A_DICT:
        with pytest.raises(AttributeError):
            model.save_pretrained(tmp_path)
    attributes = set(vars(model))
    with compat.fix_tied_weights(model):
        if READS_A_DICT:
            assert model._tied_weights_keys == {"lm_head.weight": "wte.weight"}
        added = set(vars(model)) - attributes
        model.save_pretrained(tmp_path)
    assert saved_names(tmp_path) == {"wte.weight"} | (set() if is_tied else {"lm_head.weight"})
    assert (model.lm_head.weight is model.wte.weight) == is_tied
    assert not added & set(vars(model))
    assert model._tied_weights_keys == ["lm_head.weight"]


@pytest.mark.parametrize("calls_post_init", [True, False])
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_class_builds_saves_and_loads(is_tied, calls_post_init, tmp_path):
    model_class = old_class(calls_post_init)
    before = dict(vars(model_class))
    with compat.fix_tied_weights(model_class):
        model = model_class(Config(tie_word_embeddings=is_tied))
        model.save_pretrained(tmp_path)
        loaded = model_class.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (loaded.lm_head.weight is loaded.wte.weight) == is_tied
    assert vars(model_class)["_tied_weights_keys"] is before["_tied_weights_keys"]
    assert "all_tied_weights_keys" not in vars(model_class)
    loaded.save_pretrained(tmp_path)


def test_a_config_that_relies_on_the_old_default_of_tying():
    with compat.fix_tied_weights(model_class := old_class()):
        model = model_class(Config())
    assert model.lm_head.weight is model.wte.weight


def test_patterns_and_ties_that_are_not_the_embedding_s(tmp_path):
    model = old_class()(Config(tie_word_embeddings=False))
    model.blocks = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(3))
    model.blocks[1].weight = model.blocks[2].weight = model.blocks[0].weight
    model._tied_weights_keys = [r"blocks\.[12]\.weight"]
    compat.fix_tied_weights(model)
    model.save_pretrained(tmp_path)
    assert saved_names(tmp_path) == {"wte.weight", "lm_head.weight", "blocks.0.weight"}


def test_bad_input():
    with pytest.raises(TypeError, match="model or its class"):
        compat.fix_tied_weights(Config())
