"""Files with quantized experts, in version 1 of both forms. None of them is ever written again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import compat
from compat._backends.quantized import weight
from compat._cli import main
from compat._quant.formats import stored_format, weight_format

DATA = Path(__file__).parents[1] / "data" / "quantized"
# By folder, each weight's format and whether it has a global scale for each half.
KEPT = {
    ".": {name: (weight_format(name), False) for name in ("fp8", "mxfp8", "nvfp4")},
    "published": {
        **{name: (weight_format(name), False) for name in ("fp8_block", "mxfp4", "int4")},
        "fp8_dgrad": (weight_format("fp8", fp8_dgrad=True), False),
        "int4_float16": (stored_format("int4", "int4", "float16"), False),
        **{
            scheme: (stored_format(scheme, "e2m1", "e4m3", 448), True)
            for scheme in ("nvfp4", "nvfp4_factor", "nvfp4_divisor")
        },
    },
}
every_folder = pytest.mark.parametrize("folder", KEPT)


def model(folder, fill=torch.zeros):
    """Each format, stored both ways round, with an odd K."""
    made = {name: weight.quantized_as(fill(2, 45, 6), *how) for name, how in KEPT[folder].items()}
    made |= {f"{name}_k_last": weight.mT.clone() for name, weight in made.items()}
    return nn.ParameterDict({name: nn.Parameter(weight, False) for name, weight in made.items()})


def assert_kept(tensors, folder):
    values = {name: compat.dequantize(tensor) for name, tensor in tensors.items()}
    expected = load_file(DATA / folder / "values.safetensors")
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


@every_folder
@pytest.mark.parametrize("name", ["v1.portable", "v1.pt"])
def test_it_reads_loads_and_converts(folder, name, tmp_path):
    file = DATA / folder / name
    assert main(["checkpoint", "convert", str(file), str(tmp_path / "new")]) == 0
    for path in (file, tmp_path / "new"):
        assert_kept(compat.read_checkpoint(path).tensors, folder)
        report = compat.load_checkpoint(loaded := model(folder), path)
        assert not report.converted
        assert_kept(loaded, folder)


@every_folder
def test_torch_loads_it_without_running_any_other_code(folder):
    tensors = torch.load(DATA / folder / "v1.pt", weights_only=True)
    assert_kept(tensors, folder)
    for name, how in KEPT[folder].items():
        assert (tensors[name]._format, tensors[name]._packed.has_halves) == how


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(weight, "PICKLE_VERSION", 2)
        torch.save(model(".").state_dict(), tmp_path / "later.pt")
    for load in (torch.load, compat.read_checkpoint):
        with pytest.raises(compat.Error, match="newer te-compat"):
            load(tmp_path / "later.pt")
