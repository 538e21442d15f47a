"""A LoRA training step of twelve layers of Qwen3-30B-A3B's size, eager and compiled one by one.

A mode of `torch.compile` may follow, such as `reduce-overhead`.
"""

import copy
import statistics
import sys
import time

import torch
import transformers
from experts import RANK
from workloads import gpu_ms, print_header, print_machine, print_row

import compat

CONFIG = transformers.Qwen3MoeConfig(
    hidden_size=2048,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    vocab_size=151936,
)
COMPILED_LAYERS, COMPILED_VOCABULARY, COMPILED_BATCH = 12, 4096, (1, 4096)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def step_of(model, input_ids):
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step():
        model(input_ids=input_ids, labels=input_ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def wall_ms(step, repeats=7):
    times = []
    for _ in range(3 + repeats):  # compiling, and recording CUDA graphs, take the first three
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times[3:])


def compiled(mode=None):
    config = copy.deepcopy(CONFIG)
    config.num_hidden_layers, config.vocab_size = COMPILED_LAYERS, COMPILED_VOCABULARY
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        input_ids = torch.randint(config.vocab_size, COMPILED_BATCH)
    compat.apply_lora(model, [*ATTENTION, "experts"], r=RANK)
    model.enable_input_require_grads()  # or the first layer, with no dgrad, has its own graph
    train, eager = step_of(model, input_ids), list(model.model.layers)
    by_layer = [torch.compile(layer, fullgraph=True, mode=mode) for layer in eager]

    def step_with(layers):
        layers = torch.nn.ModuleList(layers)

        def step():
            model.model.layers = layers
            torch.compiler.cudagraph_mark_step_begin()
            train()

        return step

    steps = {"Eager": step_with(eager), "Compiled by layer": step_with(by_layer)}
    walls, graphs = {}, {}
    for name, step in steps.items():  # before the profiler, which slows the host for good
        walls[name] = wall_ms(step)
        graphs[name] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print_header("", "Wall ms", "Kernel ms", "Graphs")
    for name, step in steps.items():
        print_row(name, f"{walls[name]:.1f}", f"{gpu_ms(step, repeats=2):.1f}", graphs[name])


if __name__ == "__main__":
    print_machine()
    compiled(*sys.argv[1:])
