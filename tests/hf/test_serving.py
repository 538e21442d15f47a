"""`export_adapter`, against what PEFT merges into a model of zeros and transformers then saves."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import compat
from tests.hf import zoo

pytest.importorskip("transformers", minversion="5.8")
peft = pytest.importorskip("peft", minversion="0.22")

TENSORS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
MLA = {"num_key_value_heads": 4, "rope_parameters": YARN, "max_position_embeddings": 128}
MLA |= {"moe_layer_freq": 1, "head_dim": 8}
# Mostly what published configs have and the servers read, where transformers has no default.
FIELDS = {
    "deepseek_v2": MLA | {"scoring_func": "softmax", "q_lora_rank": None},
    "deepseek_v3": MLA | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2},
    "glm4_moe": {"head_dim": 16},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"n_groups": 8},
    "olmoe": {"num_key_value_heads": 4},
    "qwen2_5_vl": {"use_sliding_window": False},
    "qwen3_vl_moe": {"norm_topk_prob": True},
}


def build(family, **fields):
    """A small model with grouped queries, whose MLPs are not square."""
    known = zoo.small_fields(zoo.small_config(family))
    text = known.get("text_config", known)
    wanted = {"num_key_value_heads": 2, "intermediate_size": 96, "moe_intermediate_size": 48}
    text |= {name: value for name, value in wanted.items() if name in text}
    text |= FIELDS.get(family, {}) | fields
    if "qwen" in family and text is not known:
        known["vision_config"] |= {
            "depth": 1,
            "deepstack_visual_indexes": [],
            "out_hidden_size": 64,
        }
    if family == "gemma3":
        known["vision_config"]["vision_use_head"] = False
    auto = "AutoModelForCausalLM" if text is known else "AutoModelForImageTextToText"
    return zoo.small_model(family, auto=auto, **known)


def small(family):
    return build(family, num_hidden_layers=2)


def publish(model, folder):
    """`save_pretrained`, with the hub's habits that it drops for a model that it did not load."""
    family, text = model.config.model_type, model.config.get_text_config()
    if "linear_attention" in (getattr(text, "layer_types", None) or ()):
        text.full_attention_interval = 4
    model.save_pretrained(folder)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    if family == "gemma3":
        tensors = {k.replace("_tower.", "_tower.vision_model."): v for k, v in tensors.items()}
    if family == "qwen3_vl_moe":
        tensors |= {k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def zero(model):
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.zero_()
    return model


def save_with_peft(model, folder, **options):
    """Writes the adapter to `source`, and a checkpoint of its updates to `merged`."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(zero(model), config)
    adapted.save_pretrained(folder / "source")
    publish(merged := adapted.merge_and_unload(), folder / "merged")
    return merged


def with_patterns(model, folder):
    save_with_peft(
        model,
        folder,
        target_modules=r".*(layers\.\d+\.self_attn\.[qkvo]_proj)",
        target_parameters=EXPERTS,
        use_rslora=True,
        rank_pattern={"k_proj": 2, "experts.down_proj": 6},
        alpha_pattern={r"layers\.1\..*": 11, "v_proj": 0.5},
    )


def on_parts_of_packed_layers(model, folder):
    save_with_peft(model, folder, target_modules=["v_proj"], target_parameters=EXPERTS[1:])


def by_save_adapter(model, folder):
    compat.apply_lora(zero(model), ["q_proj", "experts"], r={"q_proj": 2, "*": 4}, rslora=True)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    compat.save_adapter(model, folder / "source")
    compat.remove_lora(model)
    merged = peft.PeftModel.from_pretrained(model, folder / "source").merge_and_unload()
    publish(merged, folder / "merged")


def on_single_experts(model, folder):
    """As under transformers 4: a linear layer for each projection, some with no adapter."""
    family, layers = model.config.model_type, nn.Module()
    path = next(name for name, _ in model.named_modules() if name.endswith(".experts"))
    experts = zero(model).get_submodule(path)
    gate_up, down = experts.gate_up_proj.data, experts.down_proj.data
    if family == "gpt_oss":
        stacks = (gate_up.mT[:, ::2], gate_up.mT[:, 1::2], down.mT)
    else:
        stacks = (*gate_up.chunk(2, 1), down)
    names = ("gate_proj", "up_proj", "down_proj")
    if family == "mixtral":
        path, names = path.replace("mlp", "block_sparse_moe"), ("w1", "w3", "w2")
    views = {f"{path}.{e}.{n}": stack[e] for n, stack in zip(names, stacks) for e in (0, 2, 3)}  # noqa: B905
    for name, view in views.items():
        parent, (*parts, leaf) = layers, name.split(".")
        for part in parts:
            parent = parent._modules.setdefault(part, nn.Module())
        parent.add_module(leaf, nn.Linear(*view.T.shape, bias=False))
    patterns = {"rank_pattern": {f"2.{names[0]}": 2}, "alpha_pattern": {names[1]: 5}}
    config = peft.LoraConfig(r=4, target_modules=list(names), init_lora_weights=False, **patterns)
    adapted = peft.get_peft_model(layers, config)
    adapted.save_pretrained(folder / "source")
    for name, view in views.items():
        view.copy_(layers.get_submodule(name).get_delta_weight("default").detach())
    publish(model, folder / "merged")


SOURCES = {
    save.__name__: save
    for save in (with_patterns, on_parts_of_packed_layers, by_save_adapter, on_single_experts)
}


def export(folder, server="vllm", **options):
    options = {"server": server, "base": folder / "merged"} | options
    compat.export_adapter(folder / "source", folder / "export", **options)
    return json.loads((folder / "export" / CONFIG).read_text()), load_file(
        folder / "export" / TENSORS
    )


def assert_updates_are_merged(folder, server):
    """For families whose checkpoints have the export's names."""
    config, tensors = export(folder, server)
    updates = {
        key.removeprefix("base_model.model.").replace(".lora_A", ""): (
            config["lora_alpha"] / config["r"] * tensors[key.replace("lora_A", "lora_B")] @ lora_a
        )
        for key, lora_a in tensors.items()
        if "lora_A" in key
    }
    for key, merged in load_file(folder / "merged" / "model.safetensors").items():
        if merged.ndim > 1:
            torch.testing.assert_close(updates.pop(key, torch.zeros_like(merged)), merged)
    assert not updates
    return config, tensors


def edit_config(folder, **fields):
    path = folder / "source" / CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("server", "family"), [("vllm", "mixtral"), ("sglang", "qwen3_moe")])
