"""`install_quantizers`: `from_pretrained` of published checkpoints, against their libraries."""

import copy
import pickle
import sys
import warnings
from functools import cache

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import compat
from compat._checkpoint.io.regions import Storage
from tests import published
from tests.hf import zoo
from tests.hf.test_experts import assert_close, experts_in, step
from tests.hf.test_experts_lora import BOTH, base, logits
from tests.hf.test_quantized_experts import packed
from tests.lora.models import as_if_trained
from tests.quantized.comparing import same_bytes

try:
    compat.install_quantizers().undo()
except compat.Unavailable as error:
    pytest.skip(str(error), allow_module_level=True)

QUICK = ("gpt-oss", "fp8-block-ragged")
FORMAT_NAMES = {
    "mxfp4": ("gpt-oss", "deepseek-v4", "deepseek-v4.1", "modelopt-mxfp4", "ct-mxfp4"),
    "fp8_block": ("fp8-block", "fp8-block-ragged", "modelopt-fp8-block", "ct-fp8-block-ragged"),
    "nvfp4": ("modelopt-nvfp4", "modelopt-nvfp4-legacy", "modelopt-mixed", "ct-nvfp4"),
    "fp8": ("modelopt-fp8", "modelopt-fp8-channel", "ct-fp8-tensor", "ct-fp8-channel"),
    "int4": ("ct-int4", "ct-int4-128"),
    "mxfp8": ("modelopt-mxfp8", "ct-mxfp8"),
}
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A layout's checkpoint, which no test may change."""
    return cache(lambda layout: published.publish(layout, tmp_path_factory.mktemp("published")))


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of tensor data."""
    sizes, read = [], Storage.read

    def noted(storage, offset, size):
        sizes.append(size)
        return read(storage, offset, size)

    monkeypatch.setattr(Storage, "read", noted)
    return sizes


def load(folder, quantize=None, fp8_dgrad=False, **options):
    with compat.install_quantizers(quantize=quantize, fp8_dgrad=fp8_dgrad):
        return from_pretrained(folder, **options)


def values(model):
    return {key: compat.dequantize(value) for key, value in model.state_dict().items()}


def assert_equal(model, expected):
    torch.testing.assert_close(values(model), values(expected), rtol=0, atol=0)


def assert_same_codes(model, expected):
    assert packed(model).keys() == packed(expected).keys() != set()
    assert all(same_bytes(weight, packed(expected)[key]) for key, weight in packed(model).items())


@pytest.mark.parametrize(
    "layout",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in published.LAYOUTS],
)
def test_it_loads_the_library_s_values_trains_saves_and_reloads(
    layout, source, tmp_path, monkeypatch
):
    folder, reference = source(layout).folder, source(layout).reference()
    with monkeypatch.context() as without, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for name in [*sys.modules]:
            if name.startswith(("compressed_tensors", "modelopt")):
                without.setitem(sys.modules, name, None)
        model, info = load(folder, output_loading_info=True)
    assert not any(info.values())
    assert len(packed(model)) == 2 * len(experts_in(model)) > 0
    assert all(layout in FORMAT_NAMES[weight.format] for weight in packed(model).values())
    assert_equal(model, reference)

    model.save_pretrained(tmp_path / "base")
    assert_same_codes(again := load(tmp_path / "base"), model)
    assert_equal(again, reference)

    reference.float().load_state_dict(values(model.float()))
    for adapted in (model, reference):
        compat.apply_lora(adapted, ["experts"], r=4)
    as_if_trained(model)
    reference.load_state_dict(values(model))
    assert_close(step(model), step(reference))
    compat.save_adapter(model, tmp_path / "adapter")
    compat.load_adapter(again.float(), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(
    ("model_type", "format"),
    [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("mixtral", "int4"), ("llama4_text", "fp8")],
)
def test_plain_experts_are_quantized_as_use_experts_would(model_type, format, tmp_path):
    base(model_type).bfloat16().save_pretrained(tmp_path / "plain", max_shard_size="50KB")
    expected = from_pretrained(tmp_path / "plain")
    compat.use_experts(expected, quantize=format, fp8_dgrad=format == "fp8")
    model = load(tmp_path / "plain", format, fp8_dgrad=format == "fp8")
    assert_same_codes(model, expected)
    assert all(w._format.fp8_dgrad == (format == "fp8") for w in packed(model).values())
    assert torch.equal(logits(model), logits(expected))
    model.save_pretrained(tmp_path / "values")
    assert_equal(from_pretrained(tmp_path / "values"), expected)
    keys = [published.read_tensors(tmp_path / name).keys() for name in ("values", "plain")]
    assert keys[0] == keys[1]


class Largest(TorchDispatchMode):
    """The most elements of any floating-point tensor that an operator makes off the meta device."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
            self.elements = max(self.elements, result.numel() * (result.itemsize > 1))
        return result


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_no_layer_of_experts_is_ever_plain(quantize, tmp_path):
    checkpoint = published.publish("gpt-oss", tmp_path / "packed", num_local_experts=16)
    checkpoint.reference().save_pretrained(tmp_path / "plain")
    with Largest() as largest:
        model = load(tmp_path / ("plain" if quantize else "packed"), quantize)
    assert 0 < largest.elements <= experts_in(model)[0].down_proj.numel() / 4


