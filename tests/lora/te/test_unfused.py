"""Adapters that move between TE's fused modules and the unfused model under real PEFT."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import compat
from compat._selftest.cases.lora import (
    BF16,
    GROUPS,
    HEADS,
    HIDDEN,
    INNER,
    SPLITS,
    build,
    call,
    sample,
    trained,
    with_large_updates,
)
from compat._selftest.suite import error

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.gpu, pytest.mark.te]

SIZE = HIDDEN // HEADS
QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
LLAMA = {
    "blocks": "layers",
    "self_attention.layernorm_qkv": QKV,
    "self_attention.proj": "self_attn.o_proj",
    "layernorm_mlp.fc1": ["mlp.gate_proj", "mlp.up_proj"],
    "layernorm_mlp.fc2": "mlp.down_proj",
}
LAYOUTS = {
    "interleaved": {},
    "concatenated": {"qkv_weight_interleaved": False},
    "split": {"fuse_qkv_params": False},
}


class TeLlama(nn.Module):
    def __init__(self, **options):
        super().__init__()
        llama = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
        self.blocks = nn.ModuleList([build("TransformerLayer", **llama, **options)])

    def forward(self, x):
        rope = compat.resolve("RotaryPositionEmbedding")(SIZE)(len(x)).to(x.device)
        return self.blocks[0](x, rotary_pos_emb=rope)


def llama_like(model):
    """transformers' own, in FP32, with the TE layer's weights."""
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS}
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 1}
    llama = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=8, **sizes, **heads, rms_norm_eps=1e-5)
    )
    llama.norm = nn.Identity()
    attention, mlp = model.blocks[0].self_attention, model.blocks[0].layernorm_mlp
    fused = attention.layernorm_qkv
    rows = torch.cat([getattr(fused, name) for name in fused.weight_names])
    groups = GROUPS if attention.qkv_weight_interleaved else 1
    sizes = [count * SIZE // groups for count in (HEADS, GROUPS, GROUPS)]
    qkv = [part.flatten(0, 1) for part in rows.view(groups, -1, HIDDEN).split(sizes, 1)]
    weights = {
        **dict(zip(QKV, qkv, strict=True)),
        **dict(zip(LLAMA["layernorm_mlp.fc1"], mlp.fc1_weight.chunk(2), strict=True)),
        "self_attn.o_proj": attention.proj.weight,
        "mlp.down_proj": mlp.fc2_weight,
        "input_layernorm": fused.layer_norm_weight,
        "post_attention_layernorm": mlp.layer_norm_weight,
    }
    llama.layers[0].load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    return llama.to("cuda")


@torch.no_grad()
def assert_alike(ours, theirs):
    """In what the layer adds to its input, and in what the adapter adds to that."""
    x = sample() / 3

    def outputs():
        other = theirs(inputs_embeds=x.float().transpose(0, 1)).last_hidden_state.transpose(0, 1)
        return ours(x).float() - x, other - x

    on = outputs()
    with compat.disable_adapters(ours), theirs.disable_adapter():
        off = outputs()
    assert error(*on) < 0.02
    assert error(on[0] - off[0], on[1] - off[1]) < 0.04
    assert error(off[1], on[1]) > 0.3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_trained_on_te_gives_the_same_outputs_in_peft_s_llama(layout, tmp_path):
    model, x = TeLlama(**LAYOUTS[layout]), sample() / 3
    compat.apply_lora(model, "all-linear", r={"fc1": 4, "*": 8}, alpha={"proj": 8, "*": 16})
    optimizer, losses = torch.optim.Adam(model.parameters(), 4e-3), []
    for _ in range(10):
        losses.append((model(x.detach()) - x.detach().flip(-1)).float().square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.95 * losses[0]
    compat.save_adapter(model, tmp_path, unfused=LLAMA)
    assert_alike(model, theirs := peft.PeftModel.from_pretrained(llama_like(model), tmp_path))
    assert len(theirs.peft_config["default"].target_modules) == 7  # short, as servers expect

    report = compat.load_adapter(again := TeLlama(**LAYOUTS[layout]), tmp_path, unfused=LLAMA)
    assert [layer.r for layer in report.layers] == [8, 8, 4, 8]
    assert torch.equal(again(x), model(x))


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_of_peft_s_llama_loads_into_te(layout, rslora, tmp_path):
    model = TeLlama(**LAYOUTS[layout])
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
        rank_pattern={"v_proj": 3},
        init_lora_weights=False,
        use_rslora=rslora,
        lora_alpha=4 if rslora else 8,
    )
    theirs = peft.get_peft_model(llama_like(model), config)
    theirs.save_pretrained(tmp_path)
    report = compat.load_adapter(model, tmp_path, unfused=LLAMA)
    assert [layer.r for layer in report.layers] == [8 + 3, 8, 8]
    assert_alike(model, theirs)


def test_a_grouped_linear_s_experts_go_out_and_come_back_one_by_one(tmp_path):
    def model():
        return nn.ModuleDict({"experts": build("GroupedLinear", bias=False)})

    names = ("gate_proj", "up_proj")
    layout = {"experts": {f"experts.{{}}.{name}": INNER // 2 for name in names}}
    ours, x = trained(model()), sample("GroupedLinear")
    compat.save_adapter(ours, tmp_path, unfused=layout)
    experts = nn.ModuleList(
        nn.ModuleDict({name: nn.Linear(HIDDEN, INNER // 2, False, **BF16) for name in names})
        for _ in SPLITS
    )
    for at, expert in enumerate(experts):
        for name, rows in zip(names, getattr(ours.experts, f"weight{at}").chunk(2), strict=True):
            expert[name].weight.data.copy_(rows)
    peft.PeftModel.from_pretrained(nn.ModuleDict({"experts": experts}), tmp_path)
    pairs = zip(experts, x.split(SPLITS), strict=True)
    theirs = torch.cat([torch.cat([expert[n](rows) for n in names], 1) for expert, rows in pairs])
    assert error(call(ours.experts, x), theirs) < 0.01
    compat.load_adapter(again := model(), tmp_path, unfused=layout)
    assert torch.equal(call(again.experts, x), call(ours.experts, x))


@pytest.mark.parametrize("is_peft_s", [False, True])
def test_grouped_linears_to_and_from_transformers_5_s_experts(is_peft_s, tmp_path):
    pytest.importorskip("transformers", minversion="5")
    pytest.importorskip("peft", minversion="0.19.1")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 48, "num_experts": 4, "vocab_size": 8}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    theirs, grouped = transformers.Qwen3MoeModel(config), compat.resolve("GroupedLinear")
    layers = {"fc1": grouped(4, 64, 96), "fc2": grouped(4, 48, 64)}
    ours, experts = nn.ModuleDict(layers), theirs.layers[0].mlp.experts
    names = {"fc1": "gate_up_proj", "fc2": "down_proj"}
    layout = {own: f"layers.0.mlp.experts.{name}" for own, name in names.items()}
    for parameter in (*ours.parameters(), *experts.parameters()):
        parameter.data.zero_()

    if is_peft_s:
        targets = {"target_modules": [], "target_parameters": list(layout.values())}
        theirs = peft.get_peft_model(theirs, peft.LoraConfig(**targets, init_lora_weights=False))
        theirs.save_pretrained(tmp_path)
        compat.load_adapter(ours, tmp_path, unfused=layout)
    else:
        compat.apply_lora(ours, "all-linear", r={"fc1": 3, "fc2": 5}, rslora=True)
        compat.save_adapter(with_large_updates(ours), tmp_path, unfused=layout)
        theirs = peft.PeftModel.from_pretrained(theirs, tmp_path)
    theirs.merge_and_unload()
    compat.merge_lora(ours)
    for own, name in names.items():
        merged = torch.stack([getattr(ours[own], f"weight{at}") for at in range(4)])
        assert error(merged.cpu(), getattr(experts, name)) < 1e-5


@pytest.mark.parametrize(
    "qkv", ["qkv_proj", dict(zip(QKV, (HIDDEN, 64, 64), strict=True))], ids=str
)
def test_a_layout_that_contradicts_te_s_attention_is_refused(qkv, tmp_path):
    unfused = LLAMA | {"self_attention.layernorm_qkv": qkv}
    with pytest.raises(ValueError, match=r"interleaves segments of \[128, 32, 32\]"):
        compat.save_adapter(trained(TeLlama()), tmp_path, unfused=unfused)


def test_a_fused_weight_needs_its_layout_stated(tmp_path):
    model = trained(TeLlama())
    partial = {key: layout for key, layout in LLAMA.items() if "fc2" not in key}
    with pytest.raises(ValueError, match=r"no entry for 'blocks\.0\.layernorm_mlp\.fc2'"):
        compat.save_adapter(model, tmp_path, unfused=partial)
    compat.save_adapter(model, tmp_path)
    with pytest.raises(ValueError, match="Leave `unfused` out"):
        compat.load_adapter(TeLlama(), tmp_path, unfused=LLAMA)


def test_a_file_of_format_version_1_loads_into_fused_modules():
    folder = Path(__file__).parents[2] / "data/adapter-v1-fused"
    expected, te = load_file(folder / "expected.safetensors", "cuda"), compat.resolve
    modules = {
        "normed": te("LayerNormLinear")(16, 32),
        "mlp": te("LayerNormMLP")(16, 32, activation="swiglu"),
        "grouped": te("GroupedLinear")(2, 16, 32),
    }
    model = nn.ModuleDict(modules)
    for name in expected:
        model.get_parameter(name).data.zero_()
    compat.load_adapter(model, folder)
    compat.merge_lora(model)
    torch.testing.assert_close({name: model.get_parameter(name) for name in expected}, expected)
