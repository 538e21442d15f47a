"""Compiles the Triton kernels for each GPU, with no GPU, in the tiles that dispatch would use.

Fails unless 16-bit kernels use matrix instructions, and all fit their registers and shared memory.
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.kernels import hopper, portable, tiles
from compat._environment.report import Gpu


class Target(NamedTuple):
    triton: GPUTarget
    shared_kib: int
    matrix_instruction: str


TARGETS = {
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64, "v_mfma"),
    "gfx950": Target(GPUTarget("hip", "gfx950", 64), 160, "v_mfma"),
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163, "mma.sync"),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227, "wgmma"),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 227, "tcgen05.mma"),
}
PRODUCTS = ("forward", "forward, few rows", "input gradient", "weight gradient")


class AbsentDriver(NamedTuple):
    """All that Triton asks of a driver while it only compiles."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # keys Triton's cache

    def get_current_stream(self, device):
        return None


def compile_product(arch, access, dtype, name):
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[arch].triton))
    kernels = hopper if access == "tma" else portable
    rows, size = 16 if "few" in name else 1024, 511 if access == "narrow" else 512
    x, weight = torch.empty(rows, size, dtype=dtype), torch.empty(4, size, size, dtype=dtype)
    offs, gpu = (
        torch.empty(4, dtype=torch.int32),
        Gpu(arch, arch, "rocm" if "gfx" in arch else "cuda"),
    )
    problem = Problem(gpu, dtype, rows, 4, size, size)
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *args, **options):
        compiled.append(run(kernel, *args, **{**options, "warmup": True}))

    with patch.object(triton.JITFunction, "run", compile_only):
        if name == "weight gradient":
            kernels.outer(x, x, offs, weight, tiles.for_outer(problem, access))
        elif name == "input gradient":
            kernels.matmul(x, weight, offs, None, x, tiles.for_matmul(problem, access))
        else:
            kernels.matmul(x, weight.mT, offs, x, x, tiles.for_matmul(problem, access))
    return compiled[0]


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"private_segment_fixed_size:\s+(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def check(case):
    arch, access, dtype, name = case
    kernel, target = compile_product(*case), TARGETS[arch]
    shared, spilled = kernel.metadata.shared / 1024, spilled_bytes(kernel)
    on_matrix_units = target.matrix_instruction in (kernel.asm.get("amdgcn") or kernel.asm["ptx"])
    fits = shared <= target.shared_kib and not spilled and (on_matrix_units or dtype.itemsize == 4)
    print(
        f"{'ok' if fits else 'FAILED':6} {arch:6} {access:6} {dtype!s:14} "
        f"{name:17} {shared:3.0f} KiB shared, {spilled} B spilled, matrix units: {on_matrix_units}",
        flush=True,
    )
    return fits


def main():
    cases = [
        *product(TARGETS, ["wide"], [torch.bfloat16, torch.float32], PRODUCTS),
        *product(TARGETS, ["narrow"], [torch.bfloat16], PRODUCTS),
        *product(["sm_90"], ["tma"], [torch.bfloat16], PRODUCTS),
    ]
    with ProcessPoolExecutor() as pool:
        return 0 if all(list(pool.map(check, cases))) else 1


if __name__ == "__main__":
    sys.exit(main())
