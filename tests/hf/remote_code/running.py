"""Publishes a family of transformers 4.57 as custom code, and records what it computes.

Run under transformers 4.57 as `python -m tests.hf.remote_code.running FOLDER CASE...`, it writes
each case's repository and results. The tests then call `observe` on transformers 5.
"""

import importlib
import json
import re
import sys
import traceback
from pathlib import Path

import torch
import transformers

from tests.hf import zoo

SHORT = {"max_position_embeddings": 8}  # shorter than the input, so that scaling sets in
FACTORS = {"short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 5.0] * 4}
# A case is a model type, or `type+variant` with these fields.
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "untied": {"tie_word_embeddings": False},
    "linear": {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 4.0}, **SHORT},
    "yarn": {"rope_theta": 50.0, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}, **SHORT},
    "llama3": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        }
    },
    "longrope": {
        "rope_scaling": {"type": "longrope", **FACTORS},
        "original_max_position_embeddings": 10,
        "max_position_embeddings": 40,
    },
}
OPTIONS = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
OPTIONS |= {"return_dict_in_generate": True, "output_logits": True}


def publish(case, folder):
    """Write upstream's own files with absolute imports, a config, and random weights."""
    model_type, _, variant = case.partition("+")
    model = zoo.small_model(model_type, **VARIANTS.get(variant, {}))
    with torch.no_grad():  # so that no weight equals what `_init_weights` would make of it
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    auto_map = {}
    for auto, cls in (("AutoConfig", type(model.config)), ("AutoModelForCausalLM", type(model))):
        source = Path(importlib.import_module(cls.__module__).__file__)
        auto_map[auto] = f"{source.stem}.{cls.__name__}"
        text = source.read_text(encoding="utf-8")
        text = re.sub(r"from \.\.\.(?=\w)", "from transformers.", text)
        text = text.replace("from ... import", "from transformers import")
        text = re.sub(r"from \.\.(?=\w)", "from transformers.models.", text)
        (folder / source.name).write_text(text, encoding="utf-8")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))


def load(folder, **options):
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, trust_remote_code=True, **options)
    assert type(model).__module__.startswith("transformers_modules.")
    return model


def logits(model):
    """With padding; shorter, which resets a dynamic RoPE; and without a mask."""
    inputs = zoo.tokens()
    padded = model(**inputs).logits[inputs["attention_mask"].bool()]
    return padded, model(inputs["input_ids"][:, :6]).logits


def hidden_states(model):
    return model(zoo.tokens()["input_ids"], output_hidden_states=True).hidden_states


def generate(model, **options):
    inputs = zoo.tokens(6)
    results = (
        model.generate(**given, **options, **OPTIONS)
        for given in (inputs, {"input_ids": inputs["input_ids"][:1]})
    )
    return [(result.sequences, result.logits) for result in results]


def generate_from_embeddings(model):
    inputs = zoo.tokens(6)
    embeds = model.get_input_embeddings()(inputs.pop("input_ids"))
    return model.generate(**inputs, inputs_embeds=embeds, **OPTIONS).logits


def generate_further(model):
    """A second turn, from the first one's cache."""
    first = model.generate(zoo.tokens(6)["input_ids"], **OPTIONS)
    input_ids = torch.cat([first.sequences, zoo.tokens(3)["input_ids"]], dim=1)
    return model.generate(input_ids, past_key_values=first.past_key_values, **OPTIONS).logits


def generate_by_lookup(model):
    input_ids = zoo.tokens(4)["input_ids"][:1].repeat(1, 2)
    return model.generate(input_ids, prompt_lookup_num_tokens=2, **OPTIONS).sequences


def gradients(model):
    inputs = zoo.tokens()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].roll(1, 1) == 0, -100)
    routers = (
        {"output_router_logits": True} if hasattr(model.config, "router_aux_loss_coef") else {}
    )
    model.train().zero_grad()
    torch.manual_seed(0)
    with torch.enable_grad():
        loss = model(**inputs, labels=labels, **routers).loss
        loss.backward()
    model.eval()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters()}


def recomputed_gradients(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return gradients(model)


def new_weights(model):
    torch.manual_seed(0)
    return type(model)(model.config).state_dict()


CHECKS = {
    "logits": logits,
    "hidden_states": hidden_states,
    "greedy": generate,
    "beams": lambda model: generate(model, num_beams=2),
    "uncached": lambda model: generate(model, use_cache=False),
    "static": lambda model: generate(model, cache_implementation="static"),
    "embeddings": generate_from_embeddings,
    "further": generate_further,
    "lookup": generate_by_lookup,
    "gradients": gradients,
    "recomputed": recomputed_gradients,
    "new_weights": new_weights,
}


@torch.no_grad()
def observe(folder, check):
    """The check's result on a freshly loaded model. "eager" is `logits` with that attention."""
    if check == "eager":
        return logits(load(folder, attn_implementation="eager"))
    return CHECKS[check](load(folder))


def record(case, folder):
    publish(case, folder)
    results = {}
    for check in ("eager", *CHECKS):
        try:
            results[check] = observe(folder, check)
        except Exception as error:  # transformers 4.57 cannot do it either
            print(f"{case}: no {check}: {error!r:.150}")
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57")
    transformers.logging.set_verbosity_error()
    for case in sys.argv[2:] or zoo.decoder_only_types():
        try:
            record(case, Path(sys.argv[1], case.replace("+", "_")))
        except Exception:
            print(f"{case}: not published: {traceback.format_exc(limit=0)}")
