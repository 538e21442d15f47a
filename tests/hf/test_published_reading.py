"""Reading each published layout, against the library that wrote it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import compat
from compat._checkpoint.hub_layout import by_model_keys
from compat._checkpoint.io.opening import open_checkpoint
from compat._checkpoint.io.regions import Storage
from compat._cli import main
from compat._quant.packed import Packed
from tests.hf.test_hub_layout import assert_equal
from tests.published import LAYOUTS, publish, read_config, read_tensors, write

UP = "model.layers.1.mlp.experts.2.up_proj"


def blank(reference, quantize=None):
    model = AutoModelForCausalLM.from_config(reference.config)
    for key, value in reference.state_dict().items():  # from_pretrained keeps some in FP32
        model.get_parameter_or_buffer(key).data = torch.zeros_like(value)
    if quantize:
        compat.use_experts(model, quantize=quantize)
    return model


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], Storage.read
    monkeypatch.setattr(Storage, "read", lambda *args: sizes.append(args[2]) or read(*args))
    return sizes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_values_are_the_library_s(layout, tmp_path):
    source = publish(layout, tmp_path / "source")
    portable, stripped = tmp_path / "portable", tmp_path / "stripped"
    assert main(["checkpoint", "convert", str(source.folder), str(portable)]) == 0
    assert main(["checkpoint", "strip", str(source.folder), str(stripped)]) == 0
    opened = [compat.read_checkpoint(path).tensors for path in (source.folder, portable)]
    for tensors in (*opened, load_file(stripped)):
        assert_equal(
            {k: tensors[k] for k in tensors if ".input_" not in k or "norm" in k}, source.values
        )
    for path in (source.folder, portable):
        compat.load_checkpoint(model := blank(reference := source.reference()), path)
        assert_equal(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("layout", "format"),
    [
        ("gpt-oss", "mxfp4"),
        ("deepseek-v4", "mxfp4"),
        ("fp8-block-ragged", "fp8_block"),
        ("modelopt-fp8", "fp8"),
        ("modelopt-nvfp4", "nvfp4"),
        ("ct-fp8-channel", "fp8"),
        ("ct-int4-128", "int4"),
        ("ct-mxfp8", "mxfp8"),
        ("ct-nvfp4", "nvfp4"),
    ],
)
@pytest.mark.filterwarnings("error:.*quantized again")
def test_quantized_experts_keep_the_codes(layout, format, tmp_path):
    reference = publish(layout, tmp_path).reference(dtype=torch.bfloat16)
    compat.load_checkpoint(model := blank(reference, format), tmp_path)
    assert compat.is_quantized(model.model.layers[1].mlp.experts.gate_up_proj)
    state = {key: compat.dequantize(value) for key, value in model.state_dict().items()}
    # The model's NVFP4 has its global scale as an amax, which can differ in FP32's last bit.
    torch.testing.assert_close(
        state, reference.state_dict(), rtol=2**-7 * (format == "nvfp4"), atol=0
    )


@pytest.mark.parametrize("layout", ["gpt-oss", "fp8-block"])
def test_a_range_of_experts_is_read_without_the_others(layout, tmp_path, bytes_read):
    reference, key = (
        publish(layout, tmp_path).reference(),
        "model.layers.1.mlp.experts.gate_up_proj",
    )
    stack = by_model_keys(reference, open_checkpoint(tmp_path, None, ()).entries).entries[key]
    assert not bytes_read
    expected = reference.get_parameter(key)[1:3]
    expected = expected if stack.k_last else expected.mT
    packed = Packed.zeros(stack.format, *expected.shape, torch.device("cpu"))
    stack.fill(packed, stack.k_last, first=1)
    assert_equal(packed.as_quantized(torch.bfloat16).read(), expected)
    assert sum(bytes_read) == sum(part.nbytes for part in stack.parts) // 2
    assert max(bytes_read) <= packed.qdata[0].nbytes


def test_scales_of_activations_and_the_kv_cache_are_reported(tmp_path):
    reference = publish("fp8-block", tmp_path).reference()
    keys = [f"{UP}.input_scale", "model.layers.0.self_attn.k_proj.k_scale"]
    write(
        tmp_path,
        read_tensors(tmp_path) | dict.fromkeys(keys, torch.ones(())),
        read_config(tmp_path),
    )
    report = compat.load_checkpoint(blank(reference), tmp_path)
    assert all("activations" in report.converted[key] for key in keys)


def without(key):
    return lambda tensors, settings: tensors.pop(key)


def halved(key):
    return lambda tensors, settings: tensors.update({key: tensors[key][:, ::2]})


def added(key):
    return lambda tensors, settings: tensors.update({key: torch.ones(4)})


def stating(**fields):
    return lambda tensors, settings: settings.update(fields)


def weights(**fields):
    return lambda tensors, settings: settings["config_groups"]["group_0"]["weights"].update(fields)


STACK = "model.layers.1.mlp.experts.down_proj"
AWQ_LAYER = {"lm_head": {"quant_algo": "W4A16_AWQ"}}
REFUSALS = [
    ("gpt-oss", without(f"{STACK}_scales"), f"lacks its scales, '{STACK}_scales'"),
    ("gpt-oss", halved(f"{STACK}_scales"), f"'{STACK}_scales' does not fit"),
    ("fp8-block", without(f"{UP}.weight_scale_inv"), f"lacks its scales, '{UP}.weight_scale_inv'"),
    (
        "deepseek-v4",
        without("model.layers.1.ffn.experts.2.w3.scale"),
        r"lacks its scales, \S+w3.scale",
    ),
    ("modelopt-nvfp4", without(f"{UP}.weight_scale_2"), f"lacks its scales, '{UP}.weight_scale_2'"),
    ("modelopt-nvfp4", halved(f"{UP}.weight_scale"), f"NVFP4, and '{UP}.weight_scale' does not"),
    ("modelopt-nvfp4", added(f"{UP}.pre_quant_scale"), f"AWQ.*'{UP}.pre_quant_scale'"),
    ("modelopt-nvfp4", stating(quant_algo="NVFP4_SVD"), "quant_algo 'NVFP4_SVD'"),
    ("modelopt-mixed", stating(quantized_layers=AWQ_LAYER), "quant_algo 'W4A16_AWQ'"),
    ("ct-nvfp4", without(f"{UP}.weight_global_scale"), f"lacks its scales, '{UP}.weight_global"),
    ("ct-int4", halved(f"{UP}.weight_scale"), f"INT4, and '{UP}.weight_scale' does not fit"),
    ("ct-int4", added(f"{UP}.weight_g_idx"), f"activation order in '{UP}.weight_g_idx'"),
    ("ct-int4", added(f"{UP}.weight_zero_point"), "asymmetric weights in"),
    ("ct-int4", weights(symmetric=False), "asymmetric"),
    ("ct-int4", weights(actorder="group"), "actorder 'group'"),
    ("ct-int4", weights(num_bits=8), "8-bit int"),
    ("ct-int4", weights(group_size=16), "groups of 16"),
    ("ct-int4", stating(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ("ct-int4", stating(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ("ct-mxfp4", stating(quant_method="quark"), "quant_method 'quark'"),
]


@pytest.mark.parametrize(("layout", "change", "message"), REFUSALS)
def test_a_refusal_names_its_cause_and_reads_no_tensor(
    layout, change, message, tmp_path, bytes_read
):
    model = blank(publish(layout, tmp_path).reference())
    tensors, config = read_tensors(tmp_path), read_config(tmp_path)
    change(tensors, config["quantization_config"])
    write(tmp_path, tensors, config)
    with pytest.raises(ValueError, match=message):
        compat.read_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=message):
        compat.load_checkpoint(model, tmp_path, strict=False)
    assert not bytes_read


def test_the_older_modelopt_file_is_checked_too(tmp_path):
    publish("modelopt-nvfp4-legacy", tmp_path)
    older = {"quantization": {"quant_algo": "NVFP4_AWQ"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(older))
    with pytest.raises(ValueError, match="NVFP4_AWQ"):
        compat.read_checkpoint(tmp_path)


def test_int4_needs_its_config_and_its_own_shape(tmp_path):
    publish("ct-int4", tmp_path)
    shape = {f"{UP}.weight_shape": torch.tensor([128, 250])}
    write(tmp_path, read_tensors(tmp_path) | shape, read_config(tmp_path))
    with pytest.raises(ValueError, match=r"weight_shape says \[128, 250\]"):
        compat.read_checkpoint(tmp_path).tensors[f"{UP}.weight"]
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"INT4.*config\.json"):
        compat.read_checkpoint(tmp_path)
