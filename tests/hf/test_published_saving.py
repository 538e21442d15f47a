"""`save_pretrained` and merging on a model that was loaded from a published layout."""

import copy
import io
import json
import os
import shutil
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.profiler import profile
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedModel

import compat
from tests import published
from tests.hf import zoo
from tests.published import LAYOUTS, Published, publish, read_config, read_tensors
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("error:save_pretrained|.*quantized again:UserWarning")
TARGETS = ["experts", "o_proj"]


def load(folder, quantize=None, auto=AutoModelForCausalLM, **options):
    with compat.install_quantizers(quantize=quantize):
        return auto.from_pretrained(folder, **options)


def values(model):
    return {key: compat.dequantize(value) for key, value in model.state_dict().items()}


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def specs(folder):
    return {key: (value.dtype, value.shape) for key, value in read_tensors(folder).items()}


def assert_same_files(saved, source):
    def data(folder):
        return {k: v.reshape(-1).view(torch.uint8) for k, v in read_tensors(folder).items()}

    assert specs(saved) == specs(source)
    assert_equal(data(saved), data(source))
    for path in source.glob("*config.json"):
        if path.name != "generation_config.json":
            assert read_config(saved, path.name) == read_config(source, path.name)


def assert_plain(folder, model):
    assert "quantization_config" not in read_config(folder)
    assert not (folder / "hf_quant_config.json").exists()
    stock, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_equal(stock.state_dict(), values(model))


def adapt(model, targets=TARGETS, size=0.02):
    compat.apply_lora(model, targets, r=4, alpha=4)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unchanged_model_saves_its_source_bit_for_bit(layout, tmp_path):
    source = publish(layout, tmp_path / "source").folder
    model = load(source)
    source = source.rename(tmp_path / "moved")
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert_same_files(tmp_path / "saved", source)
    assert_equal(values(load(tmp_path / "saved")), values(model))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_requantized_merge_saves_in_the_source_layout(layout, tmp_path):
    source = publish(layout, tmp_path / "source").folder
    targets = ["experts", "o_b_proj" if layout.startswith("deepseek-v4") else "o_proj"]
    model = adapt(load(source), targets, size=0.1)
    before, exact = values(load(source)), copy.deepcopy(model).float()
    compat.merge_lora(exact)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "merge_lora: rounding")
        report = compat.merge_lora(model, requantize=True)
    model.save_pretrained(saved := tmp_path / "saved")
    assert specs(saved) == specs(source)
    assert read_config(saved) == read_config(source)
    theirs = Published(saved, published.dequantized(layout, saved)).reference().state_dict()
    assert_equal(theirs, values(model))

    def distance(state):
        pairs = ((state[key], exact.get_parameter(key)) for key in report_keys)
        return sum((a.float() - b).square().sum() for a, b in pairs).sqrt().item()

    report_keys = [key if key in before else f"{key}.weight" for key in report.layers]
    assert report.lost == pytest.approx(distance(theirs) / distance(before), abs=0.03)
    assert report.lost < 0.9


@pytest.mark.parametrize(
    "layout", ["gpt-oss", "fp8-block", "deepseek-v4", "ct-int4", "ct-fp8-channel"]
)
@pytest.mark.filterwarnings("ignore:merge_lora|You passed")
def test_stock_transformers_loads_a_requantized_merge(layout, tmp_path):
    model = adapt(load(publish(layout, tmp_path / "source").folder), ["experts"], size=0.1)
    compat.merge_lora(model, requantize=True)
    model.save_pretrained(tmp_path / "saved")
    asked = {
        "mxfp4": transformers.Mxfp4Config,
        "fp8": transformers.FineGrainedFP8Config,
        "compressed-tensors": transformers.CompressedTensorsConfig,
    }[read_config(tmp_path / "saved")["quantization_config"]["quant_method"]](dequantize=True)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", quantization_config=asked)
    assert_equal(stock.state_dict(), values(model))


