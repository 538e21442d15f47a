import inspect
import re
import subprocess
import sys
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest

import compat
from compat._utils import errors
from compat._utils.handle import set_attribute

DATA = Path(__file__).parent / "data"
API_PAGE = Path(__file__).parents[1] / "docs/api.md"
NAMES, _, OBJECTS = API_PAGE.read_text().partition("## Errors")[0].partition("## Returned objects")


def test_importing_loads_nothing_heavy_and_changes_nothing():
    code = """
import os, sys
before = dict(os.environ)
import compat
compat.resolve, compat.adapt, compat.probe, compat.Error, compat.installed("torch", ">=2")
heavy = {"torch", "triton", "transformer_engine", "transformers", "peft", "rich", "safetensors"}
print(sorted(heavy & set(sys.modules)), before == os.environ)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] True"


def test_the_api_page_and_the_type_checker_see_exactly_the_public_names():
    documented = set(re.findall(r"^\| `(\w+)", NAMES, re.MULTILINE))
    source = Path(compat.__file__).read_text()
    typed = set(re.findall(r"import (?:\(\s+)?(\w+) as \1,?$", source, re.MULTILINE))
    public = {name for name in dir(compat) if not name.startswith("_")}
    assert documented == typed == public == set(compat.__all__)


def test_the_api_page_has_each_signature():
    pytest.importorskip("torch")
    documented = dict(re.findall(r"^\| `(\w+)\((.*)\)` \|", NAMES, re.MULTILINE))
    assert documented.keys() == set(compat.__all__) - {"Error", "Unavailable"}
    for name, text in documented.items():
        shown = inspect.signature(eval(f"lambda {text}: None")).parameters
        actual = inspect.signature(getattr(compat, name)).parameters
        assert list(shown) == list(actual), name
        for key, parameter in shown.items():
            kind, default = actual[key].kind, actual[key].default
            if parameter.default is ... and default is not parameter.empty:
                default = ...  # stands for a private sentinel
            assert (parameter.kind, parameter.default) == (kind, default), f"{name}: {key}"


def test_the_api_page_has_each_attribute_of_what_is_returned(tmp_path):
    torch = pytest.importorskip("torch")
    from compat._backends.integrations.experts import ExpertsHandle
    from compat._backends.te_linear import Conversion
    from compat._registry.aliases import Aliases
    from compat._registry.ranks import differences

    model, problems = torch.nn.Linear(4, 4), []
    compat.save_checkpoint(model, tmp_path / "file")
    checkpoint = compat.read_checkpoint(DATA / "checkpoints/te2.9.0-delayed.portable")
    with compat.register_backend("ours", print, print, obstacles=problems.append) as handle:
        explanation = compat.explain_grouped_mm(model.weight, model.weight[None], torch.tensor([4]))
    results = [  # in the page's order
        handle,
        Aliases(print, (), {}),
        Conversion({}, {}),
        ExpertsHandle(print, (), {}),
        compat.installed("torch"),
        compat.supports("fp8"),
        compat.fp8_format(),
        *differences([(0, "a", {"te": "1"}), (1, "b", {"te": "2"})]),
        checkpoint,
        checkpoint.fp8["mlp"],
        compat.load_checkpoint(model, tmp_path / "file"),
        compat.quantize(model.weight[None], "fp8"),
        explanation,
        problems[0],
        report := compat.apply_lora(model, "all-linear"),
        report.layers[0],
        model.lora_A["default"],
        compat.merge_lora(model),
    ]
    bases = (), torch.ones(1), torch.nn.Module()
    rows = [line.split(" | ") for line in OBJECTS.splitlines() if line.startswith("| ")][2:]
    for (title, cell), result in zip(rows, results, strict=True):
        inherited = {name for base in bases if isinstance(result, type(base)) for name in dir(base)}
        inherited.update(getattr(result, "_parameters", ()))
        public = {name for name in dir(result) if not name.startswith(("_", "fsdp_"))} - inherited
        assert public == set(re.findall(r"`(\w+)`", cell)), title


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


@pytest.mark.parametrize("error", errors.Error.__subclasses__())
def test_every_error_is_also_a_built_in(error):
    assert [base.__module__ for base in error.__bases__] == ["compat._utils.errors", "builtins"]


def test_a_name_that_needs_torch_says_so_when_torch_is_absent(machine):
    code = """
        try:
            compat.grouped_mm
        except ImportError as error:
            print(type(error).__name__, error)
    """
    assert machine.output_of(code).startswith("Unavailable compat.grouped_mm needs torch")


@pytest.mark.slow
def test_a_name_that_needs_safetensors_says_so():
    pytest.importorskip("torch")
    code = "import sys, compat; sys.modules['safetensors'] = None; compat.save_adapter"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "Unavailable: compat.save_adapter needs safetensors" in error
