"""Each way into a compiled kernel gives the same result, and the usual one avoids the JIT."""

import pytest
import torch

from compat._backends.kernels.launch import Launch
from compat._selftest.cases.expert_block import Case, Runner
from compat._selftest.suite import assert_same

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("new_plans")]
CASE = Case(up_rank=16, down_rank=16)


def is_absent(*_):
    raise AttributeError


def takes_other_arguments(*_):
    return lambda: None


@pytest.fixture
def public_launches(monkeypatch):
    calls, run = [], triton.JITFunction.run

    def counted(kernel, *args, **kwargs):
        calls.append(kernel)
        return run(kernel, *args, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", counted)
    return calls


@pytest.mark.parametrize(
    ("entries", "stays_public"),
    [
        ({}, False),
        ({"_c_function": is_absent}, False),
        ({"_c_function": is_absent, "_launcher": is_absent}, True),
        ({"_c_function": takes_other_arguments}, True),
    ],
    ids=["lowest", "launcher", "public", "changed"],
)
def test_a_later_launch_gives_what_the_first_did(
    monkeypatch, public_launches, entries, stays_public
):
    for name, stand_in in entries.items():
        monkeypatch.setattr(Launch, name, stand_in)
    run = Runner("triton", "cuda", torch.bfloat16)
    first = run.check(CASE)
    public_launches.clear()
    assert_same(run.check(CASE), first)
    assert bool(public_launches) is stays_public


def test_a_profilers_hook_sees_every_launch(monkeypatch):
    run, launches = Runner("triton", "cuda", torch.bfloat16), []
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", launches.append)
    run.check(CASE)
    in_first_step = len(launches)
    run.check(CASE)
    assert len(launches) == 2 * in_first_step > 0