def test_the_model_is_as_after_use_experts(source):
    folder = source("gpt-oss").folder
    model = load(folder, "int4")  # which is only for plain experts
    assert_same_codes(model, load(folder))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))
    assert model.generate(torch.tensor([[1, 2]]), min_new_tokens=2, max_new_tokens=2).shape == (
        1,
        4,
    )
    compat.apply_lora(model, ["experts"], r=4)
    compat.merge_lora(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_other_classes_and_dtypes(source):
    folder, reference = source("fp8-block").folder, source("fp8-block").reference()
    with compat.install_quantizers():
        bare = transformers.Qwen3MoeModel.from_pretrained(folder)
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert_equal(bare, reference.model)
    assert_equal(classifier.model, reference.model)
    assert_same_codes(classifier.model, bare)
    wide = load(folder, dtype=torch.float32)
    assert {parameter.dtype for parameter in wide.parameters()} == {torch.float32}
    assert_equal(wide.bfloat16(), reference)


def test_handles_nest_and_are_undone_in_any_order(tmp_path):
    base().save_pretrained(tmp_path)
    owners = (transformers.PreTrainedModel, transformers.modeling_utils, transformers.Mxfp4Config)
    before = [dict(vars(owner)) for owner in owners]
    first, second = (compat.install_quantizers(quantize=name) for name in ("fp8", "int4"))
    assert {weight.format for weight in packed(from_pretrained(tmp_path)).values()} == {"int4"}
    first.undo()
    assert {weight.format for weight in packed(from_pretrained(tmp_path)).values()} == {"int4"}
    second.undo()
    assert not packed(from_pretrained(tmp_path))
    for owner, attributes in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in attributes.items())


def test_a_handle_that_is_undone_during_a_load_gives_no_model(source):
    folder, handle = source("fp8-block").folder, compat.install_quantizers()
    hook = torch.nn.modules.module.register_module_module_registration_hook
    with handle, hook(lambda *_: handle.undo()), pytest.raises(compat.Error, match="was undone"):
        from_pretrained(folder)


@pytest.mark.slow
def test_an_adapter_s_base_may_have_only_modelopt_s_own_config(source, tmp_path):
    peft = pytest.importorskip("peft", minversion="0.19.1")
    model = load(source("modelopt-nvfp4-legacy").folder)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with compat.install_quantizers():
        assert_same_codes(transformers.MixtralForCausalLM.from_pretrained(tmp_path), model)


def test_what_is_left_to_transformers(source, tmp_path):
    folder = source("gpt-oss").folder
    expanded = load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert not packed(expanded)
    assert_equal(expanded, source("gpt-oss").reference())
    base().save_pretrained(tmp_path / "moe")
    assert load(tmp_path / "moe").config._experts_implementation != "compat"
    zoo.small_model("llama").save_pretrained(tmp_path / "dense")
    with pytest.warns(UserWarning, match="to transformers, since it has no routed experts"):
        assert_equal(load(tmp_path / "dense", "int4"), from_pretrained(tmp_path / "dense"))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 128}
    published.publish("fp8-block", tmp_path / "fp8", "llama", **sizes)
    assert_equal(load(tmp_path / "fp8"), from_pretrained(tmp_path / "fp8"))


@pytest.mark.slow
def test_a_dense_model_of_modelopt_s_is_dequantized(tmp_path):
    checkpoint = published.publish("modelopt-fp8", tmp_path, "llama")
    assert_equal(load(tmp_path), checkpoint.reference())


