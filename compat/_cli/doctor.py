"""Show what is installed, what can run, and how to fix what is broken."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from compat._backends.kernels import tuned
from compat._cli.common import PlainConsole, seconds
from compat._cli.examination import Examination, examine
from compat._environment.report import Package, Report
from compat._utils.errors import printable, printable_lines

_TITLES = {
    "te": "Transformer Engine",
    "torch": "torch",
    "triton": "Triton",
    "transformers": "transformers",
    "peft": "PEFT",
    "flash_attn": "flash-attn",
    "megatron_core": "Megatron Core",
}
_STYLES = {"ready": "green", "broken": "bold red", "absent": "dim"}
_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=120,
        metavar="SECONDS",
        help="how long one import or query may take before it counts as a hang (default: 120)",
    )


def run(options: argparse.Namespace) -> int:
    with PlainConsole(stderr=True).status("Importing what is installed"):
        examination = examine(options.timeout)
    if options.json:
        print(_as_json(examination))
    else:
        _show(examination, PlainConsole())
    return 1 if examination.findings else 0


def _as_json(examination: Examination) -> str:
    document = {
        "format_version": _JSON_VERSION,
        **asdict(examination.report),
        "fingerprint": examination.report.fingerprint,
        "grouped_gemm": examination.backends,
        "tuning": _tuning(examination.report),
        "capabilities": {name: asdict(answer) for name, answer in examination.capabilities.items()},
        "faults": [
            {"capability": fault.capability, "summary": fault.summary, "source": fault.source}
            for fault in examination.faults
        ],
        "findings": [finding._asdict() for finding in examination.findings],
    }
    return json.dumps(document, indent=2, default=str)


def _show(examination: Examination, console: Console) -> None:
    report = examination.report
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Python", str(report.python))
    for name, heading in _TITLES.items():
        package = getattr(report, name)
        table.add_row(heading, _describe(package))
        for part in getattr(package, "distributions", ()):
            table.add_row("", Text(printable(f"{part.name} {part.version}"), "dim"))
    table.add_row("BLAS", f"{report.blas.name} {report.blas.version or ''}" if report.blas else "-")
    table.add_row("cuDNN", str(report.cudnn or "-"))
    for index, gpu in enumerate(report.gpus):
        table.add_row(f"GPU {index}", f"{gpu.name} ({gpu.arch})")
    if not report.gpus:
        table.add_row("GPU", "none")
    table.add_row("Fingerprint", report.fingerprint)
    if tuning := _tuning(report):
        if tuning["applies"]:
            counts = f"{tuning['tiles']} tile configs, {tuning['backends']} backend choices"
            table.add_row("Tuning", printable(f"{tuning['path']} applies: {counts}"))
        if tuning["problem"]:
            table.add_row("Tuning", Text(printable(tuning["problem"]), "yellow"))
    _add_verdicts(table, "grouped_mm in BF16", examination.backends)
    answers = examination.capabilities.items()
    _add_verdicts(table, "Capabilities", {name: () if a else (a.reason,) for name, a in answers})
    console.print(table)

    for fault in examination.faults:
        title = (f"Known fault in {fault.capability}", "yellow")
        console.print(Text.assemble("\n", title, f": {fault.summary} ({fault.source})"))
    for subject, problem, remedy in examination.findings:
        title = (_TITLES.get(subject, subject), "bold red")
        # Unwrapped, so that paths and commands can be pasted.
        console.print(Text.assemble("\n", title, f": {printable_lines(problem)}"), soft_wrap=True)
        console.print(f"To fix it:\n  {printable(remedy)}", soft_wrap=True)
    if not examination.findings:
        console.print("\nNothing is broken.")


def _tuning(report: Report) -> dict[str, Any] | None:
    """What the tuning file has for the first GPU, if there are both."""
    if not (report.gpus and tuned.exists()):
        return None
    machine = {"gpu": report.gpus[0].name, "triton": str(report.triton.version)}
    path, tiles, backends, problem = tuned.read(machine)
    return {
        "path": str(path),
        "applies": bool(tiles or backends or not problem),
        "tiles": len(tiles),
        "backends": len(backends),
        "problem": problem,
    }


def _add_verdicts(table: Table, title: str, verdicts: dict[str, tuple[str, ...]]) -> None:
    if verdicts:
        table.add_row()
        table.add_row(title)
    for name, obstacles in verdicts.items():
        # A finding below gives the rest.
        brief = printable("; ".join(obstacle.partition(". ")[0] for obstacle in obstacles))
        table.add_row(f"  {name}", Text(f"no: {brief}", "dim") if brief else Text("runs", "green"))


def _describe(package: Package) -> Text:
    details = ", ".join(str(detail) for detail in (package.version, package.vendor) if detail)
    state = (package.state, _STYLES.get(package.state, ""))
    return Text.assemble(state, f" ({details})" if details else "")
