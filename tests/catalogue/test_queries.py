"""The shipped catalog of transformers' models and of Megatron Core."""

import importlib
import inspect
import json
import pkgutil

import pytest
from packaging.version import Version

import compat
from compat._registry.catalogue import records
from compat._registry.catalogue.parameters import of_signature
from compat._registry.catalogue.queries import FOLDER, UNKNOWN, Catalogue, load

MODELS = "transformers.models"


def follow(path, version):
    catalog = load(path.partition(".")[0])
    return catalog.follow(path, catalog.releases.versions.index(Version(version)))


@pytest.mark.parametrize(
    ("path", "has_it", "lacks_it"),
    [
        (f"{MODELS}.llama.tokenization_llama_fast", "4.57.6", "5.0.0"),
        (f"{MODELS}.llama.modeling_llama.check_model_inputs", "5.0.0", "5.27.1"),
        (f"{MODELS}.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts", "5.0.0", "4.57.6"),
        ("transformers.FlaxLlamaModel", "4.57.6", "5.0.0"),
        ("megatron.core.distributed.custom_fsdp", "0.13.1", "0.14.0"),
        ("megatron.core.process_groups_config.ProcessGroupCollection", "0.15.0", "0.12.0"),
    ],
)
def test_a_name_that_came_or_went(path, has_it, lacks_it):
    assert follow(path, has_it) not in (None, UNKNOWN)
    assert follow(path, lacks_it) is None


@pytest.mark.parametrize(
    ("path", "version"),
    [
        ("megatron.training.arguments.parse_args", "0.21.0"),
        ("megatron.bridge", "0.12.0"),
        ("megatron.core.datasets.helpers_cpp.build_mapping", "0.21.0"),
        (f"{MODELS}.clip.image_processing_clip_fast.CLIPImageProcessorFast", "5.27.1"),
        ("transformers.Qwen2TokenizerFast", "5.27.1"),
    ],
)
def test_what_the_source_does_not_show_is_not_called_missing(path, version):
    assert follow(path, version) is not None


def test_only_the_model_that_is_asked_about_loads():
    asked = []

    class Watched(dict):
        def get(self, model):
            asked.append(model)
            return shipped.models.get(model)

    shipped = records.read(FOLDER, "transformers")
    catalog = Catalogue(shipped._replace(models=Watched()))
    for path in ("transformers.Trainer.train", "transformers.AutoModel"):
        assert catalog.follow(path, 0)
    assert asked == []
    for path in ("transformers.Qwen3MoeModel.forward", f"{MODELS}.qwen3_moe.Qwen3MoeConfig"):
        assert catalog.follow(path, 0)
    assert asked == ["qwen3_moe"]


def test_check_finds_a_models_missing_names(machine):
    source = f"""
        from {MODELS}.llama.modeling_llama import LlamaFlashAttention2, LlamaMLP, Cache
        import {MODELS}.llama.tokenization_llama_fast
    """
    machine.write("user.py", source)
    done = machine.python("-m", "compat", "check", "user.py", "--format", "json")
    assert [finding["name"] for finding in json.loads(done.stdout)["findings"]] == [
        f"{MODELS}.llama.modeling_llama.LlamaFlashAttention2",
        f"{MODELS}.llama.tokenization_llama_fast",
    ]


@pytest.mark.parametrize("name", ["LlamaFromTheFuture", f"{MODELS}.future.modeling_future.Model"])
def test_accepts_allows_for_a_model_of_a_later_release(name):
    assert compat.accepts(name, "config") is False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "gpt_oss", "bert", "whisper"])
def test_a_models_part_agrees_with_plain_imports(model):
    pytest.importorskip("torch")
    version = Version(pytest.importorskip("transformers").__version__)
    catalog, package = load("transformers"), importlib.import_module(f"{MODELS}.{model}")
    if version not in catalog.releases.versions:
        pytest.skip("the catalog lacks this release")
    release = catalog.releases.versions.index(version)
    files = [found.name for found in pkgutil.iter_modules(package.__path__)]
    for file in {f"modeling_{model}", f"configuration_{model}"} & set(files):
        module = importlib.import_module(f"{package.__name__}.{file}")
        members = catalog.members(f"{module.__name__}:")
        listed = {records.name_of(key) for key in members if catalog.fact(key, release)}
        assert listed == {name for name in vars(module) if not name.startswith("__")}
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if parameters := catalog.parameters(f"{module.__name__}:{name}", release):
                assert parameters.positional == of_signature(inspect.signature(function)).positional
