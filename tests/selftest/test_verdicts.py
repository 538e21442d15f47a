"""Which groups run, and which `--require` insists on."""

from dataclasses import replace

import pytest

import compat
from compat._environment.report import Gpu, Package, TransformerEngine
from compat._selftest.running import (
    GroupResult,
    Outcome,
    Plan,
    chosen,
    coverage_problems,
    machine_problems,
    run_groups,
)

PLANS = [
    Plan("fp8/triton", ("case",), "", "always"),
    Plan("fp8/hipblaslt", ("case",), "", None),
    Plan("grouped_mm/hipblaslt", ("case",), "", "with TE"),
]


def mi355x(te="ready"):
    return replace(
        compat.probe(),
        te=TransformerEngine(te, problem="It lacks hipBLASLt"),
        torch=Package("ready", vendor="rocm"),
        gpus=(Gpu("MI355X", "gfx950", "rocm"),),
    )


def all_passed_but(*skipped):
    return [
        GroupResult(plan, [Outcome("case", "skipped" if plan.name in skipped else "passed", "why")])
        for plan in PLANS
    ]


@pytest.mark.parametrize(
    ("skipped", "te", "is_missed"),
    [
        ("fp8/triton", "absent", True),
        ("fp8/hipblaslt", "ready", False),
        ("grouped_mm/hipblaslt", "ready", True),
        ("grouped_mm/hipblaslt", "absent", False),
    ],
)
def test_a_skipped_group_fails_only_a_run_that_needs_it(skipped, te, is_missed):
    results, report = all_passed_but(skipped), mi355x(te)
    expected = [f"--require rocm needs {skipped}: why"] if is_missed else []
    assert coverage_problems(results, report, "rocm") == expected
    assert coverage_problems(results, report, None) == []


def test_a_run_of_nothing_is_no_pass():
    results = all_passed_but(*(plan.name for plan in PLANS))
    assert coverage_problems(results, mi355x(), None) == ["No case ran"]


def test_the_other_vendor_and_a_broken_te_are_problems():
    assert machine_problems(mi355x(), "rocm") == []
    assert "torch has MI355X" in machine_problems(mi355x(), "cuda")[0]
    assert "It lacks hipBLASLt" in machine_problems(mi355x("broken"), None)[0]


def test_a_case_that_outlasts_the_limit_fails_and_ends_its_group():
    (result,) = run_groups([Plan("lora/torch", ("first", "second"), "", None)], 0.001, jobs=1)
    assert [outcome[1:3] for outcome in result.outcomes] == [
        ("failed", "it hung for 0.001 s"),
        ("skipped", "an earlier case ended the process"),
    ]


def test_groups_are_chosen_by_either_half_of_their_names():
    assert chosen(PLANS, []) == PLANS
    assert chosen(PLANS, ["fp8"]) == PLANS[:2]
    assert chosen(PLANS, ["hipblaslt", "fp8/hipblaslt"]) == PLANS[1:]
    with pytest.raises(ValueError, match="Did you mean 'triton'"):
        chosen(PLANS, ["tritn"])
