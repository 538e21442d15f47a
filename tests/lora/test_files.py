import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import compat
from tests.lora.models import adapted, lora_weights, snapshot, two_blocks

DATA = Path(__file__).parents[1] / "data"
CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
KEY = "base_model.model.1.down.lora_A.weight"
ABSENT = [f"base_model.model.2.down.lora_{matrix}.weight" for matrix in "AB"]


@pytest.fixture
def saved(tmp_path):
    compat.save_adapter(adapted(), tmp_path)
    return tmp_path


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_round_trip_into_a_new_model(saved):
    model = two_blocks()
    report = compat.load_adapter(model, str(saved))
    assert snapshot(model) == snapshot(adapted())
    assert [layer.name for layer in report.layers] == ["0.up", "0.down", "1.up", "1.down"]
    assert set(contents(saved)) == {CONFIG, TENSORS}


def test_resuming_keeps_the_parameters_that_an_optimizer_holds(saved):
    model = two_blocks()
    compat.apply_lora(model, ["up", "down"], alpha=1)
    parameter = lora_weights(model[0].up)[1]
    compat.load_adapter(model, saved)
    assert lora_weights(model[0].up)[1] is parameter
    assert_close(model(X), adapted()(X))


def test_wrappers_leave_no_trace_in_the_files(saved, tmp_path_factory):
    model, other = adapted(), tmp_path_factory.mktemp("wrapped")
    model[0], model[1].up = torch.compile(model[0]), checkpoint_wrapper(model[1].up)
    compat.save_adapter(torch.compile(torch.nn.DataParallel(model)), other)
    assert contents(other)[CONFIG] == contents(saved)[CONFIG]
    assert_close(load_file(other / TENSORS), load_file(saved / TENSORS))


def test_a_file_of_format_version_1_loads():
    model, expected = two_blocks(), load_file(DATA / "adapter-v1/expected.safetensors")
    model.load_state_dict({key: expected[key] for key in model.state_dict()})
    compat.load_adapter(model, DATA / "adapter-v1")
    assert_close(model(expected["input"]), expected["output"])


def test_a_pickled_model_of_version_1_runs_trains_and_unmerges():
    kept = torch.load(DATA / "pickled-model-v1.pt", weights_only=False)
    model, x = kept["model"], kept["input"]
    assert_close(model(x), kept["both"])
    model(x).sum().backward()
    assert model[2].lora_B["active"].weight.grad.any()
    with compat.disable_adapters(model):
        assert_close(model(x), kept["merged"])
    compat.unmerge_lora(model)
    compat.set_adapter(model, "active")
    assert_close(model(x), kept["active"])


def test_a_config_from_a_windows_editor_loads(saved):
    text = (saved / CONFIG).read_text().replace("\n", "\r\n")
    (saved / CONFIG).write_bytes(text.encode("utf-8-sig"))
    assert len(compat.load_adapter(two_blocks(), saved).layers) == 4


def set_config(**changes):
    def edit(directory):
        config = json.loads((directory / CONFIG).read_text())
        (directory / CONFIG).write_text(json.dumps(config | changes))

    return edit


def set_tensors(changes, metadata=None):
    def edit(directory):
        tensors = load_file(directory / TENSORS) | changes
        kept = {key: value.clone() for key, value in tensors.items() if value is not None}
        save_file(kept, directory / TENSORS, metadata)

    return edit


def test_an_unknown_option_loads_with_a_warning(saved):
    set_config(future_option=True, future_default=None)(saved)
    with pytest.warns(UserWarning, match=r"options: future_option\.$"):
        compat.load_adapter(two_blocks(), saved)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda path: (path / CONFIG).unlink(), FileNotFoundError, "local directory"),
        (lambda path: (path / TENSORS).unlink(), FileNotFoundError, "pickled"),
        (lambda path: (path / CONFIG).write_text("{"), ValueError, "not JSON"),
        (lambda path: (path / CONFIG).write_text("[]"), ValueError, "no JSON object"),
        (lambda path: os.truncate(path / TENSORS, 2000), ValueError, "damaged"),
        (set_config(use_dora=True), NotImplementedError, "use_dora=True"),
        (set_config(peft_type="IA3"), NotImplementedError, "peft_type='IA3'"),
        (set_config(bias="all"), NotImplementedError, "bias='all'"),
        (set_config(init_lora_weights="pissa"), NotImplementedError, "pissa"),
        (set_config(r=10**12), ValueError, "its config gives"),
        (set_config(r="8"), ValueError, "whole number"),
        (set_config(rank_pattern={"(": 4}), ValueError, "regular expressions"),
        (set_tensors({KEY: None}), ValueError, "needs A"),
        (set_tensors({KEY: torch.ones(8, 63)}), ValueError, r"\[8, 63\].*needs \[\[8, 64\]"),
        (set_tensors(dict.fromkeys(ABSENT, torch.ones(8, 8))), ValueError, "model lacks"),
        (set_tensors({"base_model.model.0.norm.bias": torch.ones(1)}), NotImplementedError, "norm"),
        (set_tensors({}, {"te_compat_adapter_version": "2"}), NotImplementedError, "Upgrade"),
    ],
)
@pytest.mark.parametrize(
    "make", [two_blocks, lambda: adapted("up", alpha=1)], ids=["new", "patched"]
)
def test_a_bad_file_changes_nothing(saved, make, damage, error, message):
    damage(saved)
    model = make()
    before = snapshot(model)
    with pytest.raises(error, match=message) as caught:
        compat.load_adapter(model, saved)
    assert isinstance(caught.value, compat.Error)
    assert snapshot(model) == before


