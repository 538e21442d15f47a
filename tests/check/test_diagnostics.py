"""A diagnostic points at what fails."""

import json
from pathlib import Path

import pytest

from compat._check.project import check_files
from compat._check.settings import group_by_settings

IMPORT = "import transformer_engine.pytorch as te\n"


def only_diagnostic(name):
    (group,) = group_by_settings([Path(name)], {"te": ">=2.8"})
    (result,) = check_files(group.files, group.space)
    (diagnostic,) = result.diagnostics
    return diagnostic


@pytest.mark.parametrize(
    ("line", "marked"),
    [
        ("from transformer_engine.pytorch import Linear, autocast as cast", "autocast as cast"),
        ("print('é', te.autocast())", "te.autocast"),
        ("te.Linear(1, 2, bais=True)", "bais=True"),
        ("import compat; compat.supports('fp4')", "compat.supports('fp4')"),
    ],
)
def test_the_column_is_that_of_what_fails(checkout, line, marked):
    checkout.write("code.py", IMPORT + line)
    diagnostic = only_diagnostic("code.py")
    assert diagnostic.line == 2
    assert line.encode()[diagnostic.column - 1 :].startswith(marked.encode())


def test_a_line_in_a_notebook_counts_from_its_cell(checkout):
    cells = [{"cell_type": "code", "source": code} for code in (IMPORT, "(te\n.autocast)")]
    checkout.write("n.ipynb", json.dumps({"cells": cells}).encode())
    diagnostic = only_diagnostic("n.ipynb")
    assert (diagnostic.cell, diagnostic.line) == (2, 1)


def test_the_json_has_the_fields_of_format_1(checkout):
    checkout.write("code.py", IMPORT + "te.autocast")
    (finding,) = checkout.findings("--te", ">=2.8")
    assert (
        " ".join(finding) == "file cell line column kind message replacement package name releases"
    )
