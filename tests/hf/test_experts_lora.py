"""LoRA on experts, and its files, against real PEFT."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file

import compat
from tests.hf.test_experts import IDS, IS_5_0, assert_close, experts_in, moe
from tests.lora.models import as_if_trained, snapshot

DATA = Path(__file__).parents[1] / "data/experts"
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
reads_the_present_layout = pytest.mark.skipif(
    Version(peft.__version__) < Version("0.19.1"), reason="swaps inputs and outputs"
)


def base(model_type="qwen3_moe"):
    """Qwen3's gate_up_proj and gpt-oss's down_proj are square, where a transposition would hide."""
    return moe(model_type, **({} if model_type == "nemotron_h" else {"num_hidden_layers": 2}))


def logits(model):
    with torch.no_grad():
        return model(IDS, use_cache=False).logits


def adapted(model_type, *calls):
    model = base(model_type)
    for targets, r in calls:
        compat.apply_lora(model, targets, r=r, alpha=12)
    return as_if_trained(model)


@reads_the_present_layout
@pytest.mark.parametrize(
    ("model_type", "calls"),
    [
        ("qwen3_moe", [(["experts"], 4)]),
        ("qwen3_moe", [(["gate_up_proj"], 3)]),
        ("qwen3_moe", [(["down_proj"], 3), (["gate_up_proj", "q_proj"], 5)]),
        ("qwen3_moe", [(["layers.1.mlp.experts", "layers.0.mlp.experts.down_proj"], 2)]),
        ("mixtral", [(["experts", "v_proj"], 4)]),
        ("gpt_oss", [(["experts"], 4)]),
        ("nemotron_h", [(["experts"], 4)]),
    ],
)
def test_peft_loads_and_merges_ours(model_type, calls, tmp_path):
    model = adapted(model_type, *calls)
    expected = logits(model)
    assert not torch.allclose(expected, logits(base(model_type)), atol=1e-2)
    compat.save_adapter(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(base(model_type), tmp_path)
    assert_close(logits(theirs), expected)
    compat.load_adapter(reloaded := base(model_type), tmp_path)
    assert torch.equal(logits(reloaded), expected)
    compat.merge_lora(model)
    torch.testing.assert_close(model.state_dict(), theirs.merge_and_unload().state_dict())


@pytest.mark.parametrize("model_type", ["qwen2_moe", "deepseek_v3"])
@pytest.mark.parametrize("targets", [["all-linear", "experts"], ["down_proj"]], ids="+".join)
def test_shared_experts_beside_routed_ones(model_type, targets, tmp_path):
    model = adapted(model_type, (targets, 4))
    if Version("0.19") <= Version(peft.__version__) < Version("0.22"):
        with pytest.warns(UserWarning, match=r"PEFT 0\.22 or later"):
            compat.save_adapter(model, tmp_path)
    else:
        compat.save_adapter(model, tmp_path)
    compat.load_adapter(reloaded := base(model_type), tmp_path)
    assert torch.equal(logits(reloaded), logits(model))
    if Version(peft.__version__) >= Version("0.22"):
        theirs = peft.PeftModel.from_pretrained(base(model_type), tmp_path)
        assert_close(logits(theirs), logits(model))


@pytest.mark.parametrize("targets", [BOTH, BOTH[:1], BOTH[1:]], ids=["both", "up", "down"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_we_load_the_installed_peft_s(model_type, targets, tmp_path):
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    theirs = peft.get_peft_model(base(model_type), config)
    theirs.save_pretrained(tmp_path)
    compat.load_adapter(model := base(model_type), tmp_path)
    assert_close(logits(model), logits(theirs))


def updates_from(folder, model_type):
    """What loading and merging adds to each weight of a model of the samples' size."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8}
    model = moe(model_type, num_hidden_layers=1, **sizes)
    for parameter in experts_in(model)[0].parameters():
        parameter.data.zero_()
    compat.load_adapter(model, folder)
    compat.merge_lora(model)
    return {
        name: weight for name, weight in experts_in(model)[0].state_dict().items() if weight.any()
    }


# Each folder has the updates that its writer merged.
@pytest.mark.parametrize("folder", sorted(DATA.iterdir()), ids=lambda folder: folder.name)
def test_stored_adapters_load_correctly_or_are_refused(folder):
    writer, model_type, targets = folder.name.split("-")
    if (writer, model_type, targets) == ("peft0.17.1", "qwen3_moe", "square"):
        with pytest.raises(
            NotImplementedError, match=r"may be stored transposed.*Set peft_version"
        ):
            updates_from(folder, model_type)
    else:
        expected = load_file(folder / "expected.safetensors")
        torch.testing.assert_close(updates_from(folder, model_type), expected)


def test_the_remedy_for_an_unmarked_square_adapter(tmp_path):
    folder = shutil.copytree(DATA / "peft0.17.1-qwen3_moe-square", tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_version": "0.17.1"}))
    expected = load_file(folder / "expected.safetensors")
    torch.testing.assert_close(updates_from(folder, "qwen3_moe"), expected)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_two_active_adapters_add_up_and_merge_reversibly(model_type):
    model = base(model_type)
    plain = logits(model)
    compat.apply_lora(model, "experts", r=2, name="first")
    compat.apply_lora(model, "down_proj", r=3, alpha=5, name="second")
    second = logits(as_if_trained(model))
    compat.set_adapter(model, ["first", "second"])
    both, before = logits(model), snapshot(model)[1]
    assert not torch.allclose(both, second, atol=1e-2)
    with compat.disable_adapters(model):
        assert_close(logits(model), plain)
    compat.merge_lora(model, reversible=True)
    assert_close(logits(model), both)
    compat.unmerge_lora(model)
    assert snapshot(model)[1] == before


def test_an_adapter_s_life(tmp_path):
    model = base()
    plain, before = logits(model), snapshot(model)
    report = compat.apply_lora(model, "experts", r=4)
    assert "4 x experts: rank 4" in str(report)
    assert report.trainable_parameters == 2 * 4 * 4 * (64 + 64 + 32 + 64)
    assert_close(logits(model), plain)
    as_if_trained(model).config._experts_implementation = "batched_mm"
    assert not torch.allclose(logits(model), plain, atol=1e-2)
    with pytest.raises(NotImplementedError, match="has an adapter already"):
        compat.apply_lora(model, "down_proj")
    compat.merge_lora(merged := copy.deepcopy(model))
    merged.save_pretrained(tmp_path / "merged")
    assert_close(logits(type(model).from_pretrained(tmp_path / "merged")), logits(model))
    if not IS_5_0:  # which cannot sort the adapters' keys among the experts'
        copy.deepcopy(model).save_pretrained(tmp_path / "base")
        assert_close(logits(type(model).from_pretrained(tmp_path / "base")), plain)
    compat.remove_lora(model)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("edit", "other", "message"),
    [
        ({"r": 3}, {}, "rank 3"),
        ({"lora_dropout": 0.1}, {}, "dropout on experts"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "model lacks"),
        ({"target_parameters": "down_proj"}, {}, "must list names"),
        ({}, {"moe_intermediate_size": 48}, "do not fit"),
        ({}, {"num_experts": 2}, "rank 4"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(edit, other, message, tmp_path):
    compat.save_adapter(adapted("qwen3_moe", (["experts"], 4)), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | edit))
    model = moe(num_hidden_layers=2, **other)
    before = snapshot(model)
    with pytest.raises(compat.Error, match=message):
        compat.load_adapter(model, tmp_path)
    assert snapshot(model) == before
