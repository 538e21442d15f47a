"""Compiles the Triton kernels for each GPU, with no GPU, in the tiles that dispatch would use.

Fails unless 16-bit kernels use matrix instructions, and all fit their registers and shared memory.
It also fails on a Hopper product that Triton would leave in a race.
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

import compat
from compat._backends.experts import passes
from compat._backends.experts.gates import Gate
from compat._backends.experts.kernels.gate_pass import gate_pass
from compat._backends.grouped_gemm.backend import Problem
from compat._backends.grouped_gemm.kernels import hopper, portable, tiles
from compat._backends.grouped_gemm.kernels.launching import Launcher
from compat._backends.lora import products
from compat._backends.quantized import multiplying, packed
from compat._environment.report import Gpu


class Target(NamedTuple):
    triton: GPUTarget
    shared_kib: int
    matrix_instruction: str
    scaled_instruction: str = "none"


TARGETS = {
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64, "v_mfma"),
    "gfx950": Target(GPUTarget("hip", "gfx950", 64), 160, "v_mfma", "v_mfma_scale"),
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163, "mma.sync"),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227, "wgmma"),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 227, "tcgen05.mma", "block_scale"),
}
PRODUCTS = ("forward", "forward, few rows", "input gradient", "weight gradient")
# The gate, whether the weights are transposed, and the rank.
BLOCKS = {
    "SwiGLU block": (Gate("silu", "halves"), False, 16),
    "gpt-oss block": (Gate("silu", "interleaved", 7.0, 1.702, 1.0), True, 64),
}
# The format, whether the sum runs along its blocks, and the rank of a low-rank term.
QUANTIZED = {
    f"{format} {name}": (format, *settings)
    for format in ("fp8", "mxfp8", "nvfp4")
    for name, settings in {"forward": (True, 16), "gradient": (False, 16), "few": (True, 0)}.items()
}
ADAPTERS = {f"adapter, rank {rank}": rank for rank in (3, 16, 32, 64)}  # which only Hopper runs


class AbsentDriver(NamedTuple):
    """All that Triton asks of a driver while it only compiles."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # keys Triton's cache

    def get_current_stream(self, device):
        return None


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def launch_product(problem, access, name):
    kernels = hopper if access == "tma" else portable
    x, weight = (
        empty(problem.rows, problem.k, dtype=problem.dtype),
        empty(4, problem.k, problem.n, dtype=problem.dtype),
    )
    offs = empty(4, dtype=torch.int32)
    if name == "weight gradient":
        kernels.outer(x, x, offs, weight, tiles.for_outer(problem, access))
    elif name == "input gradient":
        kernels.matmul(x, weight, offs, None, x, tiles.for_matmul(problem, access))
    else:
        kernels.matmul(x, weight.mT, offs, x, x, tiles.for_matmul(problem, access))


def launch_block(problem, access, name):
    """A whole step of the fused block, with LoRA, through the passes that really run it."""
    gate, is_transposed, rank = BLOCKS[name]
    size = problem.k
    shapes = [
        (2 * size, size),
        (rank, size),
        (2 * size, rank),
        (size, size),
        (rank, size),
        (size, rank),
    ]
    up, *rest = (empty(4, *(shape[::-1] if is_transposed else shape)) for shape in shapes)
    held = passes.Parameters(up, empty(4, 2 * size), *rest)
    x, options = empty(64, size), passes.Options(gate, is_transposed, 2.0, 2.0)
    with (
        patch.object(Problem, "of", lambda *_: problem),
        patch.object(passes, "has_ragged_tma", lambda _: access == "tma"),
        patch.object(passes, "_launcher", Launcher()),
    ):
        index = empty(64, 2, dtype=torch.int64)
        _, route, kept = passes.forward(x, index, empty(64, 2), held, options, True)
        needs = [True, True, False, True, True, True, False, True, True]
        passes.backward(x, x, held, route, kept, options, needs, True)


def launch_adapter(problem, _, name):
    rank, size = ADAPTERS[name], problem.k
    x, a, b = empty(64, size), empty(rank, size), empty(size, rank)
    plan, low = products.Plan(x.device, size, rank), empty(64, rank)
    products.add_(plan, x, low, b, True, 2.0)
    products.add_(plan, x, low, a, False, 1.0)
    products.gradients(plan, x, low, b, 2.0)


