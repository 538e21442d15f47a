import json
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from compat._cli import checkpoint, main
from compat._selftest.suite import assert_same
from tests.checkpoint.cases import DATA, expected_for

FILE = DATA / "te2.9.0-delayed-fp8weights.pt"


@pytest.fixture
def run(capsys):
    def with_json(*arguments):
        status = main(["checkpoint", *map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return with_json


@pytest.fixture
def hash_of(run, path):
    def of_state(state, *options):
        torch.save(state, path)
        return run("hash", path, *options)[1]["hash"]

    return of_state


def test_inspect(run, capsys):
    status, found = run("inspect", FILE)
    assert (status, found["format"], found["assumes_ocp"]) == (0, "torch.save", False)
    weight = {"shape": [48, 32], "dtype": "bfloat16", "quantized": "per_tensor e4m3", "bytes": 1540}
    assert found["tensors"]["linear.weight"] == weight
    assert found["fp8"]["mlp"] == {"recipe": "DelayedScaling", "amax_history_len": 4, "fnuz": False}
    main(["checkpoint", "inspect", str(DATA / "te2.21.0-current-fp8weights.pt")])
    assert "taken to be OCP" in capsys.readouterr().out


def test_a_key_cannot_drive_the_terminal(path, capsys):
    torch.save({"\x1b[2J": 1}, path)
    main(["checkpoint", "inspect", str(path)])
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize("action", ["inspect", "convert", "strip", "hash"])
def test_file_names_and_keys_stay_text_in_every_output(action, tmp_path, capfd):
    odd = "[red]é\x1b[2J\n\udcff"
    (folder := tmp_path / odd).mkdir()
    torch.save({odd: torch.ones(1)}, folder / "pytorch_model.bin")
    torch.save({}, folder / "pytorch_model-00001-of-00002.bin")  # for a warning
    (folder / "damaged").write_text("text")
    destination = [str(folder / "out")] * (action in ("convert", "strip"))
    for source in (folder, folder / "damaged", folder / "absent"):
        with suppress(SystemExit):
            main(["checkpoint", action, str(source), *destination])
        printed = capfd.readouterr()
        assert r"[red]é\x1b[2J\n\xff" in printed.err
        assert "\x1b" not in printed.out + printed.err


def test_strip_leaves_plain_weights_with_the_same_digest(run, path):
    status, done = run("strip", FILE, path)
    assert (status, len(done["dequantized"]), len(done["removed"])) == (0, 6, 4)
    weights = {k: v for k, v in expected_for(FILE).items() if v.dtype == torch.bfloat16}
    assert_same(load_file(path), weights)
    assert run("hash", path)[1]["tensors"] == run("hash", FILE)[1]["tensors"]
    assert run("hash", FILE, path)[1]["differences"] == done["removed"]


@pytest.mark.parametrize("action", ["convert", "strip"])
def test_the_source_is_never_the_destination(action, run, tmp_path):
    run("convert", FILE, file := tmp_path / "model.safetensors")
    before = file.read_bytes()
    for source in (file, tmp_path):
        assert "being read" in run(action, source, file, "--prefix", "mlp")[1]["error"]
    assert file.read_bytes() == before


def test_a_prefix_must_be_in_one_of_two_checkpoints(run, path):
    run("convert", FILE, path, "--prefix", "mlp")
    assert run("hash", path, FILE, "--prefix", "mlp")[0] == 0
    assert "nothing under 'mpl'" in run("hash", path, FILE, "--prefix", "mpl")[1]["error"]


def test_the_hash_depends_on_values_alone(hash_of):
    values = torch.tensor([[1.5, 0.0], [torch.nan, -2.0]])
    expected = hash_of({"a": values, "b": torch.tensor([1])})
    other = torch.tensor([[1.5, -torch.nan], [-0.0, -2.0]]).T
    for dtype in (torch.bfloat16, torch.float64, torch.float8_e5m2):
        assert hash_of({"b": torch.tensor([1]).int(), "a": other.to(dtype)}) == expected
    nested = {"model": {"a": values, "b": torch.tensor([1])}, "step": 1}
    assert hash_of(nested, "--prefix", "model") == expected


def test_the_hash_tells_values_shapes_and_keys_apart(hash_of):
    ones = torch.ones(4, dtype=torch.float64)
    states = [{"a": ones}, {"b": ones}, {"a": ones.view(2, 2)}, {"a": ones + 1e-12}]
    states += [{"a": ones, "step": 1}, {"a": ones, "step": 2}]
    assert len(set(map(hash_of, states))) == len(states)


def test_the_hash_of_a_file_never_changes(run):
    released = "9226fc97662f702cfdb2a480ba97b62177df23e03032707328931453224c2a18"
    assert run("hash", FILE)[1]["hash"] == released


def test_a_refused_file_is_a_finding_and_a_missing_one_wrong_usage(run, path, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run("inspect", path)
    path.write_bytes(FILE.read_bytes()[:-100])
    (old := tmp_path / "old").write_bytes(b"old")
    status, found = run("convert", path, old)
    assert (status, old.read_bytes()) == (1, b"old")
    assert "damaged" in found["error"]


@pytest.mark.parametrize("action", ["convert", "strip", "hash"])
def test_large_files_show_progress_on_stderr(action, path, capsys, monkeypatch):
    arguments = ["checkpoint", action, str(FILE), *[str(path)] * (action != "hash"), "--json"]
    main(arguments)
    assert not capsys.readouterr().err
    monkeypatch.setattr(checkpoint, "_LARGE", 1000)
    main(arguments)
    printed = capsys.readouterr()
    assert printed.err.count(f"{action}: ") > 2
    assert json.loads(printed.out)["format_version"] == 1
