import importlib
import pickle
import subprocess
import sys

import pytest

import compat
from compat._registry.aliases import _moved_keys
from compat._registry.catalogue.queries import load
from compat._registry.catalogue.records import path_of
from tests.registry.test_resolve_releases import P, since

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
HOMES = (f"{P}.quantized_tensor", f"{P}.tensor.quantized_tensor")


def imported(path):
    module, _, name = path.rpartition(".")
    scope = {}
    exec(f"from {module} import {name} as found", scope)
    return scope["found"]


def picture_of_te():
    loaded = {name: module for name, module in sys.modules.items() if name.startswith(P)}
    return {name: set(vars(module)) - {"__warningregistry__"} for name, module in loaded.items()}


@pytest.mark.te
def test_both_homes_import_until_it_is_undone():
    missing = HOMES[since(10)]
    with compat.install_aliases():
        found = [imported(f"{home}.QuantizedTensor") for home in (*HOMES, P)]
        assert all(value is compat.resolve("QuantizedTensor") for value in found)
        assert imported(missing) is importlib.import_module(missing)
        assert pickle.loads(f"c{missing}\nQuantizer\n.".encode()) is compat.resolve("Quantizer")
        scope = {}
        exec(f"from {missing} import *", scope)
        assert scope["Quantizer"] is compat.resolve("Quantizer")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(missing)


@pytest.mark.te
def test_it_adds_only_what_was_missing_with_the_identical_object():
    with compat.install_aliases() as aliases:
        objects = {path: imported(path) for path in aliases.added}
    assert len(objects) > 100
    for path, found in objects.items():
        with pytest.raises(ImportError):
            imported(path)
        assert compat.resolve(path) is found, path


@pytest.mark.te
def test_names_that_are_called_differently_are_left_out():
    rope = f"{P}.attention{'' if since(3) else '.rope'}.apply_rotary_pos_emb"
    others = (f"{P}.module.base.get_workspace",) if since(10) else ()
    with compat.install_aliases() as aliases:
        assert aliases.left_out[rope] == "its arguments differ in this release"
        for path in (rope, *others, *(() if since(9) else (f"{P}.quantization.autocast",))):
            with pytest.raises(ImportError):
                imported(path)


@pytest.mark.te
def test_each_path_imports_or_is_left_out():
    with compat.install_aliases() as aliases:
        for path in map(path_of, _moved_keys(load("transformer_engine"))):
            if path not in aliases.left_out:
                imported(path.rstrip("."))


def test_a_path_is_left_out_with_its_reason(machine):
    machine.add_torch()
    machine.add_te()
    machine.write("transformer_engine/pytorch/quantized_tensor.py", "raise OSError('no kernel')")
    code = f"""
        left_out = compat.install_aliases().left_out
        print(left_out["{P}.quantized_tensor.Quantizer"])
        print(left_out["{P}.Linear"])
    """
    assert machine.output_of(code).splitlines() == [
        "its module fails to import (OSError: no kernel)",
        "this release has no such object",
    ]


@pytest.mark.te
def test_undoing_leaves_te_as_it_was():
    compat.install_aliases().undo()  # it imports TE's shims, and those stay
    before = picture_of_te()
    first, second = compat.install_aliases(), compat.install_aliases()
    first.undo()
    assert all(imported(path) is compat.resolve(path) for path in second.added)
    second.undo()
    assert picture_of_te() == before


@pytest.mark.te
def test_no_export_of_te_is_replaced():
    code = """
import compat, transformer_engine.pytorch as te
before = dict(vars(te))
compat.install_aliases()
assert [name for name in before if vars(te)[name] is not before[name]] == []
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


@pytest.mark.te
def test_a_value_that_te_rebinds_is_never_stale(monkeypatch):
    homes = (f"{P}.attention", f"{P}.attention.dot_product_attention.dot_product_attention")
    with compat.install_aliases():
        monkeypatch.setattr(importlib.import_module(homes[since(3)]), "_alibi_cache", "new")
        assert imported(f"{homes[not since(3)]}._alibi_cache") == "new"


def test_without_te_it_does_nothing_and_with_a_broken_one_it_says_why(machine):
    assert machine.output_of("print(compat.install_aliases().added)") == "()"
    machine.add_torch()
    machine.add_te(common="raise OSError('undefined symbol: cublasLtX')")
    assert "newer cuBLAS" in machine.python("-c", "import compat; compat.install_aliases()").stderr
