"""Times candidate tile sizes for each of the three products, to choose those in `tiles.py`."""

import argparse
import importlib
from functools import partial

import torch
from workloads import HEADLINE, OTHERS, make_operands, print_header, print_machine, print_row, race

from compat._backends.kernels.configs import Tiles

CANDIDATES = {
    "hopper": [Tiles(128, 256, 64, 8, 4), Tiles(128, 256, 64, 8, 3), Tiles(64, 256, 64, 4, 4),
               Tiles(64, 128, 128, 4, 4), Tiles(128, 128, 64, 4, 3, 2)],
    "portable": [Tiles(128, 256, 64, 8, 3), Tiles(256, 128, 64, 8, 2), Tiles(128, 128, 64, 4, 2),
                 Tiles(128, 128, 64, 8, 3), Tiles(128, 128, 32, 4, 3, 2)],
}  # fmt: skip


def products(kernels, operands):
    x, weight, _, offs, grad = (each.detach() for each in operands)
    return {
        "forward": partial(kernels.matmul, x, weight.mT, offs, None, torch.empty_like(grad)),
        "input gradient": partial(kernels.matmul, grad, weight, offs, None, torch.empty_like(x)),
        "weight gradient": partial(kernels.outer, grad, x, offs, torch.empty_like(weight)),
    }


def main():
    shapes = HEADLINE | OTHERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", choices=CANDIDATES)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=list(shapes))
    options = parser.parse_args()
    kernels = importlib.import_module(f"compat._backends.kernels.{options.kernels}")
    candidates = CANDIDATES[options.kernels]
    print_machine()
    print_header("Shape", "TFLOP/s", *(tuple(tiles) for tiles in candidates))
    for name in options.shapes:
        operands = make_operands(shapes[name])
        gigaflop = 2e-9 * operands.x.numel() * shapes[name].n
        for title, product in products(kernels, operands).items():
            times = race({tiles: partial(product, tiles) for tiles in candidates}, rounds=2)
            print_row(name, title, *(f"{gigaflop / ms:.0f}" for ms in times.values()))


if __name__ == "__main__":
    main()
