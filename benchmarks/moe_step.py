"""A whole LoRA training step of a few layers of Qwen3-30B-A3B's size, against PEFT."""

import copy

import peft
import torch
import transformers
from experts import RANK, peak_mib
from workloads import bench, print_header, print_machine, print_row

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
    num_hidden_layers=4,
)
BATCH = (2, 4096)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def step_of(model, input_ids):
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step():
        model(input_ids=input_ids, labels=input_ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    print_machine()
    torch.manual_seed(0)
    with torch.device("cuda"):
        options = {"dtype": torch.bfloat16, "experts_implementation": "grouped_mm"}
        ours = transformers.AutoModelForCausalLM.from_config(CONFIG, **options).train()
        input_ids = torch.randint(CONFIG.vocab_size, BATCH)
    weights = sum(param.nbytes for param in ours.parameters()) / 2**20
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=RANK, target_modules=ATTENTION, target_parameters=experts)
    theirs = peft.get_peft_model(copy.deepcopy(ours), config, autocast_adapter_dtype=False)
    compat.apply_lora(ours, [*ATTENTION, "experts"], r=RANK, alpha=config.lora_alpha)

    steps = {"transformers with PEFT": step_of(theirs, input_ids), "ours": step_of(ours, input_ids)}
    print_header("", "ms", "Tokens a second", f"Peak MiB above the {weights:.0f} of weights")
    for name, ms in bench(steps, rounds=4).items():
        rate = input_ids.numel() / ms * 1000
        print_row(name, f"{ms:.1f}", f"{rate:,.0f}", f"{peak_mib(steps[name]):.0f}")


if __name__ == "__main__":
    main()
