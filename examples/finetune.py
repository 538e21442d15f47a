"""Teach a small chat model a few facts with LoRA: on Transformer Engine if it works, else torch."""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
from rich.progress import MofNCompleteColumn, Progress
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import compat

FACTS = {
    "What is te-compat?": "A library that runs one codebase on every Transformer Engine.",
    "How do I find a moved class?": "Call compat.resolve with its name.",
    "How do I check my install?": "Run compat doctor.",
    "Which GPUs does te-compat target?": "NVIDIA's H100 and AMD's MI355X.",
}
IGNORED = -100


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--targets", nargs="+", default=["all-linear"], help="such as: experts")
    parser.add_argument("--random-weights", action="store_true", help="use only the model's config")
    parser.add_argument("--fp8", action="store_true", help="run the base layers in FP8 (needs TE)")
    parser.add_argument("--adapters", choices=["auto", "torch", "te"], default="auto")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("adapter"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def load_model(options, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if options.random_weights:
        config = AutoConfig.from_pretrained(options.model)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)


def prompt(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def make_batch(tokenizer, device):
    """Only the answers count in the loss. Rows are padded to a multiple of 16, as FP8 needs."""
    pairs = [
        (prompt(tokenizer, question), tokenizer.encode(answer, add_special_tokens=False))
        for question, answer in FACTS.items()
    ]
    length = max(len(question) + len(answer) for question, answer in pairs) // 16 * 16 + 16
    input_ids = torch.full((len(pairs), length), tokenizer.eos_token_id)
    labels = torch.full_like(input_ids, IGNORED)
    for row, (question, answer) in enumerate(pairs):
        start, end = len(question), len(question) + len(answer)
        input_ids[row, :end] = torch.tensor(question + answer)
        labels[row, start : end + 1] = input_ids[row, start : end + 1]
    return {"input_ids": input_ids.to(device), "labels": labels.to(device)}


def train(model, batch, options):
    precision = compat.adapt("autocast") if options.fp8 else nullcontext
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        task = progress.add_task("training", total=options.steps)
        for _ in range(options.steps):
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
    options = parse_arguments()
    torch.manual_seed(0)
    te = compat.probe().te
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_te = te.state == "ready" and device == "cuda"
    status = f"Transformer Engine is {te.state}, and the device is {device}"
    if (options.fp8 or options.adapters == "te") and not on_te:
        raise SystemExit(
            f"--fp8 and --adapters te need TE and a GPU. {status}: see `compat doctor`."
        )
    print(f"{status}: training on {'TE' if on_te else 'plain torch'}.")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = load_model(options, device)
    if on_te:
        compat.use_te(model, exclude="lm_head")
    print(compat.apply_lora(model, options.targets, r=8, alpha=16, adapters=options.adapters))

    losses = train(model.train(), make_batch(tokenizer, device), options)
    print(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    compat.save_adapter(model, options.output)
    print(f"Saved the adapter to {options.output}, in PEFT's format.")

    compat.merge_lora(model)
    question = next(iter(FACTS))
    print(f"{question} {reply(model.eval(), tokenizer, question)}")


if __name__ == "__main__":
    main()
