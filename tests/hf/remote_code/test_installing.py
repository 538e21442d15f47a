"""What `install_aliases` does to transformers itself: its names, its models, and undoing."""

import importlib
import subprocess
import sys

import pytest
import tokenizers
import transformers

import compat
from tests.hf import zoo
from tests.hf.remote_code.conftest import IS_5, needs_5
from tests.registry.test_aliases import imported

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def install():
    return compat.install_aliases(packages="transformers")


def test_packages_are_checked_before_anything_changes():
    with pytest.raises(ValueError, match="Did you mean 'transformers'"):
        compat.install_aliases(packages=["transformers", "transformer"])
    for wrong in (None, [transformers]):
        with pytest.raises(TypeError, match="takes names"):
            compat.install_aliases(packages=wrong)
    assert ("default" in transformers.ROPE_INIT_FUNCTIONS) != IS_5
    assert compat.install_aliases(packages=[]).added == ()


def test_without_transformers_it_does_nothing(machine):
    assert machine.output_of("print(compat.install_aliases(packages='transformers').added)") == "()"


@pytest.mark.skipif(IS_5, reason="needs transformers 4")
def test_on_transformers_4_it_does_nothing():
    with install() as aliases:
        assert (aliases.added, aliases.left_out) == ((), {})


@needs_5
def test_old_paths_give_the_installed_objects_until_the_last_handle_is_undone():
    paths = {
        "transformers.modeling_utils.no_init_weights": "transformers.initialization",
        "transformers.tokenization_utils._is_control": "transformers.tokenization_python",
        "transformers.utils.is_offline_mode": "huggingface_hub",
        "transformers.models.gpt2.tokenization_gpt2.bytes_to_unicode": (
            "transformers.convert_slow_tokenizer"
        ),
    }
    first, second = install(), install()
    first.undo()
    with second:
        for path, home in paths.items():
            assert imported(path) is imported(f"{home}.{path.rpartition('.')[2]}")
        assert imported("transformers.utils.import_utils.is_torch_fx_available")() is True
    with pytest.raises(ImportError):
        imported("transformers.tokenization_utils._is_control")


def test_a_subclass_of_a_fast_tokenizer_loads_and_tokenizes(tmp_path):
    vocabulary = {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4, "<|endoftext|>": 5}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("Ġ", "ab")]))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.save(str(tmp_path / "tokenizer.json"))
    with install():
        base = imported("transformers.models.qwen2.tokenization_qwen2_fast.Qwen2TokenizerFast")

        class OurTokenizer(base):
            pass

        tokenizer = OurTokenizer.from_pretrained(tmp_path)
        assert (tokenizer.is_fast, tokenizer.encode("ab aba")) == (True, [3, 4, 0])


@needs_5
def test_a_dropped_feature_imports_and_raises_when_used():
    with install() as aliases:

        class OurOnnxConfig(imported("transformers.onnx.OnnxConfigWithPast")):
            pass

        prune = "transformers.pytorch_utils.find_pruneable_heads_and_indices"
        assert "dropped head pruning" in aliases.left_out[prune]
        for call, feature in ((OurOnnxConfig, "ONNX export"), (imported(prune), "head pruning")):
            with pytest.raises(NotImplementedError, match=f"has dropped {feature}"):
                call([0])
        gone = "transformers.SinkCache"
        assert aliases.left_out[gone] == "this release has no such object"
        with pytest.raises(ImportError):
            imported(gone)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("transformers.onnx")


@needs_5
@pytest.mark.slow
def test_each_added_path_imports_and_installing_imports_no_model():
    code = """
import sys, compat, transformers.modeling_utils, transformers.processing_utils
from tests.registry.test_aliases import imported

before = set(sys.modules)
aliases = compat.install_aliases(packages=["transformers"])
assert [name for name in set(sys.modules) - before if ".models." in name] == []
assert len(aliases.added) > 100
# On any release, these exist only with Pillow, torchvision, SageMaker or mistral-common.
optional = ("image", "video", "attention_visualizer", "smp_", "istral")
for path in aliases.added:
    if not any(word in path for word in optional):
        imported(path)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


@needs_5
def test_stock_models_and_code_for_5_are_left_alone(tmp_path):
    class NewConfig(transformers.PreTrainedConfig):
        def __init__(self, rope_parameters=None, **kwargs):
            self.rope_parameters = rope_parameters
            super().__init__(**kwargs)

    def results():
        class Ours(transformers.LlamaForCausalLM):
            pass

        model = Ours.from_pretrained(tmp_path)
        tokens = model.generate(**zoo.tokens(), max_new_tokens=3)
        fields = (model.config.to_dict(), NewConfig({"rope_theta": 5.0}).to_dict())
        return model(tokens).logits.tolist(), fields, Ours.__bases__

    # Llama's own default RoPE ignores the fraction, and the restored entry does not.
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    zoo.small_model("llama", rope_parameters=rope).save_pretrained(tmp_path)
    before = results()
    with install():
        assert results() == before


@needs_5
def test_what_derives_from_code_for_5_is_left_alone():
    class NewConfig(transformers.PretrainedConfig):
        def __init__(self, rope_parameters=None, **kwargs):
            super().__init__(**kwargs)

    class NewModel(transformers.LlamaModel):
        def forward(self, input_ids, cache=None): ...

    with install():

        class ChildConfig(NewConfig):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)

        class Child(NewModel):
            def forward(self, input_ids, past_key_values=None): ...

        assert (ChildConfig.__bases__, Child.__bases__) == ((NewConfig,), (NewModel,))
        if hasattr(NewConfig, "__post_init__"):

            class Finished(transformers.PretrainedConfig):
                def __post_init__(self, **kwargs): ...

            assert Finished.__bases__ == (transformers.PretrainedConfig,)


def picture():
    """The identity of each attribute of transformers' modules, and of some of their classes."""
    modules = [m for name, m in sys.modules.items() if name.startswith("transformers.")]
    classes = ("PreTrainedModel", "PretrainedConfig", "GenerationMixin", "Cache", "DynamicCache")
    owners = (*modules, *(getattr(transformers, name) for name in classes))
    attributes = {(owner, name): id(v) for owner in owners for name, v in vars(owner).items()}
    return attributes, list(sys.meta_path), list(transformers.ROPE_INIT_FUNCTIONS)


@needs_5
def test_undoing_leaves_transformers_and_old_classes_as_they_were():
    install().undo()  # what it imports stays
    before = picture()
    with install():

        class OldConfig(transformers.PretrainedConfig):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)

        assert OldConfig().tie_word_embeddings
    assert picture() == before
    assert OldConfig.__bases__ == (transformers.PretrainedConfig,)


@needs_5
def test_undoing_reaches_a_stock_module_that_was_imported_meanwhile():
    with install():
        module = importlib.import_module("transformers.models.helium.modeling_helium")
    assert module.create_causal_mask is transformers.masking_utils.create_causal_mask
    assert "__getattr__" not in vars(module)
    assert type(module.__loader__) is type(transformers.masking_utils.__loader__)
