"""What later processes make of a tuning file."""

import json
from pathlib import Path

import pytest
import torch

import compat
from compat._backends.grouped_gemm import dispatch
from compat._backends.kernels import configs, tuned
from compat._backends.kernels.configs import TileConfig, Variant
from compat._backends.problem import Problem
from compat._environment.report import Gpu
from tests.environment.test_doctor import add_torch, doctor
from tests.environment.test_probe import H100
from tests.grouped_gemm.conftest import careless_matmul, careless_wgrad

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:The tuning file")

SAMPLE = Path(__file__).parents[1] / "data/tuning-v1.json"
A100 = Gpu("NVIDIA A100-SXM4-80GB", "sm_80", "cuda")
FPROP = Variant("gemm", "wide", 2, 2048, 1536, k_last=True)
TUNED = TileConfig(128, 256, 64, 8, 3, 1, 256)
PROBLEM = Problem(A100, torch.bfloat16, 65536, 128, 2048, 1536)


@pytest.fixture
def sample(file):
    """The kept file of version 1, as if written with the installed Triton."""
    document = json.loads(SAMPLE.read_text())
    document["machines"][0].update(tuned.machine_of(A100))
    file.write_text(json.dumps(document))
    return document


def test_without_a_file_the_table_applies_and_nothing_is_written(file):
    assert configs.choose(A100, FPROP) == configs.default(A100, FPROP) != TUNED
    assert "tun" not in dispatch.explain(PROBLEM, "auto").reason
    assert not list(file.parent.iterdir())


def test_the_default_path_is_in_the_cache_folder(monkeypatch):
    monkeypatch.delenv(tuned.ENV_VAR)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert tuned.path() == Path.home() / ".cache/te-compat/tuning.json"
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert tuned.path() == Path("/scratch/te-compat/tuning.json")


def test_a_tile_applies_to_its_variant_alone(sample, file):
    assert configs.choose(A100, FPROP) == TUNED
    for other in (FPROP._replace(k_last=False), FPROP._replace(n=768)):
        assert configs.choose(A100, other) == configs.default(A100, other)
    assert f"{file} has tuned tiles" in dispatch.explain(PROBLEM, "triton").reason
    assert "tuned" not in dispatch.explain(PROBLEM._replace(n=768), "triton").reason


def test_auto_follows_for_similar_rows(sample, file):
    rows = {32767: "triton", 32768: "torch", 65535: "torch", 131071: "torch", 131072: "triton"}
    assert {n: dispatch.choose(PROBLEM._replace(rows=n), "auto").name for n in rows} == rows
    assert str(file) in dispatch.explain(PROBLEM, "auto").reason
    for change in ({"groups": 64}, {"dtype": torch.float16}, {"is_sequence": True}):
        assert dispatch.choose(PROBLEM._replace(**change), "auto").name == "triton"


def test_calls_follow_in_any_order_of_rows(monkeypatch):
    key = ("float16", None, 2, 16, 32, 64)
    tuned.update(tuned.machine_of(A100), "backends", {key: {"backend": "torch"}})
    monkeypatch.setattr("compat._backends.problem.gpu_of", lambda x: A100)
    weight = torch.empty(2, 16, 32, dtype=torch.float16)
    for rows in (*range(140), *range(140, 0, -1)):
        backend, _ = dispatch.choose_for_call(weight.new_empty(rows, 16), weight, "auto")
        assert backend.name == ("torch" if 32 <= rows < 128 else "triton")


def test_a_tuned_backend_overrides_nothing_but_our_rules(sample, monkeypatch):
    assert dispatch.explain(PROBLEM, "triton").backend == "triton"
    assert dispatch.choose_for_block(PROBLEM, "auto") == "triton"
    with compat.register_backend("theirs", careless_matmul, careless_wgrad, prefer=True):
        assert dispatch.choose(PROBLEM, "auto").name == "theirs"
    monkeypatch.setattr(dispatch, "_is_capturing", lambda: True)  # torch syncs on this GPU
    assert dispatch.choose(PROBLEM, "auto").name == "triton"


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("]}]}", "]", "cannot be read"),
        ("{", "[" * 10**5, "cannot be read"),
        ('_version": 1', '_version": 2', "its version is 2"),
        ("te_compat_tuning", "other", "not what `compat tune` writes"),
        ('"tiles": [', '"tiles": 3, "x": [', "not what `compat tune` writes"),
        ("A100-SXM4-80GB", "A10", "nothing for NVIDIA A100"),
        ('"triton": "', '"triton": "1', "nothing for NVIDIA A100"),
        ('"block_m": 128', '"block_m": 96', "invalid"),
        ('"block_m": 128', '"block_m": 128.0', "invalid"),
        ('"num_stages": 3', '"num_stages": true', "invalid"),
        ('"k_last": true', '"k_last": []', "invalid"),
        ('"num_warps": 8, ', "", "invalid"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_damaged_or_foreign_is_ignored_with_one_warning(sample, file, old, new, why):
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.warns(UserWarning, match=f"{file}.*{why}.*`compat tune`"):
        assert configs.choose(A100, FPROP) == configs.default(A100, FPROP)
    # A second warning would be an error. One bad entry spares the others.
    assert dispatch.choose(PROBLEM, "auto").name == ("torch" if why == "invalid" else "triton")


def test_a_later_run_adds_replaces_and_removes(sample):
    here, there = tuned.machine_of(A100), {"gpu": "AMD Instinct MI355X", "triton": "3.7.0"}
    first, second = tuned.key_of(FPROP), tuned.key_of(FPROP._replace(k=64))
    entry = tuned.read(here).tiles[first] | {"num_stages": 2}
    tuned.update(there, "tiles", {first: entry})
    tuned.update(here, "tiles", {second: entry})
    assert tuned.read(here).tiles.keys() == {first, second}
    tuned.update(here, "tiles", {first: None})
    assert tuned.read(here)[1:] == ({second: entry}, tuned.for_gpu(A100).backends, None)
    assert len(tuned.read(here).backends) == 1
    assert tuned.read(there).tiles == {first: entry}


@pytest.mark.slow
def test_doctor_says_whether_the_file_applies(machine, file):
    add_torch(machine, "cuda", [H100])
    machine.add_package("triton", "3.6.0")
    machine.variables = {tuned.ENV_VAR: str(file), "COLUMNS": "400"}
    assert doctor(machine)[1]["tuning"] is None
    file.write_text(SAMPLE.read_text())
    tuning = doctor(machine)[1]["tuning"]
    assert not tuning["applies"]
    assert f"nothing for {H100['name']} with Triton 3.6.0" in tuning["problem"]
    file.write_text(SAMPLE.read_text().replace(A100.name, H100["name"]))
    assert f"{file} applies: 1 tile configs" in machine.python("-m", "compat", "doctor").stdout
