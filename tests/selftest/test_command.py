"""`compat selftest` as users run it, on the groups that need no GPU."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

import compat
from compat._cli import main

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
# What to append to which file of a copy of the package.
FAULTS = {
    "_backends/grouped_gemm/torch_backend.py": """
right = TorchBackend.matmul_quantized
TorchBackend.matmul_quantized = lambda *operands: 1.1 * right(*operands)
""",
    "_checkpoint/saving.py": """
import os
save_checkpoint = lambda *_: (print("last \\x1b words", flush=True), os.abort())
""",
}


def selftest(folder, *arguments, python=()):
    command = [sys.executable, *python, "-m", "compat", "selftest", *arguments]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        "COLUMNS": "200",
    }
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def cases_in_junit(path):
    return {
        (case.get("classname"), case.get("name")): [
            (child.tag, child.get("message")) for child in case
        ]
        for case in ElementTree.parse(path).iter("testcase")
    }


@pytest.fixture
def broken(tmp_path):
    """A folder in which `python -m compat` finds the faulty copy."""
    shutil.copytree(Path(compat.__file__).parent, tmp_path / "compat")
    for name, fault in FAULTS.items():
        with (tmp_path / "compat" / name).open("a") as source:
            source.write(fault)
    return tmp_path


@needs_torch
def test_the_table_json_and_junit_agree_and_say_why_a_group_was_skipped(tmp_path):
    done = selftest(tmp_path, "checkpoint/torch", "fp8/hipblaslt", "--report", "new/folder")
    assert done.returncode == 0, done.stdout + done.stderr
    document = json.loads((tmp_path / "new/folder/selftest.json").read_text())
    skipped, passed = document["groups"]
    assert (document["passed"], skipped["status"], passed["status"]) == (True, "skipped", "passed")
    assert cases_in_junit(tmp_path / "new/folder/selftest.xml") == {
        **{("checkpoint/torch", case["name"]): [] for case in passed["cases"]},
        **{
            ("fp8/hipblaslt", case["name"]): [("skipped", "it needs an AMD GPU")]
            for case in skipped["cases"]
        },
    }
    assert f"Skipped {len(skipped['cases'])}: it needs an AMD GPU" in done.stdout
    assert ["checkpoint/torch", "passed", "7"] in [
        row.split()[:3] for row in done.stdout.split("\n")
    ]


@pytest.mark.slow
@needs_torch
def test_a_wrong_result_and_a_crash_are_caught_even_without_asserts(broken):
    options = "fp8/torch", "checkpoint/torch", "--json", "--report", "."
    done = selftest(broken, *options, python=["-O"])
    wrong, crashed = (group["cases"] for group in json.loads(done.stdout)["groups"])
    assert done.returncode == 1
    assert [case["status"] for case in wrong[:2]] == ["passed", "failed"]
    assert wrong[1]["reason"] == "the result is off by 0.1, and the limit is 0.005"
    junit = cases_in_junit(broken / "selftest.xml")
    assert junit["checkpoint/torch", crashed[0]["name"]] == [
        ("failure", "it crashed the process (Aborted): last  words")
    ]


@pytest.mark.slow
@needs_torch
def test_a_vendor_that_is_required_and_absent_fails_in_junit_too(tmp_path):
    done = selftest(tmp_path, "--require", "rocm", "--report", ".")
    message = "--require rocm needs that vendor's GPU, and torch has no GPU"
    assert (done.returncode, message in done.stdout) == (1, True)
    assert [*cases_in_junit(tmp_path / "selftest.xml").values()] == [[("failure", message)]]


@pytest.mark.slow
@needs_torch
def test_the_bench_times_what_is_right_and_not_what_is_wrong(broken):
    done = selftest(broken, "--json", "--bench", "3,32,16,50,float32", "3,32,16,50,fp8")
    right, wrong = json.loads(done.stdout)["shapes"]
    assert (done.returncode, right["auto"], right["rows"]) == (1, "torch", 50)
    assert right["backends"]["torch"]["forward_ms"] > 0
    assert right["backends"]["hipblaslt"]["reason"] == "it needs an AMD GPU"
    assert "the result is off by 0.1" in wrong["backends"]["torch"]["reason"]
    assert wrong["backends"]["torch"]["training_ms"] is None


def test_without_torch_it_says_what_to_install(machine):
    done = machine.python("-m", "compat", "selftest", "--json")
    (problem,) = json.loads(done.stdout)["problems"]
    assert (done.returncode, "te-compat's `torch` extra" in problem) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--bench 8,16,16", "as in 128,2048,1536,65536"),
        ("--bench 8,16,16,64,int8", "one of bfloat16"),
        ("--bench 0,16,16,64", "'0' is not a whole number from 1"),
        ("lora --bench", "takes no GROUP"),
        ("--jobs -1", "not a whole number from 1"),
        ("--timeout nan", "not a number of seconds"),
        (f"--report {os.devnull}", "a folder that can be written"),
    ],
)
def test_wrong_usage(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["selftest", *arguments.split()])
    assert message in capsys.readouterr().err