def test_updates(server, family, source, tmp_path):
    SOURCES[source](small(family), tmp_path)
    config, tensors = assert_updates_are_merged(tmp_path, server)
    assert all(name.isidentifier() for name in config["target_modules"])
    assert not any(config[key] for key in ("use_rslora", "rank_pattern", "alpha_pattern"))
    ranks = {len(lora_a) for key, lora_a in tensors.items() if "lora_A" in key}
    assert max(ranks) == config["r"]
    assert server == "vllm" or len(ranks) == 1


def test_ungated_experts(tmp_path):
    targets = {"target_modules": [], "target_parameters": ["experts.up_proj", "experts.down_proj"]}
    save_with_peft(build("nemotron_h"), tmp_path, **targets)
    assert_updates_are_merged(tmp_path, "vllm")


@pytest.mark.parametrize("source", [on_parts_of_packed_layers, on_single_experts])
def test_stacked_experts_stay_in_peft_s_layout(source, tmp_path):
    source(small("gpt_oss"), tmp_path)
    config, tensors = export(tmp_path)
    # vLLM reads each rank from its tensors, where PEFT needs to be told.
    ranks = [
        len(next(v for k, v in tensors.items() if k.endswith(f"{ending}.lora_A.weight"))) // 4
        for ending in ("experts.base_layer", "experts")
    ]
    layers = sorted({int(re.search(r"\d+", key)[0]) for key in tensors})
    options = peft.LoraConfig(
        r=config["r"],
        lora_alpha=config["lora_alpha"],
        target_modules=[name for name in config["target_modules"] if name != "experts"],
        target_parameters=[f"{layer}.mlp.{name}" for layer in layers for name in EXPERTS],
        rank_pattern=dict(zip(EXPERTS, ranks, strict=True)),
        alpha_pattern=dict(zip(EXPERTS, ranks, strict=True)),
    )
    loaded = peft.PeftModel.from_pretrained(
        zero(small("gpt_oss")), tmp_path / "export", config=options
    )
    merged = load_file(tmp_path / "merged" / "model.safetensors")
    for key, weight in loaded.merge_and_unload().state_dict().items():
        torch.testing.assert_close(weight, merged[key])


def test_axes_that_older_peft_swapped(tmp_path):
    save_with_peft(small("qwen3_moe"), tmp_path, target_modules=[], target_parameters=EXPERTS)
    tensors, swapped = load_file(path := tmp_path / "source" / TENSORS), {}
    for key in (key for key in tensors if "lora_A" in key):
        lora_a, lora_b = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
        swapped[key] = lora_b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1).contiguous()
        swapped[other] = lora_a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1).contiguous()
    save_file(swapped, path)
    edit_config(tmp_path, peft_version="0.18.1")
    assert_updates_are_merged(tmp_path, "sglang")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("server", "family", "target", "warning"),
    [
        ("vllm", "llama", "lm_head", "--enable-lora-embedding-modules"),
        ("sglang", "qwen2_moe", ["shared_expert.up_proj"], "--disable-shared-experts-fusion"),
        ("vllm", "stablelm", ".*q_proj", "stablelm are not checked against vLLM"),
    ],
)
def test_warnings(server, family, target, warning, tmp_path):
    save_with_peft(small(family), tmp_path, target_modules=target)
    with pytest.warns(UserWarning, match=warning):
        assert_updates_are_merged(tmp_path, server)


