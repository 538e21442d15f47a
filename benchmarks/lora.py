"""LoRA's two arithmetics on `te.Linear`: rank 16, 8192 tokens, forward and backward. Needs TE."""

from functools import partial

import torch
from workloads import print_header, print_machine, print_row, race, random, training_step

import compat

SIZES = ((4096, 4096), (4096, 14336), (2048, 2048))


def make_step(inputs, outputs, adapters, fp8):
    layer = compat.resolve("Linear")(inputs, outputs, bias=False, params_dtype=torch.bfloat16)
    layer.requires_grad_(False)
    if adapters:
        compat.apply_lora(torch.nn.ModuleDict({"layer": layer}), "layer", r=16, adapters=adapters)
    recipe = compat.resolve("Float8CurrentScaling")()
    precision = partial(compat.adapt("autocast"), enabled=fp8, recipe=recipe)
    x = random(8192, inputs).requires_grad_()

    def forward():
        with precision():
            return layer(x)

    trainable = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return training_step(forward, [x, *trainable], random(8192, outputs))


def main():
    print_machine()
    print_header("In x out", "Frozen base, ms", '`adapters="torch"`', '`adapters="te"`')
    for fp8 in (False, True):
        for size in SIZES:
            times = race({kind: make_step(*size, kind, fp8) for kind in (None, "torch", "te")}, 3)
            title = f"{size[0]} x {size[1]}, {'FP8' if fp8 else 'BF16'}"
            print_row(title, *(f"{ms:.2f}" for ms in times.values()))


if __name__ == "__main__":
    main()
