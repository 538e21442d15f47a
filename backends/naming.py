"""How users name a model's modules."""

from collections.abc import Collection, Iterable

from torch import nn

from compat._errors import InvalidType, InvalidValue, did_you_mean

ADAPTER_CHILDREN = ("lora_A", "lora_B")
# What torch.compile and activation checkpointing put into the names of the modules that they wrap.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def base_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The model's modules by name, as if it had no wrappers and no adapters."""
    if not isinstance(model, nn.Module):
        raise InvalidType(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    modules = {}
    for path, module in unwrapped(model).named_modules():
        parts = [part for part in path.split(".") if part not in _WRAPPERS]
        if not any(part in ADAPTER_CHILDREN for part in parts):
            modules[".".join(parts)] = module  # a wrapped module follows its wrapper
    return modules


def unwrapped(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def name_list(names: str | Iterable[str], argument: str) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InvalidType(f"`{argument}` takes module names, such as ['q_proj']; got {names!r}.")
    return listed


def is_named_by(name: str, ending: str) -> bool:
    """PEFT's rule: a full name, or its last dotted parts."""
    return name == ending or name.endswith(f".{ending}")


def named_by(ending: str, names: Collection[str]) -> list[str]:
    """The names that have this ending. That there is none is an error."""
    if found := [name for name in names if is_named_by(name, ending)]:
        return found
    known = {*names, *(name.rpartition(".")[2] for name in names)}
    raise InvalidValue(
        f"{ending!r} matches no module of the model.{did_you_mean(ending, known)} "
        "Give a name from model.named_modules(), or its last parts."
    )
