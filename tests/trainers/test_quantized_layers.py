"""LoRA on models whose linear layers another library has quantized."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import compat

transformers = pytest.importorskip("transformers")
from tests.hf.test_experts import assert_close, moe, step  # noqa: E402
from tests.hf.test_experts_lora import logits  # noqa: E402
from tests.hf.test_peft_experts import folded_step, with_peft  # noqa: E402
from tests.lora.models import as_if_trained  # noqa: E402

load = transformers.AutoModelForCausalLM.from_pretrained


def save_small(folder):
    sizes = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 128}
    moe(num_hidden_layers=1, **sizes).save_pretrained(folder)


@pytest.fixture(params=["W4A16", "FP8_DYNAMIC"])
def compressed(request, tmp_path):
    """As published: a layer for each expert, quantized as the attention is."""
    ct = pytest.importorskip("compressed_tensors")
    save_small(tmp_path)
    state, tree = load_file(file := tmp_path / "model.safetensors"), nn.Module()
    layers = [key.removesuffix(".weight") for key in state if key.endswith("_proj.weight")]
    for index, name in enumerate(layers):
        weight = state.pop(f"{name}.weight")
        tree.add_module(str(index), linear := nn.Linear(*weight.shape[::-1], bias=False))
        linear.weight.data = weight
    scheme = ct.quantization.preset_name_to_scheme(request.param, ["Linear"])
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    ct.quantization.apply_quantization_config(tree, config)
    for linear in tree.children():
        linear.weight_scale.data.fill_(0.05)
        linear.weight_zero_point.data.zero_()
    compressor = ct.compressors.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    for name, linear in zip(layers, tree.children(), strict=True):
        state |= {f"{name}.{key}": value for key, value in linear.state_dict().items()}
    save_file(state, file, {"format": "pt"})
    compressor.quantization_config.ignore = ["lm_head"]
    compressor.update_config(tmp_path)
    return tmp_path


@pytest.mark.parametrize("has_run", [False, True], ids=["fresh", "after-a-forward"])
def test_compressed_tensors_takes_expert_and_router_lora(compressed, has_run):
    model, merged = load(compressed), load(compressed)
    untrained = logits(model if has_run else load(compressed))
    for net in (model, merged):
        torch.manual_seed(0)
        compat.apply_lora(net, ["experts", "gate"])
        as_if_trained(net)
    compat.merge_lora(merged)
    for _ in range(2):  # its first forward changes every module
        out, grads = step(model)
        assert_close(out, logits(merged))
        assert len(grads) == 6
    compat.remove_lora(model)
    assert torch.equal(logits(model), untrained)


def test_peft_folds_on_compressed_tensors(compressed):
    (model := load(compressed))(torch.tensor([[1]]))  # PEFT's own forward would not decompress it
    ours = with_peft(model, target_modules=[])
    with compat.use_experts(ours):
        out, grads = folded_step(ours)
    assert len(grads) == 4
    assert_close(out, logits(ours.merge_and_unload()))


def test_a_compressed_layer_is_refused(compressed):
    with pytest.raises(compat.Error, match=r"q_proj.*adapt it with PEFT"):
        compat.apply_lora(model := load(compressed), ["experts", "all-linear"])
    assert not any("lora" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_bitsandbytes_is_refused_on_its_layers_and_takes_expert_lora(storage, tmp_path):
    pytest.importorskip("bitsandbytes")
    save_small(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage)
    model = load(tmp_path, quantization_config=config, device_map="cpu")
    with pytest.raises(compat.Error, match=r"q_proj.*packed its weight.*PEFT"):
        compat.apply_lora(model, "q_proj")
    compat.apply_lora(model, "experts")
    out, grads = step(as_if_trained(model))
    assert len(grads) == 4
    compat.merge_lora(model)
    assert_close(logits(model), out)

    expected = step(model := with_peft(model))
    with compat.use_experts(model):
        assert_close(folded_step(model), expected)
