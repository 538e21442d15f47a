"""Damaged and hostile files. Each is made here, and at worst would write a marker beside itself."""

import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import compat
from compat._selftest.suite import assert_same
from tests.checkpoint.older_forms import Call, as_tensor, in_bytes_io

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROOT = Path(__file__).parents[2]


def archive(path, pickled, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as file:
        file.writestr("a/data.pkl", pickled)
        file.writestr("a/data/0", bytes(16))


def in_storage_loader(call):
    loader = Call(torch.storage._load_from_bytes, pickle.dumps(call))
    return as_tensor(pickle.dumps({"scale_fwd": loader}))


HIDING_PLACES = {
    "top": lambda call: {"a": call},
    "extra state": lambda call: {"a._extra_state": as_tensor(pickle.dumps({"recipe": call}))},
    "bytes io": lambda call: {"a._extra_state": in_bytes_io({"recipe": call})},
    "storage loader": lambda call: {"a._extra_state": in_storage_loader(call)},
}


@pytest.mark.parametrize(
    "save",
    [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)],
    ids=["file", "dcp"],
)
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_code_is_refused_by_name_and_does_not_run(place, save, path, tmp_path):
    save(HIDING_PLACES[place](Call(os.mkdir, str(tmp_path / "marker"))), path)
    with pytest.raises(ValueError, match=r"names 'posix\.mkdir'"):
        compat.read_checkpoint(path)
    assert not (tmp_path / "marker").exists()


def test_even_an_allowed_function_is_not_called(path, tmp_path):
    torch.save({"a": Call(os.mkdir, str(marker := tmp_path / "marker"))}, path)
    assert compat.read_checkpoint(path, allow="posix.mkdir").values["a"] == str(marker)
    assert not marker.exists()


def test_getattr_reaches_nothing_that_is_not_listed(path):
    torch.save({"a": Call(getattr, torch.Size, "__subclasses__")}, path)
    with pytest.raises(ValueError, match=r"torch\.Size\.__subclasses__"):
        compat.read_checkpoint(path)


def test_the_hooks_refuse_code_in_a_state_dict(tmp_path):
    state = HIDING_PLACES["storage loader"](Call(os.mkdir, str(tmp_path / "marker")))
    model = nn.ModuleDict({"a": nn.ReLU()})
    with compat.install_state_dict_hooks(model), pytest.raises(ValueError, match="mkdir"):
        model.load_state_dict(state)
    assert not (tmp_path / "marker").exists()


def saved_in_every_form(model, folder):
    torch.save(model.state_dict(), folder / "raw")
    compat.save_checkpoint(model, folder / "portable")
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")
    shard = next((folder / "dcp").glob("*.distcp"))
    return {
        "raw": (folder / "raw",) * 2,
        "portable": (folder / "portable",) * 2,
        "dcp": (folder / "dcp", shard),
    }


@pytest.mark.parametrize("damage", ["cut", "last tensor", "key"])
@pytest.mark.parametrize("form", ["raw", "portable", "dcp"])
def test_damage_is_refused_before_the_model_changes(form, damage, tmp_path):
    saved, model = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
    checkpoint, file = saved_in_every_form(saved, tmp_path)[form]
    data, last = file.read_bytes(), saved[1].bias.detach().numpy().tobytes()
    name = b"FloatStorage" if form == "dcp" else b"1.bias"
    file.write_bytes(
        {
            "cut": data[:-40],
            "last tensor": data.replace(last, bytes([last[0] ^ 1]) + last[1:]),
            "key": data.replace(name, name[:-1] + b"z"),
        }[damage]
    )
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=rf"{file.name} is damaged.*save it again"):
        compat.load_checkpoint(model, checkpoint)
    assert_same(dict(model.state_dict()), before)