@pytest.mark.parametrize("layout", ["gpt-oss", "fp8-block-ragged"])
def test_requantizing_never_loses_more_than_the_update(layout, tmp_path):
    model = adapt(load(publish(layout, tmp_path / "source").folder), size=1e-4)
    with pytest.warns(UserWarning, match="rounding to the weights' format lost"):
        assert compat.merge_lora(model, requantize=True).lost < 1.01


def test_unmerging_gives_the_source_back(tmp_path):
    source = publish("fp8-block", tmp_path / "source").folder
    model = adapt(load(source), size=1)
    compat.merge_lora(model, requantize=True, reversible=True)
    compat.unmerge_lora(model)
    compat.remove_lora(model)
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", source)


@pytest.mark.parametrize("layout", ["gpt-oss", "deepseek-v4", "modelopt-nvfp4-legacy", "ct-int4"])
def test_a_merge_saves_as_a_plain_checkpoint_even_over_its_source(layout, tmp_path):
    model = adapt(load(publish(layout, tmp_path).folder), ["experts"])
    compat.merge_lora(model)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert_plain(tmp_path, model)


def test_saving_over_links_leaves_the_files_that_they_lead_to(tmp_path):
    blobs = publish("fp8-block", tmp_path / "blobs").folder
    before = read_config(blobs), specs(blobs)
    shutil.copytree(blobs, links := tmp_path / "snapshot", copy_function=os.symlink)
    compat.merge_lora(model := adapt(load(links)))
    model.save_pretrained(links)
    assert_plain(links, model)
    assert (read_config(blobs), specs(blobs)) == before