def test_a_device_map_counts_the_packed_size_and_offloads_only_other_layers(source, tmp_path):
    folder, expected = source("fp8-block").folder, load(source("fp8-block").folder)
    size = sum(parameter.nbytes for parameter in expected.parameters())
    assert 1.3 * size < expected.get_memory_footprint()
    fitted = load(folder, device_map="auto", max_memory={"cpu": int(1.3 * size)})
    assert_same_codes(fitted, expected)
    with pytest.raises(compat.Error, match=r"offloads '.*experts.*' to the disk"):
        load(folder, device_map="auto", max_memory={"cpu": size // 2}, offload_folder=tmp_path)
    leaves = (key.rpartition(".")[0] for key in [*expected.state_dict(), "model.rotary_emb."])
    places = {path: "disk" if "1.self_attn" in path else "cpu" for path in leaves}
    model = load(folder, device_map=places, offload_folder=tmp_path)
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    assert torch.equal(logits(model), logits(expected))


UP = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, c: c["quantization_config"].update(quant_method="int3"), "'int3'"),
        (lambda t, c: t.pop(f"{UP}_scale_inv"), f"{UP}.*lacks its scales"),
        (lambda t, c: [t.pop(UP), t.pop(f"{UP}_scale_inv")], f"lacks '{UP}'"),
        (lambda t, c: [t.pop(k) for k in [*t] if "1.mlp.experts" in k], "nothing for.*layers.1"),
        (lambda t, c: t.update({UP: t[UP][:64]}), f"'{UP}' is .64, 256."),
        (lambda t, c: c.update(vocab_size=77), r"is \(\d+, 256\) in the checkpoint and \(77, 256"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_any_tensor_is_read(
    damage, message, source, tmp_path, reads
):
    folder = source("fp8-block").folder
    tensors, config = published.read_tensors(folder), published.read_config(folder)
    damage(tensors, config)
    published.write(tmp_path, tensors, config)
    with pytest.raises(compat.Error, match=message):
        load(tmp_path)
    assert not reads
    load(folder)
    assert reads


def test_kimi_k2_loads_as_deepseek_v3(source, tmp_path):
    folder, cls = source("fp8-block-ragged").folder, transformers.DeepseekV3ForCausalLM
    config = published.read_config(folder) | {"model_type": "kimi_k2"}
    published.write(tmp_path, published.read_tensors(folder), config)
    with compat.install_quantizers():
        with pytest.raises(compat.Error, match="pass the class's as `model_type`"):
            cls.from_pretrained(tmp_path)
        assert_same_codes(cls.from_pretrained(tmp_path, model_type="deepseek_v3"), load(folder))


def test_refused_options(source):
    folder = source("gpt-oss").folder
    for call, message in [
        (lambda: compat.install_quantizers(quantize="int3"), "got 'int3'"),
        (lambda: compat.install_quantizers(quantize="int4", fp8_dgrad=True), "format 'fp8'"),
        (lambda: load(folder, fp8_dgrad=True), "format 'fp8'.*got 'mxfp4'"),
        (lambda: load(folder, experts_implementation="eager"), "'eager' cannot run quantized"),
    ]:
        with pytest.raises(compat.Error, match=message):
            call()


def test_codes_that_no_weight_keeps_are_rounded_only_on_request(tmp_path):
    pytest.importorskip("transformers", minversion="5.27")  # whose quantizer writes it
    base().bfloat16().save_pretrained(tmp_path)
    published._write_fp8(tmp_path, block=(16, 16))
    with pytest.raises(compat.Error, match=r"block_16x16.*quantize='fp8'"):
        load(tmp_path)
    assert (logits(load(tmp_path, "fp8")) - logits(base())).norm() < 0.2 * logits(base()).norm()


@pytest.mark.parametrize("layout", QUICK)
def test_peft_trains_saves_loads_and_merges(layout, source, tmp_path):
    peft = pytest.importorskip("peft", minversion="0.19.1")
    folder, config = source(layout).folder, peft.LoraConfig(r=4, target_parameters=BOTH)
    config.target_modules, config.init_lora_weights = {"o_proj"}, False
    model = peft.prepare_model_for_kbit_training(load(folder))
    plain = source(layout).reference(dtype=torch.float32)
    plain.load_state_dict(values(model))
    model, plain = (peft.get_peft_model(each, copy.deepcopy(config)) for each in (model, plain))
    plain.load_state_dict(values(model))
    assert packed(model)
    assert_close(step(model), step(plain))
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(load(folder).float(), tmp_path)
    assert_close(logits(again), logits(model))
    assert_close(logits(again.merge_and_unload()), logits(model))
    expected = peft.PeftModel.from_pretrained(load(folder, dtype="float32"), tmp_path)
    with compat.install_quantizers():
        for auto in (peft.AutoPeftModel, transformers.AutoModelForCausalLM):
            by_name = auto.from_pretrained(tmp_path, dtype=torch.float32)
            assert packed(by_name)
            assert_close(logits(by_name), logits(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("device_map", ["cuda", "auto", {"": 0, "lm_head": "cpu"}], ids=str)
def test_on_a_gpu(device_map, source, tmp_path):
    folder = source("gpt-oss").folder
    model, ids = load(folder, device_map=device_map), torch.arange(64).view(2, 32)
    assert all(weight.is_cuda for weight in packed(model).values())
    assert_same_codes(model, load(folder).cuda())
    reference = source("gpt-oss").reference()
    ours, theirs = model(ids.cuda()).logits.cpu().float(), reference(ids).logits.float()
    assert (ours - theirs).norm() < 0.1 * theirs.norm()
    with pytest.raises(compat.Error, match="to the cpu"):
        load(folder, device_map={"": 0, "model.layers.1": "cpu"})
    reference.save_pretrained(tmp_path)
    compat.use_experts(reference.cuda(), quantize="nvfp4")
    assert_same_codes(load(tmp_path, "nvfp4", device_map=device_map), reference)
