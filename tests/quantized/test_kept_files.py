"""Files with quantized experts, in version 1 of both forms. None of them is ever written again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import compat
from compat._backends.quantized import weight
from compat._cli import main

FORMATS = ("fp8", "mxfp8", "nvfp4")
DATA = Path(__file__).parents[1] / "data" / "quantized"
every_file = pytest.mark.parametrize(
    "file", [DATA / "v1.portable", DATA / "v1.pt"], ids=["ours", "torch"]
)


def model():
    """Each format, stored both ways round, with an odd K."""
    made = {name: compat.quantize(torch.zeros(2, 45, 6), name) for name in FORMATS}
    made |= {f"{name}_k_last": weight.mT.clone() for name, weight in made.items()}
    return nn.ParameterDict({name: nn.Parameter(weight, False) for name, weight in made.items()})


def assert_kept(tensors):
    values = {name: compat.dequantize(tensor) for name, tensor in tensors.items()}
    torch.testing.assert_close(values, load_file(DATA / "values.safetensors"), rtol=0, atol=0)


@every_file
def test_it_reads_loads_and_converts(file, tmp_path):
    assert main(["checkpoint", "convert", str(file), str(tmp_path / "new")]) == 0
    for path in (file, tmp_path / "new"):
        assert_kept(compat.read_checkpoint(path).tensors)
        report = compat.load_checkpoint(loaded := model(), path)
        assert not report.converted
        assert_kept(loaded)


def test_torch_loads_it_without_running_any_other_code():
    assert_kept(torch.load(DATA / "v1.pt", weights_only=True))


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(weight, "PICKLE_VERSION", 2)
        torch.save(model().state_dict(), tmp_path / "later.pt")
    for load in (torch.load, compat.read_checkpoint):
        with pytest.raises(compat.Error, match="newer te-compat"):
            load(tmp_path / "later.pt")
