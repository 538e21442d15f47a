"""`load_checkpoint` on what `save_pretrained` writes, against `from_pretrained`."""

import copy
import json
import warnings
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FSDPModule
from torch.profiler import profile
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import compat
from tests.counting import assert_linear
from tests.hf import zoo
from tests.hf.test_experts_lora import BOTH, reads_the_present_layout
from tests.hf.test_fsdp_ranks import assert_trains_as, mesh
from tests.ranks import on_two_ranks

pytestmark = [
    pytest.mark.skipif(
        not compat.installed("transformers", ">=5"), reason="its models have the hub's layout"
    ),
    pytest.mark.filterwarnings("error::UserWarning"),
]
EXPERTS = "model.layers.1.mlp.experts"
assert_equal = partial(assert_close, rtol=0, atol=0)


def publish(folder, model_type="qwen3_moe", auto="AutoModelForCausalLM", shard="1GB", **fields):
    layers = {} if model_type in ("nemotron_h", "llava") else {"num_hidden_layers": 2}
    model = zoo.small_model(model_type, auto=auto, **layers | fields)
    for parameter in model.parameters():  # so that no two norms or biases are alike
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard)
    return folder


def on_meta(folder, auto="AutoModelForCausalLM", **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(config, **options)


def emptied(model):
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():  # recycled memory might hold the right values
        if not compat.is_quantized(parameter):
            parameter.data.fill_(torch.nan)
    return model


def edit(folder, change):
    state = load_file(folder / "model.safetensors")
    change(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("model_type", "auto", "fields"),
    [
        ("qwen3_moe", "AutoModelForCausalLM", {"num_experts": 12}),  # 10 sorts before 2
        ("qwen3_moe", "AutoModel", {}),
        ("mixtral", "AutoModelForCausalLM", {}),
        ("granitemoe", "AutoModelForCausalLM", {"tie_word_embeddings": True}),
        ("nemotron_h", "AutoModelForCausalLM", {}),
        ("deepseek_v3", "AutoModelForCausalLM", {}),
        ("llava", "AutoModelForImageTextToText", {}),
    ],
)
def test_it_gives_what_from_pretrained_does(model_type, auto, fields, tmp_path):
    saved_as = "AutoModelForCausalLM" if auto == "AutoModel" else auto
    publish(tmp_path, model_type, saved_as, "200KB", **fields)
    model = emptied(on_meta(tmp_path, auto, dtype=torch.bfloat16))
    report = compat.load_checkpoint(model, tmp_path)
    expected = getattr(transformers, auto).from_pretrained(tmp_path).state_dict()
    assert_equal(
        model.state_dict(), {k: expected[k].to(v.dtype) for k, v in model.state_dict().items()}
    )
    assert report.ignored == (["lm_head"] if auto == "AutoModel" else [])
    if model_type == "mixtral":
        change = "converted from the hub's layout; float32 to bfloat16"
        assert report.converted[f"{EXPERTS}.gate_up_proj"] == change


def test_the_model_s_own_layout_and_a_nested_state_load_too(tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(publish(tmp_path, "mixtral")).state_dict()
    for state in (expected, load_file(tmp_path / "model.safetensors")):
        torch.save({"model": state, "step": 3}, tmp_path / "run.pt")
        report = compat.load_checkpoint(model := emptied(on_meta(tmp_path)), tmp_path / "run.pt")
        assert_equal(model.state_dict(), expected)
        assert (report.prefix, report.ignored) == ("model", ["step"])
        assert ("hub's layout" in str(report)) == (state is not expected)


def without(*ends):
    return lambda state: [state.pop(f"{EXPERTS}.{end}_proj.weight") for end in ends]


def with_zeros(end, *shape):
    return lambda state: state.update({f"{EXPERTS}.{end}": torch.zeros(shape)})


def renumbered(state):
    key = EXPERTS + ".{}.down_proj.weight"
    state[key.format(4)] = state.pop(key.format(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("1.up"), f"lacks '{EXPERTS}.1.up_proj.weight'"),
        (without("3.gate", "3.up", "3.down"), rf"lacks '{EXPERTS}.3.\w+_proj.weight'"),
        (without(*(f"{n}.up" for n in range(4))), rf"lacks \S+up_proj.weight', .*'{EXPERTS}"),
        (renumbered, f"lacks '{EXPERTS}.2.down_proj.weight'"),
        (with_zeros("4.down_proj.weight", 64, 32), r"down_proj' \(5, 64, 32\), which is \(4, "),
        (with_zeros("2.up_proj.weight", 64, 32), rf"'{EXPERTS}.2.up_proj.weight' is \(64, 32\)"),
        (with_zeros("down_proj", 4, 64, 32), f"holds '{EXPERTS}.down_proj' twice"),
        (with_zeros("0.down_proj.bias", 64), f"no place in the model for '{EXPERTS}.0.down_proj.b"),
    ],
    ids=["one", "last", "all-up", "gap", "extra", "shape", "twice", "bias"],
)
def test_bad_experts_are_named_and_change_nothing(change, message, tmp_path):
    edit(publish(tmp_path), change)
    model = zoo.small_model("qwen3_moe", num_hidden_layers=2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        compat.load_checkpoint(model, tmp_path)
    assert_equal(model.state_dict(), before)


def test_a_conversion_that_needs_values_is_refused(tmp_path, monkeypatch):
    def normalize(self, tensors, **_):
        return {key: stack / float(stack.max()) for key, stack in tensors.items()}

    model = emptied(on_meta(publish(tmp_path)))
    monkeypatch.setattr(transformers.core_model_loading.Concatenate, "convert", normalize)
    with pytest.raises(NotImplementedError, match=r"gate_up_proj' from .*Concatenate.*pretrained"):
        compat.load_checkpoint(model, tmp_path)


@pytest.mark.skipif(not compat.installed("transformers", ">=5.3"), reason="lists no such keys")
def test_keys_that_transformers_leaves_out_are_reported(tmp_path):
    key = "model.layers.61.mlp.experts.0.up_proj.weight"  # the multi-token prediction layer
    edit(publish(tmp_path, "deepseek_v3"), lambda state: state.update({key: torch.ones(32, 64)}))
    report = compat.load_checkpoint(emptied(on_meta(tmp_path)), tmp_path)
    assert report.converted[key] == "left out, as from_pretrained does"


def test_weights_that_to_empty_untied_are_explained(tmp_path):
    model = emptied(on_meta(publish(tmp_path, tie_word_embeddings=True)))
    model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    with pytest.raises(ValueError, match=r"lacks 'lm_head.weight'.*tie_weights\(\)"):
        compat.load_checkpoint(model, tmp_path)


def test_only_a_checkpoint_with_no_adapters_may_lack_them(tmp_path):
    model = on_meta(publish(tmp_path))
    compat.apply_lora(model, ["q_proj", "experts"])
    model.to_empty(device="cpu")
    adapters = {key: value.clone() for key, value in model.state_dict().items() if "lora_" in key}
    report = compat.load_checkpoint(model, tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert_equal(model.state_dict(), expected | adapters)
    assert {report.converted[key] for key in adapters} == {
        "in no base checkpoint, so left as it is"
    }

    edit(tmp_path, lambda state: state.update([adapters.popitem()]))
    with pytest.raises(ValueError, match=r"lacks '\S+lora_A"):
        compat.load_checkpoint(model, tmp_path)


@reads_the_present_layout
def test_under_a_peft_model(tmp_path):
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=BOTH, modules_to_save=["lm_head"]
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = emptied(peft.get_peft_model(on_meta(publish(tmp_path, "mixtral")), config))
    with pytest.warns(UserWarning, match="may be uninitialized.*reset_lora_parameters"):
        compat.load_checkpoint(model, tmp_path)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.reset_lora_parameters("default", True)
    compat.load_checkpoint(model, tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(**zoo.tokens()).logits
    assert_close(model.eval()(**zoo.tokens()).logits, expected)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_into_quantized_experts(format, tmp_path):
    model, expected = on_meta(publish(tmp_path)), AutoModelForCausalLM.from_pretrained(tmp_path)
    compat.use_experts(model, quantize=format)
    compat.use_experts(expected, quantize=format)
    compat.load_checkpoint(emptied(model), tmp_path)
    assert compat.is_quantized(model.get_parameter(f"{EXPERTS}.gate_up_proj"))
    assert_equal(*([*map(compat.dequantize, m.parameters())] for m in (model, expected)))


@pytest.mark.parametrize("rows", [16, 24], ids=["whole-blocks", "ragged"])
def test_experts_in_block_fp8(rows, tmp_path):
    values = {}

    def quantize(state):
        for key in [key for key in state if ".experts." in key]:
            n, k = state[key].shape
            qdata = state[key] = torch.randn(n, k).to(torch.float8_e4m3fn)
            scales = state[f"{key}_scale_inv"] = torch.rand(-(-n // rows), k // 16)
            values[key] = qdata.float() * torch.kron(scales, torch.ones(rows, 16))[:n]

    model = emptied(on_meta(publish(tmp_path)))
    edit(tmp_path, quantize)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [rows, 16]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = compat.load_checkpoint(model, tmp_path)
    assert "e4m3" in report.converted[f"{EXPERTS}.gate_up_proj"].lower()
    experts = model.get_submodule(EXPERTS)
    for n in range(4):
        gate, up, down = (values[f"{EXPERTS}.{n}.{p}_proj.weight"] for p in ("gate", "up", "down"))
        assert_equal((experts.gate_up_proj[n], experts.down_proj[n]), (torch.cat([gate, up]), down))


def test_qdata_that_is_not_read_is_refused(tmp_path):
    key = f"{EXPERTS}.2.up_proj.weight"
    parts = {key: torch.ones(32, 64, dtype=torch.int8), f"{key}_scale": torch.ones(32, 1)}
    edit(publish(tmp_path), lambda state: state.update(parts))
    with pytest.raises(ValueError, match=rf"'{key}' as qdata.*compressed-tensors"):
        compat.load_checkpoint(emptied(on_meta(tmp_path)), tmp_path)


@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_memory_holds_about_one_layer_s_experts(tmp_path):
    model = emptied(on_meta(publish(tmp_path, num_hidden_layers=4, moe_intermediate_size=1024)))
    layer = sum(weight.nbytes for weight in model.get_submodule(EXPERTS).parameters())
    with profile(profile_memory=True) as trace:
        compat.load_checkpoint(model, tmp_path)
    trace.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    assert layer / 2 < max(totals) - min(totals) < 1.5 * layer


def test_work_is_linear_in_the_experts(tmp_path):
    def prepare(count):
        folder = publish(tmp_path / str(count), num_hidden_layers=1, num_experts=count)
        return partial(compat.load_checkpoint, emptied(on_meta(folder)), folder)

    assert_linear(prepare)


def shard_then_load(folder):
    def adapted(model):
        torch.manual_seed(0)
        compat.apply_lora(model, ["q_proj", "experts"], r=4)
        return model.train()

    model = adapted(on_meta(folder))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        compat.apply_fsdp(model, mesh=mesh())
    assert isinstance(model, FSDPModule)
    model.to_empty(device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compat.load_checkpoint(model, folder)
    # The second of its steps has gradients for A too.
    assert_trains_as(model, reference := adapted(AutoModelForCausalLM.from_pretrained(folder)))
    compat.save_adapter(model, folder / "adapter")
    if dist.get_rank() == 0:
        torch.save(reference(**zoo.tokens()).logits, folder / "logits.pt")


@pytest.mark.slow
@reads_the_present_layout
@pytest.mark.filterwarnings("default::UserWarning")
def test_on_two_ranks_it_trains_as_one_process_and_peft_agrees(tmp_path):
    on_two_ranks(shard_then_load, publish(tmp_path, "mixtral", tie_word_embeddings=True))
    base, expected = (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        torch.load(tmp_path / "logits.pt"),
    )
    assert (base(**zoo.tokens()).logits - expected).abs().max() > 1e-2
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(theirs(**zoo.tokens()).logits, expected, atol=1e-4, rtol=0)
