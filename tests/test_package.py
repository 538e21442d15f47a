import re
import subprocess
import sys
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest

import compat
from compat import _errors
from compat._handle import set_attribute

API_PAGE = Path(__file__).parents[1] / "docs/api.md"


def test_importing_loads_nothing_heavy_and_changes_nothing():
    code = """
import os, sys
before = dict(os.environ)
import compat
compat.resolve, compat.adapt, compat.probe, compat.Error
heavy = {"torch", "triton", "transformer_engine", "transformers", "peft", "rich", "safetensors"}
print(sorted(heavy & set(sys.modules)), before == os.environ)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] True"


def test_the_api_page_and_the_type_checker_see_exactly_the_public_names():
    documented = set(
        re.findall(r"^\| `(\w+)", API_PAGE.read_text().partition("## Errors")[0], re.MULTILINE)
    )
    source = Path(compat.__file__).read_text()
    typed = set(re.findall(r"import (?:\(\s+)?(\w+) as \1,?$", source, re.MULTILINE))
    public = {name for name in dir(compat) if not name.startswith("_")}
    assert documented == typed == public == set(compat.__all__)


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("start", [{}, {"x": "own"}])
def test_changes_to_one_attribute_can_be_undone_in_any_order(start, order):
    owner = SimpleNamespace(**start)
    undos = {value: set_attribute(owner, "x", value) for value in range(3)}
    for value in order:
        undos.pop(value)()
        assert vars(owner) == ({"x": max(undos)} if undos else start)


def test_an_unknown_attribute_is_an_attribute_error():
    assert not hasattr(compat, "grouped_gemm")


@pytest.mark.parametrize("error", _errors.Error.__subclasses__())
def test_every_error_is_also_a_built_in(error):
    assert [base.__module__ for base in error.__bases__] == ["compat._errors", "builtins"]


def test_a_name_that_needs_torch_says_so_when_torch_is_absent(machine):
    code = """
        try:
            compat.grouped_mm
        except ImportError as error:
            print(type(error).__name__, error)
    """
    assert machine.output_of(code).startswith("Unavailable compat.grouped_mm needs torch")


def test_a_name_that_needs_safetensors_says_so():
    pytest.importorskip("torch")
    code = "import sys, compat; sys.modules['safetensors'] = None; compat.save_adapter"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "Unavailable: compat.save_adapter needs safetensors" in error
