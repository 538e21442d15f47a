"""The expert block beside its peers, forward and backward.

`experts.py` times five shapes; `extremes` adds few and many tokens and one busy expert; `scaling`
takes ten times the tokens; `cold` times a first step; `quantized` compares formats; `liger`
needs liger-kernel, whose tuning takes minutes.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import geometric_mean

import peft
import torch
import torch.nn.functional as F
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from workloads import (
    FORMATS,
    HEADLINE,
    bench,
    gpu_ms,
    print_header,
    print_machine,
    print_row,
    random,
    training_step,
)

import compat

RANK = 16
NAMES = ("transformers", "Ours", "Six calls", "PEFT", "Our LoRA")


def experts_over(weights, trains):
    """transformers' module, on its `grouped_mm`, over weights that all contenders share."""
    count, hidden, inner = weights[1].shape
    config = Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=inner)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (
        torch.nn.Parameter(weight, trains) for weight in weights
    )
    return module


def six_calls(weights):
    """LoRA as people write it by hand, with torch's grouped GEMM."""
    count = len(weights[0])
    lora = [
        random(count, *size, scale=0.02).requires_grad_()
        for weight in weights
        for size in ((RANK, weight.shape[2]), (weight.shape[1], RANK))
    ]

    def forward(x, topk_ids, topk_weights):
        order = topk_ids.flatten().argsort()
        offs = torch.histc(topk_ids.float(), count, 0, count - 1).cumsum(0).int()

        def gemm(rows, weight):
            return torch._grouped_mm(rows, weight.mT, offs)

        rows = x[order // topk_ids.shape[1]]
        gate, up = (gemm(rows, weights[0]) + gemm(gemm(rows, lora[0]), lora[1])).chunk(2, -1)
        hidden = F.silu(gate) * up * topk_weights.flatten()[order, None]
        out = gemm(hidden, weights[1]) + gemm(gemm(hidden, lora[2]), lora[3])
        return out[order.argsort()].view(*topk_ids.shape, -1).sum(1)

    return forward, lora


def with_parameters(module):
    return module, [param for param in module.parameters() if param.requires_grad]


def weights_of(shape):
    sizes = ((shape.n, shape.k), (shape.k, shape.n // 2))
    return [random(shape.experts, *size, scale=0.02) for size in sizes]


def adapted(weights, **quantization):
    module = experts_over(weights, False)
    if quantization:
        compat.use_experts(module, **quantization)
    compat.apply_lora(module, ["gate_up_proj", "down_proj"], r=RANK)
    for parameter in with_parameters(module)[1]:
        torch.nn.init.normal_(parameter, std=0.02)
    return module


def contenders(shape):
    """Each one's forward, and the parameters that it trains."""
    weights = weights_of(shape)
    full, lora = experts_over(weights, True), adapted(weights)
    compat.use_experts(full)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    wrapped = peft.get_peft_model(
        torch.nn.ModuleDict({"experts": experts_over(weights, False)}),
        peft.LoraConfig(r=RANK, target_modules=[], target_parameters=targets),
        autocast_adapter_dtype=False,
    )
    return {
        "transformers": with_parameters(experts_over(weights, True)),
        "Ours": with_parameters(full),
        "Six calls": six_calls(weights),
        "PEFT": with_parameters(wrapped.base_model.model["experts"]),
        "Our LoRA": with_parameters(lora),
    }


def steps_of(entrants, shape, has_one_busy_expert=False):
    torch.manual_seed(0)
    logits = torch.randn(shape.tokens, shape.experts, device="cuda")
    logits += 0.35 * torch.randn(shape.experts, device="cuda")
    topk_weights, topk_ids = logits.softmax(-1).topk(shape.top_k)
    topk_ids = torch.zeros_like(topk_ids) if has_one_busy_expert else topk_ids
    x, grad = random(shape.tokens, shape.k).requires_grad_(), random(shape.tokens, shape.k)
    topk_weights = topk_weights.bfloat16().requires_grad_()
    return {
        name: training_step(
            lambda f=forward: f(x, topk_ids, topk_weights), [x, topk_weights, *trained], grad
        )
        for name, (forward, trained) in entrants.items()
    }


def peak_mib(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(label, steps, rounds):
    times = bench(steps, rounds)
    print_row(*label, *(f"{times[name]:.2f} ({peak_mib(steps[name]):.0f})" for name in steps))
    return times


def headline():
    """Wall time comes first, since the profiler slows the host for good."""
    print_header("Shape", *NAMES)
    print_means([measure([n], steps_of(contenders(s), s), rounds=5) for n, s in HEADLINE.items()])
    print_header("GPU time", *NAMES)
    rows = []
    for name, shape in HEADLINE.items():
        steps = steps_of(contenders(shape), shape)
        rows.append({contender: gpu_ms(step, repeats=8) for contender, step in steps.items()})
        print_row(name, *(f"{ms:.2f}" for ms in rows[-1].values()))
    print_means(rows)


def print_means(rows):
    for peer, own in (("transformers", "Ours"), ("Six calls", "Our LoRA"), ("PEFT", "Our LoRA")):
        mean = geometric_mean(row[peer] / row[own] for row in rows)
        print(f"\n{own} against {peer}: {mean:.2f}x")


def quantized():
    """LoRA, with the frozen weights in each format. Wall time comes first, as in `headline`."""
    options = {"BF16": {}, "fp8, fp8_dgrad": {"quantize": "fp8", "fp8_dgrad": True}}
    options |= {format: {"quantize": format} for format in FORMATS}

    def steps_at(shape):
        weights = weights_of(shape)
        return steps_of(
            {k: with_parameters(adapted(weights, **options[k])) for k in options}, shape
        )

    def print_against_bf16(rows):
        means = (geometric_mean(row[name] / row["BF16"] for row in rows[:4]) for name in options)
        print_row("The first four, against BF16", *(f"{mean:.2f}x" for mean in means))

    by_shape = {name: steps_at(shape) for name, shape in HEADLINE.items()}
    print_header("Shape", *options)
    print_against_bf16([measure([name], steps, rounds=4) for name, steps in by_shape.items()])
    print_header("GPU time", *options)
    rows = []
    for name, steps in by_shape.items():
        rows.append({k: gpu_ms(step, repeats=8) for k, step in steps.items()})
        print_row(name, *(f"{ms:.2f}" for ms in rows[-1].values()))
    print_against_bf16(rows)


def extremes():
    print_header("Shape", "Tokens", *NAMES)
    for name, shape in list(HEADLINE.items())[:4]:  # the fifth differs only in its tokens
        entrants = contenders(shape)
        for tokens in (1, 64, 65536):
            steps = steps_of(entrants, shape._replace(tokens=tokens))
            measure([name, tokens], steps, rounds=3 if tokens < 100 else 1)
        measure([name, f"{shape.tokens}, one expert"], steps_of(entrants, shape, True), rounds=1)


def scaling():
    """Against one small step, and against ten in a row, which load the GPU for as long."""
    print_header("Shape", "", "Time, against one step", "Against one of ten in a row", "Memory")
    for name, shape in HEADLINE.items():
        entrants = contenders(shape)
        small, large = (
            steps_of(entrants, shape._replace(tokens=shape.tokens * n)) for n in (1, 10)
        )
        for own in ("Ours", "Our LoRA"):
            one = bench({own: small[own]}, rounds=3)[own]
            times = bench({"ten": partial(repeat, small[own], 10), "large": large[own]}, rounds=2)
            memory = peak_mib(large[own]) / peak_mib(small[own])
            ratios = (times["large"] / one, 10 * times["large"] / times["ten"], memory)
            print_row(name, own, *(f"{ratio:.1f}x" for ratio in ratios))


def repeat(step, times):
    for _ in range(times):
        step()


def cold():
    for name in ("Ours", "Our LoRA"):
        with tempfile.TemporaryDirectory() as cache:
            variables = {**os.environ, "TRITON_CACHE_DIR": cache}
            subprocess.run(
                [sys.executable, __file__, "first_step", name], env=variables, check=True
            )


def first_step(name):
    shape = HEADLINE["qwen3-30b"]
    step = steps_of(contenders(shape), shape)[name]
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    print(f"{name}: a first step on an empty cache takes {time.perf_counter() - start:.1f} s")


def liger():
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    shape = HEADLINE["qwen3-30b"]
    entrants = {name: entrant for name, entrant in contenders(shape).items() if name in NAMES[:2]}
    weights = entrants["transformers"][1]
    entrants["Liger"] = (
        lambda x, topk_ids, topk_weights: LigerFusedMoEFunction.apply(
            x, *weights, topk_ids.int(), topk_weights
        ),
        weights,
    )
    print_header("Shape", *entrants)
    measure(["qwen3-30b"], steps_of(entrants, shape), rounds=6)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or ["headline"]
    if not arguments:
        print_machine()
    commands = (headline, quantized, extremes, scaling, cold, first_step, liger)
    {function.__name__: function for function in commands}[command](*arguments)
