"""Gives each group or benchmark a child process. Only the children import torch."""

import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from importlib import import_module
from typing import Any

from compat._environment.isolation import Accident, run_steps
from compat._environment.packages import require_torch
from compat._environment.report import Report
from compat._environment.survey import probe
from compat._selftest.records import GroupResult, Outcome, Plan, Race, Shape, Timing
from compat._utils.errors import InvalidValue, Unavailable, did_you_mean


def in_child(module: str, function: str, *arguments: object) -> Any:
    require_torch("compat selftest")
    return getattr(import_module(f"compat._selftest.{module}"), function)(*arguments)


def survey(timeout: float) -> tuple[Report, list[Plan]]:
    found = run_steps({"report": probe, "plan": partial(in_child, "groups", "plan")}, timeout)
    for each in found.values():
        if isinstance(each, Accident):
            raise Unavailable(
                f"No case could start: {each.description.rstrip('.')}. `compat doctor` says more."
            )
    return found["report"], found["plan"]


def chosen(plans: list[Plan], words: Sequence[str]) -> list[Plan]:
    """A word is a group's name, or either half of one."""
    known = {plan.name: {plan.name, *plan.name.split("/")} for plan in plans}
    every = sorted({word for each in known.values() for word in each})
    for word in words:
        if word not in every:
            halves = ", ".join(each for each in every if "/" not in each)
            hint = did_you_mean(word, every)
            raise InvalidValue(f"{word!r} names no group.{hint} The names are made of {halves}.")
    return [plan for plan in plans if not words or known[plan.name].intersection(words)]


def run_groups(plans: list[Plan], timeout: float, jobs: int) -> Iterator[GroupResult]:
    """In the order in which they end."""
    pool = ThreadPoolExecutor(jobs)
    try:
        started = [pool.submit(_run_group, plan, timeout) for plan in plans]
        yield from (each.result() for each in as_completed(started))
    finally:
        pool.shutdown(cancel_futures=True)


def _run_group(plan: Plan, timeout: float) -> GroupResult:
    if plan.obstacle:
        return GroupResult(plan, [Outcome(case, "skipped", plan.obstacle) for case in plan.cases])
    steps = {case: partial(in_child, "groups", "run_case", plan.name, case) for case in plan.cases}
    start = time.perf_counter()
    ended = run_steps(steps, timeout)
    outcomes = [
        Outcome(case, "failed", each.description) if isinstance(each, Accident) else each
        for case, each in ended.items()
    ]
    # Not tried in a new child: a backend that hangs would cost the time limit for each.
    left = plan.cases[len(ended) :]
    outcomes += [Outcome(case, "skipped", "an earlier case ended the process") for case in left]
    return GroupResult(plan, outcomes, time.perf_counter() - start)


def machine_problems(report: Report, vendor: str | None) -> list[str]:
    problems = []
    if report.te.state == "broken":
        problems.append(f"Transformer Engine is broken. {report.te.problem}")
    if vendor and not (report.torch.vendor == vendor and report.gpus):
        found = report.gpus[0].name if report.gpus and report.torch.vendor else "no GPU"
        problems.append(f"--require {vendor} needs that vendor's GPU, and torch has {found}")
    return problems


def coverage_problems(results: list[GroupResult], report: Report, vendor: str | None) -> list[str]:
    """What should have run, and did not."""
    skipped = [result for result in results if result.status == "skipped"]
    needs = ("always",) if report.te.state == "absent" else ("always", "with TE")
    problems = [
        f"--require {vendor} needs {result.plan.name}: {result.outcomes[0].reason}"
        for result in skipped
        if vendor and result.plan.needed in needs
    ]
    return problems or (["No case ran"] if len(skipped) == len(results) else [])


_ROUNDS = 3


def race(shape: Shape, timeout: float) -> Race:
    (found,) = run_steps({"": partial(in_child, "bench", "explain", shape)}, timeout).values()
    if isinstance(found, Accident):
        raise Unavailable(f"The operands of {shape} could not be made: {found.description}")
    auto, obstacles = found
    timings = {name: Timing("skipped", "; ".join(each)) for name, each in obstacles.items() if each}
    while pending := [name for name in obstacles if name not in timings]:
        timings |= _rounds(shape, pending, timeout)
    return Race(shape, auto, {name: timings[name] for name in obstacles})


def _rounds(shape: Shape, backends: list[str], timeout: float) -> dict[str, Timing]:
    """Each backend's medians; or only the failure of one, which spoils its process."""
    # They take turns, since a GPU at its power limit slows down as it warms up.
    steps = {
        f"{name}/{turn}": partial(in_child, "bench", "measure", shape, name)
        for turn in range(_ROUNDS)
        for name in backends[turn:] + backends[:turn]
    }
    ended = run_steps(steps, timeout)
    step, last = list(ended.items())[-1]
    if isinstance(last, Accident):
        return {step.partition("/")[0]: Timing("failed", last.description)}
    turns = {name: [ended[f"{name}/{turn}"] for turn in range(_ROUNDS)] for name in backends}
    return {
        name: Timing(
            "passed",
            forward_ms=statistics.median(each.forward_ms for each in timings),
            training_ms=statistics.median(each.training_ms for each in timings),
        )
        for name, timings in turns.items()
    }
