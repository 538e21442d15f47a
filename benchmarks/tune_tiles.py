"""Times candidate tile configs for fprop, dgrad and wgrad, to choose those in `configs.py`."""

import argparse
from functools import partial

import torch
from workloads import HEADLINE, OTHERS, bench, make_operands, print_header, print_machine, print_row

from compat._backends.kernels.configs import TileConfig
from compat._backends.kernels.gemm import Gemm
from compat._backends.kernels.wgrad import Wgrad

CANDIDATES = {
    "hopper": [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (64, 256, 64, 4, 4),
               (64, 128, 128, 4, 4), (128, 128, 64, 4, 3, 2)],
    "portable": [(128, 256, 64, 8, 3), (256, 128, 64, 8, 2), (128, 128, 64, 4, 2),
                 (128, 128, 64, 8, 3), (128, 128, 32, 4, 3, 2)],
}  # fmt: skip


def ops(operands):
    x, weight, _, offs, grad = (tensor.detach() for tensor in operands)
    return {
        "fprop": Gemm(x, weight.mT, offs, None, torch.empty_like(grad)),
        "dgrad": Gemm(grad, weight, offs, None, torch.empty_like(x)),
        "wgrad": Wgrad(grad, x, offs, torch.empty_like(weight)),
    }


def main():
    shapes = HEADLINE | OTHERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", choices=CANDIDATES, help="with TMA, or without")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=list(shapes))
    options = parser.parse_args()
    candidates = [TileConfig(*fields) for fields in CANDIDATES[options.kernels]]
    tma = options.kernels == "hopper"
    print_machine()
    print_header("Shape", "TFLOP/s", *(tuple(config) for config in candidates))
    for name in options.shapes:
        operands = make_operands(shapes[name])
        gigaflop = 2e-9 * operands.x.numel() * shapes[name].n
        for title, op in ops(operands).items():
            steps = {config: partial(op.launch_with, config, tma) for config in candidates}
            times = bench(steps, rounds=2)
            print_row(name, title, *(f"{gigaflop / ms:.0f}" for ms in times.values()))


if __name__ == "__main__":
    main()