def test_only_the_named_base_model_s_config_is_read(tmp_path):
    model = small("mixtral")
    model.name_or_path = str(tmp_path / "base")
    model.config.save_pretrained(tmp_path / "base")
    with_patterns(model, tmp_path)
    config, tensors = export(tmp_path, base=None)
    assert config["base_model_name_or_path"] == model.name_or_path
    torch.testing.assert_close(tensors, assert_updates_are_merged(tmp_path, "vllm")[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("server", "family", "options", "message"),
    [
        ("vllm", "llama", {"use_dora": True}, "use_dora=True.*merge"),
        ("vllm", "llama", {"modules_to_save": ["norm"]}, "modules_to_save.*merge"),
        ("sglang", "llama", {"target_modules": ["embed_tokens"]}, "embed_tokens.*merge"),
        ("vllm", "mixtral", {"target_parameters": ["mlp.gate.weight"]}, "gate'.*router"),
        ("sglang", "llama4_text", {"target_parameters": EXPERTS}, "experts.*twice"),
        ("vllm", "llama4_text", {"target_modules": ["q_proj"]}, "q_proj'.*misreads"),
        ("sglang", "gemma3", {"target_modules": ["q_proj"]}, "vision_tower.*outside"),
        ("sglang", "qwen3_5_text", {"target_modules": ["in_proj_z"]}, "no layer of that name"),
        ("sglang", "deepseek_v2", {"target_modules": ["kv_a_proj_with_mqa"]}, "with .*q_a_proj"),
    ],
)
def test_what_a_server_would_lose_is_refused(server, family, options, message, tmp_path):
    save_with_peft(small(family), tmp_path, **{"target_modules": ["o_proj"]} | options)
    with pytest.raises(NotImplementedError, match=message) as raised:
        export(tmp_path, server)
    assert isinstance(raised.value, compat.Error)
    assert not (tmp_path / "export").exists()


@pytest.fixture
def saved(tmp_path):
    save_with_peft(small("llama"), tmp_path, target_modules=["q_proj"])
    return tmp_path


def test_fused_keys_are_refused(saved):
    tensors = load_file(path := saved / "source" / TENSORS)
    save_file({key.replace(".weight", ".linear"): v.clone() for key, v in tensors.items()}, path)
    with pytest.raises(compat.Error, match=r"TE's fused modules.*`unfused`"):
        export(saved)


def test_bad_arguments(saved):
    with pytest.raises(ValueError, match="'vllm' or 'sglang', not 'tgi'"):
        export(saved, "tgi")
    with pytest.raises(ValueError, match="names no base model"):
        export(saved, base=None)
    with pytest.raises(TypeError, match="not as a LlamaForCausalLM"):
        export(saved, base=small("llama"))
    with pytest.raises(ValueError, match="Cannot read the config of the base model"):
        export(saved, base=saved)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: zoo.small_config("llama", num_hidden_layers=1), "layers.1.*no linear layer"),
        (lambda: zoo.small_config("llama", hidden_size=32), "the base model needs"),
        (lambda: transformers.ViTConfig(), "no language model"),
    ],
)
def test_another_base_model(saved, config, message):
    config().save_pretrained(saved / "other")
    with pytest.raises(compat.Error, match=message):
        export(saved, base=saved / "other")


def test_a_scale_that_overflows(saved):
    tensors = load_file(path := saved / "source" / TENSORS)
    save_file({key: value.half() for key, value in tensors.items()}, path)
    edit_config(saved, lora_alpha=1e7)
    with pytest.raises(ValueError, match=r"not finite in torch\.float16"):
        export(saved)


@pytest.mark.parametrize("link", [".", TENSORS, CONFIG])
def test_the_source_is_never_overwritten(saved, link):
    before = {path: path.read_bytes() for path in (saved / "source").iterdir()}
    (saved / "export" / link).parent.mkdir(exist_ok=True)
    (saved / "export" / link).symlink_to(saved / "source" / link)
    with pytest.raises(ValueError, match="would overwrite"):
        export(saved)
    assert before == {path: path.read_bytes() for path in (saved / "source").iterdir()}


def test_a_model_s_folder_is_no_destination(saved):
    with pytest.raises(ValueError, match=r"holds model\.safetensors"):
        compat.export_adapter(saved / "source", saved / "merged", server="sglang")
