import json
import subprocess
import sys

import pytest

import compat
from tests.environment.test_probe import H100, add_neighbors
from tools.te_installs import write_metadata

SEGFAULT = "import ctypes; print('last words', flush=True); ctypes.string_at(0)"


def doctor(machine, *options):
    done = machine.python("-m", "compat", "doctor", "--json", *options)
    return done.returncode, json.loads(done.stdout)


def add_torch(machine, *arguments):
    """The made-up torch cannot multiply, so the backends get an answer that needs none of it."""
    machine.add_torch(*arguments)
    with (machine.site / "torch/__init__.py").open("a") as source:
        source.write(
            "import sys\n"
            "bfloat16 = None\n"
            "for name in ('problem', 'grouped_gemm.dispatch'):\n"
            "    sys.modules[f'compat._backends.{name}'] = Record(\n"
            "        Problem=lambda *_, **__: None, explain=lambda *_: Record(obstacles={}))\n"
        )


def test_nothing_installed_is_no_finding(machine):
    status, report = doctor(machine)
    assert (status, report["findings"], report["te"]["state"]) == (0, [], "absent")
    assert report["fingerprint"] == machine.probe()["fingerprint"]


def test_flash_attn_and_megatron_are_shown_and_not_imported(machine):
    add_neighbors(machine)
    status, report = doctor(machine)
    versions = report["flash_attn"]["version"], report["megatron_core"]["version"], report["cudnn"]
    assert (status, versions) == (0, ("2.8.3", "0.21.0", None))
    assert report["fingerprint"] == machine.probe()["fingerprint"]
    text = " ".join(machine.python("-m", "compat", "doctor").stdout.split())
    assert "flash-attn installed (2.8.3) flash-attn-3 3.0.0b1 Megatron Core installed (0.21" in text


def test_noise_from_an_import_does_not_spoil_the_json(machine):
    add_torch(machine)
    machine.add_te(pytorch="import os; os.write(1, b'noise')")
    status, report = doctor(machine)
    assert (status, report["te"]["state"]) == (0, "ready")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (SEGFAULT, "crashed the process (Segmentation fault): last words"),
        ("import os; os._exit(3)", "crashed the process (exit status 3)"),
        ("import time; time.sleep(600)", "hung for 5 s"),
        ("raise OSError('undefined symbol: cublasLtX')", "newer cuBLAS"),
    ],
)
def test_a_broken_te_is_a_finding_and_the_rest_is_still_examined(machine, source, problem):
    add_torch(machine, "cuda", [H100])
    machine.add_te(pytorch=source)
    machine.add_package("transformers", "5.27.1")
    status, report = doctor(machine, "--timeout", "5")
    (finding,) = report["findings"]
    assert (status, finding["subject"], report["te"]["version"]) == (1, "te", "2.21.0")
    assert problem in finding["problem"]
    assert "pip install" in finding["remedy"]
    assert (report["transformers"]["state"], report["gpus"][0]["arch"]) == ("ready", "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("source", [SEGFAULT, "raise OSError('undefined symbol: cublasLtX')"])
def test_peft_broken_by_te_gets_tes_remedy(machine, source):
    add_torch(machine)
    machine.add_te(common=source)
    machine.add_package("peft", "0.22.0", "import transformer_engine")
    te, peft = doctor(machine)[1]["findings"]
    assert peft["problem"] == "It imports the broken Transformer Engine"
    assert peft["remedy"] == te["remedy"]


def test_a_crash_while_listing_gpus_is_a_finding(machine):
    add_torch(machine)
    with (machine.site / "torch/__init__.py").open("a") as source:
        source.write("import os; cuda.device_count = os.abort\n")
    status, report = doctor(machine)
    assert (status, report["findings"][0]["subject"], report["gpus"]) == (1, "gpus", [])


@pytest.mark.slow
def test_a_driver_that_is_too_old_is_a_finding_and_the_probe_does_not_raise(machine):
    add_torch(machine)
    with (machine.site / "torch/__init__.py").open("a") as source:
        source.write("def fail(): raise RuntimeError('driver too old')\ncuda.device_count = fail\n")
    status, report = doctor(machine)
    assert (status, [finding["subject"] for finding in report["findings"]]) == (1, ["gpus"])
    assert "driver too old" in report["findings"][0]["problem"]
    assert "driver too old" in machine.probe()["torch"]["problem"]


def test_a_remedy_names_the_installed_distribution_and_fixes_its_dependencies(machine):
    machine.write("triton/__init__.py", "import absent")
    write_metadata(machine.site, "pytorch_triton_rocm", "3.5.1")
    (finding,) = doctor(machine)[1]["findings"]
    assert "&& pip install pytorch-triton-rocm==3.5.1  # from your" in finding["remedy"]


def test_a_gpu_that_a_cpu_torch_cannot_use_is_a_finding(machine):
    add_torch(machine, None)
    machine.write("bin/nvidia-smi", "#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 9.0'\n")
    (machine.site / "bin/nvidia-smi").chmod(0o755)
    status, report = doctor(machine)
    assert (status, report["gpus"][0]["arch"]) == (1, "sm_90")
    assert "CPU build" in report["findings"][0]["problem"]


def test_the_text_form_keeps_a_remedy_whole(machine):
    add_torch(machine)
    machine.add_te(pytorch="raise RuntimeError('[bold]')")
    done = machine.python("-m", "compat", "doctor")
    assert done.returncode == 1
    assert "RuntimeError: [bold]" in done.stdout
    assert machine.probe()["te"]["remedy"] in done.stdout


@pytest.mark.parametrize("arguments", [[], ["nurse"], ["doctor", "--timeout", "nan"]])
def test_wrong_usage_exits_with_2(machine, arguments):
    done = machine.python("-m", "compat", *arguments)
    assert (done.returncode, done.stderr[:6]) == (2, "usage:")


@pytest.mark.slow
def test_on_this_machine_doctor_agrees_with_the_probe():
    command = [sys.executable, "-m", "compat", "doctor", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert report["fingerprint"] == compat.probe().fingerprint
    if report["torch"]["state"] == "ready":
        assert report["grouped_gemm"]["torch"] == []
