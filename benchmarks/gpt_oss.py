"""gpt-oss with random MXFP4 codes: what loading takes, and LoRA steps with PEFT.

Run each command in a process of its own. `write` makes gpt-oss-20b's checkpoint (13 GB). `packed`
loads it under `compat.install_quantizers()`, and `expanded` as transformers alone trains it.
`in-place` builds gpt-oss-120b's sizes on the GPU, and needs no files.
"""

import argparse
import json
import resource
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import save_file
from workloads import gpu_ms, print_header, print_machine, print_row

import compat

SMALL = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 8, "vocab_size": 512}
SIZES = {
    "small": {"num_hidden_layers": 2, "num_local_experts": 8} | SMALL,
    "20b": {"num_hidden_layers": 24, "num_local_experts": 32},
    "120b": {"num_hidden_layers": 36, "num_local_experts": 128},
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SCALES = (118, 121)  # 2^-9 to 2^-7, which gives the weights a standard deviation of 0.015
STEPS, WARMUP, GIB = 6, 2, 2**30


def skeleton(options):
    sizes = SIZES[options.size] | ({"num_hidden_layers": options.layers} if options.layers else {})
    with torch.device("meta"):
        config = transformers.GptOssConfig(**sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write(options):
    model, generator = skeleton(options), np.random.default_rng(0)
    period = 1_000_003  # a prime, so that no two rows or experts are alike
    codes = torch.from_numpy(generator.integers(256, size=period, dtype=np.uint8))
    scales = torch.from_numpy(generator.integers(*SCALES, size=period, dtype=np.uint8))
    normal = torch.from_numpy(generator.standard_normal(period)).bfloat16()

    def draw(pool, *shape):
        count, pool = int(np.prod(shape)), pool.roll(int(generator.integers(period)))
        return pool.repeat(-(-count // period))[:count].view(shape)

    def stored(key, shape):
        if key.endswith(tuple(EXPERTS)):
            groups, k, n = shape
            yield f"{key}_blocks", draw(codes, groups, n, k // 32, 16)
            yield f"{key}_scales", draw(scales, groups, n, k // 32)
        elif "norm" in key:
            yield key, torch.ones(shape, dtype=torch.bfloat16)
        else:  # large embeddings keep the tokens apart, and so the routing even
            yield key, draw(normal if "embed" in key else normal * 0.02, *shape)

    shards, weight_map, start = {}, {}, time.perf_counter()
    for key, tensor in model.state_dict().items():
        shards.setdefault(tuple(key.split(".")[:3]), []).append((key, tensor.shape))
    options.folder.mkdir(parents=True, exist_ok=True)
    for number, members in enumerate(shards.values(), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = dict(pair for member in members for pair in stored(*member))
        save_file(tensors, options.folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    index = json.dumps({"metadata": {}, "weight_map": weight_map})
    (options.folder / "model.safetensors.index.json").write_text(index)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": [*plain, "lm_head"]}
    model.config.quantization_config = settings
    model.config.save_pretrained(options.folder)
    print(f"Wrote {file_bytes(options) / GIB:.2f} GiB in {time.perf_counter() - start:.1f} s")


def file_bytes(options):
    return sum(file.stat().st_size for file in options.folder.glob("*.safetensors"))


def peak_rss():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def load(options, **more):
    torch.zeros(1, device=options.device)
    size, before, start = file_bytes(options), peak_rss(), time.perf_counter()
    model = transformers.GptOssForCausalLM.from_pretrained(
        options.folder, dtype=torch.bfloat16, device_map=options.device, use_kernels=False, **more
    )
    print(
        f"Loaded {size / GIB:.2f} GiB in {time.perf_counter() - start:.1f} s. Peak RSS is "
        f"{peak_rss() / GIB:.2f} GiB, {peak_rss() / size:.2f}x the files, of which "
        f"{before / GIB:.2f} GiB from before the load.",
        flush=True,
    )
    return model


def packed(options):
    with compat.install_quantizers():
        return load(options)


def expanded(options):
    return load(options, quantization_config=transformers.Mxfp4Config(dequantize=True))


def in_place(options):
    compat.use_experts(model := skeleton(options), quantize="mxfp4")
    model.to_empty(device=options.device)
    for weight in filter(compat.is_quantized, model.parameters()):
        weight._qdata.random_(256)
        weight._scales.random_(*SCALES)
        weight._is_hf_initialized = True
    model.initialize_weights()
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model


def train(model, options):
    """On one batch, as Trainer does with bf16=True and recomputation. Attention is eager."""
    has_gpu = options.device != "cpu"
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=options.rank, target_modules=ATTENTION, target_parameters=EXPERTS)
    with torch.device(options.device):
        model = peft.get_peft_model(model, lora).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, options.tokens)).to(options.device)

    def step():
        with torch.autocast(options.device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses, times = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(f"{step():.4f}")
        times.append(time.perf_counter() - start)
    wall = statistics.median(times[WARMUP:])
    print(f"Losses: {' '.join(losses)}. The first step took {times[0]:.1f} s.")
    if any(map(compat.is_quantized, model.parameters())):
        print(f"Unfused: {set(compat.use_experts(model).unfused.values()) or 'none'}")
    row = {"Rank": options.rank, "Tokens/s": f"{options.tokens / wall:.0f}"}
    row["Wall ms"] = f"{wall * 1000:.0f}"
    if has_gpu:
        row["Peak GiB"] = f"{torch.cuda.max_memory_allocated() / GIB:.2f}"
        row["Reserved GiB"] = f"{torch.cuda.max_memory_reserved() / GIB:.2f}"
        row["GPU ms"] = f"{gpu_ms(step, repeats=1):.0f}"
    print_header("", *row)
    print_row(options.command, *row.values())


COMMANDS = {"write": write, "packed": packed, "expanded": expanded, "in-place": in_place}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        command, is_in_place = commands.add_parser(name), name == "in-place"
        if not is_in_place:
            command.add_argument("folder", type=Path)
        if is_in_place or name == "write":
            command.add_argument("--size", choices=SIZES, default="120b" if is_in_place else "20b")
            command.add_argument("--layers", type=int, help="in place of that size's")
        if name != "write":
            command.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
            command.add_argument("--tokens", type=int, default=2048, help="0 only loads")
            command.add_argument("--rank", type=int, default=4 if is_in_place else 16)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    transformers.set_seed(0)
    if getattr(options, "device", None) == "cuda":
        print_machine()
    if (model := COMMANDS[options.command](options)) is not None and options.tokens:
        transformers.set_seed(0)
        train(model, options)


if __name__ == "__main__":
    main()