def test_adapters_that_the_file_would_not_replace_are_refused(tmp_path):
    compat.save_adapter(adapted("up"), tmp_path)
    with pytest.raises(ValueError, match=r"adapter on '0\.down'"):
        compat.load_adapter(adapted(), tmp_path)
    with pytest.raises(ValueError, match="another rank"):
        compat.load_adapter(adapted("up", r=4), tmp_path)
    with pytest.raises(ValueError, match=r"not torch\.float64"):
        compat.load_adapter(adapted("up"), tmp_path, dtype=torch.float64)
    with pytest.raises(ValueError, match="runs on torch, not te"):
        compat.load_adapter(adapted("up"), tmp_path, adapters="te")
    with pytest.raises(ValueError, match="inference_mode"):
        compat.load_adapter(torch.inference_mode()(adapted)("up"), tmp_path)


@pytest.mark.parametrize("call", ["save_adapter", "load_adapter"])
@pytest.mark.parametrize("directory", [None, "a\0b"])
def test_what_is_no_path_is_refused(call, directory):
    with pytest.raises(compat.Error, match="path"):
        getattr(compat, call)(adapted(), directory)


@pytest.mark.parametrize("reader", ["Path.read_bytes", "safe_open"])
def test_a_file_that_cannot_be_read_is_our_error(saved, reader, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(f"compat._backends.lora.io.storage.{reader}", refuse)
    with pytest.raises(compat.Error, match=r"Cannot read .*Permission denied"):
        compat.load_adapter(two_blocks(), saved)


def test_a_full_disk_leaves_the_old_files(saved, monkeypatch):
    before, written = contents(saved), []

    def fsync(descriptor):
        written.append(descriptor)
        if len(written) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left"):
        compat.save_adapter(adapted("up", r=2), saved)
    assert contents(saved) == before


def test_training_that_would_not_be_saved_is_warned_of(tmp_path):
    model = adapted()
    model[1].norm.requires_grad_(True)
    with pytest.warns(UserWarning, match=r"such as '1\.norm\.weight'"):
        compat.save_adapter(model, tmp_path)


def test_an_adapter_that_training_never_reached_is_warned_of(tmp_path):
    model = adapted()
    lora_weights(model[1].up)[1].data.zero_()
    with pytest.warns(UserWarning, match=r"1 of 4 adapters never trained, such as '1\.up'"):
        compat.save_adapter(model, tmp_path)


@pytest.mark.parametrize("earlier", ["ours", "version 1"])
def test_a_kill_between_the_two_renames_is_noticed_and_loses_nothing(saved, monkeypatch, earlier):
    if earlier == "version 1":
        shutil.copytree(DATA / "adapter-v1", saved, dirs_exist_ok=True)
    model, replace = adapted(alpha=128), os.replace

    def killed_at_the_config(source, target):
        if Path(target).name == CONFIG:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed_at_the_config)
        with pytest.raises(KeyboardInterrupt):
            compat.save_adapter(model, saved)
    with pytest.raises(ValueError, match=r"from another.*'te_compat_adapter_config'"):
        compat.load_adapter(two_blocks(), saved)
    with safe_open(saved / TENSORS, "pt") as file:
        (saved / CONFIG).write_text(file.metadata()["te_compat_adapter_config"])
    compat.load_adapter(loaded := two_blocks(), saved)
    assert_close(loaded(X), model(X))


def test_tensors_of_version_1_beside_a_later_config_are_noticed(saved):
    shutil.copy(DATA / "adapter-v1" / TENSORS, saved)
    with pytest.raises(ValueError, match=r"from one save and adapter_config\.json from another"):
        compat.load_adapter(two_blocks(), saved)


def test_an_edited_alpha_counts_with_a_warning(saved):
    set_config(lora_alpha=4)(saved)
    with pytest.warns(UserWarning, match="edited since the save.*lora_alpha"):
        compat.load_adapter(model := two_blocks(), saved)
    assert_close(model(X), adapted(alpha=4)(X))


def test_values_that_overflow_the_adapters_dtype_are_refused(saved):
    set_tensors({KEY: torch.full((8, 64), 1e6)})(saved)
    with pytest.raises(ValueError, match=r"overflow torch\.float16"):
        compat.load_adapter(two_blocks(), saved, dtype=torch.float16)


@pytest.mark.parametrize(
    ("patterns", "alphas"),
    [
        ({"up": 1, "0.up": 2}, [1, 16, 1, 16]),
        ({"0.up": 2, "u.": 1, r"^1\.down": 3, "own": 4}, [2, 16, 1, 3]),
        ({"^up": 1, r"\d\.d.*": 2, "1.down$": 3}, [16, 2, 16, 2]),
    ],
)
def test_the_first_pattern_that_matches_counts(saved, patterns, alphas):
    set_tensors({})(saved)
    set_config(alpha_pattern=patterns)(saved)
    assert [layer.alpha for layer in compat.load_adapter(two_blocks(), saved).layers] == alphas


@pytest.mark.parametrize("copy", ["{}", "[]", "{"])
def test_a_damaged_copy_of_the_config_is_named(saved, copy):
    set_tensors({}, {"te_compat_adapter_config": copy})(saved)
    with pytest.raises(compat.Error, match="damaged"):
        compat.load_adapter(two_blocks(), saved)
