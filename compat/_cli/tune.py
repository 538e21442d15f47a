"""Time tile configs and backends on this GPU, and keep the fastest for later processes."""

import argparse
import json
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from compat._backends.kernels import tuned
from compat._backends.tuning.workloads import workload_of
from compat._cli.common import PlainConsole, check_writable, positive_int, seconds
from compat._environment.packages import load_package
from compat._quant.formats import WEIGHT_FORMATS
from compat._utils.errors import FileFailure, printable

if TYPE_CHECKING:
    from compat._backends.tuning.search import Result

_JSON_VERSION = 1
_MAX_REASON = 400  # characters; a compiler's error can fill pages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="a model's config.json or its folder; EXPERTS,HIDDEN,INNER,TOP_K for an expert block; "
        "or EXPERTS,K,N for grouped_mm",
    )
    add(
        "--tokens",
        type=positive_int,
        default=8192,
        metavar="N",
        help="tokens in a step, or rows for grouped_mm (default: 8192)",
    )
    add("--dtype", choices=("bfloat16", "float16"), default="bfloat16", help="(default: bfloat16)")
    add("--format", choices=tuple(WEIGHT_FORMATS), help="tune for weights quantized to this")
    add(
        "--time-limit",
        type=seconds,
        default=300,
        metavar="SECONDS",
        help="stop by then, and keep what was found (default: 300)",
    )


def run(options: argparse.Namespace) -> int:
    start, errors = time.monotonic(), PlainConsole(stderr=True)
    settings = (options.tokens, options.dtype, options.format)
    workloads = [workload_of(target, *settings) for target in options.targets]
    tuned.machines()  # raises for a file that could not be added to
    check_writable(tuned.path().parent, f"Set {tuned.ENV_VAR} to a file in")
    for name in ("torch", "triton"):
        if (state := load_package(name).state) != "ready":
            errors.print(f"compat tune needs {name}, which is {state}. `compat doctor` says more.")
            return 1
    from compat._backends.tuning.search import tune  # which needs both

    def say(text: str) -> None:
        errors.print(f"{time.monotonic() - start:4.0f} s  {printable(text)}", soft_wrap=True)

    try:
        result = tune(workloads, start + options.time_limit - time.monotonic(), say)
    except FileFailure as error:
        errors.print(printable(f"compat tune: {error}"), soft_wrap=True)
        return 1
    if options.json:
        print(_as_json(result, time.monotonic() - start))
    else:
        print("\n".join(map(printable, lines_of(result))))
    return 1 if result.problems else 0


def lines_of(result: "Result") -> list[str]:
    lines = []
    width = max((len(outcome.subject) for outcome in result.outcomes), default=0)
    for subject, choice, ms, default_ms, count in result.outcomes:
        gain = "the default failed" if default_ms is None else f"{default_ms / ms:.2f}x"
        lines.append(f"{subject:{width}}  {ms:7.3f} ms  {gain}  of {count:2}  {choice}")
    by_cause = defaultdict(list)
    for drop in result.dropped:
        by_cause["".join(c for c in drop.reason if c.isalpha())[:40]].append(drop)
    for drops in by_cause.values():
        subject, candidate, reason = drops[0]
        reason, half = " ".join(reason.split()), _MAX_REASON // 2
        reason = reason if len(reason) <= _MAX_REASON else f"{reason[:half]} ... {reason[-half:]}"
        lines.append(f"Dropped {len(drops)}, such as {candidate or 'all'} for {subject}: {reason}")
    if not result.is_complete:
        lines.append("The time ran out. A second run reuses these compiles, and gets further.")
    if result.outcomes and tuned.exists():
        gpu, triton = result.machine["gpu"], result.machine["triton"]
        lines.append(f"New processes use {tuned.path()} on {gpu} with Triton {triton}.")
    return lines + result.problems


def _as_json(result: "Result", elapsed: float) -> str:
    document = {
        "format_version": _JSON_VERSION,
        "path": str(tuned.path()),
        "gpu": result.machine.get("gpu"),
        "triton": result.machine.get("triton"),
        "seconds": elapsed,
        "complete": result.is_complete,
        "results": [outcome._asdict() for outcome in result.outcomes],
        "dropped": [drop._asdict() for drop in result.dropped],
        "problems": result.problems,
    }
    return json.dumps(document, indent=2)
