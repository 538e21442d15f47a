"""What the command says about files that it did not read, and how it spells names."""

import json
import os
import subprocess
import sys

import pytest

BAD = "from transformer_engine.pytorch import autocast\n"
RANGE = ("--te", ">=2.8")


def test_a_folder_in_which_nothing_is_read_does_not_pass(checkout):
    checkout.write("docs/.hidden/a.py", BAD)
    status, out, error = checkout.run("docs", *RANGE)
    assert (status, out, "no file was read in docs" in error) == (2, "No file was checked.\n", True)
    status, out, _ = checkout.run("docs", "--json")
    assert (status, json.loads(out)["files"]) == (2, 0)
    checkout.write("src/a.py", "")
    status, _, error = checkout.run("docs", "src")
    assert (status, "no file was read in docs" in error) == (0, True)


def test_files_that_are_all_excluded_pass_with_a_note(checkout):
    checkout.write("old/a.py", BAD)
    status, _, error = checkout.run("old/a.py", "--exclude", "old")
    assert (status, "no file was read: `exclude` leaves out 1 file" in error) == (0, True)


def test_a_linked_package_that_is_not_read_is_named(checkout):
    checkout.write("vendor/layers/__init__.py", BAD)
    checkout.write("src/a.py", "")
    (checkout.root / "src/layers").symlink_to("../vendor/layers")
    assert "src/layers is a link to a package" in checkout.run("src")[2]
    assert checkout.run(".")[2] == checkout.run("src", "src/layers")[2] == ""


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("from transformer_engine.pytorch import *{}", 1, "import *` brings are not checked"),
        (
            "import transformer_engine as te\nif odd(te.__version__):\n  te.pytorch.autocast(){}",
            3,
            "gate that cannot be evaluated",
        ),
    ],
)
def test_code_that_cannot_be_checked_gets_a_warning(checkout, source, line, words):
    checkout.write("a.py", source.format(""))
    status, _, error = checkout.run(*RANGE)
    assert (status, error.startswith(f"a.py:{line}:"), words in error) == (0, True, True)
    assert checkout.run(*RANGE, "--format", "github")[1].startswith("::warning file=a.py")
    assert json.loads(checkout.run(*RANGE, "--json")[1])["warnings"][0]["line"] == line
    checkout.write("a.py", source.format("  # compat: ignore"))
    assert checkout.run(*RANGE)[2] == ""


@pytest.mark.parametrize(
    ("name", "text", "annotated"),
    [
        ("a\x1b[2J\x9b.py", r"a\x1b[2J\x9b.py", r"a\x1b[2J\x9b.py"),
        ("a\n::error::b%.py", r"a\n::error::b%.py", "a%0A%3A%3Aerror%3A%3Ab%25.py"),
        ("::error::é.py", "./::error::é.py", "%3A%3Aerror%3A%3Aé.py"),
        ("[red]\udcff\u202e.py", r"[red]\xff\u202e.py", r"[red]\xff\u202e.py"),
    ],
)
def test_a_files_name_stays_text(checkout, name, text, annotated):
    checkout.write(name, BAD)
    assert checkout.run(*RANGE)[1].startswith(f"{text}:1:40: import:")
    assert checkout.run(*RANGE, "--format", "github")[1].startswith(f"::error file={annotated},")
    assert checkout.findings(*RANGE)[0]["file"] == name


def test_a_name_in_a_usage_error_stays_text(checkout):
    checkout.write("a\x1b[2J/pyproject.toml", "[tool")
    assert r"a\x1b[2J/pyproject.toml cannot be read" in checkout.run("a\x1b[2J")[2]


@pytest.mark.parametrize("buffering", [[], ["-u"]])
@pytest.mark.parametrize(
    "command",
    [
        "where QuantizedTensor",
        "check a.py --json",
        pytest.param("doctor", marks=pytest.mark.slow),
        pytest.param("selftest --report out", marks=pytest.mark.slow),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(machine, command, buffering):
    machine.write("a.py", BAD)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        arguments = [sys.executable, "-S", *buffering, "-m", "compat", *command.split()]
        done = subprocess.run(
            arguments, cwd=machine.site, env={}, stdout=closed, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr) == (141, "")
    assert (machine.site / "out/selftest.json").exists() == ("--report" in command)
