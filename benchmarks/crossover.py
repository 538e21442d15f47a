"""Every backend, forward and backward, around the thresholds at which `auto` changes its choice."""

import torch
from workloads import (
    Shape,
    bench,
    compat_step,
    make_operands,
    print_header,
    print_machine,
    print_row,
)

import compat

BACKENDS = ("triton", "cublaslt", "hipblaslt", "cublaslt_grouped", "torch")
CASES = [
    *((torch.bfloat16, Shape(8, 4096, 28672, 2, tokens)) for tokens in (8192, 16384, 32768)),
    *((torch.bfloat16, Shape(8, 14336, 4096, 2, tokens)) for tokens in (8192, 32768)),
    *((torch.bfloat16, Shape(8, 7168, 4096, 2, tokens)) for tokens in (32768, 131072)),
    (torch.bfloat16, Shape(32, 2880, 5760, 4, 32768)),
    *((torch.bfloat16, Shape(2, 1024, 1024, 1, tokens)) for tokens in (65536, 524288)),
    (torch.bfloat16, Shape(1, 4096, 4096, 1, 65536)),
    *((torch.bfloat16, Shape(32, 2047, 1531, 4, tokens)) for tokens in (512, 2048, 8192)),
    *((torch.float32, Shape(32, 2048, 1536, 4, tokens)) for tokens in (256, 1024, 4096)),
]


def main():
    print_machine()
    print_header("dtype", "E, K, N, rows", "GFLOP a group", "ms by backend", "`auto`")
    for dtype, shape in CASES:
        operands = x, weight, _, offs, _ = make_operands(shape, dtype)
        choice = compat.explain_grouped_mm(x, weight.mT, offs)
        able = [name for name in BACKENDS if not choice.obstacles[name]]
        times = bench({name: compat_step(operands, name) for name in able}, rounds=3)
        print_row(
            str(dtype).removeprefix("torch."),
            f"{shape.experts}, {shape.k}, {shape.n}, {len(x)}",
            f"{2e-9 * len(x) * shape.k * shape.n / shape.experts:.1f}",
            ", ".join(f"{name} {ms:.2f}" for name, ms in times.items()),
            choice.backend,
        )


if __name__ == "__main__":
    main()
