"""Time and peak memory of an FP8 training step, with and without `enable_recompute`."""

import torch
import transformers
import triton.testing

import compat

# Llama 3 8B's layers, eight of them.
CONFIG = transformers.LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    num_hidden_layers=8,
    vocab_size=32000,
)
BATCH = (4, 4096)


def measure(model, recipe):
    input_ids = torch.randint(CONFIG.vocab_size, BATCH, device="cuda")

    def step():
        with compat.adapt("autocast")(recipe=recipe):
            loss = model(input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        model.zero_grad()

    milliseconds = triton.testing.do_bench(step, warmup=500, rep=2000, return_mode="median")
    torch.cuda.reset_peak_memory_stats()
    step()
    return f"{milliseconds:.0f} ms, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def main():
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).train()
    compat.use_te(model, exclude="lm_head")
    recipe = compat.resolve("DelayedScaling")()
    print(torch.cuda.get_device_name(), "with Transformer Engine", compat.probe().te.version)
    print("kept:      ", measure(model, recipe))
    compat.enable_recompute(model)
    print("recomputed:", measure(model, recipe))


if __name__ == "__main__":
    main()
