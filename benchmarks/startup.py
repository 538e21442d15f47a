"""What it costs to start: the import, a repeated `resolve`, and a first `grouped_mm` on a GPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import compat

IMPORT = "from time import perf_counter as now; t = now(); import {}; print(now() - t)"
FIRST_CALL = """
from time import perf_counter as now
import torch, workloads
step = workloads.compat_step(workloads.make_operands(workloads.Shape{}), "auto")
torch.cuda.synchronize()
t = now(); step(); torch.cuda.synchronize(); print(now() - t)
"""
FIRST_RESOLVE = """
from time import perf_counter as now
import compat
compat.probe()
t = now(); compat.resolve("QuantizedTensor", None); print(now() - t)
"""
# The first compiles the Triton kernels; on Hopper the second imports TE instead.
FIRST_CALL_SHAPES = {
    "qwen3-30b": (128, 2048, 1536, 8, 8192),
    "mixtral at 16384 tokens": (8, 4096, 28672, 2, 16384),
}


def seconds_in_new_process(code, **variables):
    environment = os.environ | variables
    command = [sys.executable, "-c", code]
    return float(subprocess.check_output(command, env=environment, cwd=Path(__file__).parent))


def main():
    for module in ("compat", "narwhals"):
        times = [seconds_in_new_process(IMPORT.format(module)) for _ in range(11)]
        print(f"import {module}: {statistics.median(times) * 1e3:.1f} ms")

    took = seconds_in_new_process(FIRST_RESOLVE)
    print(f"first resolve, which loads the catalogue: {took * 1e3:.0f} ms")
    found = compat.resolve("QuantizedTensor", None) is not None
    calls = ["'QuantizedTensor'", "'FP8GlobalStateManager.FP8_ENABLED'"] if found else []
    for arguments in [*calls, "'MXFP4BlockScaling', None"]:
        timer = timeit.Timer(f"compat.resolve({arguments})", globals={"compat": compat})
        print(f"resolve({arguments}): {statistics.median(timer.repeat(9, 10**5)) * 1e4:.0f} ns")

    if compat.probe().torch.vendor and compat.probe().gpus:
        for title, shape in FIRST_CALL_SHAPES.items():
            with tempfile.TemporaryDirectory() as cache:
                took = seconds_in_new_process(FIRST_CALL.format(shape), TRITON_CACHE_DIR=cache)
            print(f"first forward and backward on {title}, cold cache: {took:.1f} s")


if __name__ == "__main__":
    main()
