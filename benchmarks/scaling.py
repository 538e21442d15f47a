"""`scaling.py [NAME ...]` times each call that walks a model or a file, at N and 10N. Needs no GPU.

A size counts layers or keys; a transformers model has that many keys. Each time is the least
process time of a few rounds, each on a new model. The target is a ratio of 12 with the garbage
collector on. The last column leaves out the collector's own time: its full passes walk all that
torch has imported, and a short call may meet none.
"""

import argparse
import contextlib
import gc
import io
import os
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import compat
from compat._cli import main as command

TARGET = 12
CASES = {}  # by name, a function from a size to the call to time
TWO_RANKS = {"down": 1, "*": 2}
SAMPLE = torch.ones(1, 4)


def case(name, **options):
    def register(prepare):
        CASES[name] = partial(prepare, **options)
        return prepare

    return register


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"calls": 1}

    def set_extra_state(self, state):
        pass


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.up, self.down = linear(4, 4, bias=False), linear(4, 4, bias=False)

    def forward(self, x):
        return self.down(self.up(x).to(self.down.weight.dtype)).float()


class Stack(nn.Module):
    def __init__(self, size, linear=nn.Linear):
        super().__init__()
        self.layers = nn.ModuleList(Block(linear) for _ in range(size // 2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class ReadsWeights(Stack):
    def forward(self, x):
        return super().forward(x) + sum(layer.up.weight.sum() for layer in self.layers)


def decoder(size, model_type="llama", **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=size // 9, num_key_value_heads=2, **sizes, **fields
    )
    with compat.resolve("transformers.modeling_utils.no_init_weights")():
        model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    return model


def mixture(size):
    return decoder(size, "mixtral", num_local_experts=2)


def adapted(size, **options):
    compat.apply_lora(model := Stack(size), "all-linear", r=TWO_RANKS, **options)
    return model


def written(model, form):
    path = Path(tempfile.mkdtemp(dir=".")) / "checkpoint"
    state = model.state_dict()
    if form == "portable":
        compat.save_checkpoint(model, path)
    elif form == "torch":
        torch.save(state, path)
    elif form == "safetensors":
        save_file(state, path)
    else:
        dcp.save(state, checkpoint_id=path, no_dist=True)
    return path


@case("torch's own state_dict, for comparison")
def _(size):
    return Stack(size).state_dict


@case("save_checkpoint")
def _(size):
    return partial(compat.save_checkpoint, Stack(size), "saved")


def read_all(size, form):
    path = written(Stack(size), form)
    return lambda: dict(compat.read_checkpoint(path).tensors)


def load(size, form, linear=nn.Linear):
    model = Stack(size, linear)
    return partial(compat.load_checkpoint, model, written(model, form))


for form in ("portable", "torch", "safetensors", "dcp"):
    case(f"read_checkpoint: {form}", form=form)(read_all)
    case(f"load_checkpoint: {form}", form=form)(load)
for form in ("portable", "dcp"):
    case(f"load_checkpoint: {form}, extra state", form=form, linear=WithExtraState)(load)


@case("load_checkpoint: after to_empty")
def _(size):
    path = written(model := decoder(size), "portable")
    return partial(compat.load_checkpoint, model.to("meta").to_empty(device="cpu"), path)


@case("low_memory_resume")
def _(size):
    model = Stack(size)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones(4, 4)
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run")
    return partial(compat.low_memory_resume, model, optimizer, "run")


@case("install_state_dict_hooks, and undo")
def _(size):
    model = Stack(size)
    return lambda: compat.install_state_dict_hooks(model).undo()


@case("install_state_dict_hooks: state_dict and load_state_dict")
def _(size):
    # A tree, since torch's load_state_dict filters a module's keys once for each of its children.
    model = Stack(size)
    while len(model.layers) > 10:
        layers = list(model.layers)
        groups = (layers[start : start + 10] for start in range(0, len(layers), 10))
        model.layers = nn.ModuleList(map(nn.ModuleList, groups))
    compat.install_state_dict_hooks(model)
    return lambda: model.load_state_dict(model.state_dict())


@case("compat checkpoint inspect", action=["inspect"])
@case("compat checkpoint convert", action=["convert", "converted"])
@case("compat checkpoint strip", action=["strip", "stripped"])
@case("compat checkpoint hash", action=["hash"])
def _(size, action):
    name, *flags = action
    return partial(command, ["checkpoint", name, str(written(Stack(size), "torch")), *flags])


@case("compat checkpoint hash: two files")
def _(size):
    paths = [str(written(Stack(size), form)) for form in ("torch", "portable")]
    return partial(command, ["checkpoint", "hash", *paths])


@case("compat check: lines of one file")
def _(size):
    function = "def layer_{}():\n    return te.Linear(4, 4)\n"
    functions = "".join(map(function.format, range(size // 2)))
    Path("model.py").write_text(f"import transformer_engine.pytorch as te\n{functions}")
    return partial(command, ["check", "model.py"])


@case("mask_kinds")
def _(size):
    return partial(compat.mask_kinds, decoder(size))


@case("layer_masks")
def _(size):
    return partial(compat.layer_masks, decoder(size), torch.ones(1, 4, 16), None)


@case("rope_parameters")
def _(size):
    return partial(compat.rope_parameters, decoder(size))


@case("set_rope_parameters")
def _(size):
    return partial(compat.set_rope_parameters, decoder(size), rope_theta=5e5)


@case("fix_tied_weights: a tie in each layer")
def _(size):
    model = decoder(size)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight = layer.mlp.gate_proj.weight
    indices = range(len(model.model.layers))
    model._tied_weights_keys = [f"layers.{index}.mlp.up_proj.weight" for index in indices]
    return partial(compat.fix_tied_weights, model)


@case("enable_recompute", build=Stack)
@case("enable_recompute: transformers", build=decoder)
def _(size, build):
    model = build(size)
    return lambda: compat.enable_recompute(model).undo()


@case("recompute: a step")
def _(size):
    compat.enable_recompute(model := Stack(size))
    return lambda: model(SAMPLE).sum().backward()


@case("fsdp_units", has_two_dtypes=False)
@case("fsdp_units: two dtypes in each layer", has_two_dtypes=True)
def _(size, has_two_dtypes):
    model = nn.Sequential(Stack(size))
    for layer in model[0].layers if has_two_dtypes else ():
        layer.down.bfloat16()
    return partial(compat.fsdp_units, model, [] if has_two_dtypes else model[0].layers, SAMPLE)


@case("apply_fsdp", build=Stack)
@case("apply_fsdp: every layer read from outside", build=ReadsWeights)
def _(size, build):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    return partial(compat.apply_fsdp, build(size), sample=SAMPLE, mesh=mesh)


@case("use_te")
def _(size):
    compat.resolve("Linear")
    wide_enough = Stack(size, lambda *_, bias: nn.Linear(16, 16, bias=bias))  # for FP8
    return partial(compat.use_te, wide_enough.cuda())


@case("use_experts", quantize=None)
@case("use_experts: quantize", quantize="fp8")
def _(size, quantize):
    model = mixture(size)
    return lambda: compat.use_experts(model, quantize=quantize)


@case("apply_lora")
def _(size):
    return partial(compat.apply_lora, Stack(size), "all-linear", r=TWO_RANKS)


@case("apply_lora: every layer by name")
def _(size):
    names = [f"layers.{index}.{name}" for index in range(size // 2) for name in ("up", "down")]
    return partial(compat.apply_lora, Stack(size), names)


@case("apply_lora: experts")
def _(size):
    return partial(compat.apply_lora, mixture(size), ["gate_up_proj", "down_proj"])


@case("save_adapter: two ranks")
def _(size):
    return partial(compat.save_adapter, adapted(size), "adapter")


@case("save_adapter: half of the layers")
def _(size):
    compat.apply_lora(model := Stack(size), "layers.*[02468].*")
    return partial(compat.save_adapter, model, "adapter")


@case("load_adapter: two ranks", is_patched=False)
@case("load_adapter: two ranks, into adapters", is_patched=True)
def _(size, is_patched):
    compat.save_adapter(model := adapted(size), "adapter")
    return partial(compat.load_adapter, model if is_patched else Stack(size), "adapter")


@case("save_adapter and load_adapter: experts")
def _(size):
    compat.apply_lora(model := mixture(size), ["gate_up_proj", "down_proj"])
    return lambda: (compat.save_adapter(model, "adapter"), compat.load_adapter(model, "adapter"))


@case("set_adapter")
def _(size):
    compat.apply_lora(model := adapted(size), "all-linear", name="other")
    return partial(compat.set_adapter, model, "default")


@case("disable_adapters")
def _(size):
    model = adapted(size)
    return lambda: compat.disable_adapters(model).undo()


@case("disable_input_dtype_casting")
def _(size):
    model = adapted(size)
    return compat.disable_input_dtype_casting(model)(lambda: None)


@case("remove_lora")
def _(size):
    return partial(compat.remove_lora, adapted(size))


@case("merge_lora")
def _(size):
    return partial(compat.merge_lora, adapted(size), reversible=True)


@case("unmerge_lora")
def _(size):
    compat.merge_lora(model := adapted(size), reversible=True)
    return partial(compat.unmerge_lora, model)


def seconds(prepare, size):
    """The call's process time, with and without the garbage collector's share."""
    call, marks = prepare(size), []
    gc.collect()
    gc.callbacks.append(lambda *_: marks.append(time.process_time()))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            start = time.process_time()
            call()
            total = time.process_time() - start
    finally:
        gc.callbacks.pop()
    return total, total - (sum(marks[1::2]) - sum(marks[::2]))


def best(prepare, size, rounds):
    return tuple(map(min, zip(*(seconds(prepare, size) for _ in range(rounds)), strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--size", type=int, default=50_000, help="the larger size")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen = [name for name in CASES if any(part in name for part in options.names or [""])]
    if not chosen:
        parser.error(f"no case matches; there are: {'; '.join(CASES)}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sizes, over = (options.size // 10, options.size), []
    print(f"| Call | {sizes[0]:,} | {sizes[1]:,} | Ratio | Without the collector |")
    print("| --- | --- | --- | --- | --- |")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                seconds(CASES[name], 20)  # imports and first-call caches
            except compat.Unavailable:
                print(f"| {name} | not installed | | | |")
                continue
            small, large = (best(CASES[name], size, options.rounds) for size in sizes)
        ratio, own_ratio = large[0] / small[0], large[1] / small[1]
        times = f"{small[0]:.4f} s | {large[0]:.4f} s"
        print(f"| {name} | {times} | {ratio:.1f} | {own_ratio:.1f} |", flush=True)
        if ratio > TARGET:
            over.append(name)
    if over:
        sys.exit(f"Over {TARGET}: {'; '.join(over)}")


if __name__ == "__main__":
    main()
