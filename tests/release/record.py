"""`python -m tests.release.record FOLDER` records the imported release: its API and pickled models.

Run it once for each release, with that release first on the path.
"""

import gzip
import json
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import compat
from tests.release import surface


def train_a_little(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.05)


def moe(format):
    config = transformers.Qwen3MoeConfig(
        vocab_size=16,
        hidden_size=32,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_experts=2,
        num_experts_per_tok=2,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    compat.use_experts(model, quantize=format)
    compat.apply_lora(model, ["q_proj", "gate_up_proj", "down_proj"], r=2)
    train_a_little(model)
    return model


def merged_moe():
    """With a reversible merge in force, under a second adapter, and with every other patch."""
    model = moe("fp8")
    compat.merge_lora(model, reversible=True, requantize=True)
    compat.apply_lora(model, ["q_proj", "down_proj"], r=2, name="second")
    train_a_little(model)
    compat.enable_recompute(model)
    compat.fix_tied_weights(model)
    compat.install_state_dict_hooks(model)
    return model


def torch_stack():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2))
    model = nn.Sequential(nn.Embedding(16, 8), *blocks)
    compat.apply_lora(model, "all-linear", r=2)
    train_a_little(model)
    compat.enable_recompute(model)
    compat.install_state_dict_hooks(model)
    return model


MODELS = {
    **{f"moe-{format}": lambda format=format: moe(format) for format in ("fp8", "mxfp8", "nvfp4")},
    "moe-merged": merged_moe,
    "torch-stack": torch_stack,
}


def step(model):
    """The output of a training step, and its gradients."""
    output = model.train()(torch.arange(12).view(2, 6))
    output = getattr(output, "logits", output)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    loss = (output * torch.linspace(-1, 1, output.numel()).view_as(output)).sum()
    grads = torch.autograd.grad(loss, list(trained.values()))
    return {"output": output.detach(), **dict(zip(trained, grads, strict=True))}


def main(folder):
    api = {
        part.__name__: part() for part in (surface.signatures, surface.flags, surface.attributes)
    }
    (folder / "api.json").write_text(json.dumps(api, indent=1) + "\n")
    bare_names = json.dumps(surface.bare_names()).encode()
    (folder / "bare-names.json.gz").write_bytes(gzip.compress(bare_names, mtime=0))
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = build()
        torch.save({"step": step(model), "model": model}, folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
