"""A run as tables, printed a row at a time, and as JSON and JUnit."""

import json
import re
from collections import Counter, defaultdict
from xml.etree import ElementTree

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from compat import __version__
from compat._environment.report import Report
from compat._selftest.running import Bench, GroupResult, Outcome, Run, Status
from compat._utils.errors import printable, printable_lines

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}
_COUNTED: tuple[Status, ...] = ("passed", "failed", "skipped")
_MAX_FAILURES = 5  # of one group; after a fault on the GPU, all its later cases fail alike
_JSON_VERSION = 1
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def show_machine(report: Report, console: Console) -> None:
    facts = report.facts
    for name in ("gpus", "torch", "triton", "te", "blas"):
        console.print(f"{name:8}{printable(facts[name])}")
    console.print()


def show_header(console: Console) -> None:
    console.print(_row("Group", "Result", "Passed", "Failed", "Skipped", "Seconds"), style="bold")


def show_group(result: GroupResult, console: Console) -> None:
    counts = (len(result.having(status)) or "" for status in _COUNTED)
    seconds = f"{result.seconds:.0f}" if result.seconds else ""
    console.print(
        _row(result.plan.name, result.status, *counts, seconds), style=_STYLES[result.status]
    )


def show_bench(bench: Bench, console: Console) -> None:
    console.print(f"{bench.shape!s:34}{'Forward':>12}{'And backward':>14}", style="bold")
    for name, timing in bench.timings.items():
        if timing.status == "passed":
            marks = ["auto"] * (name == bench.auto) + ["fastest"] * (name == bench.fastest)
            text = f"{timing.forward_ms:23.3f} ms{timing.training_ms:11.3f} ms  {', '.join(marks)}"
        else:
            text = f"{timing.status}: {printable_lines(timing.reason)}"
        console.print(f"  {name:18}{text}".rstrip(), style=_STYLES[timing.status], soft_wrap=True)
    console.print()


def show_ending(run: Run, console: Console) -> None:
    skipped: dict[str, Counter[str]] = defaultdict(Counter)
    for result in run.groups:
        for outcome in result.having("skipped"):
            skipped[printable_lines(outcome.reason)][result.plan.name] += 1
    for reason, groups in skipped.items():
        console.print(Text.assemble("\n", (f"Skipped {groups.total()}", "yellow"), f": {reason}"))
        console.print(Padding.indent(", ".join(groups), 2), style="dim")
    for result in run.groups:
        failures = result.having("failed")
        for outcome in failures[:_MAX_FAILURES]:
            _show_failure(f"{result.plan.name} {outcome.name}", outcome.reason, console)
        if failures[_MAX_FAILURES:]:
            console.print(f"\n{len(failures) - _MAX_FAILURES} more failed in {result.plan.name}.")
    for problem in run.problems:
        _show_failure("Failed", problem, console)
    counts = (f"{sum(len(g.having(kind)) for g in run.groups)} {kind}" for kind in _COUNTED)
    tally = f": {', '.join(counts)}" if run.groups else ""
    verdict = "Passed" if run.passed else "Failed"
    console.print(f"\n{verdict} in {run.seconds:.0f} s{tally}.", style=_STYLES[verdict.lower()])


def _show_failure(title: str, reason: str, console: Console) -> None:
    console.print(Text.assemble("\n", (title, "bold red"), f": {printable_lines(reason)}"))


def _row(name: str, status: str, *numbers: object) -> str:
    return (f"{name:30}{status:8}" + "".join(f"{number:>9}" for number in numbers)).rstrip()


def files_of(run: Run) -> dict[str, bytes]:
    if run.is_bench:
        return {"bench.json": as_json(run).encode()}
    return {"selftest.json": as_json(run).encode(), "selftest.xml": as_junit(run)}


def as_json(run: Run) -> str:
    document: dict[str, object] = {
        "format_version": _JSON_VERSION,
        "compat": __version__,
        "machine": run.report and run.report.facts,
        "passed": run.passed,
        "seconds": run.seconds,
        "problems": run.problems,
    }
    if run.is_bench:
        document["shapes"] = [
            bench.shape._asdict()
            | {"auto": bench.auto, "fastest": bench.fastest}
            | {"backends": {name: timing._asdict() for name, timing in bench.timings.items()}}
            for bench in run.benches
        ]
    else:
        document["groups"] = [
            {"name": result.plan.name, "status": result.status, "seconds": result.seconds}
            | {"cases": [outcome._asdict() for outcome in result.outcomes]}
            for result in run.groups
        ]
    return json.dumps(document, indent=2)


def as_junit(run: Run) -> bytes:
    suites = {result.plan.name: result.outcomes for result in run.groups}
    # Or a CI system that reads only this file would call the run green.
    if run.problems:
        suites["machine"] = [Outcome("requirements", "failed", "\n".join(run.problems))]
    root = ElementTree.Element("testsuites", name="compat selftest", time=f"{run.seconds:.3f}")
    for name, outcomes in suites.items():
        statuses = [outcome.status for outcome in outcomes]
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=name,
            tests=str(len(outcomes)),
            failures=str(statuses.count("failed")),
            errors="0",
            skipped=str(statuses.count("skipped")),
            time=f"{sum(outcome.seconds for outcome in outcomes):.3f}",
        )
        for outcome in outcomes:
            case = ElementTree.SubElement(
                suite, "testcase", classname=name, name=outcome.name, time=f"{outcome.seconds:.3f}"
            )
            if outcome.status != "passed":
                tag = "failure" if outcome.status == "failed" else "skipped"
                detail = ElementTree.SubElement(
                    case, tag, message=_NOT_IN_XML.sub("", outcome.reason)
                )
                detail.text = _NOT_IN_XML.sub("", outcome.traceback)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