def test_a_view_of_a_damaged_storage_is_refused(path):
    values = torch.arange(100, 164, dtype=torch.uint8)
    torch.save({"head": values[:4]}, path)
    path.write_bytes(path.read_bytes().replace(bytes([100, 101, 102]), bytes(3)))
    with pytest.raises(ValueError, match="checksum"):
        compat.read_checkpoint(path).tensors["head"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda index: setattr(index.state_dict_metadata["w"], "size", torch.Size([2**40, 3])),
            "gap",
        ),
        (
            lambda index: setattr(next(iter(index.storage_data.values())), "relative_path", "../x"),
            "outside",
        ),
        (lambda index: setattr(index, "planner_data", Call(os.getpid)), "posix.getpid"),
    ],
    ids=["size", "path", "code"],
)
def test_a_distributed_index_is_not_believed(change, message, path):
    index = dcp.save({"w": torch.ones(4, 3)}, checkpoint_id=path)
    change(index)
    (path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(ValueError, match=message):
        compat.read_checkpoint(path)


def test_two_entries_with_one_dotted_key_are_refused(path):
    torch.save({"a.b": 1, "a": {"b": 2}}, path)
    with pytest.raises(ValueError, match=r"both called 'a\.b'"):
        compat.read_checkpoint(path)


def doubling(levels, empty):
    for _ in range(levels):
        empty = type(empty)([empty, empty])
    return empty


def safetensors(path, header):
    path.write_bytes(len(header).to_bytes(8, "little") + header)


# By name: how it is written, and what the refusal says.
PAST_LIMITS = {
    "deep lists": (lambda p: archive(p, b"]" * 200_000 + b"a" * 199_999 + b"."), "64 levels"),
    "deep key": (lambda p: archive(p, b"})" + b"\x85" * 500_000 + b"Ns."), "tuples nested"),
    "doubling tuples": (lambda p: torch.save(doubling(60, ()), p), "tuples nested"),
    "doubling lists": (lambda p: torch.save(doubling(60, []), p), "objects and pickle"),
    "repeated text": (lambda p: torch.save(["x" * 2**20] * 10_000, p), "bytes of pickles"),
    "long key": (lambda p: torch.save({"k" * 2000: 1}, p), "1024 characters"),
    "long integer": (lambda p: torch.save(2**300, p), "256 bits"),
    "claimed bytes": (lambda p: archive(p, b"\x8e" + (2**40).to_bytes(8, "little")), "damaged"),
    "memo index": (lambda p: archive(p, b"Nr\xff\xff\xff\x7f"), "damaged"),
    "expanded": (lambda p: torch.save(torch.ones(1).expand(2**40), p), "expanded tensor"),
    "many expanded": (lambda p: torch.save([torch.ones(1).expand(2**24)] * 20, p), "bytes of"),
    "repeated state": (
        lambda p: torch.save([{"_extra_state": torch.zeros(2**20).byte()}] * 800, p),
        "bytes of",
    ),
    "dimensions": (lambda p: torch.save(torch.ones([1] * 17), p), "16 dimensions"),
    "compressed": (lambda p: archive(p, bytes(2**26), zipfile.ZIP_DEFLATED), "compressed"),
    "claimed header": (lambda p: p.write_bytes(b"\xff" * 4 + b"\0\0\0\0{"), "ends before"),
    "deep header": (lambda p: safetensors(p, b'{"a":' * 200_000), "64 levels"),
}
UNDER_A_CAP = """
import json, pathlib, sys, compat
from tests.checkpoint.fuzzing import cap_memory, read_all
cap_memory()
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        read_all(path)
    except compat.Error as error:
        print(json.dumps([path.name, str(error).removeprefix(str(path))]))
"""


def python(*arguments):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_sizes_and_nesting_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    for name, (write, _) in PAST_LIMITS.items():
        write(tmp_path / name)
    refusals = dict(map(json.loads, io.StringIO(python("-c", UNDER_A_CAP, tmp_path))))
    wrong = {
        k: refusals.get(k)
        for k, (_, text) in PAST_LIMITS.items()
        if text not in refusals.get(k, "")
    }
    assert not wrong


@pytest.mark.slow
def test_a_seeded_fuzz():
    outcomes = json.loads(python("-m", "tests.checkpoint.fuzzing", 0, 1000))
    assert outcomes["refused"] > outcomes["read"] > 0
