"""The parent's side: a child process for each group or benchmark, and what they send back."""

import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, Literal, NamedTuple

from compat._environment.isolation import Crash, run_steps
from compat._environment.packages import require_torch
from compat._environment.report import Report
from compat._environment.survey import probe
from compat._utils.errors import InvalidValue, Unavailable, did_you_mean

Status = Literal["passed", "failed", "skipped"]
Need = Literal["always", "with TE"] | None  # when `--require` insists on a group
_ROUNDS = 3


class Plan(NamedTuple):
    name: str
    cases: tuple[str, ...]
    obstacle: str  # empty if it can run
    needed: Need


class Outcome(NamedTuple):
    name: str
    status: Status
    reason: str = ""
    seconds: float = 0.0
    traceback: str = ""


class GroupResult(NamedTuple):
    plan: Plan
    outcomes: list[Outcome]
    seconds: float = 0.0

    def having(self, status: Status) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    @property
    def status(self) -> Status:
        return (
            "failed" if self.having("failed") else "passed" if self.having("passed") else "skipped"
        )


class Shape(NamedTuple):
    """For `--bench`. `precision` is a dtype's name, or the format of a quantized weight."""

    experts: int
    k: int
    n: int
    rows: int
    precision: str = "bfloat16"

    def __str__(self) -> str:
        return ",".join(map(str, self))


class Timing(NamedTuple):
    status: Status
    reason: str = ""
    forward_ms: float | None = None
    training_ms: float | None = None


class Bench(NamedTuple):
    shape: Shape
    auto: str | None
    timings: dict[str, Timing]

    @property
    def fastest(self) -> str | None:
        times = {name: t.training_ms for name, t in self.timings.items() if t.training_ms}
        return min(times, key=times.__getitem__, default=None)


@dataclass
class Run:
    is_bench: bool
    report: Report | None = None
    groups: list[GroupResult] = field(default_factory=list)
    benches: list[Bench] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # beside the cases that failed
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        timings = (timing for bench in self.benches for timing in bench.timings.values())
        statuses = [
            *(group.status for group in self.groups),
            *(timing.status for timing in timings),
        ]
        return not self.problems and "failed" not in statuses


def in_child(function: str, *arguments: object) -> Any:
    require_torch("compat selftest")
    return getattr(import_module("compat._selftest.groups"), function)(*arguments)


def survey(timeout: float) -> tuple[Report, list[Plan]]:
    found = run_steps({"report": probe, "plan": partial(in_child, "plan")}, timeout)
    for result in found.values():
        if isinstance(result, Crash):
            raise Unavailable(
                f"No case could start: {result.description.rstrip('.')}. `compat doctor` says more."
            )
    return found["report"], found["plan"]


def chosen(plans: list[Plan], words: Sequence[str]) -> list[Plan]:
    """The plans that `words` name. A word is a group's name, or either half of one."""
    known = {plan.name: {plan.name, *plan.name.split("/")} for plan in plans}
    every = sorted({word for aliases in known.values() for word in aliases})
    for word in words:
        if word not in every:
            halves = ", ".join(word for word in every if "/" not in word)
            hint = did_you_mean(word, every)
            raise InvalidValue(f"{word!r} names no group.{hint} The names are made of {halves}.")
    return [plan for plan in plans if not words or known[plan.name].intersection(words)]


def run_groups(plans: list[Plan], timeout: float, jobs: int) -> Iterator[GroupResult]:
    """Yield each group's result as it ends."""
    pool = ThreadPoolExecutor(jobs)
    try:
        started = [pool.submit(_run_group, plan, timeout) for plan in plans]
        yield from (future.result() for future in as_completed(started))
    finally:
        pool.shutdown(cancel_futures=True)


def _run_group(plan: Plan, timeout: float) -> GroupResult:
    if plan.obstacle:
        return GroupResult(plan, [Outcome(case, "skipped", plan.obstacle) for case in plan.cases])
    steps = {case: partial(in_child, "run_case", plan.name, case) for case in plan.cases}
    start = time.perf_counter()
    ended = run_steps(steps, timeout)
    outcomes = [
        Outcome(case, "failed", result.description) if isinstance(result, Crash) else result
        for case, result in ended.items()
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


def run_bench(shape: Shape, timeout: float) -> Bench:
    """Time every backend that can run this shape."""
    (found,) = run_steps({"": partial(in_child, "explain", shape)}, timeout).values()
    if isinstance(found, Crash):
        raise Unavailable(f"The operands of {shape} could not be made: {found.description}")
    auto, obstacles = found
    timings = {name: Timing("skipped", "; ".join(why)) for name, why in obstacles.items() if why}
    while pending := [name for name in obstacles if name not in timings]:
        timings |= _rounds(shape, pending, timeout)
    return Bench(shape, auto, {name: timings[name] for name in obstacles})


def _rounds(shape: Shape, backends: list[str], timeout: float) -> dict[str, Timing]:
    """Each backend's median times. If one fails, only that failure, since it ends the process."""
    # They take turns, since a GPU at its power limit slows down as it warms up.
    steps = {
        f"{name}/{turn}": partial(in_child, "measure", shape, name)
        for turn in range(_ROUNDS)
        for name in backends[turn:] + backends[:turn]
    }
    ended = run_steps(steps, timeout)
    step, last = list(ended.items())[-1]
    if isinstance(last, Crash):
        return {step.partition("/")[0]: Timing("failed", last.description)}
    turns = {name: [ended[f"{name}/{turn}"] for turn in range(_ROUNDS)] for name in backends}
    return {
        name: Timing(
            "passed",
            forward_ms=statistics.median(timing.forward_ms for timing in timings),
            training_ms=statistics.median(timing.training_ms for timing in timings),
        )
        for name, timings in turns.items()
    }
