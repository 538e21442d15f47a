import dataclasses
import os
import shutil
import subprocess
import sys

import pytest
from packaging.version import Version

import compat
from compat._environment import gpus
from compat._environment.distributions import parse_version
from tests.machines import Machine
from tools.te_installs import write_metadata

META, BINDINGS = "transformer_engine", "transformer_engine_rocm_torch"
ROCM_INSTALLS = [
    ("2.6.0.dev0+f141f34b", [META]),
    ("2.4.0", [META, "transformer_engine_rocm", "transformer_engine_torch"]),
    ("2.15.0.dev0+rocm7.15.0a20260716.a07e607", ["transformer_engine_rocm7", BINDINGS]),
    ("2.17.0+rocm10.0.0", [META, "transformer_engine_rocm10", BINDINGS]),
    ("2.17.1+130099ce4", ["transformer_engine_rocm7", "transformer_engine_rocm_jax"]),
    ("2.12.0.dev0+lite", ["tealite"]),
    ("3.1.0", ["Transformer.Engine-ROCm12-gfx1250"]),
]
H100 = {"name": "NVIDIA H100", "major": 9, "minor": 0}
MI250 = {"name": "MI250X", "major": 9, "minor": 0, "gcnArchName": "gfx90a:sramecc+:xnack-"}


def test_a_bare_machine_has_everything_absent(machine):
    report = machine.probe()
    states = {report[name]["state"] for name in ("te", "torch", "triton", "transformers", "peft")}
    assert (states, report["blas"], report["te"]["version"]) == ({"absent"}, None, None)


def test_a_folder_left_by_an_uninstall_is_not_te(machine):
    machine.write("transformer_engine/wheel_lib/leftover.txt")
    assert machine.probe()["te"]["state"] == "absent"


def test_a_working_cuda_install(machine):
    machine.add_torch("cuda", [H100])
    machine.add_te()
    machine.add_package("peft", "0.22.0", "raise SystemExit('the probe must not import PEFT')")
    report = machine.probe()
    assert report["te"] == {
        "state": "ready",
        "version": "2.21.0",
        "vendor": "cuda",
        "problem": None,
        "remedy": None,
        "distributions": [
            {"name": f"transformer-engine{part}", "version": "2.21.0"}
            for part in ("", "-cu13", "-torch")
        ],
    }
    assert report["gpus"] == [{"name": "NVIDIA H100", "arch": "sm_90", "vendor": "cuda"}]
    assert (report["torch"]["version"], report["peft"]["version"]) == ("2.11.0+cu130", "0.22.0")
    assert report["blas"]["name"] == "cuBLASLt"


@pytest.mark.parametrize(("version", "names"), ROCM_INSTALLS)
@pytest.mark.parametrize("state", ["ready", "broken"])
def test_every_rocm_install_is_recognized(machine, version, names, state):
    machine.add_torch("rocm", [MI250])
    failure = "raise OSError('no')" if state == "broken" else ""
    machine.add_te(version, names, common=f"te_rocm_build = None\n{failure}\nte_rocm_build = 1")
    report = machine.probe()
    te = report["te"]
    assert (te["state"], te["vendor"], te["version"]) == (state, "rocm", version)
    assert len(te["distributions"]) == len(names)
    assert report["gpus"] == [{"name": "MI250X", "arch": "gfx90a", "vendor": "rocm"}]
    assert report["blas"]["name"] == "hipBLASLt"
    if state == "broken":
        assert "ROCm/TransformerEngine" in te["remedy"]


@pytest.mark.parametrize(
    ("marker", "text", "torch", "vendor"),
    [
        ("build_info.txt", "ROCM_VERSION: 7.2\n", "cuda", "rocm"),
        ("pytorch/triton_kernels/cast.py", "", None, "rocm"),
        ("lib/ck_jit/blob", "", None, "rocm"),
        ("pytorch/triton_kernels/cast.py", "", "cuda", "cuda"),
        ("pytorch/triton/pad.py", "", "rocm", "cuda"),
    ],
)
def test_a_broken_source_build_is_known_by_its_files(machine, marker, text, torch, vendor):
    machine.add_torch(torch)
    machine.add_te("2.8.0.dev0+51f74fa7", [META], common="raise OSError")
    machine.write(f"transformer_engine/{marker}", text)
    assert machine.probe()["te"]["vendor"] == vendor


def test_amds_source_built_for_cuda_is_cuda(machine):
    machine.add_torch("cuda")
    machine.add_te("2.8.0", [META], common="te_rocm_build = 0")
    assert machine.probe()["te"]["vendor"] == "cuda"