def launch_quantized(problem, access, name):
    (format, along_blocks, rank), gpu, size = QUANTIZED[name], problem.gpu, problem.k
    with patch.object(packed, "own_fp8", lambda _: compat.fp8_format(arch=gpu.arch).dtype):
        weight = compat.quantize(empty(4, size, size).zero_(), format)
    x, terms = empty(problem.rows, size), {"bias": empty(4, size)}
    if rank:
        terms |= {"low": empty(len(x), rank), "factor": empty(4, rank, size)}
    with patch.object(multiplying, "has_ragged_tma", lambda _: access == "tma"):
        weight, offs = weight if along_blocks else weight.mT, empty(4, dtype=torch.int32)
        multiplying.multiply(Launcher().sequence([x]), gpu, x, weight, offs, **terms)
    gate_pass(x, x, x, BLOCKS["SwiGLU block" if along_blocks else "gpt-oss block"][0])


def compile_case(arch, access, dtype, name):
    """Each kernel that the case launches, once."""
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[arch].triton))
    rows, size = 16 if "few" in name else 1024, 511 if access == "narrow" else 512
    gpu = Gpu(arch, arch, "rocm" if "gfx" in arch else "cuda")
    run, compiled = triton.JITFunction.run, {}

    def compile_only(kernel, *args, **options):
        each = run(kernel, *args, **{**options, "warmup": True})
        compiled[each.hash] = each

    with patch.object(triton.JITFunction, "run", compile_only):
        launch = launch_block if name in BLOCKS else launch_product
        launch = launch_adapter if name in ADAPTERS else launch
        launch = launch_quantized if name in QUANTIZED else launch
        launch(Problem(gpu, dtype, rows, 4, size, size), access, name)
    return compiled.values()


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


def leaves_registers_in_flight(ttgir):
    """Whether a Hopper product of registers may outlast its step, which Triton gets wrong."""
    of_registers = re.findall(r"(%[\w#]+) = ttng\.warp_group_dot .*\} : tensor<", ttgir)
    return any(not re.search(rf"dot_wait {each}\b.*pendings = 0", ttgir) for each in of_registers)


def check(case):
    return all([check_kernel(kernel, *case) for kernel in compile_case(*case)])  # noqa: C419


def check_kernel(kernel, arch, access, dtype, name):
    target = TARGETS[arch]
    shared, spilled = kernel.metadata.shared / 1024, spilled_bytes(kernel)
    code = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    needs_matrix_units = dtype.itemsize == 2 and "tt.dot" in kernel.asm["ttir"]
    on_matrix_units = target.matrix_instruction in code
    # With a bias and a gate, the block's largest tile is a few registers short.
    may_spill = 64 if (arch, kernel.name) == ("sm_90", "_product") else 0
    fits = shared <= target.shared_kib and spilled <= may_spill
    if "tt.dot_scaled" in kernel.asm["ttir"]:
        fits &= target.scaled_instruction in code
    fits &= not leaves_registers_in_flight(kernel.asm["ttgir"])
    fits &= on_matrix_units or not needs_matrix_units
    print(
        f"{'ok' if fits else 'FAILED':6} {arch:6} {access:6} {dtype!s:14} {name:17} "
        f"{kernel.name:17} {shared:3.0f} KiB shared, {spilled} B spilled, "
        f"matrix units: {on_matrix_units}",
        flush=True,
    )
    return fits


def main():
    cases = [
        *product(TARGETS, ["wide"], [torch.bfloat16, torch.float32], PRODUCTS),
        *product(TARGETS, ["narrow"], [torch.bfloat16], PRODUCTS),
        *product(["sm_90"], ["tma"], [torch.bfloat16], [*PRODUCTS, *BLOCKS, *ADAPTERS]),
        *product(TARGETS, ["wide"], [torch.bfloat16], BLOCKS),
        *product(["sm_90"], ["tma"], [torch.bfloat16], QUANTIZED),
        *product(TARGETS, ["wide"], [torch.bfloat16], [q for q in QUANTIZED if "few" not in q]),
    ]
    with ProcessPoolExecutor() as pool:
        return 0 if all(list(pool.map(check, cases))) else 1


if __name__ == "__main__":
    sys.exit(main())
