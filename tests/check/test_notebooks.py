import json
from operator import itemgetter

import pytest

IMPORT = "import transformer_engine.pytorch as te\n"
RANGE = ("--te", ">=2.8")


def notebook(*cells, language="python"):
    """A cell is the source of a code cell, or a whole cell."""
    cells = [
        cell if isinstance(cell, dict) else {"cell_type": "code", "source": cell} for cell in cells
    ]
    metadata = {"kernelspec": {"language": language}}
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4}).encode()


def places(checkout, *cells):
    checkout.write("n.ipynb", notebook(*cells))
    return list(map(itemgetter("cell", "line", "column", "kind"), checkout.findings(*RANGE)))


def test_names_flow_across_cells_and_findings_name_cell_and_line(checkout):
    text = {"cell_type": "markdown", "source": "te.autocast() is not code"}
    checkout.write("n.ipynb", b"\xef\xbb\xbf" + notebook(text, [IMPORT], ["\r\n", "te.autocast()"]))
    checkout.write(".ipynb_checkpoints/n-checkpoint.ipynb", notebook(IMPORT, "te.autocast()"))
    status, out, _ = checkout.run(*RANGE)
    assert (status, "1 finding in 1 file" in out) == (1, True)
    assert out.startswith("n.ipynb:cell 3:2:1: attribute: transformer_engine.pytorch.autocast")
    annotation = checkout.run(*RANGE, "--format", "github")[1]
    assert annotation.startswith("::error file=n.ipynb,title=compat attribute::Cell 3, line 2: ")


@pytest.mark.parametrize(
    "before",
    [
        "%matplotlib inline\n!echo it's (open\n",
        "!pip install a \\\n    b\n",
        "files = !ls\nd['k'], e = %env HOME\n",
        "if flag:\n    !ls\n    %cd ..\n",
        "te.Linear?\n??te.Linear\n",
        "x = (1\n  % 2\n  != 3)\nprint('a = %d' % x)\n",
        "s = '''\n!not a command ''' + \"#(\"  # it's (\n",
        "await asyncio.sleep(1)\nasync with a as b: pass\n",
        "%%time\n",
        "\n# @title Train\n%%capture out\n",
        "%%writefile train.py\n",
        "%%some_extension\n",
        "%time for i in range(3): print(i)\n",
        "from __future__ import annotations\n",
    ],
)
def test_ipythons_syntax_does_not_hide_or_move_a_finding(checkout, before):
    line = before.count("\n") + 1
    assert places(checkout, IMPORT, before + "te.autocast()") == [(2, line, 1, "attribute")]


@pytest.mark.parametrize("magic", ["%time ", "%timeit -n 10 -r3 ", "y = %time ", "%time y = "])
def test_a_timed_statement_is_checked(checkout, magic):
    expected = [(2, 1, len(magic) + 1, "attribute")]
    assert places(checkout, IMPORT, f"{magic}te.autocast()") == expected


@pytest.mark.parametrize(
    "cell",
    [
        "%%bash\nte.autocast()\nfi",
        "%%script false\nte.autocast()",
        "%%writefile a.yaml\nte.autocast()",
        "%%cython\ncdef int a",
        "pip install te-compat",
        "  x = 1\n  y = 2",
        "raise SystemExit",
        "te.autocast()  # compat: ignore",
        "an unfinished thought  # compat: ignore",
        [],
        {"cell_type": "raw", "source": "te.autocast()"},
    ],
)
def test_cells_that_are_no_finding_leave_the_next_one_checked(checkout, cell):
    assert places(checkout, IMPORT, cell, "te.autocast()") == [(3, 1, 1, "attribute")]


def test_a_cell_that_does_not_parse_is_named_and_the_rest_are_checked(checkout):
    found = places(checkout, IMPORT, "x = 1\ndef (:", "'''open", "te.autocast()")
    assert found == [(2, 2, 1, "unreadable"), (3, 1, 1, "unreadable"), (4, 1, 1, "attribute")]


def test_a_gate_guards_later_cells_and_is_named_by_its_cell(checkout):
    gate = "from megatron.core.utils import is_te_min_version\nassert is_te_min_version('{}')"
    assert places(checkout, IMPORT, gate.format("2.9"), "te.autocast()") == []
    assert places(checkout, IMPORT, gate.format("2.8"), "te.autocast()") == [(3, 1, 1, "gate")]
    assert "the gate in cell 2, line 2, lets" in checkout.run(*RANGE)[1]


def test_large_outputs_and_the_projects_own_modules(checkout):
    checkout.write("shim.py", IMPORT)
    cell = {"cell_type": "code", "source": "from shim import te", "outputs": ["x" * 5_000_000]}
    assert places(checkout, cell, "te.autocast()") == [(2, 1, 1, "attribute")]


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"\xff\xfe\xfd", b'{"worksheets": []}', b'{"cells": [{"cell_type": "code"}]}'],
)
def test_a_file_that_is_no_notebook_is_a_finding(checkout, content):
    checkout.write("n.ipynb", content)
    assert [finding["kind"] for finding in checkout.findings(*RANGE)] == ["unreadable"]


def test_another_kernels_notebook_is_not_counted_as_read(checkout):
    checkout.write("r.ipynb", notebook("x <- c(1, 2) %in% y", language="R"))
    status, out, error = checkout.run(*RANGE)
    assert (status, out) == (2, "No file was checked.\n")
    assert "the kernel of r.ipynb is not Python" in error
    assert checkout.run("r.ipynb", *RANGE)[0] == 0  # as pre-commit passes it
