"""How close `compat tune` comes to the Hopper table, when that table is hidden from it."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from unittest.mock import patch

import torch

from compat._backends.kernels import configs, operands, tuned
from compat._backends.kernels.launch import forget_plans
from compat._backends.problem import device_at
from compat._backends.tuning import search, trials
from compat._backends.tuning.steps import Step
from compat._backends.tuning.workloads import workload_of
from compat._cli.tune import lines_of

HOPPER = dict(configs.TILES)
# Each of Hopper's rows gives way to what an unknown GPU gets.
HIDDEN = {
    (kernel, access, ""): HOPPER[kernel, "wide" if access == "tma" else access, ""]
    for kernel, access, _ in HOPPER
}


def use(table, is_portable):
    configs.TILES.clear()
    configs.TILES.update(table)
    if is_portable:
        operands.has_ragged_tma = lambda gpu: False


def compare(step, tables, is_portable, device):
    """Each table's median time for a step. Changing tables plans anew, so a turn is many steps."""
    times = {name: [] for name in tables}
    turns, steps = (6, 20) if device.type == "cuda" else (1, 1)
    for turn in range(turns):
        for name in [*tables][turn % len(tables) :] + [*tables][: turn % len(tables)]:
            table, choose = tables[name]
            use(table, is_portable)
            forget_plans()
            with patch.object(configs, "choose", choose):
                step.check(step())
                start = time.perf_counter()
                for _ in range(steps):
                    step()
                trials.synchronize()
                times[name].append(1e3 * (time.perf_counter() - start) / steps)
    return {name: statistics.median(samples) for name, samples in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="?", choices=("tma", "portable"), default="tma")
    parser.add_argument("--shape", default="128,2048,768,8", help="default: qwen3-30b")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--time-limit", type=float, help="default: 300, or 45 if portable")
    options = parser.parse_args()
    is_portable = options.kernels == "portable"
    device = device_at(0 if torch.cuda.is_available() else -1)
    dtype = "bfloat16" if device.type == "cuda" else "float16"  # the interpreter has no BF16
    workload = workload_of(options.shape, options.tokens, dtype, None)

    with tempfile.TemporaryDirectory() as folder:
        os.environ[tuned.ENV_VAR] = f"{folder}/tuning.json"
        hide, start = partial(use, HIDDEN, is_portable), time.monotonic()
        hide()
        result = search.tune(
            [workload],
            options.time_limit or (45 if is_portable else 300),
            lambda text: print(f"{time.monotonic() - start:4.0f} s  {text}", flush=True),
            setup=hide,
        )
        print(*lines_of(result), f"Tuning took {time.monotonic() - start:.0f} s", sep="\n")
        tables = {
            "Hopper table": (HOPPER, configs.default),
            "hidden": (HIDDEN, configs.default),
            "hidden and tuned": (HIDDEN, configs.choose),
        }
        print(
            "\n| Tiles | Forward+backward, ms | Against the table |\n| --- | --- | --- |",
            flush=True,
        )
        times = compare(Step(workload, device), tables, is_portable, device)
        for name, ms in times.items():
            print(f"| {name} | {ms:.2f} | {ms / times['Hopper table']:.3f} |")


if __name__ == "__main__":
    main()
