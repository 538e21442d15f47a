"""`resolve` from many threads, and inside `torch.compile`. Each starts in a new process."""

import subprocess
import sys

import pytest

import compat


def test_threads_that_enter_an_import_cycle_from_both_sides(machine):
    machine.add_package("peft", "0.22.0")
    for own, other in (("one", "two"), ("two", "one")):
        source = (
            f"import time; time.sleep(0.2); import peft.{other}; time.sleep(0.2); name = {own!r}"
        )
        machine.write(f"peft/{own}.py", source)
    code = """
        from concurrent.futures import ThreadPoolExecutor
        names = ["peft.one.name", "peft.two.name"] * 4
        print(*ThreadPoolExecutor(8).map(compat.resolve, names))
    """
    assert machine.output_of(code).split() == ["one", "two"] * 4


COMPILED = """
import compat, torch
{before}
@torch.compile(fullgraph=True, backend="eager")
def step(x):
    {body}
with torch._dynamo.config.patch(error_on_recompile=True):
    results = [step(torch.ones(1)).item() for _ in range(2)]
{change}
print(*results, step(torch.ones(1)).item())
"""


def compiled(body, before="", change=""):
    pytest.importorskip("torch")
    code = COMPILED.format(body=body, before=before, change=change)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()


@pytest.mark.slow
def test_a_first_call_inside_compiled_code_and_an_override_after_it():
    body = """
    x = x + (compat.resolve("MXFP4Tensor", None) is None)
    x = x * compat.alignment("fp8") / 16 * compat.fp8_format("e5m2").max / 57344
    x = x + 10 * compat.accepts("MXFP4Quantizer", "no_such_keyword")
    return x * 2 if compat.supports("mxfp4") else x"""
    results = compiled(body, "compat.override(mxfp4=False)", "compat.override(mxfp4=True)")
    assert results == ["2.0", "2.0", "4.0"]


@pytest.mark.slow
def test_an_answer_that_is_first_worked_out_inside_compiled_code():
    body = 'return x * 2 if compat.supports("mxfp4") or compat.supports("mxfp8") else x'
    expected = "2.0" if compat.supports("mxfp8") else "1.0"
    assert compiled(body, change="compat.override(mxfp4=True)") == [expected, expected, "2.0"]


@pytest.mark.te
def test_compiled_code_sees_a_mutable_value_change_as_it_would_without_us():
    body = """
    assert not isinstance(x, compat.resolve("QuantizedTensor"))
    return x * 2 if compat.resolve("FP8GlobalStateManager.FP8_CALIBRATION") else x"""
    change = """
entered = compat.adapt("autocast")(False, True, compat.resolve("DelayedScaling")())
entered.__enter__()"""
    results = compiled(body, change=change)
    if results != ["1.0", "1.0", "2.0"]:  # torch 2.11 never notices a class's attribute change
        plain = "from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as Manager"
        assert results == compiled("return x * 2 if Manager.FP8_CALIBRATION else x", plain, change)