def test_peft_s_merge_saves_as_a_plain_checkpoint(tmp_path):
    config = peft.LoraConfig(
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    base = load(source := publish("fp8-block", tmp_path / "source").folder)
    before, model = values(base), peft.get_peft_model(base, config)
    base.save_pretrained(tmp_path / "saved")
    assert {k: v for k, v in specs(tmp_path / "saved").items() if "lora_" not in k} == specs(source)
    model = model.merge_and_unload()
    model.save_pretrained(tmp_path / "saved")
    assert_plain(tmp_path / "saved", model)
    assert not torch.equal(
        *(s["model.layers.0.mlp.experts.down_proj"] for s in (before, values(model)))
    )


@pytest.mark.filterwarnings("ignore:merge_lora")
def test_peft_s_adapter_can_be_merged_into_the_source_layout(tmp_path):
    source = publish("gpt-oss", tmp_path / "source").folder
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    peft.get_peft_model(load(source), config).save_pretrained(tmp_path / "adapter")
    compat.load_adapter(model := load(source), tmp_path / "adapter")
    assert compat.merge_lora(model, requantize=True).lost < 0.9
    model.save_pretrained(tmp_path / "saved")
    assert specs(tmp_path / "saved") == specs(source)


@pytest.mark.parametrize("target", ["o_proj", "layers.1.mlp.experts"])
def test_a_partial_merge_is_saved_exactly_and_warns(target, tmp_path):
    model = adapt(load(publish("fp8-block", tmp_path / "source").folder), [target])
    compat.merge_lora(model)
    with pytest.warns(UserWarning, match=rf"dequantized.*{target}.*requantize=True"):
        model.save_pretrained(tmp_path / "saved")
    assert_plain(tmp_path / "saved", model)


def test_a_merge_into_layers_that_the_source_leaves_plain_keeps_its_layout(tmp_path):
    source = publish("gpt-oss", tmp_path / "source").folder
    compat.merge_lora(model := adapt(load(source), ["o_proj"]))
    model.save_pretrained(tmp_path / "saved")
    assert specs(tmp_path / "saved") == specs(source)
    assert_equal(values(load(tmp_path / "saved")), values(model))


@pytest.mark.parametrize("layout", ["fp8-block-ragged", "ct-int4-128", "ct-fp8-tensor"])
def test_experts_with_scales_that_the_layout_cannot_hold_are_not_rounded_again(layout, tmp_path):
    model = load(publish(layout, tmp_path / "source").folder)
    weight = model.model.layers[1].mlp.experts.gate_up_proj
    weight.copy_(torch.randn(weight.shape))
    with pytest.warns(UserWarning, match=r"dequantized.*layers\.1\.mlp\.experts"):
        model.save_pretrained(tmp_path / "saved")
    assert_plain(tmp_path / "saved", model)


def test_experts_that_were_quantized_while_loading_save_as_values(tmp_path):
    zoo.small_model("mixtral", num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "source")
    pytest.importorskip("transformers", minversion="5.27")
    (model := load(tmp_path / "source", "int4")).save_pretrained(tmp_path / "saved")
    assert specs(tmp_path / "saved") == specs(tmp_path / "source")
    assert_plain(tmp_path / "saved", model)


@pytest.mark.parametrize("change", ["float32", "upcast", "copy", "pickle", "offload", "tied"])
def test_the_source_survives(change, tmp_path):
    source = publish("fp8-block", tmp_path / "source", tie_word_embeddings=change == "tied").folder
    tensors, norm = read_tensors(source), "model.norm.weight"
    published.write(source, tensors | {norm: torch.rand(tensors[norm].shape)}, read_config(source))
    options = {"dtype": torch.float32} if change == "float32" else {}
    if change == "offload":
        names = [
            "lm_head",
            "model.embed_tokens",
            "model.norm",
            "model.rotary_emb",
            "model.layers.0",
        ]
        names += [
            f"model.layers.1.{n}" for n in ("mlp", "input_layernorm", "post_attention_layernorm")
        ]
        places = dict.fromkeys(names, "cpu") | {"model.layers.1.self_attn": "disk"}
        options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    model = load(source, **options)
    if change == "pickle":
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model = {"upcast": torch.nn.Module.float, "copy": copy.deepcopy}.get(change, lambda m: m)(model)
    model.save_pretrained(tmp_path / "saved")
    if change == "upcast":  # which does not bring back what loading has rounded
        tensors[norm] = model.get_parameter(norm).detach()
        published.write(source, tensors, read_config(source))
    assert_same_files(tmp_path / "saved", source)


def test_a_layer_that_the_model_leaves_out_is_copied_while_the_source_has_it(tmp_path):
    source = publish("fp8-block-ragged", tmp_path / "source").folder
    tensors = read_tensors(source)
    extra = {k.replace(".1.mlp", ".61.mlp"): v for k, v in tensors.items() if ".1.mlp" in k}
    published.write(source, tensors | extra, read_config(source))
    (model := load(source)).save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", source)
    for size in ("100KB", "100KB", "1GB"):
        model.save_pretrained(source, max_shard_size=size)
    assert_same_files(tmp_path / "saved", source)
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match=r"leaves out 'model\.layers\.61.*no longer has them"):
        model.save_pretrained(tmp_path / "saved")
    assert read_tensors(tmp_path / "saved").keys() == tensors.keys()


def test_a_multimodal_model_with_transposed_experts(tmp_path):
    source, auto = publish_qwen3_vl(tmp_path / "source"), transformers.AutoModelForImageTextToText
    model = load(source.folder, auto=auto)
    assert compat.is_quantized(model.model.language_model.layers[0].mlp.experts.down_proj)
    for key, stored in source.values.items():
        assert_equal(values(model)[key], stored.mT)
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", source.folder)
    assert compat.merge_lora(adapt(model, ["experts"], 0.1), requantize=True).lost < 0.5
    model.save_pretrained(tmp_path / "saved")
    assert specs(tmp_path / "saved") == specs(source.folder)
    assert_equal(values(load(tmp_path / "saved", auto=auto)), values(model))


