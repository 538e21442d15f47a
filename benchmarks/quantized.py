"""Quantized experts beside BF16 and the FP8 peers. Needs TE; DeepGEMM is timed if it imports."""

import sys
from contextlib import suppress
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from workloads import (
    FORMATS,
    HEADLINE,
    bench,
    make_operands,
    print_header,
    print_machine,
    print_row,
    training_step,
)

import compat


def by_rows(matrix):
    scales = matrix.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
    return (matrix / scales).to(torch.float8_e4m3fn), scales[..., 0]


def stacked(quantize, weight):
    return tuple(map(torch.stack, zip(*map(quantize, weight), strict=True)))


def padded(x, counts, multiple):
    """Each group with the rows that a peer needs. Padding is not timed."""
    pieces = [F.pad(rows, (0, 0, 0, -len(rows) % multiple)) for rows in x.split(counts.tolist())]
    return torch.cat(pieces), counts + -counts % multiple


def torch_peers(x, weight, offs):
    """With x quantized by a compiled function, and with x quantized beforehand."""
    qdata, scales = stacked(by_rows, weight)
    options = {"out_dtype": x.dtype, "use_fast_accum": True}

    def multiply(rows, row_scales):
        return torch._scaled_grouped_mm(rows, qdata.mT, row_scales, scales, offs, **options)

    compiled = torch.compile(by_rows, dynamic=False)
    return {"torch": lambda: multiply(*compiled(x)), "torch, bare": partial(multiply, *by_rows(x))}


def te_peer(x, weight, counts, recipe):
    """With FP8 weights, so that it quantizes only x, as we do."""
    count, n, k = weight.shape
    with compat.adapt("quantized_model_init")(recipe=recipe):
        layer = compat.resolve("GroupedLinear")(count, k, n, bias=False, params_dtype=x.dtype)
    x, counts = padded(x, counts, 16)

    def forward():
        with compat.adapt("autocast")(recipe=recipe):
            return layer(x, counts.tolist())

    return forward


def deep_gemm_peer(x, weight, counts):
    """With x quantized beforehand, and K padded to its blocks of 128."""
    import deep_gemm

    spare = (0, -x.shape[1] % 128)
    x, counts = padded(F.pad(x, spare), counts, 128)
    rows = deep_gemm.utils.per_token_cast_to_fp8(x, False)
    blocks = stacked(
        lambda w: deep_gemm.utils.per_block_cast_to_fp8(F.pad(w, spare), False), weight
    )
    out, groups = x.new_empty(len(x), weight.shape[1]), torch.repeat_interleave(counts).int()
    return partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, rows, blocks, out, groups)


@torch.no_grad()
def fp8_forward(shape):
    x, weight, counts, offs, _ = (tensor.detach() for tensor in make_operands(shape))
    steps = {
        "BF16": partial(compat.grouped_mm, x, weight.mT, offs),
        "FP8": partial(compat.grouped_mm, x, compat.quantize(weight.mT, "fp8"), offs),
        **torch_peers(x, weight, offs),
        "TE, delayed": te_peer(x, weight, counts, compat.resolve("DelayedScaling")()),
        "TE, current": te_peer(x, weight, counts, compat.resolve("Float8CurrentScaling")()),
    }
    with suppress(ImportError):
        steps["DeepGEMM, bare"] = deep_gemm_peer(x, weight, counts)
    exact = steps["BF16"]()
    for name in ("FP8", "torch"):
        assert (steps[name]() - exact).norm() < 0.05 * exact.norm(), f"{name} is wrong"
    return bench(steps, rounds=len(steps))


def peers():
    rows = {name: fp8_forward(shape) for name, shape in HEADLINE.items()}
    print_header("Shape", *rows["mixtral"], "Against BF16", "Against torch", "Against TE")
    for name, times in rows.items():
        others = times["BF16"], times["torch"], min(times["TE, delayed"], times["TE, current"])
        ratios = (f"{ms / times['FP8']:.2f}x" for ms in others)
        print_row(name, *(f"{ms:.3f}" for ms in times.values()), *ratios)


def graphed(step):
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def formats():
    print_header("Shape", "Pass", "BF16, ms", *FORMATS)
    for name, shape in HEADLINE.items():
        x, weight, _, offs, grad = make_operands(shape)
        weights = {"BF16": weight.detach().mT} | {f: compat.quantize(weight.mT, f) for f in FORMATS}
        forward = {k: partial(compat.grouped_mm, x.detach(), w, offs) for k, w in weights.items()}
        both = {
            k: training_step(partial(compat.grouped_mm, x, w, offs), [x], grad)
            for k, w in weights.items()
        }
        passes = {"forward": forward, "with input gradient": both}
        if shape.tokens < 1024:  # where the host is the limit
            passes["the same, in a CUDA graph"] = {k: graphed(step) for k, step in both.items()}
        for title, steps in passes.items():
            times = bench(steps, rounds=4)
            ratios = (f"{times['BF16'] / times[format]:.2f}x" for format in FORMATS)
            print_row(name, title, f"{times['BF16']:.3f}", *ratios)
        print_row(
            name, "bytes", "", *(f"{weights[f].nbytes / weight.nbytes:.3f}x" for f in FORMATS)
        )


def dgrad_error():
    """What `fp8_dgrad` changes in x's gradient, beside what quantizing the weight does."""
    print_header("Shape", "Gradient", "Of fp8_dgrad", "Of the FP8 weight")
    for name, shape in list(HEADLINE.items())[:4]:
        x, weight, _, offs, normal = make_operands(shape)
        weights = [compat.quantize(weight.mT, "fp8", fp8_dgrad=on) for on in (True, False)]
        heavy_tailed = normal * (2 * torch.randn_like(normal)).exp()
        for kind, grad in {"normal": normal, "heavy-tailed": heavy_tailed}.items():
            steps = (partial(compat.grouped_mm, x, w, offs) for w in (*weights, weight.detach().mT))
            grads = [training_step(step, [x], grad)()[0].float() for step in steps]
            print_row(name, kind, *(f"{(a - b).norm() / b.norm():.1%}" for a, b in pairwise(grads)))


if __name__ == "__main__":
    print_machine()
    for command in sys.argv[1:] or ["peers", "formats"]:
        {"peers": peers, "formats": formats, "dgrad_error": dgrad_error}[command]()
        print()
