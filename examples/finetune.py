"""Teach a chat model a few facts with LoRA: on Transformer Engine if it works, else on torch.

Under torchrun, the model is sharded with FSDP2.
"""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from facts import read_facts
from recipe import parse_options
from rich.progress import MofNCompleteColumn, Progress
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import compat

IGNORE_INDEX = -100
RANK, WORLD_SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def print_rank_0(text):
    if RANK == 0:
        print(text, flush=True)


def runs_on_te(options, device):
    state = compat.probe().te.state
    is_possible = state == "ready" and device == "cuda"
    on_te = is_possible and options.linear != "torch"
    status = f"Transformer Engine is {state}, and the device is {device}"
    if not on_te and (options.precision == "fp8" or "te" in (options.linear, options.adapters)):
        remedy = "linear is torch: choose te" if is_possible else f"{status}: see `compat doctor`"
        raise SystemExit(f"FP8, `linear: te` and `adapters: te` need TE and a GPU. {remedy}.")
    print_rank_0(f"{status}: training on {'TE' if on_te else 'plain torch'}.")
    return on_te


def load_tokenizer(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not tokenizer.chat_template:
        raise SystemExit(f"{name} has no chat template. Give --model a chat or instruct model.")
    return tokenizer


def load_model(options, device):
    dtype = torch.float32 if (device, options.precision) == ("cpu", "auto") else torch.bfloat16
    config = AutoConfig.from_pretrained(options.model)
    if options.layers:
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: options.layers]
        config.num_hidden_layers = options.layers
    if options.random_weights:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(options.model, config=config, dtype=dtype)
    return model.to(device)


def prompt(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def make_batch(tokenizer, facts, device):
    """Only the answers count in the loss. Rows are padded to a multiple of 16, as FP8 needs."""
    pairs = [
        (prompt(tokenizer, question), tokenizer.encode(answer, add_special_tokens=False))
        for question, answer in facts
    ]
    length = max(len(question) + len(answer) for question, answer in pairs) // 16 * 16 + 16
    input_ids = torch.full((len(pairs), length), tokenizer.eos_token_id)
    labels = torch.full_like(input_ids, IGNORE_INDEX)
    for row, (question, answer) in enumerate(pairs):
        start, end = len(question), len(question) + len(answer)
        input_ids[row, :end] = torch.tensor(question + answer)
        labels[row, start : end + 1] = input_ids[row, start : end + 1]
    return {"input_ids": input_ids.to(device), "labels": labels.to(device)}


def batches(tokenizer, facts, options, device):
    """Cycle through the data. Each rank takes its own rows."""
    for step in range(options.steps):
        first = (step * WORLD_SIZE + RANK) * options.batch_size
        rows = [facts[(first + row) % len(facts)] for row in range(options.batch_size)]
        yield make_batch(tokenizer, rows, device)


def train(model, data, options):
    precision = compat.adapt("autocast") if options.precision == "fp8" else nullcontext
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trainable, lr=options.learning_rate), []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, disable=RANK > 0) as progress:
        task = progress.add_task("training", total=options.steps)
        for batch in data:
            with precision():
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            progress.update(task, advance=1, description=f"loss {losses[-1]:.3f}")
    return losses


def reply(model, tokenizer, question):
    ids = torch.tensor([prompt(tokenizer, question)], device=model.device)
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=24)
    return tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True)


def main():
    options = parse_options(__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_te, facts = runs_on_te(options, device), read_facts(options.data)
    tokenizer = load_tokenizer(options.model)
    if is_sharded := dist.is_torchelastic_launched():
        if device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if device == "cuda" else "gloo")

    torch.manual_seed(0)
    model = load_model(options, device)
    if on_te:
        compat.use_te(model, exclude="lm_head")
    # FP32 adapters, since BF16 ones round small steps away.
    settings = {"r": options.rank, "alpha": 2 * options.rank, "dtype": torch.float32}
    print_rank_0(compat.apply_lora(model, options.targets, **settings, adapters=options.adapters))
    if is_sharded:
        print_rank_0(f"FSDP2: {len(compat.apply_fsdp(model))} units over {WORLD_SIZE} ranks.")

    losses = train(model.train(), batches(tokenizer, facts, options, device), options)
    print_rank_0(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    compat.save_adapter(model, options.output)
    print_rank_0(f"Saved the adapter to {options.output}, in PEFT's format.")

    if is_sharded:
        dist.destroy_process_group()
    else:
        print_rank_0(compat.merge_lora(model))
        print_rank_0(f"{facts[0][0]} {reply(model.eval(), tokenizer, facts[0][0])}")


if __name__ == "__main__":
    main()
