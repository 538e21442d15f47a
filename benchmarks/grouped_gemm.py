"""`grouped_mm` beside torch, TE and TE with CUTLASS: BF16, forward and backward. Needs TE."""

import os
import statistics

import torch
from workloads import (
    HEADLINE,
    OTHERS,
    bench,
    compat_step,
    make_operands,
    print_header,
    print_machine,
    print_row,
    training_step,
)

import compat

PEERS = ("torch", "TE", "TE with CUTLASS")
CUTLASS = "NVTE_USE_CUTLASS_GROUPED_GEMM"


def with_cutlass(step):
    def run():
        os.environ[CUTLASS] = "1"
        step()
        os.environ[CUTLASS] = "0"

    return run


def measure(shape):
    """TFLOP/s by contender, and the backend that `auto` takes."""
    operands = x, weight, counts, offs, grad = make_operands(shape)
    layer = compat.resolve("GroupedLinear")(
        shape.experts, shape.k, shape.n, bias=False, params_dtype=x.dtype
    )
    te = training_step(lambda: layer(x, counts.tolist()), [x, *layer.parameters()], grad)
    steps = {
        "torch": training_step(lambda: torch._grouped_mm(x, weight.mT, offs), [x, weight], grad),
        "TE": te,
        "TE with CUTLASS": with_cutlass(te),
        "auto": compat_step(operands, "auto"),
    }
    for ours, theirs in zip(steps["auto"](), steps["torch"](), strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm(), "the gradients differ from torch's"
    gigaflop = 6e-9 * len(x) * shape.k * shape.n
    rates = {name: gigaflop / ms for name, ms in bench(steps, rounds=4).items()}
    return rates, compat.explain_grouped_mm(x, weight.mT, offs).backend


def main():
    os.environ[CUTLASS] = "0"
    print_machine()
    for shapes in (HEADLINE, OTHERS):
        print_header("Shape", *PEERS, "`auto`", "Backend", "Against the fastest peer")
        ratios = []
        for name, shape in shapes.items():
            rates, backend = measure(shape)
            ratios.append(rates["auto"] / max(rates[peer] for peer in PEERS))
            print_row(name, *(f"{r:.0f}" for r in rates.values()), backend, f"{ratios[-1]:.3f}x")
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.3f}x\n")


if __name__ == "__main__":
    main()
