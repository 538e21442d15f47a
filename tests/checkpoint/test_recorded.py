"""Files that real TE wrote on an H100, read with no TE. None of them is ever written again."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import compat
from compat._checkpoint.io.regions import Storage
from compat._cli import main
from compat._selftest.cases.checkpoints import read_as_held
from compat._selftest.suite import assert_same
from tests.checkpoint.cases import DATA, HOOKED, RECORDED, expected_for

FILES = [*RECORDED, *sorted(DATA.glob("microscaled*.pt")), *HOOKED]
# Their weights are too small to hold the -0 that would prove OCP.
pytestmark = pytest.mark.filterwarnings("ignore:.*is read as OCP")
recorded_files = pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)


@recorded_files
def test_it_reads_back_as_te_held_it(file):
    assert_same(read_as_held(file), expected_for(file))


@recorded_files
def test_converting_keeps_everything(file, tmp_path):
    converted = tmp_path / "new"
    assert main(["checkpoint", "convert", str(file), str(converted)]) == 0
    assert_same(read_as_held(converted), expected_for(file))
    before, after = (compat.read_checkpoint(source).fp8 for source in (file, converted))
    assert {k: v.recipe for k, v in after.items()} == {k: v.recipe for k, v in before.items()}


@pytest.mark.parametrize("raw", sorted(DATA.glob("te*.pt")), ids=lambda file: file.name)
def test_the_raw_and_the_portable_file_have_one_hash(raw):
    assert main(["checkpoint", "hash", str(raw), str(raw.with_suffix(".portable"))]) == 0


@pytest.mark.parametrize(
    "file", sorted(DATA.glob("*-layer-unusual.p*")), ids=lambda file: file.name
)
def test_the_recipe_is_plain_data(file):
    recipe = compat.read_checkpoint(file).fp8["layer.layernorm_mlp"].recipe
    expected = {"name": "DelayedScaling", "margin": 1, "fp8_format": "E4M3"}
    assert recipe.items() >= (expected | {"amax_compute_algo": "most_recent"}).items()


@pytest.mark.parametrize("file", HOOKED, ids=lambda file: file.name)
def test_any_linear_takes_a_hooked_state_while_hooks_are_installed(file):
    state = {
        k.removeprefix("linear."): v for k, v in load_file(file).items() if k.startswith("linear.")
    }
    model, first, second = nn.Linear(32, 48), nn.ReLU(), nn.ReLU()
    one, other = compat.install_state_dict_hooks(first), compat.install_state_dict_hooks(second)
    with pytest.raises(ValueError, match="already"):
        compat.install_state_dict_hooks(first)
    one.undo()
    model.load_state_dict(state)
    assert_same(model.weight.detach(), expected_for(file)["linear.weight"].float())
    with pytest.raises(RuntimeError, match="_extra_state"):
        model.load_state_dict(state | {"_extra_state": torch.ones(8, dtype=torch.uint8)})
    other.undo()
    assert vars(first).keys() == vars(nn.ReLU()).keys()
    with pytest.raises(RuntimeError, match="_extra_state"):
        model.load_state_dict(state)


def test_a_member_of_a_grouped_tensor_reads_only_its_share(monkeypatch):
    tensors = compat.read_checkpoint(DATA / "te2.21.0-grouped-bf16.pt").tensors
    sizes, read = [], Storage.read
    monkeypatch.setattr(Storage, "read", lambda *args: sizes.append(args[2]) or read(*args))
    assert sum(tensor.nbytes for tensor in tensors.values()) == sum(sizes)


def test_a_block_scaled_weight_loads_into_torch():
    file, model = DATA / "te2.9.0-block-fp8weights.pt", nn.Linear(144, 160, dtype=torch.bfloat16)
    report = compat.load_checkpoint(model, file)
    assert_same(dict(model.state_dict()), expected_for(file))
    assert str(report) == "block_2d e4m3 to bfloat16: 'weight'"


@pytest.mark.slow
def test_reading_imports_no_te_and_calls_no_unpickler():
    program = f"""
import os, pathlib, sys
import compat
compat.read_checkpoint
def refuse(event, args):
    assert event != "pickle.find_class", args
    assert not (event == "import" and args[0].startswith("transformer_engine")), args
sys.addaudithook(refuse)
for file in pathlib.Path({str(DATA)!r}).glob("*te2*"):
    assert dict(compat.read_checkpoint(file).tensors)
assert not any("UNSAFE" in name for name in os.environ)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
