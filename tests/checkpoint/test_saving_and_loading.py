"""`save_checkpoint` and `load_checkpoint` on torch's own modules."""

import resource
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import compat
from compat._selftest.suite import assert_same


class Counting(nn.Module):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 8))
    model[2].weight = model[0].weight
    model(torch.randint(8, (5,)))
    return model


def state_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def test_a_round_trip_keeps_buffers_and_stores_tied_weights_once(path):
    compat.save_checkpoint(saved := network(0), path)
    assert "2.weight" not in load_file(path)
    model = network(1)
    assert str(compat.load_checkpoint(model, path)) == "Loaded as it was saved."
    assert_same(state_of(model), state_of(saved))
    assert model[2].weight is model[0].weight


def test_another_library_s_extra_state_round_trips_or_is_refused_by_key(path):
    saved, model = (nn.ModuleDict({"counter": Counting()}) for _ in range(2))
    saved.counter.extra = {"seen": (1, torch.ones(2)), 3: [None, float("inf"), b"\0"]}
    compat.save_checkpoint(saved, path)
    compat.load_checkpoint(model, path)
    assert repr(model.counter.extra) == repr(saved.counter.extra)
    saved.counter.extra = {"when": object()}
    with pytest.raises(TypeError, match=r"'counter\._extra_state' holds a object"):
        compat.save_checkpoint(saved, path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("extra", [None, {"calls": 3, "pairs": [{"a": 1}]}])
@pytest.mark.parametrize("form", ["portable", "raw", "distributed"])
def test_the_extra_state_of_a_shared_module_comes_back_from_every_form(form, extra, path):
    saved, model = (nn.ModuleList([Counting()] * 2) for _ in range(2))
    saved[0].extra, model[0].extra = extra, "old"
    {
        "portable": lambda: compat.save_checkpoint(saved, path),
        "raw": lambda: torch.save(saved.state_dict(), path),
        "distributed": lambda: dcp.save(saved.state_dict(), checkpoint_id=path),
    }[form]()
    compat.load_checkpoint(model, path)
    assert model[0].extra == extra


def test_what_could_not_be_read_back_is_not_written(path):
    model = Counting()
    for _ in range(64):
        model.extra = {"a": model.extra}
    compat.save_checkpoint(model, path)
    model.extra = [model.extra]
    with pytest.raises(NotImplementedError, match="deeply nested"):
        compat.save_checkpoint(model, path)
    assert compat.read_checkpoint(path).values["_extra_state"] == model.extra[0]


def test_a_private_file_stays_private(path):
    path.touch(0o600)
    compat.save_checkpoint(nn.Linear(2, 2), path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_buffers_that_cannot_simply_be_written(path):
    compat.save_checkpoint(saved := network(0), path)
    model = network(1)
    before = state_of(model)
    model[1].running_var = torch.ones(1).expand(4)
    with pytest.raises(NotImplementedError, match="expanded"):
        compat.load_checkpoint(model, path)
    assert_same(model[0].weight.detach(), before["0.weight"])
    with torch.inference_mode():
        model[1].running_var = torch.ones(4)
    compat.load_checkpoint(model, path)
    assert_same(state_of(model), state_of(saved))


def test_the_model_is_found_in_a_nested_state_and_behind_wrappers(path):
    saved, other = network(0), network(2)
    torch.save({"run": {"net": torch.compile(saved).state_dict()}, "step": 1}, path)
    model = network(1)
    assert compat.load_checkpoint(torch.compile(model), path).prefix == "run.net"
    assert_same(state_of(model), state_of(saved))
    untied = {key: tensor for key, tensor in saved.state_dict().items() if key != "2.weight"}
    torch.save({"net": untied, "average": other.state_dict()}, path)
    with pytest.raises(ValueError, match=r"each of 'net', 'average'\. Pass `prefix`"):
        compat.load_checkpoint(model, path)
    report = compat.load_checkpoint(model, path, prefix="average")
    assert str(report) == "outside 'average', so ignored: 'net'"
    assert_same(state_of(model), state_of(other))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, r"lacks '2\.bias'"),
        ({"3.weight": torch.ones(1)}, r"no place in the model for '3\.weight'"),
        ({"2.bias": torch.ones(9)}, r"'2\.bias' is \(9,\) in the checkpoint and \(8,\)"),
        ({"2.bias": "text"}, "no tensor"),
        ({"2.weight": torch.ones(8, 4)}, "one tensor in the model"),
    ],
)
def test_a_mismatch_is_refused_before_anything_changes(change, message, path):
    torch.save({k: v for k, v in (state_of(network(0)) | change).items() if v is not None}, path)
    before = state_of(model := network(1))
    with pytest.raises(ValueError, match=message):
        compat.load_checkpoint(model, path)
    assert_same(state_of(model), before)