def publish_qwen3_vl(folder):
    """Its FP8 release stacks the experts as [E,K,N]."""
    pytest.importorskip("transformers", minversion="5.27")
    config = zoo.small_config("qwen3_vl_moe")
    config.text_config.update(
        {"hidden_size": 384, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    )
    config.vision_config.depth = 1
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, save_original_format=False)
    tensors, config, expected = read_tensors(folder), read_config(folder), {}
    for key in [key for key in tensors if ".experts." in key]:
        count, k, n = tensors[key].mT.shape
        qdata = tensors[key] = (50 * torch.randn(count, k, n)).to(torch.float8_e4m3fn)
        scales = tensors[f"{key}_scale_inv"] = 1e-4 + 1e-4 * torch.rand(count, k // 128, n // 128)
        expected[key] = (qdata.float() * torch.kron(scales, torch.ones(1, 128, 128))).bfloat16()
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config["text_config"]["quantization_config"] = settings
    published.write(folder, tensors, config)
    return Published(folder, expected)


def test_the_config_keeps_its_own_spelling_and_takes_changes(tmp_path):
    source = publish("fp8-block", tmp_path / "source").folder
    config = read_config(source)
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    del config["dtype"]
    (source / "config.json").write_text(json.dumps(config))
    model = load(source)
    model.resize_token_embeddings(160, mean_resizing=False)
    model.save_pretrained(tmp_path / "saved", variant="new")
    assert read_config(tmp_path / "saved") == config | {"vocab_size": 160}
    assert_equal(values(load(tmp_path / "saved", variant="new")), values(model))


def test_a_config_that_holds_infinity_keeps_its_own_spelling(tmp_path):
    source = publish("fp8-block", tmp_path / "source", "nemotron_h").folder
    config = read_config(source)
    assert config["time_step_limit"][1] == {"__float__": "Infinity"}
    del config["use_cache"]
    (source / "config.json").write_text(json.dumps(config))
    load(source).save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", source)


def test_the_config_stops_naming_the_source_s_file(tmp_path):
    source = publish("gpt-oss", tmp_path).folder
    (source / "model.safetensors").rename(source / "own.safetensors")
    config = read_config(source) | {"transformers_weights": "own.safetensors"}
    (source / "config.json").write_text(json.dumps(config))
    compat.merge_lora(model := adapt(load(source), ["o_proj"]))
    model.save_pretrained(source)
    assert_equal(values(load(source)), values(model))


@pytest.mark.filterwarnings("ignore:You passed")
def test_a_new_head_is_named_as_not_quantized(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = load(publish("ct-fp8-channel", tmp_path / "source").folder, auto=auto)
    model.save_pretrained(tmp_path / "saved")
    assert_equal(auto.from_pretrained(tmp_path / "saved").score.weight, model.score.weight)
    load(publish("gpt-oss", tmp_path / "other").folder, auto=auto).save_pretrained(tmp_path)
    assert "score" in read_config(tmp_path)["quantization_config"]["modules_to_not_convert"]


def test_a_subclass_s_save_pretrained_runs(tmp_path):
    source, stock = publish("gpt-oss", tmp_path / "source").folder, vars(PreTrainedModel).copy()

    class GptOssForCausalLM(transformers.GptOssForCausalLM):
        def save_pretrained(self, folder, note):
            super().save_pretrained(folder)
            (folder / "note").write_text(note)

    load(source, auto=GptOssForCausalLM).save_pretrained(tmp_path / "saved", "kept")
    assert (tmp_path / "saved/note").read_text() == "kept"
    assert_same_files(tmp_path / "saved", source)
    assert PreTrainedModel.save_pretrained is stock["save_pretrained"]


def test_load_state_dict_reaches_the_layers_that_peft_wraps(tmp_path):
    source = publish("gpt-oss", tmp_path / "source").folder
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    trained, resumed = (
        peft.inject_adapter_in_model(peft.LoraConfig(bias="all", **options), load(source))
        for _ in range(2)
    )
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    trained.save_pretrained(tmp_path / "saved")
    resumed.load_state_dict(read_tensors(tmp_path / "saved"))
    assert_equal(values(resumed), values(trained))


def test_an_inner_model_and_the_model_s_own_keys_save_as_values(tmp_path):
    model = load(publish("fp8-block", tmp_path / "source").folder)
    model.save_pretrained(tmp_path / "own", save_original_format=False)
    assert read_tensors(tmp_path / "own").keys() == model.state_dict().keys()
    assert_plain(tmp_path / "own", model)
    model.model.save_pretrained(tmp_path / "inner")
    inner = transformers.AutoModel.from_pretrained(tmp_path / "inner")
    assert_equal(inner.state_dict(), values(model.model))


@pytest.mark.parametrize("layout", ["gpt-oss", "fp8-block", "deepseek-v4", "ct-nvfp4"])
@pytest.mark.filterwarnings("ignore:from_pretrained will load")
def test_load_state_dict_takes_each_saved_shard(layout, tmp_path):
    source = publish(layout, tmp_path / "source").folder
    saved, model = (adapt(load(source), ["experts"]) for _ in range(2))
    saved.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    for parameter in model.parameters():
        parameter.data.copy_(torch.zeros(parameter.shape))
    for shard in (tmp_path / "saved").glob("*.safetensors"):
        assert not model.load_state_dict(published.load_file(shard), strict=False).unexpected_keys
    assert_equal(values(model), values(saved))


def test_resuming_from_a_dequantized_save_keeps_the_experts_codes(tmp_path):
    source = publish("modelopt-nvfp4", tmp_path / "source").folder
    trained, resumed = load(source), load(source)
    trained.model.layers[0].self_attn.q_proj.weight.data += 1e-3
    with pytest.warns(UserWarning, match="dequantized.*q_proj"):
        trained.save_pretrained(tmp_path / "saved")
    resumed.load_state_dict(read_tensors(tmp_path / "saved"))
    assert_equal(values(resumed), values(trained))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["gpt-oss", "fp8-block-ragged"])
@pytest.mark.filterwarnings("ignore:merge_lora")
def test_saving_and_requantizing_on_a_gpu(layout, tmp_path):
    source = publish(layout, tmp_path / "source").folder
    (model := load(source, device_map="cuda")).save_pretrained(saved := tmp_path / "saved")
    assert_equal(*(published.dequantized(layout, folder) for folder in (saved, source)))
    assert compat.merge_lora(adapt(model, size=0.1), requantize=True).lost < 0.9
    model.save_pretrained(saved)
    assert specs(saved) == specs(source)
    theirs = Published(saved, published.dequantized(layout, saved)).reference()
    assert_equal(theirs.state_dict(), values(model.cpu()))


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_saving_holds_one_tensor_at_a_time(is_original, tmp_path):
    sizes = {"num_local_experts": 32} if is_original else {"num_hidden_layers": 24}
    model = load(publish("gpt-oss", tmp_path / "source", **sizes).folder)
    with profile(profile_memory=True) as trace:
        model.save_pretrained(tmp_path / "saved", save_original_format=is_original)
    trace.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    # Dequantizing one weight takes several FP32 copies of it.
    assert max(totals) - min(totals) < (1.5 * weight.nbytes if is_original else 24 * weight.numel())


def save_sharded(source, folder):
    model = load(source)
    compat.apply_fsdp(model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(NotImplementedError, match=r"sharded.*get_model_state_dict"):
        model.save_pretrained(folder / "fsdp")
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    model.save_pretrained(folder / "fsdp", state_dict=get_model_state_dict(model, options=options))
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2", LOCAL_RANK="0")
    for name, sizes in {
        "ep": {"fsdp_size": 2, "ep_size": 2},
        "tp": {"tp_size": 2, "ep_size": 2},
    }.items():
        config = transformers.distributed.DistributedConfig(**sizes)
        load(source, distributed_config=config).save_pretrained(folder / name)


@pytest.mark.slow
def test_a_sharded_model_saves_its_source(tmp_path):
    source = publish("fp8-block", tmp_path / "source").folder
    on_two_ranks(save_sharded, source, tmp_path)
    for name in ("fsdp", "ep", "tp"):
        assert_same_files(tmp_path / name, source)
