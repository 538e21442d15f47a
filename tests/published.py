"""Small checkpoints in each published layout, written and dequantized by the layout's own library.

No library writes gpt-oss's or DeepSeek V4's FP4 on a CPU, so those follow the format's definition.
"""

import atexit
import copy
import json
import re
import shutil
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.hf import zoo

EXPERTS = r"\.experts\.\d+\.\w+\.weight$"
LINEARS = r"(_proj|_proj_with_mqa|\.w[123]|\.wq_[ab]|\.wkv|\.wo_b)\.weight$"
SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "head_dim": 32, "moe_intermediate_size": 128}
FAMILIES = {
    "qwen3_moe": SIZES,
    "mixtral": {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 64},
    "gpt_oss": {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160},
    "deepseek_v3": {"num_hidden_layers": 2, "hidden_size": 256, "moe_intermediate_size": 128},
    "deepseek_v4": SIZES | {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 32},
}


class Published(NamedTuple):
    folder: Path
    values: dict  # the library's dequantized tensors, by the keys of an unquantized checkpoint

    def reference(self, **options):
        """A plain transformers model that holds those values."""
        config = read_config(self.folder)
        config.pop("quantization_config", None)
        with tempfile.TemporaryDirectory() as plain:
            write(Path(plain), self.values, config)
            return transformers.AutoModelForCausalLM.from_pretrained(plain, **options)


def publish(layout, folder, model_type=None, **fields):
    """Write a BF16 model of the layout's usual family, or of `model_type`. `fields` size it."""
    pytest.importorskip("transformers", minversion="5.27")
    written = Path(_written(layout, model_type, json.dumps(fields)).name)
    shutil.copytree(written, folder, dirs_exist_ok=True)
    return Published(Path(folder), dequantized(layout, folder))


@cache
def _written(layout, model_type, fields):
    usual, quantize, _ = LAYOUTS[layout]
    model_type, folder = model_type or usual, tempfile.TemporaryDirectory()
    sizes = FAMILIES.get(model_type, {}) | (RAGGED if layout.endswith("ragged") else {})
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = zoo.small_model(model_type, **sizes | json.loads(fields))
        for name, parameter in model.named_parameters():  # so that no two scales or biases agree
            rows = torch.rand(*parameter.shape[:-1], 1) if parameter.ndim > 1 else 0
            parameter.data += 0.04 * torch.randn_like(parameter) * rows
            parameter.data += 0.02 * torch.randn_like(parameter) * name.endswith("bias")
        model.bfloat16().save_pretrained(folder.name)
        quantize(Path(folder.name))
    atexit.register(folder.cleanup)
    return folder


def dequantized(layout, folder):
    """What the layout's library makes of a folder, with the quantized weights in BF16."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return LAYOUTS[layout].dequantize(read_tensors(folder), Path(folder))


def read_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {key: value.clone() for file in files for key, value in load_file(file).items()}


def read_config(folder, name="config.json"):
    return json.loads((Path(folder) / name).read_text())


def write(folder, tensors, config):
    tensors = {key: value.detach().contiguous().clone() for key, value in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _matching(tensors, pattern):
    return [key for key in tensors if re.search(pattern, key)]


def _mxfp4(values):
    """The bytes and E8M0 scales of `[..., K]`, by the OCP specification."""
    blocks = values.float().unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.bucketize(
        (blocks / exponents.exp2()).abs().contiguous(), (grid[1:] + grid[:-1]) / 2
    )
    codes = (codes + 8 * (blocks < 0)).byte()
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).byte()


def _write_gpt_oss(folder):
    tensors = read_tensors(folder)
    for key in _matching(tensors, r"experts\.(gate_up|down)_proj$"):
        tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = _mxfp4(tensors.pop(key).mT)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": [*plain, "lm_head"]}
    write(folder, tensors, read_config(folder) | {"quantization_config": settings})


def _read_gpt_oss(tensors, folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for key in [key.removesuffix("_blocks") for key in _matching(tensors, "_blocks$")]:
        parts = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
        tensors[key] = convert_moe_packed_tensors(*parts)
    return tensors


def _whole_blocks(matrix, block):
    """transformers takes only whole blocks. Zeros change no block's scale."""
    n, k = matrix.shape
    return F.pad(matrix.float(), (0, -k % block[1], 0, -n % block[0])).to(matrix.dtype)


