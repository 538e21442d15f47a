"""`--fix`, `--diff` and `--select` as options, and what they do to files."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

GUARD = """\
try:
    from transformer_engine.pytorch import Linear  # café
except ImportError:
    Linear = None
"""
FIXED = """\
import compat

Linear = compat.resolve("transformer_engine.pytorch.Linear", None)  # café
"""
GATE = 'é = "é" and is_te_min_version("2.20")\n'
RANGE = ("--te", ">=2.8,<2.16")


def test_style_findings_appear_only_when_asked_for(checkout):
    checkout.write("a.py", GUARD + GATE + "from transformer_engine.pytorch import autocast\n")

    def kinds(*arguments):
        return [finding["kind"] for finding in checkout.findings(*RANGE, *arguments)]

    assert kinds() == kinds("--unsafe-fixes") == ["import"]
    assert kinds("--select", "guard") == ["guard"]
    assert kinds("--select", "ALL") == ["guard", "constant-gate", "import"]
    assert kinds("--select", "guard", "--select", "import,gate") == ["guard", "import"]
    assert kinds("--fix", "--select", "constant-gate") == []
    assert kinds("--select", "ALL") == ["guard", "import"]
    assert kinds("--fix") == ["import"]


def test_an_unknown_kind_gets_a_suggestion(checkout):
    status, _, error = checkout.run("--select", "guards")
    assert (status, "Did you mean 'guard'" in error) == (2, True)


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [("", "utf-8", "\r\n"), ("", "utf-8-sig", "\n"), ("# coding: latin-1\n", "latin-1", "\n")],
)
def test_the_encoding_and_line_ends_stay(checkout, header, encoding, newline):
    def encode(text):
        return (header + text).replace("\n", newline).encode(encoding)

    checkout.write("a.py", encode(GUARD + GATE))
    assert checkout.run("--fix", *RANGE)[0] == 0
    assert Path("a.py").read_bytes() == encode(FIXED + 'é = "é" and False\n')


def test_tabs_and_a_missing_last_line_end_stay(checkout):
    source = "def f():\n\ttry:\n\t\timport peft\n\texcept ImportError:\n\t\treturn 1"
    assert checkout.fixed(source, "--peft", "") == (
        'import compat\n\ndef f():\n\tpeft = compat.resolve("peft", None)\n'
        "\tif peft is None:\n\t\treturn 1"
    )


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
@pytest.mark.parametrize("source", [GUARD, GUARD.rstrip(), GUARD.replace("\n", "\r\n")])
def test_a_diff_changes_nothing_and_can_be_applied(checkout, source):
    checkout.write("a.py", source.encode())
    checkout.write("b.py", source.encode())
    status, out, error = checkout.run("a.py", "--diff", *RANGE)
    assert (status, Path("a.py").read_bytes()) == (1, source.encode())
    assert "would apply 1 fix to 1 file" in error
    subprocess.run(["patch", "-s", "--binary", "-p0"], input=out.encode(), check=True)
    checkout.run("b.py", "--fix", *RANGE)
    assert Path("a.py").read_bytes() == Path("b.py").read_bytes()
    assert checkout.run("--diff", *RANGE)[:2] == (0, "")


def test_a_link_is_written_through_and_the_mode_stays(checkout):
    checkout.write("real/a.py", GUARD)
    Path("real/a.py").chmod(0o755)
    Path("link.py").symlink_to("real/a.py")
    checkout.run("link.py", "--fix", *RANGE)
    assert (Path("link.py").is_symlink(), Path("real/a.py").read_text()) == (True, FIXED)
    assert Path("real/a.py").stat().st_mode & 0o777 == 0o755


def test_a_failed_write_leaves_the_file_whole(checkout, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkout.write("a.py", GUARD)
    monkeypatch.setattr(os, "fsync", fail)
    status, _, error = checkout.run("--fix", *RANGE)
    assert (status, "a.py was left as it is" in error, "No space" in error) == (2, True, True)
    assert ([path.name for path in Path().iterdir()], Path("a.py").read_text()) == (["a.py"], GUARD)


def test_broken_files_and_notebooks_are_checked_and_not_rewritten(checkout):
    cell = {"cell_type": "code", "source": GUARD}
    files = {"a.py": GUARD + "def (", "b.ipynb": json.dumps({"cells": [cell]})}
    for name, text in files.items():
        checkout.write(name, text)
    assert [finding["kind"] for finding in checkout.findings("--fix", *RANGE)] == ["unreadable"]
    assert {name: Path(name).read_text() for name in files} == files


def test_a_diff_names_the_files_that_it_cannot_read(checkout):
    checkout.write("a.py", GUARD + "def (")
    assert "a.py:5:1: It was not checked" in checkout.run("--diff", *RANGE)[2]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ('if(is_te_min_version("2.0"))and x: pass\n', "would not be valid Python"),
        ("if a: pass\n" + "elif b: pass\n" * 600, "nested too deeply"),
    ],
    ids=["no spaces", "long chain"],
)
def test_a_file_that_cannot_be_rewritten_is_named_and_the_rest_are_fixed(checkout, code, reason):
    source = "import transformer_engine\n" + code
    checkout.write("a.py", source)
    checkout.write("b.py", GUARD)
    status, _, error = checkout.run("--fix", *RANGE)
    assert (status, "a.py was left as it is" in error, reason in error) == (2, True, True)
    assert (Path("a.py").read_text(), Path("b.py").read_text()) == (source, FIXED)


@pytest.mark.parametrize(
    ("file", "other", "expected"),
    [
        ("tools/a.py", "tools/compat.py", GUARD),
        ("tools/a.py", "compat/__init__.py", GUARD),
        ("pkg/__init__.py", "pkg/compat.py", GUARD),
        ("setup.py", "a.py", GUARD),
        ("pkg/a.py", "pkg/compat.py", FIXED),
    ],
)
def test_no_call_goes_where_compat_cannot_be_imported(checkout, file, other, expected):
    checkout.write("pkg/__init__.py", "")
    checkout.write(other, "")
    checkout.write(file, GUARD)
    checkout.run("--fix", *RANGE)
    assert Path(file).read_text() == expected


def test_an_earlier_import_of_compat_is_enough(checkout):
    start = 'import sys\nsys.path.append("vendor")\nimport compat\n\n'
    assert checkout.fixed(start + GUARD) == start + FIXED.removeprefix("import compat\n\n")


def test_only_fixing_needs_libcst(checkout, monkeypatch):
    monkeypatch.setitem(sys.modules, "libcst", None)
    checkout.write("a.py", GUARD)
    assert len(checkout.findings("--select", "guard", *RANGE)) == 1
    status, _, error = checkout.run("--fix", *RANGE)
    assert (status, "`fix` extra" in error) == (2, True)