def test_what_is_not_a_real_key_needs_no_match(path):
    state = state_of(saved := network(0)) | {"0.bias": torch.empty(0), "2._extra_state": None}
    del state["2.weight"]
    torch.save(state, path)
    compat.load_checkpoint(model := network(1), path)
    assert_same(state_of(model), state_of(saved))


def test_a_lenient_load_reports_the_rest_but_must_find_something(path):
    torch.save({"2.bias": torch.ones(8).double(), "other": torch.ones(1)}, path)
    report = compat.load_checkpoint(model := network(0), path, strict=False)
    assert model[2].bias.eq(1).all()
    assert (report.unexpected, report.missing[0]) == (["other"], "0.weight")
    assert report.converted == {"2.bias": "float64 to float32"}
    with pytest.raises(ValueError, match="pass `prefix`"):
        compat.load_checkpoint(model, path, strict=False, prefix="nothing")


def test_a_model_on_the_meta_device_is_refused(path):
    compat.save_checkpoint(nn.Linear(2, 2), path)
    for call in (compat.save_checkpoint, compat.load_checkpoint):
        with pytest.raises(ValueError, match="meta device"):
            call(nn.Linear(2, 2, device="meta"), path)


def test_a_tensor_that_a_hook_computes_is_not_loaded_into_the_void(path):
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *args: state.update(bias=-state["bias"]))
    compat.save_checkpoint(model, path)
    with pytest.raises(NotImplementedError, match="hook computes 'bias'"):
        compat.load_checkpoint(model, path)


def test_a_later_format_version_is_refused(path):
    compat.save_checkpoint(nn.Linear(2, 2), path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"te_compat_checkpoint_version": "2"}
    save_file({k: v.clone() for k, v in load_file(path).items()}, path, metadata)
    with pytest.raises(NotImplementedError, match=r"version 2\. Upgrade"):
        compat.read_checkpoint(path)


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True], ids=["full disk", "killed"])
def test_a_save_that_stops_halfway_leaves_the_old_checkpoint(is_killed, path):
    """The kernel stops it, at a limit on the size of files."""
    compat.save_checkpoint(nn.Linear(2, 2), path)
    before = path.read_bytes()
    program = f"""
import resource, signal, torch, compat
save, model = compat.save_checkpoint, torch.nn.Linear(512, 512)
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if is_killed else "SIG_IGN"})
resource.setrlimit({resource.RLIMIT_CORE}, (0, 0))
resource.setrlimit({resource.RLIMIT_FSIZE}, (2**19, 2**19))
save(model, {str(path)!r})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert path.read_bytes() == before
    if is_killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert b"FileFailure: Cannot save" in result.stderr
        assert list(path.parent.iterdir()) == [path]


def test_dequantize_passes_plain_tensors_through():
    plain = torch.ones(2)
    assert not compat.is_quantized(plain)
    assert not compat.is_quantized(None)
    assert compat.dequantize(plain) is plain
    assert compat.dequantize(plain, dtype=torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="takes a tensor"):
        compat.dequantize([1.0])


@pytest.mark.parametrize("first", [0, 1])
def test_nn_linear_stays_patched_until_the_last_hooks_are_undone(first, monkeypatch):
    monkeypatch.setattr(nn.Linear, "_load_from_state_dict", own := lambda *_: None)
    handles = [compat.install_state_dict_hooks(nn.Linear(1, 1))]
    patched = nn.Linear._load_from_state_dict
    handles.append(compat.install_state_dict_hooks(nn.Linear(1, 1)))
    handles.pop(first).undo()
    assert nn.Linear._load_from_state_dict is patched is not own
    handles.pop().undo()
    assert nn.Linear._load_from_state_dict is own
