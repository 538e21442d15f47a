"""LoRA on TE's modules at rank 16 and 8192 tokens, forward and backward. Needs TE and PEFT.

`lora.py` times `te.Linear` beside its peers, and `lora.py fused` the other modules.
`lora.py host` times a size so small that only the host counts.
"""

import sys
from functools import partial

import peft
import torch
from workloads import (
    bench,
    gpu_ms,
    host_us,
    print_header,
    print_machine,
    print_row,
    random,
    training_step,
)

import compat

RANK, TOKENS = 16, 8192
SIZES = ((4096, 4096), (4096, 14336), (2048, 2048))
TINY_TOKENS, TINY_WIDTH = 64, 256
EXPERTS = 8
FUSED = {
    "LayerNormLinear": ((4096, 6144), {"normalization": "RMSNorm"}),
    "LayerNormMLP": ((4096, 14336), {"normalization": "RMSNorm", "activation": "swiglu"}),
    "GroupedLinear": ((EXPERTS, 4096, 14336), {}),
}


def module(kind, *sizes, **options):
    return compat.resolve(kind)(*sizes, bias=False, params_dtype=torch.bfloat16, **options)


def with_trained(forward, *modules):
    """Zeros would draw less power than a trained B, and so run faster."""
    trained = [p for layer in modules or [forward] for p in layer.parameters() if p.requires_grad]
    for parameter in trained:
        torch.nn.init.normal_(parameter, std=0.02)
    return forward, trained


def ours(layer, **options):
    compat.apply_lora(layer, "all-linear", r=RANK, **options)
    return with_trained(layer)


def pefts(layer, in_fp32=False):
    wrapped = peft.get_peft_model(
        torch.nn.ModuleDict({"layer": layer}),
        peft.LoraConfig(r=RANK, target_modules=["layer"]),
        autocast_adapter_dtype=in_fp32,
    )
    return with_trained(wrapped.base_model.model["layer"])


def contenders(inputs, outputs):
    def frozen():
        return module("Linear", inputs, outputs).requires_grad_(False)

    base, a, b = frozen(), module("Linear", inputs, RANK), module("Linear", RANK, outputs)
    return {
        "Frozen base": (base, []),
        "Three `te.Linear`": with_trained(lambda x: base(x) + b(a(x) * 2.0), a, b),
        "PEFT": pefts(frozen()),
        '`adapters="te"`': ours(frozen(), adapters="te"),
        "Ours": ours(frozen()),
    }


def steps_of(entrants, is_fp8, *inputs):
    recipe = compat.resolve("Float8CurrentScaling")()

    def run(forward):
        with compat.adapt("autocast")(is_fp8, recipe=recipe):
            return forward(*inputs)

    grad = torch.randn_like(run(entrants["Frozen base"][0]))
    return {
        name: training_step(partial(run, forward), [inputs[0], *trained], grad)
        for name, (forward, trained) in entrants.items()
    }


def print_tables(rows, titles):
    """Wall time comes first, since the profiler slows the host for good."""
    walls = {label: bench(steps, rounds=5) for label, steps in rows.items()}
    print_header("", *titles, "Ours against the base")
    for label, steps in rows.items():
        wall, gpu = walls[label], {name: gpu_ms(step) for name, step in steps.items()}
        own = (times["Ours"] / times["Frozen base"] for times in (wall, gpu))
        cells = (f"{wall[name]:.2f} ({gpu[name]:.2f})" for name in steps)
        print_row(label, *cells, "{:.2f}x ({:.2f}x)".format(*own))


def linear():
    entrants = {size: contenders(*size) for size in SIZES}
    rows = {
        f"{inputs} x {outputs}, {'FP8' if is_fp8 else 'BF16'}": steps_of(
            entrants[inputs, outputs], is_fp8, random(TOKENS, inputs).requires_grad_()
        )
        for is_fp8 in (False, True)
        for inputs, outputs in SIZES
    }
    print_tables(rows, entrants[SIZES[0]])


def fused():
    rows, x = {}, random(TOKENS, 4096).requires_grad_()
    for kind, (sizes, options) in FUSED.items():
        base, adapted = (module(kind, *sizes, **options).requires_grad_(False) for _ in range(2))
        entrants = {"Frozen base": (base, []), "Ours": ours(adapted)}
        splits = [[TOKENS // EXPERTS] * EXPERTS] if kind == "GroupedLinear" else []
        for is_fp8 in (False, True):
            rows[f"`{kind}`, {'FP8' if is_fp8 else 'BF16'}"] = steps_of(
                entrants, is_fp8, x, *splits
            )
    print_tables(rows, ("Frozen base", "Ours"))


def tiny_step(forward, trained, autocast):
    x, grad = random(TINY_TOKENS, TINY_WIDTH).requires_grad_(), random(TINY_TOKENS, TINY_WIDTH)
    run = torch.autocast("cuda", torch.bfloat16)(forward) if autocast else forward

    def step():
        run(x).backward(grad)
        for tensor in (x, *trained):
            tensor.grad = None

    return step


def host():
    size, like = (TINY_WIDTH, TINY_WIDTH), {"device": "cuda", "dtype": torch.bfloat16}
    layers = {
        "te.Linear": partial(module, "Linear", *size),
        "nn.Linear": partial(torch.nn.Linear, *size, bias=False, **like),
    }
    print_header("µs", "Frozen base", "PEFT", "Ours", "What ours adds, over what PEFT adds")
    for in_fp32 in (False, True):
        for kind, new in layers.items():
            entrants = {
                "Frozen base": (new().requires_grad_(False), []),
                "PEFT": pefts(new(), in_fp32),
                "Ours": ours(new(), dtype=torch.float32 if in_fp32 else None),
            }
            steps = {name: tiny_step(*entrant, in_fp32) for name, entrant in entrants.items()}
            base, theirs, own = times = host_us(steps).values()
            label = f"`{kind}`, {'FP32 adapters under autocast' if in_fp32 else 'BF16'}"
            print_row(label, *map(round, times), f"{(own - base) / (theirs - base):.2f}")


if __name__ == "__main__":
    print_machine()
    {"linear": linear, "fused": fused, "host": host}[sys.argv[1] if sys.argv[1:] else "linear"]()
