"""What a compiled kernel must satisfy."""

import re
import subprocess
import tempfile

import triton

from tools.compile_kernels.targets import TARGETS

_MAX_THREADS = 1024
_TENSOR_MEMORY_COLUMNS = 512
# Per thread. Compilers spill a few scalars anyway; a tile too large spills hundreds of bytes.
_MAX_SPILLED_BYTES = 128


def faults(launch, kernel):
    target, metadata = TARGETS[launch.arch], kernel.metadata
    code, ttir = kernel.asm["amdgcn" if target.is_amd else "ptx"], kernel.asm["ttir"]
    if metadata.shared > target.shared_kib * 1024:
        yield f"it needs {metadata.shared} bytes of shared memory, of {target.shared_kib} KiB"
    if (getattr(metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        yield f"it needs {metadata.tmem_size} columns of tensor memory"
    if metadata.num_warps * target.triton.warp_size > _MAX_THREADS:
        yield f"it has more than {_MAX_THREADS} threads"
    if getattr(metadata, "global_scratch_size", 0):
        yield "it needs scratch memory, for which Triton has no allocator by default"
    if (spilled := spilled_bytes(kernel)) > _MAX_SPILLED_BYTES:
        yield f"it spills {spilled} bytes"
    if _needs_matrix_units(launch, ttir) and target.matrix_instruction not in code:
        yield f"it has no {target.matrix_instruction}"
    if "tt.dot_scaled" in ttir and (target.scaled_instruction or "\0") not in code:
        yield "its block scales are emulated"
    if _leaves_registers_in_flight(kernel.asm["ttgir"]):
        yield "an MMA on registers may outlast its step, which Triton gets wrong"
    if _leaves_a_shared_buffer_in_flight(kernel.asm["ttgir"]):
        yield "an MMA may outlast its step on an operand with a second reader, which Triton refills"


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


def _needs_matrix_units(launch, ttir):
    arguments = launch.arguments
    is_exact = arguments.get("PRECISION") == "ieee" and "fp32" in arguments.get(
        "a", arguments.get("x")
    )
    return "tt.dot" in ttir and not is_exact


def _leaves_a_shared_buffer_in_flight(ttgir):
    running = re.findall(r"dot_wait (.*) \{pendings = [1-9]", ttgir)
    views = dict(re.findall(r"(%[\w#]+) = ttg\.memdesc_(?:trans|reshape) (%[\w#]+)", ttgir))
    buffers = {views.get(name, name) for names in running for name in names.split(", ")}
    return not buffers.isdisjoint(re.findall(r"ttg\.local_load (%[\w#]+)", ttgir))


def _leaves_registers_in_flight(ttgir):
    of_registers = re.findall(r"(%[\w#]+) = ttng\.warp_group_dot .*\} : tensor<", ttgir)
    return any(not re.search(rf"dot_wait {name}\b.*pendings = 0", ttgir) for name in of_registers)
