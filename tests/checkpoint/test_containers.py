"""What torch, NumPy and safetensors write, read back and compared with what was saved."""

import argparse
import collections
import enum
import gc
import json
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import compat
from compat._checkpoint.io import opening
from compat._checkpoint.io.limits import Budget
from compat._cli import main
from compat._selftest.suite import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def tensors():
    base = torch.randn(6, 8)
    dtypes = (torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.uint16, torch.complex64)
    return {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "slice": base[1::2, 3:],
        "one of a column": base[2:3, 1],
        "expanded": base[0].expand(3, 8),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "parameter": torch.nn.Parameter(base + 1),
        "fp8": base.to(torch.float8_e4m3fn),
        **{str(dtype).replace(".", " "): (base.abs() * 9).to(dtype) for dtype in dtypes},
    }


def compact(state):
    return {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in state.items()}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "old"])
def test_torch_save(is_zip, protocol, path):
    saved = tensors()
    torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_same(dict(compat.read_checkpoint(path).tensors), saved)


def test_converted_and_stripped_files_open_with_the_library(path, tmp_path):
    torch.save(saved := tensors(), path)
    for action in ("convert", "strip"):
        assert main(["checkpoint", action, str(path), str(tmp_path / action)]) == 0
        assert_same(dict(compat.read_checkpoint(tmp_path / action).tensors), saved)
    assert_same(load_file(tmp_path / "strip"), saved)
    assert load_file(tmp_path / "convert").keys() == saved.keys() - {"tied"}


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_training_state(protocol, path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    args = argparse.Namespace(dtype=torch.bfloat16, out=Path("/runs/a"), on=torch.device("cuda:1"))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "args": args}
    state |= {"rng": [{"python": random.getstate(), "numpy": np.random.get_state()}]}
    state |= {"loss": np.float32(0.5), "grid": np.asfortranarray(np.arange(6).reshape(2, 3))}
    state |= {"seen": collections.Counter("aab"), "sizes": torch.Size([1, 2]), "names": {"a"}}
    state |= {"version": torch.__version__, "lists": collections.defaultdict(list, a=[1])}
    torch.save(state | {"labels": np.array(["a", None])}, path, pickle_protocol=protocol)
    checkpoint = compat.read_checkpoint(path)
    found = checkpoint.tensors
    assert_same(found["model.weight"], model.weight.detach())
    assert_same(found["optimizer.state.1.exp_avg"], optimizer.state[model.bias]["exp_avg"])
    assert found["rng.0.numpy.1"].tolist() == state["rng"][0]["numpy"][1].tolist()
    assert found["grid"].tolist() == [[0, 1, 2], [3, 4, 5]]
    expected = {"args.dtype": "torch.bfloat16", "args.out": "/runs/a", "args.on": "cuda:1"}
    expected |= {"optimizer.param_groups.0.betas": (0.9, 0.999), "loss": 0.5, "seen.a": 2}
    expected |= {"rng.0.python": state["rng"][0]["python"], "sizes": (1, 2), "names": {"a"}}
    expected |= {"version": str(torch.__version__), "lists.a": [1], "labels": ["a", None]}
    assert {key: checkpoint.values[key] for key in expected} == expected


class Stage(enum.Enum):
    FIRST = 1


class Config:
    def __init__(self):
        self.stage, self.depth = Stage.FIRST, 3

    def __setstate__(self, state):
        raise AssertionError("never called")


def test_allowed_classes_are_read_as_data(path):
    torch.save({"config": Config()}, path)
    with pytest.raises(ValueError, match=rf"'{__name__}\.Config'.*`allow`"):
        compat.read_checkpoint(path)
    values = compat.read_checkpoint(path, allow="tests.checkpoint").values
    assert values["config.depth"] == 3
    assert values["config.stage"] in (1, f"{__name__}.Stage.FIRST")  # as Pythons differ


scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**200), 2**200)
    | st.floats()
    | st.text()
    | st.binary()
)


