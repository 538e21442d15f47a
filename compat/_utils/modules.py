"""A model's modules as users name them, behind whatever wraps them."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from compat._utils.errors import InvalidType, InvalidValue, did_you_mean

ADAPTER_CHILDREN = ("lora_A", "lora_B")
# On a module, the names of its parameters that would train but for LoRA, or for being quantized.
FROZEN_BY_LORA, FROZEN_BY_QUANTIZING = "_compat_frozen", "_compat_frozen_by_quantizing"
# On a module whose quantized weights `apply_fsdp` has sharded.
HAS_QUANTIZED_SHARDS = "_compat_quantized_shards"
# On a layer, its weights from before a reversible merge.
ORIGINAL_WEIGHTS = "_compat_unmerged"
# What torch.compile and activation checkpointing put into the names of the modules that they wrap.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def base_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The model's modules by name, as if it had no wrappers and no adapters."""
    modules = {}
    for path, module in unwrapped(model).named_modules():
        if not any(part in ADAPTER_CHILDREN for part in path.split(".")):
            modules[without_wrappers(path)] = module  # a wrapped module follows its wrapper
    return modules


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidType(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = next((name for name in _WRAPPERS if name in model._modules), None)
    return model if inner is None else unwrapped(model.get_submodule(inner))


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members, with parameters, of the model's outermost lists of modules, by their paths."""
    paths: dict[nn.Module, str] = {}

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            # A Sequential inside a model is as often a projector's few leaves as a stack.
            is_leaf = next(child.children(), None) is None
            in_stack = isinstance(parent, nn.Sequential) and (parent is model or not is_leaf)
            in_list = isinstance(parent, nn.ModuleList | nn.ModuleDict) and name.isdigit()
            if not ((in_list or in_stack) and has_forward(child)):
                visit(child, f"{prefix}{name}.")
            elif next(child.parameters(), None) is not None:
                paths.setdefault(child, prefix + name)

    visit(model, "")
    return {path: block for block, path in paths.items()}


def peft_layers(model: nn.Module) -> dict[str, Any]:
    modules = base_modules(model).items()
    return {name: m for name, m in modules if hasattr(type(m), "adapter_layer_names")}


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def execution_device(module: nn.Module, weight: Tensor) -> torch.device:
    """Where the module computes. An offloaded weight is on `meta` until then."""
    device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    return torch.device(device) if weight.is_meta and device is not None else weight.device


def offloaded_values(module: nn.Module, name: str) -> Tensor:
    """A parameter, or its values from where a device map keeps them."""
    weight: Tensor = getattr(module, name)
    offloaded = getattr(vars(module).get("_hf_hook"), "weights_map", None)
    return offloaded[name] if weight.is_meta and offloaded is not None else weight


def is_quantized_weight(tensor: object) -> bool:
    """Whether `quantize` made it. Its class is in a layer above."""
    return hasattr(type(tensor), "_as_quantized")


def one_or_many(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def name_list(names: str | Iterable[str], argument: str) -> list[str]:
    listed = one_or_many(names)
    if not all(isinstance(name, str) for name in listed):
        raise InvalidType(f"`{argument}` takes module names, such as ['q_proj']; got {names!r}.")
    return listed


def is_named_by(name: str, ending: str) -> bool:
    """PEFT's rule: a full name, or its last dotted parts."""
    return name == ending or name.endswith(f".{ending}")


def named_by(ending: str, names: Collection[str]) -> list[str]:
    """The names that end in `ending`. Raises if there are none."""
    if found := [name for name in names if is_named_by(name, ending)]:
        return found
    known = {*names, *(name.rpartition(".")[2] for name in names)}
    raise InvalidValue(
        f"{ending!r} matches no module of the model.{did_you_mean(ending, known)} "
        "Give a name from model.named_modules(), or its last parts."
    )
