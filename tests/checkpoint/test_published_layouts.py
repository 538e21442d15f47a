"""Quantized weights as other libraries publish them: qdata, with scales under other keys."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import compat
from compat._cli import main
from compat._selftest.suite import assert_same
from tests.checkpoint.older_forms import save_with_float8

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def block_fp8(shape, block=(128, 128), scale_dtype=torch.float32, seed=0):
    """The qdata, scales and FP32 values. Each element looks up its own block's scale."""
    generator = torch.Generator().manual_seed(seed)
    qdata = (torch.randn(shape, generator=generator) * 64).to(E4M3)
    rows, columns = (
        torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True)
    )
    grid = (*shape[:-2], rows[-1] + 1, columns[-1] + 1)
    scales = (2 ** (-8 - 8 * torch.rand(grid, generator=generator))).to(scale_dtype)
    return qdata, scales, qdata.float() * scales.float()[..., rows[:, None], columns]


def write_config(folder, block, **fields):
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization} | fields))


def holding(tensors):
    """A module whose state dict has these keys."""
    model = nn.Module()
    for key, tensor in tensors.items():
        *path, name = key.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_buffer(name, torch.ones(tensor.shape).to(tensor.dtype))
    return model


def run(*arguments):
    return main(["checkpoint", *map(str, arguments)])


@pytest.mark.parametrize(
    ("shape", "block", "scale_dtype", "has_config"),
    [
        ((256, 384), (128, 128), torch.float32, False),
        ((200, 300), (128, 128), torch.bfloat16, False),
        ((64, 48), (128, 128), E8M0, False),
        ((3, 256, 130), (128, 128), torch.float32, False),
        ((3, 200, 130), (128, 128), torch.float32, False),
        ((40, 96), (1, 32), E8M0, False),
        ((100, 70), (32, 32), E8M0, True),
        ((192, 192), (96, 96), torch.float32, True),  # with the grid of 128 x 128 blocks
        ((2, 100, 70), (64, 32), torch.float32, True),
    ],
    ids=str,
)
def test_block_fp8_is_read_by_value(shape, block, scale_dtype, has_config, tmp_path, path):
    qdata, scales, values = block_fp8(shape, block, scale_dtype)
    file = tmp_path / "model.safetensors"
    save_file({"a.weight": qdata, "a.weight_scale_inv": scales}, file)
    if has_config:
        write_config(tmp_path, block)
    expected = {"a.weight": values}
    assert_same(dict(compat.read_checkpoint(file).tensors), expected)
    compat.load_checkpoint(model := holding(expected), tmp_path)
    assert_same(model.a.weight, values)
    assert run("strip", file, path) == 0
    assert_same(load_file(path), expected)
    assert run("hash", file, path) == 0
    converted = tmp_path / "new" / "file"
    for options in ([], ["--to", "fnuz"]):
        assert run("convert", file, converted, *options) == 0
        assert_same(dict(compat.read_checkpoint(converted).tensors), expected)
        assert converted.stat().st_size < values.nbytes


@pytest.mark.parametrize(
    ("shape", "scales"),
    [((4, 6), torch.tensor(0.5)), ((2, 300, 6), torch.tensor([0.5, 0.25]).view(2, 1, 1))],
)
def test_one_scale_for_each_matrix(shape, scales, path):
    qdata, *_ = block_fp8(shape)
    torch.save({"model": {"up_proj": qdata, "up_proj_scale_inv": scales}}, path)
    expected = {"model.up_proj": qdata.float() * scales}
    assert_same(dict(compat.read_checkpoint(path).tensors), expected)


def test_e8m0_scales_may_be_stored_as_bytes(path):
    qdata, scales, values = block_fp8((130, 8), scale_dtype=E8M0)
    save_file({"weight": qdata, "weight_scale_inv": scales.view(torch.uint8)}, path)
    assert_same(compat.read_checkpoint(path).tensors["weight"], values)
    compat.load_checkpoint(model := holding({"weight": qdata, "weight_scale_inv": scales}), path)
    assert_same(model.weight_scale_inv.float(), scales.float())