@pytest.mark.slow
@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.lists(inner).map(tuple)))
def test_plain_values_survive_reading_and_converting(tmp_path_factory, value):
    raw, converted = (tmp_path_factory.mktemp("values") / name for name in "ab")
    torch.save({"key": value}, raw)
    main(["checkpoint", "convert", str(raw), str(converted)])
    for file in (raw, converted):
        assert repr(compat.read_checkpoint(file).values["key"]) == repr(value)


@pytest.mark.parametrize("stem", ["model.safetensors", "pytorch_model.bin"])
def test_shards_with_an_index(stem, tmp_path):
    saved = compact(tensors())
    del saved["torch complex64"]  # which older safetensors lacks
    places = {key: f"part{index % 2}-{stem}" for index, key in enumerate(saved)}
    for name in set(places.values()):
        part = {key: saved[key] for key in saved if places[key] == name}
        (save_file if "safetensors" in stem else torch.save)(part, tmp_path / name)
    index = tmp_path / f"{stem}.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    for source in (tmp_path, index):
        assert_same(dict(compat.read_checkpoint(source).tensors), saved)
    (tmp_path / f"part1-{stem}").unlink()
    with pytest.raises(FileNotFoundError, match="part1"):
        compat.read_checkpoint(tmp_path)


def test_a_distributed_checkpoint_has_the_keys_and_hash_of_the_same_state_in_one_file(
    path, tmp_path
):
    state = {"model": compact(tensors()), "step": 3, "groups": [{"betas": (0.9, 0.99)}]}
    dcp.save(state, checkpoint_id=path)
    torch.save(state, tmp_path / "one.pt")
    checkpoint = compat.read_checkpoint(path)
    assert_same(dict(checkpoint.tensors), {f"model.{k}": v for k, v in state["model"].items()})
    assert dict(checkpoint.values) == {"step": 3, "groups.0.betas": (0.9, 0.99)}
    assert main(["checkpoint", "hash", str(path), str(tmp_path / "one.pt")]) == 0


@pytest.mark.parametrize(
    "save",
    [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)],
    ids=["torch.save", "torch.distributed.checkpoint"],
)
def test_many_small_tensors_cost_fewer_steps_than_their_size_earns(save, path, monkeypatch):
    """Otherwise a sound file would pass the limit once it had enough of them."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(30)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward()
    optimizer.step()
    save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    budgets = []

    def recorded(size):
        budgets.append(Budget(size))
        return budgets[-1]

    monkeypatch.setattr(opening, "Budget", recorded)
    assert len(compat.read_checkpoint(path).tensors) == 240
    (budget,) = budgets
    assert budget.steps > Budget(0).steps


def test_tensors_are_read_on_demand_and_a_replaced_file_is_noticed(path):
    torch.save({"w": torch.ones(4)}, path)
    checkpoint = compat.read_checkpoint(path)
    checkpoint.tensors["w"].zero_()
    assert checkpoint.tensors["w"].eq(1).all()
    torch.save({"w": torch.ones(400)}, path)
    assert "w" in checkpoint.tensors
    with pytest.raises(ValueError, match="changed since it was opened"):
        checkpoint.tensors["w"]


def test_a_tensor_that_was_read_is_freed_without_the_garbage_collector(path):
    torch.save({"w": torch.ones(4)}, path)
    checkpoint = compat.read_checkpoint(path)
    gc.disable()
    try:
        reference = weakref.ref(checkpoint.tensors["w"])
        assert reference() is None
    finally:
        gc.enable()


def test_what_is_no_checkpoint(path, tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        compat.read_checkpoint(path)
    with pytest.raises(FileNotFoundError, match="holds none of"):
        compat.read_checkpoint(tmp_path)
    with pytest.raises(TypeError, match="Give the path as"):
        compat.read_checkpoint({})
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="no checkpoint"):
        compat.read_checkpoint(path)
