"""The shapes, the routing and the timing method that every GPU benchmark shares."""

import statistics
import time
from random import Random
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

import compat


class Shape(NamedTuple):
    experts: int
    k: int
    n: int
    top_k: int
    tokens: int


FORMATS = ("fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4")
# The up projections (gate and up together) of the models named.
HEADLINE = {
    "qwen3-30b": Shape(128, 2048, 1536, 8, 8192),
    "gpt-oss-20b": Shape(32, 2880, 5760, 4, 8192),
    "nemotron3-nano": Shape(128, 2688, 3712, 6, 8192),
    "mixtral": Shape(8, 4096, 28672, 2, 8192),
    "qwen3-30b-small": Shape(128, 2048, 1536, 8, 512),
}
OTHERS = {
    "qwen3-30b-down": Shape(128, 768, 2048, 8, 8192),
    "qwen3-30b-2k": Shape(128, 2048, 1536, 8, 2048),
    "deepseek-v2-lite": Shape(64, 2048, 2816, 6, 16384),
    "deepseek-v3-ep32": Shape(8, 7168, 4096, 2, 8192),
    "granite-1b": Shape(32, 1024, 1024, 8, 8192),
    "mixtral-down": Shape(8, 14336, 4096, 2, 8192),
    "mixtral-1k": Shape(8, 4096, 28672, 2, 1024),
}


class Operands(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor  # [E, N, K], as models store it
    counts: torch.Tensor
    offs: torch.Tensor
    grad: torch.Tensor


def random(*size, dtype=torch.bfloat16, scale=1.0):
    return torch.randn(*size, device="cuda", dtype=dtype) * scale


def make_operands(shape, dtype=torch.bfloat16):
    """With uneven routing: the busiest expert gets 1.6 to 4.8 times the mean."""
    torch.manual_seed(0)
    logits = torch.randn(shape.tokens, shape.experts, device="cuda")
    logits += 0.35 * torch.randn(shape.experts, device="cuda")
    counts = torch.bincount(logits.topk(shape.top_k).indices.flatten(), minlength=shape.experts)
    rows = shape.tokens * shape.top_k
    return Operands(
        random(rows, shape.k, dtype=dtype).requires_grad_(),
        random(shape.experts, shape.n, shape.k, dtype=dtype, scale=0.02).requires_grad_(),
        counts,
        counts.cumsum(0).int(),
        random(rows, shape.n, dtype=dtype),
    )


def training_step(forward, inputs, grad):
    return lambda: torch.autograd.grad(forward(), inputs, grad)


def compat_step(operands, backend):
    x, weight, _, offs, grad = operands
    return training_step(
        lambda: compat.grouped_mm(x, weight.mT, offs, backend=backend), [x, weight], grad
    )


def bench(contenders, rounds):
    """Each one's median time in ms, host overhead included.

    The order turns each round, because a GPU at its power limit slows down as it warms up.
    """
    names, times = list(contenders), {name: [] for name in contenders}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(do_bench(contenders[name], warmup=20, rep=120, return_mode="median"))
    return {name: statistics.median(samples) for name, samples in times.items()}


def host_us(steps, rounds=21, repeats=25):
    """Each one's median wall time.

    Short rounds spread the host's noise evenly. They are shuffled, since a step runs faster after
    one that used the same code.
    """
    times = {name: [] for name in steps}
    for turn in range(rounds):
        for name, step in Random(turn).sample(list(steps.items()), len(steps)):
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def gpu_ms(step, repeats=20):
    """The time in which any kernel runs, without the gaps in which the GPU waits for the host."""
    step()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiled:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    kernels = (event for event in profiled.events() if event.device_type.name == "CUDA")
    busy = latest = 0  # TE runs its GEMMs on several streams at once
    for start, end in sorted((k.time_range.start, k.time_range.end) for k in kernels):
        busy, latest = busy + max(end - max(start, latest), 0), max(end, latest)
    return busy / repeats / 1000


def print_machine():
    report = compat.probe()
    print(
        f"{report.gpus[0].name}, torch {report.torch.version}, Triton {report.triton.version}, "
        f"TE {report.te.version}, {report.blas.name} {report.blas.version}\n"
    )


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))
