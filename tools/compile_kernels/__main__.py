"""Compiles the kernels for each GPU, and checks their instructions, registers and memory."""

import argparse
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import triton

from tools.compile_kernels import checks, coverage, launches
from tools.compile_kernels.targets import TARGETS


def check(launch):
    try:
        kernel = launch.compile()
    except Exception as error:  # so that one run shows every failure
        faults, usage = [f"it does not compile: {error}"], ""
    else:
        faults = list(checks.faults(launch, kernel))
        usage = f"{kernel.metadata.shared / 1024:.0f} KiB, {checks.spilled_bytes(kernel)} B spilled"
    lines = [f"{'FAILED' if faults else 'ok':6} {launch.configuration:72} {usage}", *faults]
    if faults:
        lines.append(" ".join(f"{name}={value}" for name, value in launch.arguments.items()))
    print(*lines, sep="\n       ", flush=True)
    return not faults


def main():
    parser = argparse.ArgumentParser("python -m tools.compile_kernels", description=__doc__)
    parser.add_argument("words", nargs="*", help="compile only configurations that have them all")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    # Triton 3.4 wants ROCm's linker, but nothing here is loaded.
    os.environ.setdefault("TRITON_HIP_LLD_PATH", shutil.which("true"))

    # Recording has processes of its own: a launch that Triton has compiled is not reported.
    with ProcessPoolExecutor(options.workers) as pool:
        recorded = dict(zip(TARGETS, pool.map(launches.record, TARGETS), strict=True))
    picked, gaps = [], []
    for arch, found in recorded.items():
        own = list(launches.pick(found))
        gaps += [f"{name} on {arch}" for name in coverage.gaps(TARGETS[arch].gpu, own)]
        own += launches.under_te_knobs(own, every="te-knobs" in options.words)
        picked += [one for one in own if all(word in one.configuration for word in options.words)]
    if not picked:
        parser.error(f"no configuration has all of {options.words}; run it with none to list them")
    with ProcessPoolExecutor(options.workers) as pool:
        failures = list(pool.map(check, picked)).count(False)

    for gap in gaps:
        print(f"FAILED no case launches {gap}. Add one to cases.py, or a rule to coverage.py.")
    print(
        f"Triton {triton.__version__}: {len({one.configuration for one in picked})} "
        f"configurations in {len(picked)} compiles, {failures} failed, {len(gaps)} not covered"
    )
    return 1 if failures or gaps else 0


if __name__ == "__main__":
    sys.exit(main())
