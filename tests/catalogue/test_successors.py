"""Each removed name leads to something that exists, and users are told of it."""

import json
import pkgutil
from importlib import metadata

import pytest
from packaging.version import Version

import compat
from compat._registry.catalogue.queries import UNKNOWN, load
from compat._registry.catalogue.records import indices, path_of
from compat._registry.catalogue.successors import SUCCESSORS, successor_of
from compat._registry.names import meaning_of

MODELS = "transformers.models"
ADVICE = "Use transformers.AutoModelForImageTextToText instead."


def releases_without(key):
    """Those that lack it, after the first that has it."""
    defined = load("transformers").defined_in(key)
    assert defined, f"no release defines {key}"
    later = indices(load("transformers").releases.all & -(defined & -defined))
    return [release for release in later if not defined >> release & 1]


def test_each_successor_is_in_every_release_that_has_lost_the_name():
    catalog, faults = load("transformers"), []
    for key, successor in SUCCESSORS.items():
        gone = releases_without(key)
        assert gone, f"no release has lost {key}"
        assert meaning_of(path_of(key), catalog.releases.versions[gone[0] - 1]).advice, key
        for path in (path for path in successor.paths if path.startswith("transformers.")):
            # UNKNOWN is a name from another package, or else a member that may not exist.
            is_listed = ":".join(path.rsplit(".", 1)) in catalog.entries
            missing = {None} if is_listed else {None, UNKNOWN}
            if missing & {catalog.follow(path, release) for release in gone}:
                faults.append((key, path))
    assert faults == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_successor_imports_where_the_installed_release_has_lost_the_name():
    pytest.importorskip("torch")
    pytest.importorskip("transformers", minversion="5")
    installed = load("transformers").releases.most_like(Version(metadata.version("transformers")))
    lost = [key for key in SUCCESSORS if installed in releases_without(key)]
    assert len(lost) > 60
    for path in {path for key in lost for path in SUCCESSORS[key].paths}:
        assert pkgutil.resolve_name(path) is not None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vit.feature_extraction_vit:ViTFeatureExtractor", "transformers.ViTImageProcessor"),
        ("vit.feature_extraction_vit:", f"{MODELS}.vit.image_processing_vit"),
        ("qwen2.tokenization_qwen2_fast:Qwen2TokenizerFast", "transformers.Qwen2Tokenizer"),
        ("qwen2.tokenization_qwen2_fast:", f"{MODELS}.qwen2.tokenization_qwen2"),
        ("bert.modeling_tf_bert:TFBertModel", "transformers.BertModel"),
        ("bert.modeling_tf_bert:TFBertMainLayer", None),
        ("whisper.feature_extraction_whisper:WhisperFeatureExtractor", None),
    ],
)
def test_a_change_that_every_model_went_through(old, new):
    successor = successor_of(load("transformers"), f"{MODELS}.{old}")
    assert (successor and successor.paths) == (new and (new,))


def test_resolve_where_and_check_all_name_it(machine):
    machine.add_package("transformers", "5.27.1", "AutoModelForImageTextToText = 1")
    machine.write("user.py", "from transformers import AutoModelForVision2Seq")
    assert (
        ADVICE
        in machine.python("-c", "import compat; compat.resolve('AutoModelForVision2Seq')").stderr
    )
    assert ADVICE in machine.python("-m", "compat", "check", "user.py").stdout
    listing = machine.python("-m", "compat", "where", "AutoModelForVision2Seq", "--json").stdout
    assert json.loads(listing)["objects"][0]["advice"] == ADVICE


def test_an_inherited_member_and_a_successor_that_came_later():
    advice = meaning_of("transformers.LlamaModel.invert_attention_mask").advice
    assert advice.startswith(
        "Use transformers.masking_utils.create_bidirectional_mask (in 5.0.0 to"
    )


def test_the_successor_is_never_given_for_the_old_name():
    pytest.importorskip("transformers", minversion="5")
    assert compat.resolve("AutoModelForVision2Seq", None) is None