def _write_fp8(folder, block=(128, 128), version=3):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    tensors, config = read_tensors(folder), read_config(folder)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    settings |= {"weight_block_size": list(block)} | ({"scale_fmt": "ue8m0"} if version > 3 else {})
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**settings))
    for key in _matching(tensors, LINEARS):
        (n, k), scale = tensors[key].shape, key.removesuffix("weight") + "scale"
        if version > 3 and re.search(EXPERTS, key):
            qdata, scales = _mxfp4(tensors[key])
            tensors[key] = qdata.flatten(1).view(torch.int8)
            tensors[scale] = scales.view(torch.float8_e8m0fnu)
        else:
            made = Fp8Quantize(quantizer).convert({key: _whole_blocks(tensors[key], block)})
            tensors[key] = made[key][:n, :k]
            tensors[scale if version > 3 else f"{key}_scale_inv"] = made[f"{key}_scale_inv"]
    if version > 3:
        (config if version == 4 else settings)["expert_dtype"] = "fp4"
    write(folder, tensors, config | {"quantization_config": settings})


def _read_fp8(tensors, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    block = read_config(folder)["quantization_config"]["weight_block_size"]
    for scale in _matching(tensors, r"\.(weight_scale_inv|scale)$"):
        qdata = tensors[key := scale.rpartition(".")[0] + ".weight"]
        is_fp4 = qdata.dtype == torch.int8
        whole = qdata if is_fp4 else _whole_blocks(qdata, block)
        values = Fp8Dequantize(None)._dequantize_one(whole, tensors.pop(scale), torch.bfloat16)
        tensors[key] = values if is_fp4 else values[: qdata.shape[0], : qdata.shape[1]]
    return tensors


def _write_modelopt(folder, recipe, attention=None, apart=False, legacy=False):
    """`apart` gives each up projection its own global scale, as ModelOpt's earlier releases do."""
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    plain, config = read_tensors(folder), copy.deepcopy(getattr(mtq, recipe))
    for rule in getattr(mtq, attention)["quant_cfg"] if attention else ():
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            name = "*self_attn" + rule["quantizer_name"]
            config["quant_cfg"].append(rule | {"quantizer_name": name})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = mtq.quantize(model, config, lambda model: model(**zoo.tokens(64)))
    with tempfile.TemporaryDirectory() as exported:
        export_hf_checkpoint(model, export_dir=exported)
        tensors, config = read_tensors(exported), read_config(exported)
        older = read_config(exported, "hf_quant_config.json")
    for key in _matching(tensors, r"\.experts\.\d+\.(up_proj|w3)\.weight$") if apart else ():
        qdata, *scales = NVFP4QTensor.quantize(plain[key] * 3, 16)
        tensors[key] = qdata._quantized_data
        tensors[f"{key}_scale"], tensors[f"{key}_scale_2"] = scales
    if legacy:
        del config["quantization_config"]
    write(folder, tensors, config)
    (folder / "hf_quant_config.json").write_text(json.dumps(older))


def _read_modelopt(tensors, folder):
    from modelopt.torch.quantization.qtensor import (
        FP8QTensor,
        MXFP4QTensor,
        MXFP8QTensor,
        NVFP4QTensor,
    )

    for key in [key.removesuffix("_scale") for key in _matching(tensors, "weight_scale$")]:
        qdata, scale = tensors[key], tensors.pop(f"{key}_scale")
        shape = torch.Size([len(qdata), qdata.shape[1] * (1 + (qdata.dtype == torch.uint8))])
        if (second := tensors.pop(f"{key}_scale_2", None)) is not None:
            kind, options = NVFP4QTensor, {"double_scale": second, "block_sizes": {-1: 16}}
        elif qdata.dtype == torch.uint8:
            kind, options = MXFP4QTensor, {"block_sizes": {-1: 32}}
        elif scale.dtype == torch.uint8:
            kind, options = MXFP8QTensor, {}
        elif scale.ndim == 4:
            kind, options, scale = (
                FP8QTensor,
                {"block_sizes": {-1: 128, -2: 128}},
                scale[:, 0, :, 0],
            )
        else:
            kind, options, scale = FP8QTensor, {}, scale.reshape(-1, 1)
        # In FP32, since its FP8 would otherwise round the scale to BF16 first.
        values = kind(shape, torch.float32, qdata).dequantize(scale=scale, **options)
        tensors[key] = values.bfloat16()
    return {key: value for key, value in tensors.items() if not key.endswith("input_scale")}


def _write_compressed(folder, preset, pattern=LINEARS, **weights):
    """Quantize a tree of linear layers with the checkpoint's names, as llm-compressor does."""
    pytest.importorskip("compressed_tensors", minversion="0.21")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    tensors, tree = read_tensors(folder), nn.Module()
    for key in _matching(tensors, pattern):
        parent, (*path, leaf, _) = tree, key.split(".")
        for name in path:
            parent = parent._modules.setdefault(name, nn.Module())
        parent.add_module(leaf, linear := nn.Linear(*tensors[key].shape[::-1], bias=False))
        linear.weight.data = tensors.pop(key)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=weights)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(tree, config)
    for linear in (module for module in tree.modules() if isinstance(module, nn.Linear)):
        weight = linear.weight.data
        (n, k), top = weight.shape, weight.abs().max()
        block = args.block_structure or (
            n if args.strategy == "tensor" else 1,
            args.group_size or k,
        )
        amax = F.max_pool2d(weight.abs()[None].float(), block, ceil_mode=True)[0].to(weight.dtype)
        if hasattr(linear, "weight_global_scale"):
            linear.weight_global_scale.data = generate_gparam(-top, top)
        scale, _ = calculate_qparams(
            -amax, amax, args, getattr(linear, "weight_global_scale", None)
        )
        linear.weight_scale.data.copy_(scale.reshape(linear.weight_scale.shape))
        for name, parameter in linear.named_parameters():
            if name.startswith("input_") and name.endswith("scale"):
                parameter.data.uniform_(1, 2)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    unquantized = [key for key in _matching(tensors, r"\.weight$") if tensors[key].ndim == 2]
    compressor.quantization_config.ignore = [key.removesuffix(".weight") for key in unquantized]
    write(folder, tensors | tree.state_dict(), read_config(folder))
    compressor.update_config(folder)


