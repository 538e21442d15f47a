"""Check every backend and format, LoRA and checkpoints on this GPU; or time the backends."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import get_args

from rich.console import Console

from compat._cli.common import PlainConsole, check_writable, positive_int, seconds
from compat._environment.report import Vendor
from compat._quant.formats import WEIGHT_FORMATS
from compat._selftest import reporting, running
from compat._selftest.running import Run, Shape
from compat._utils.atomic import replace_files
from compat._utils.errors import FileFailure, InvalidValue, Unavailable, printable

_PRECISIONS = ("bfloat16", "float16", "float32", *WEIGHT_FORMATS)
# The up projections of Qwen3-30B at 8192 and 512 tokens, of gpt-oss-20b and of Mixtral.
_DEFAULT_SHAPES = (
    Shape(128, 2048, 1536, 65536),
    Shape(128, 2048, 1536, 4096),
    Shape(32, 2880, 5760, 32768),
    Shape(8, 4096, 28672, 16384),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "groups",
        nargs="*",
        metavar="GROUP",
        help="such as lora, triton or fp8/triton (default: all)",
    )
    add("--require", choices=get_args(Vendor), help="fail unless this vendor's paths really ran")
    add("--report", type=Path, metavar="FOLDER", help="write the results as JSON and JUnit there")
    add(
        "--timeout",
        type=seconds,
        default=180,
        metavar="SECONDS",
        help="how long one case may take before it counts as a hang (default: 180)",
    )
    add("--jobs", type=positive_int, metavar="N", help="groups to run at once (default: up to 8)")
    add(
        "--bench",
        type=_shape,
        nargs="*",
        metavar="E,K,N,ROWS[,PRECISION]",
        help=f"time the backends on these shapes instead, in one of {', '.join(_PRECISIONS)}",
    )


def run(options: argparse.Namespace) -> int:
    is_bench = options.bench is not None
    if is_bench and (options.groups or options.jobs):
        raise InvalidValue("--bench times one backend at a time, and takes no GROUP or --jobs.")
    if options.report:
        check_writable(options.report, "--report takes")
    # With JSON on stdout, the table still shows how far a long run has got.
    console = PlainConsole(stderr=options.json)
    start, record = time.perf_counter(), Run(is_bench)
    try:
        _run_into(record, options, console)
    except Unavailable as error:
        record.problems.append(str(error))
    record.seconds = time.perf_counter() - start
    # The files come first, so that a pipe that has closed does not lose them.
    is_written = options.report is None or _write_report(record, options.report)
    reporting.show_ending(record, console)
    if options.json:
        print(reporting.as_json(record))
    return 0 if record.passed and is_written else 1


def _write_report(record: Run, folder: Path) -> bool:
    try:
        replace_files(folder, reporting.files_of(record))
    except FileFailure as error:
        print(printable(f"compat selftest: {error}"), file=sys.stderr)
        return False
    return True


def _run_into(record: Run, options: argparse.Namespace, console: Console) -> None:
    """Run the groups or the benchmarks, and record and show each result as it comes."""
    report, plans = running.survey(options.timeout)
    plans = running.chosen(plans, options.groups)
    record.report, record.problems = report, running.machine_problems(report, options.require)
    reporting.show_machine(report, console)
    if options.require and record.problems:
        return
    if record.is_bench:
        for shape in options.bench or _DEFAULT_SHAPES:
            record.benches.append(running.run_bench(shape, options.timeout))
            reporting.show_bench(record.benches[-1], console)
        return
    jobs = options.jobs or min(8, os.cpu_count() or 1)
    reporting.show_header(console)
    for result in running.run_groups(plans, options.timeout, jobs):
        record.groups.append(result)
        reporting.show_group(result, console)
    record.groups.sort(key=lambda result: plans.index(result.plan))
    record.problems += running.coverage_problems(record.groups, report, options.require)


def _shape(text: str) -> Shape:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) not in (4, 5) or not {*parts[4:]} <= {*_PRECISIONS}:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no shape. Give experts, K, N and the rows of all experts together, as in "
            f"128,2048,1536,65536, and if you like one of {', '.join(_PRECISIONS)}"
        )
    experts, k, n, rows = map(positive_int, parts[:4])
    return Shape(experts, k, n, rows, *parts[4:])