def test_qdata_and_scales_in_two_shards(tmp_path, capsys):
    qdata, scales, values = block_fp8((130, 140))
    places = {"weight": "a.safetensors", "weight_scale_inv": "b.safetensors"}
    for (key, name), tensor in zip(places.items(), (qdata, scales), strict=True):
        save_file({key: tensor}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    write_config(tmp_path, [128, 128], torch_dtype="bfloat16")
    assert_same(dict(compat.read_checkpoint(tmp_path).tensors), {"weight": values.bfloat16()})
    assert run("inspect", tmp_path) == 0
    assert "bfloat16 [130, 140]  block_2d e4m3" in capsys.readouterr().out
    model = nn.Linear(140, 130, bias=False)
    compat.load_checkpoint(model, tmp_path)
    assert_same(model.weight.detach(), values)  # and not rounded to BF16 on the way
    with pytest.raises(ValueError, match="lacks its scales, 'weight_scale_inv'"):
        compat.load_checkpoint(model, tmp_path / "a.safetensors", strict=False)


def test_an_unknown_block_size_is_not_guessed(path):
    qdata, scales, _ = block_fp8((256, 256), (64, 64))
    save_file({"weight": qdata, "weight_scale_inv": scales}, path)
    with pytest.raises(ValueError, match=r"'weight_scale_inv' does not fit.*config\.json"):
        compat.read_checkpoint(path)


@pytest.mark.parametrize("block", [(128, 128), (64, 32), None], ids=str)
def test_transformers_fp8_linear_keeps_its_qdata_and_scales(block, tmp_path):
    pytest.importorskip("transformers", minversion="5.27")  # FP8Linear changed often before
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")

    def build():
        return nn.Sequential(fp8.FP8Linear(200, 130, block_size=block), nn.Linear(200, 130))

    qdata, scales, values = block_fp8((130, 200), block or (130, 200))
    saved = build()
    saved[0].weight.data = qdata
    saved[0].weight_scale_inv.data = scales if block else scales.squeeze()
    write_config(tmp_path, block)
    compat.save_checkpoint(saved, tmp_path / "portable")
    torch.save({"model": saved.state_dict()}, tmp_path / "raw")
    assert run("convert", tmp_path / "raw", tmp_path / "converted") == 0
    for name in ("portable", "raw", "converted"):
        report = compat.load_checkpoint(model := build(), tmp_path / name)
        assert_same(dict(model.state_dict()), dict(saved.state_dict()))
        assert not report.converted
        plain = nn.Sequential(nn.Linear(200, 130, saved[0].bias is not None), nn.Linear(200, 130))
        compat.load_checkpoint(plain, tmp_path / name)
        assert_same(plain[0].weight.detach(), values)
    compat.save_checkpoint(plain, tmp_path / "plain")
    with pytest.raises(ValueError, match=r"model holds '0\.weight' as qdata"):
        compat.load_checkpoint(build(), tmp_path / "plain", strict=False)


def zeros(dtype, *shape):
    return torch.zeros(shape).to(dtype)


U8, I8, I32, F32 = torch.uint8, torch.int8, torch.int32, torch.float32
# The qdata comes first.
READ = {
    "gpt-oss": {"up_proj_blocks": zeros(U8, 2, 4, 1, 16), "up_proj_scales": zeros(U8, 2, 4, 1)},
    "ModelOpt": {
        "weight": zeros(U8, 4, 16),
        "weight_scale": zeros(E4M3, 4, 2),
        "weight_scale_2": zeros(F32),
    },
}
UNKNOWN = {
    "ModelOpt, stacked": {"up": zeros(E4M3, 2, 32, 4), "up_weight_scale": zeros(F32)},
    "compressed-tensors, INT8": {"weight": zeros(I8, 4, 32), "weight_scale": zeros(F32, 4, 1)},
    "GPTQ": {"qweight": zeros(I32, 4, 4), "scales": zeros(F32, 1, 4), "qzeros": zeros(I32, 1, 1)},
    "bitsandbytes, 8 bits": {"weight": zeros(I8, 4, 32), "SCB": zeros(F32, 4)},
    "bitsandbytes": {"weight": zeros(U8, 64, 1), "weight.absmax": zeros(F32, 2)},
    "bitsandbytes, in BF16": {"weight": zeros(torch.bfloat16, 32, 1), "weight.absmax": zeros(F32)},
    "not read, quanto": {"weight._data": zeros(I8, 4, 32), "weight._scale": zeros(F32, 4, 1)},
}


@pytest.mark.parametrize("layout", UNKNOWN)
def test_any_other_layout_is_refused_by_name(layout, path, tmp_path, capsys):
    tensors = {f"a.{key}": tensor for key, tensor in UNKNOWN[layout].items()}
    save_file(tensors | {"b.bias": torch.zeros(4)}, path)
    message = rf"'{next(iter(tensors))}' as qdata.*{layout.partition(',')[0]}"
    with pytest.raises(ValueError, match=message):
        compat.read_checkpoint(path)
    model = holding({"a.weight": torch.ones(4, 32), "b.bias": torch.ones(4)})
    for strict in (True, False):
        with pytest.raises(ValueError, match=message):
            compat.load_checkpoint(model, path, strict=strict)
    assert model.b.bias.eq(1).all()
    out = tmp_path / "out"
    assert [run("strip", path, out), run("convert", path, out), run("hash", path)] == [1, 1, 1]
    assert not out.exists()
    assert run("inspect", path) == 0
    assert "codes that are not read" in capsys.readouterr().out
    assert run("strip", path, out, "--prefix", "b") == 0


@pytest.mark.parametrize("layout", ["gpt-oss", "ModelOpt", "GPTQ"])
def test_a_model_that_holds_such_a_layout_round_trips(layout, path):
    tensors = (READ | UNKNOWN)[layout]
    saved, model = holding(tensors), holding(tensors)
    saved.load_state_dict(tensors)
    compat.save_checkpoint(saved, path)
    compat.load_checkpoint(model, path)
    assert_same(dict(model.state_dict()), tensors)


def test_ordinary_tensors_called_scale_are_no_companions(path):
    tensors = {
        "norm.weight": torch.ones(4, 4),
        "norm.scale": torch.ones(4),
        "norm.weight_scale": torch.ones(1),
        "attention.relative_position_index": zeros(I32, 4, 4),
        "attention.mask": zeros(U8, 4, 4),
        "attention.logit_scale": torch.ones(1),
        "attention.scale": torch.ones(1),
        "cast.weight": zeros(E4M3, 4, 4),
        "cast.input_scale": torch.ones(1),
        "cast_scale": torch.ones(1),
    }
    save_file(tensors, path)
    assert_same(dict(compat.read_checkpoint(path).tensors), tensors)


def test_values_that_overflow_their_dtype_are_reported(tmp_path, path, capsys):
    qdata = torch.tensor([[448.0, 1.0, -448.0]]).to(E4M3)
    save_file({"weight": qdata, "weight_scale_inv": torch.tensor([[256.0]])}, path)
    write_config(tmp_path, [128, 128], dtype="float16")
    with pytest.warns(RuntimeWarning, match="2 values of 'weight' overflow torch.float16"):
        compat.read_checkpoint(path).tensors["weight"]
    run("strip", path, tmp_path / "out", "--json")
    printed = capsys.readouterr()
    assert "2 values of 'weight' overflow" in printed.err
    assert "overflow" in json.loads(printed.out)["warnings"][0]


@pytest.mark.filterwarnings("error")
def test_fp8_of_an_unstated_variant_warns_unless_its_qdata_proves_ocp(path):
    qdata = torch.tensor([[1.0, -2.0]]).to(torch.float8_e4m3fnuz).view(U8)
    save_with_float8(path, {}, "w", qdata, 1.0)
    with pytest.warns(RuntimeWarning, match="read as OCP.*fnuz=True"):
        compat.read_checkpoint(path).tensors["w"]
    assert compat.read_checkpoint(path, fnuz=True).tensors["w"].tolist() == [[1, -2]]
    save_with_float8(path, {}, "w", torch.tensor([[1.0, -0.0]]).to(E4M3).view(U8), 1.0)
    assert compat.read_checkpoint(path).tensors["w"].tolist() == [[1, 0]]