def _read_compressed(tensors, folder):
    from compressed_tensors import BaseCompressor, QuantizationConfig

    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
    for module in [key.removesuffix("weight_scale") for key in _matching(tensors, "weight_scale$")]:
        keys = [key for key in tensors if key.startswith(module) and key != f"{module}bias"]
        state = {key.removeprefix(module): tensors.pop(key) for key in keys}
        tensors[f"{module}weight"] = compressor.decompress(state, scheme)["weight"].bfloat16()
    return tensors


class Layout(NamedTuple):
    model_type: str
    quantize: object
    dequantize: object


def _fp8(model_type, **options):
    return Layout(model_type, partial(_write_fp8, **options), _read_fp8)


def _modelopt(recipe, model_type="qwen3_moe", **options):
    return Layout(model_type, partial(_write_modelopt, recipe=recipe, **options), _read_modelopt)


def _compressed(preset, model_type="qwen3_moe", **options):
    return Layout(
        model_type, partial(_write_compressed, preset=preset, **options), _read_compressed
    )


RAGGED = {"hidden_size": 160, "moe_intermediate_size": 192}
LAYOUTS = {
    "gpt-oss": Layout("gpt_oss", _write_gpt_oss, _read_gpt_oss),
    "fp8-block": _fp8("qwen3_moe"),
    "fp8-block-ragged": _fp8("deepseek_v3"),
    "deepseek-v4": _fp8("deepseek_v4", version=4),
    "deepseek-v4.1": _fp8("deepseek_v4", version=4.1, block=(32, 32)),
    "modelopt-nvfp4": _modelopt("NVFP4_DEFAULT_CFG", apart=True),
    "modelopt-nvfp4-legacy": _modelopt("NVFP4_DEFAULT_CFG", "mixtral", legacy=True),
    "modelopt-mixed": _modelopt("NVFP4_EXPERTS_ONLY_CFG", attention="FP8_DEFAULT_CFG"),
    "modelopt-fp8": _modelopt("FP8_DEFAULT_CFG"),
    "modelopt-fp8-channel": _modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": _modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mxfp4": _modelopt("MXFP4_DEFAULT_CFG"),
    "modelopt-mxfp8": _modelopt("MXFP8_DEFAULT_CFG"),
    "ct-fp8-tensor": _compressed("FP8"),
    "ct-fp8-channel": _compressed("FP8_DYNAMIC", "mixtral"),
    "ct-fp8-block-ragged": _compressed("FP8_BLOCK"),
    "ct-int4": _compressed("W4A16", "deepseek_v3", pattern=EXPERTS, group_size=32),
    "ct-int4-128": _compressed("W4A16"),
    "ct-mxfp4": _compressed("MXFP4A16"),
    "ct-mxfp8": _compressed("MXFP8"),
    "ct-nvfp4": _compressed("NVFP4"),
}
