"""What passes between the command and its child processes. None of it needs torch."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from compat._environment.report import Report

Status = Literal["passed", "failed", "skipped"]
Need = Literal["always", "with TE"] | None  # when `--require` insists on a group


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
