"""What sound files hold beside their weights."""

import re
import sys
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import compat
from compat._cli import main
from compat._selftest.suite import assert_same
from tests.checkpoint.older_forms import defined
from tests.checkpoint.test_refusals import python

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
THEMSELVES = [
    1 + 2j,
    range(1, 9, 2),
    slice(None, 3),
    {1, (2, "a")},
    set(),
    frozenset({"a"}),
    bytearray(b"ab"),
    bytearray(),
    deque([1.5, 2], maxlen=3),
    deque(),
    np.datetime64("2020-01-02T03:04:05.000000006"),
    np.timedelta64(3, "25s"),
    np.longdouble(1) / 3,
]
# NumPy's values, and the equal ones that they read as.
EQUALS = [
    (np.str_("héllo"), "héllo"),
    (np.str_(""), ""),
    (np.bytes_(b"ab"), b"ab"),
    (np.complex128(1 + 2j), 1 + 2j),
    (np.complex64(1j), 1j),
    (np.uint64(2**63), 2**63),
    (np.bool_(True), True),
    (np.dtype("f4"), "float32"),
    (np.array([["a", "bc"], ["d", ""]]).T, [["a", "d"], ["bc", ""]]),
    (np.array([[1, None], [2, 3]]).T, [[1, 2], [None, 3]]),
    (np.array(["2020-01-02"], "M8[D]"), [np.datetime64("2020-01-02")]),
]


def assert_identical(found, expected):
    assert (type(found), found) == (type(expected), expected)


@pytest.mark.parametrize("protocol", [2, 5])
def test_plain_values_read_as_themselves_and_survive_converting(protocol, path, tmp_path):
    pairs = [(value, value) for value in THEMSELVES] + EQUALS
    state = {str(index): saved for index, (saved, _) in enumerate(pairs)}
    state |= {"big-endian": np.array([1, 2], ">i4"), "lengths": defaultdict(int, a=1)}
    torch.save(state, path, pickle_protocol=protocol)
    converted = tmp_path / "new"
    assert main(["checkpoint", "convert", str(path), str(converted)]) == 0
    assert main(["checkpoint", "hash", str(path), str(converted)]) == 0
    for checkpoint in map(compat.read_checkpoint, (path, converted)):
        for index, (_, expected) in enumerate(pairs):
            assert_identical(checkpoint.values[str(index)], expected)
        assert_same(checkpoint.tensors["big-endian"], torch.tensor([1, 2], dtype=torch.int32))
        assert checkpoint.values["lengths.a"] == 1


class Stateful(nn.Module):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("is_portable", [False, True])
def test_a_module_gets_its_plain_values_back(is_portable, path):
    saved, model = Stateful(), Stateful()
    saved.state = [*THEMSELVES, Counter("aab"), {1j: 1, frozenset({1}): 2}]
    compat.save_checkpoint(saved, path) if is_portable else torch.save(saved.state_dict(), path)
    compat.load_checkpoint(model, path)
    for found, expected in zip(model.state, saved.state, strict=True):
        assert_identical(found, expected)


def test_a_lightning_file_with_omegaconf_hyperparameters(path):
    omegaconf = pytest.importorskip("omegaconf")

    class AttributeDict(dict):
        pass

    config = omegaconf.OmegaConf.create({"model": {"width": 2, "sizes": [1, 2]}, "lr": "${base}"})
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    state = {"state_dict": saved.state_dict(), "hparams_type": type(config)}
    with defined("lightning.fabric.utilities.data", AttributeDict=AttributeDict):
        torch.save(state | {"hyper_parameters": AttributeDict(cfg=config, sub=config.model)}, path)
    compat.load_checkpoint(model, path)
    assert_same(model.weight, saved.weight)
    values = compat.read_checkpoint(path).values
    assert values["hyper_parameters.cfg.model.sizes"] == [1, 2]
    assert values["hyper_parameters.cfg.lr"] == "${base}"
    assert values["hyper_parameters.sub.width"] == 2


def test_a_cycle_is_cut_where_it_closes(path):
    root, items = SimpleNamespace(), [1]
    root.child = SimpleNamespace(parent=root, size=3)
    items.append(items)
    torch.save({"root": root, "items": items}, path)
    expected = {"root.child.parent": "<cycle>", "root.child.size": 3, "items": [1, "<cycle>"]}
    assert dict(compat.read_checkpoint(path).values) == expected


class First:
    pass


class Second:
    def __getnewargs_ex__(self):
        return (), {"size": 1}


@pytest.mark.parametrize("is_distributed", [False, True])
def test_one_refusal_names_every_class(is_distributed, path):
    state = {"a": First(), "b": Second(), "step": 1}
    if is_distributed:  # where each is a pickle of its own
        dcp.save(state, checkpoint_id=path)
    else:
        torch.save(state, path, pickle_protocol=4)
    with pytest.raises(ValueError, match=r"names .*\.First', .*\.Second'") as refusal:
        compat.read_checkpoint(path)
    names = re.findall(r"'([\w.]+)'", str(refusal.value))
    assert compat.read_checkpoint(path, allow=names).values["step"] == 1


def test_complex128_is_read(path):
    saved = torch.tensor([1 + 2j], dtype=torch.complex128)
    torch.save({"torch": saved, "numpy": saved.numpy()}, path)
    assert_same(dict(compat.read_checkpoint(path).tensors), {"torch": saved, "numpy": saved})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dtype_that_is_not_read_is_named(tmp_path):
    float4 = {"w": torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    torch.save(float4, tmp_path / "float4_e2m1fn_x2")
    dcp.save({"w": torch.ones(2, dtype=torch.complex32)}, checkpoint_id=tmp_path / "complex32")
    torch.save(torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8), tmp_path / "QInt8")
    for file in tmp_path.iterdir():
        with pytest.raises(ValueError, match=rf"of torch\.{file.name}\w*, a dtype that is not"):
            compat.read_checkpoint(file)


OUT_OF_MEMORY = """
import pathlib, sys, compat
from tests.checkpoint.fuzzing import cap_memory
checkpoints = [compat.read_checkpoint(path) for path in pathlib.Path(sys.argv[1]).iterdir()]
cap_memory(2**24)
for checkpoint in checkpoints:
    try:
        checkpoint.tensors["w"]
    except MemoryError as error:
        print(isinstance(error, compat.Error), error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_lack_of_memory_is_called_that(tmp_path):
    dcp.save(state := {"w": torch.ones(2**24)}, checkpoint_id=tmp_path / "dcp")
    save_file(state, tmp_path / "file")
    assert python("-c", OUT_OF_MEMORY, tmp_path).count("True There is not enough memory") == 2