def test_torch_is_imported_before_te(machine):
    machine.add_torch()
    machine.add_te(common="import sys; assert 'torch' in sys.modules, 'libnccl.so.2'")
    assert machine.probe()["te"]["state"] == "ready"


def test_damaged_metadata_is_survived(machine):
    machine.add_torch()
    machine.add_te("v2.19-rocm_nightly/7", ["transformer_engine_rocm9"])
    machine.write("empty-1.dist-info/RECORD")
    machine.write("binary-1.dist-info/METADATA")
    (machine.site / "binary-1.dist-info/METADATA").write_bytes(b"\xff\xfe\x00")
    te = machine.probe()["te"]
    assert (te["version"], te["distributions"][0]["version"]) == ("2.19", "v2.19-rocm_nightly/7")


@pytest.mark.parametrize(
    ("spelling", "version"),
    [("2.6.0.post1", "2.6.0.post1"), ("2.8.0.dev0+", "2.8.0"), ("unknown", None), (None, None)],
)
def test_version_spellings(spelling, version):
    assert parse_version(spelling) == (version and Version(version))


def test_the_fingerprint_follows_the_software_and_not_the_path(tmp_path_factory):
    def fingerprint(version, gpus):
        machine = Machine(tmp_path_factory.mktemp("site"))
        machine.add_torch("cuda", gpus)
        machine.add_te(version)
        return machine.probe()["fingerprint"]

    same = fingerprint("2.21.0", [H100])
    assert same == fingerprint("2.21.0", [H100, H100])
    assert same != fingerprint("2.20.2", [H100])
    assert same != fingerprint("2.21.0", [])


def add_neighbors(machine, flash_attn="2.8.3", megatron="0.21.0"):
    fatal = "raise SystemExit('it must not be imported')"
    machine.install("flash_attn", flash_attn, {"flash_attn/__init__.py": fatal})
    machine.install("flash_attn_3", "3.0.0b1", {"flash_attn_interface.py": fatal})
    machine.install("megatron_core", megatron, {"megatron/core/__init__.py": fatal})


def test_a_fingerprint_that_release_0_1_0_gave_starts_todays(tmp_path_factory):
    def probe(*versions):
        machine = Machine(tmp_path_factory.mktemp("site"))
        machine.add_torch("cuda", [H100])
        machine.add_te()
        if versions:
            add_neighbors(machine, *versions)
        python = "from compat._environment import survey; survey.PYTHON = '3.12.3'"
        return machine.output_of(f"{python}; print(compat.probe().fingerprint)")

    released = "823c0d873bdead73"
    assert probe() == released
    pairs = [("2.8.3", "0.21.0"), ("2.7.4", "0.21.0"), ("2.8.3", "0.20.0")]
    fingerprints = {probe(*versions) for versions in pairs}
    assert [fingerprint[:17] for fingerprint in fingerprints] == [f"{released}-"] * 3


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("file", "version"), [("libcudnn.so.9", "9.10.2"), ("libcudnn.so.9.21.1", "9.21.1")]
)
def test_cudnn_is_the_copy_that_torch_loaded(machine, file, version):
    machine.add_torch()
    write_metadata(machine.site, "nvidia_cudnn_cu13", "9.99.0")
    header = "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 10\n#define CUDNN_PATCHLEVEL 2\n"
    machine.write("cudnn/include/cudnn_version.h", header)
    machine.write(f"cudnn/lib/{file}")
    library = machine.site / "cudnn/lib" / file
    subprocess.run(["cc", "-shared", "-o", library, "-xc", os.devnull], check=True)
    unloaded = machine.probe()
    with (machine.site / "torch/__init__.py").open("a") as source:
        source.write(f"import ctypes; ctypes.CDLL({str(library)!r})\n")
    loaded = machine.probe()
    assert (unloaded["cudnn"], loaded["cudnn"]) == (None, version)
    assert unloaded["fingerprint"] != loaded["fingerprint"]


def test_amd_gpus_are_listed_from_the_driver(tmp_path, monkeypatch):
    for node, target in enumerate([0, 90010, 90402, 90500, 120500]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"simd_count 4\ngfx_target_version {target}\n")
    monkeypatch.setattr(gpus, "_AMD_NODES", tmp_path)
    assert [gpu.arch for gpu in gpus._amd_gpus()] == ["gfx90a", "gfx942", "gfx950", "gfx1250"]


def test_this_machines_report_is_frozen_and_cached():
    report = compat.probe()
    assert report is compat.probe()
    assert report.python.release == sys.version_info[:3]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.te.state = "ready"
