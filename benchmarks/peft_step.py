"""A PEFT training step of all of Qwen3-30B-A3B, with and without `compat.use_experts(model)`.

The model has random weights. Axolotl patches PEFT for good, so give that side a run of its own.
"""

import argparse
import copy
import statistics
import time
from contextlib import contextmanager, nullcontext

import peft
import torch
import transformers
from moe_step import ATTENTION, CONFIG
from workloads import gpu_ms, print_header, print_machine, print_row

import compat

TOKENS, RANK, STEPS, WARMUP = 4096, 16, 10, 3
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def build(layers):
    config = copy.deepcopy(CONFIG)
    config.num_hidden_layers, config.norm_topk_prob = layers, True
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(r=RANK, target_modules=ATTENTION, target_parameters=EXPERTS)
        return peft.get_peft_model(model, lora).train()


class Run:
    """Trains from the same start each time, on one batch, as Trainer does with bf16=True."""

    def __init__(self, model):
        self.model, self.trained = model, [p for p in model.parameters() if p.requires_grad]
        self.start = [param.detach().cpu() for param in self.trained]
        self.input_ids = torch.randint(CONFIG.vocab_size, (1, TOKENS), device="cuda")

    def step(self):
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(input_ids=self.input_ids, labels=self.input_ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def measure(self):
        for param, start in zip(self.trained, self.start, strict=True):
            param.data.copy_(start)
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4, fused=True)
        losses, times = [], []
        for step in range(STEPS):
            if step == WARMUP:
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            losses.append(self.step().item())
            times.append((time.perf_counter() - start) * 1000)
        peak = torch.cuda.max_memory_allocated() / 2**30
        return statistics.median(times[WARMUP:]), peak, losses


def add_liger(model):
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    # Liger's own experts fail on PEFT's wrapper, so without the line they have to be off.
    _apply_liger_kernel_to_instance(model.get_base_model(), swiglu=False)


def compile_layers(model):
    # Or Hugging Face's `kernels` package would break the graph.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for layer in model.get_base_model().model.layers:
        layer.compile()


@contextmanager
def use_axolotl(model):
    from axolotl.integrations.kernels.libs.scattermoe_lora import experts

    experts.register_scattermoe_experts()
    before, model.config._experts_implementation = (
        model.config._experts_implementation,
        "scattermoe",
    )
    yield
    model.config._experts_implementation = before


SIDES = {"peft": nullcontext, "ours": compat.use_experts, "axolotl": use_axolotl}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["peft", "ours"])
    parser.add_argument("--liger", action="store_true", help="its norms, RoPE and fused loss")
    parser.add_argument("--compile", action="store_true", help="each decoder layer")
    parser.add_argument("--layers", type=int, default=48)
    options = parser.parse_args()
    print_machine()
    run = Run(model := build(options.layers))
    if options.liger:
        add_liger(model)
    if options.compile:
        compile_layers(model)
    results = {}
    for side in options.sides:
        torch.compiler.reset()  # or a layer that it gave up on for one side stays eager
        with SIDES[side](model):
            results[side] = run.measure()
    print_header("", "Wall ms", "GPU ms", "Peak GiB", "Losses")
    for side, (wall, peak, losses) in results.items():  # now, since the profiler slows the host
        torch.compiler.reset()
        with SIDES[side](model):
            run.step()
            gpu = gpu_ms(run.step, repeats=1)
        curve = " ".join(f"{loss:.3f}" for loss in losses)
        print_row(side, f"{wall:.0f}", f"{gpu:.0f}", f"{peak:.2f}", curve)


if __name__ == "__main__":
    main()
