"""Which adapters run and train."""

import warnings
from collections.abc import Collection, Iterable
from weakref import WeakSet

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compat._backends.lora import idle, unsaved
from compat._backends.lora.adapter import Adapters
from compat._backends.lora.finding import adapted_layers, require_adapters
from compat._errors import InvalidType, InvalidValue
from compat._handle import Handle
from compat._modules import one_or_many
from compat._sharding import reshard


def set_adapter(model: nn.Module, names: str | Iterable[str]) -> None:
    """Make these adapters the ones that run and train. The updates of several add up."""
    wanted = one_or_many(names)
    require_adapters(model, "set_adapter", *wanted)
    if not wanted:
        raise InvalidValue("set_adapter got no name. To run without any, use disable_adapters.")
    activate(model, wanted)


def disable_adapters(model: nn.Module) -> Handle:
    """Run the base model alone, until `.undo()` or the end of the `with` block."""
    require_adapters(model, "disable_adapters")
    originals = {adapters for _, adapters in adapted_layers(model).values()}
    group: WeakSet[Adapters] = WeakSet()  # which deep copies join
    for adapters in originals:
        adapters.disable(group)

    def enable() -> None:
        for adapters in group:
            adapters.enable(group)
        if any(adapters.active for adapters in group if adapters not in originals):
            warnings.warn(
                "A copy of the model was made under disable_adapters, and its adapters now run "
                "again too. To keep it as the base model, call compat.remove_lora on it.",
                stacklevel=3,
            )

    return Handle(enable)


def require_valid_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidType(f"An adapter's name must be a string, not {name!r}.")
    if not name or "." in name or hasattr(nn.ModuleDict(), name):
        raise InvalidValue(
            f"{name!r} cannot name an adapter, since it cannot name a module in a ModuleDict. "
            "Choose a word with no dot that is none of its methods."
        )


def release(model: nn.Module) -> None:
    """Take the hooks that `activate` added off a model that has lost its last adapter."""
    if not adapted_layers(model):
        idle.stop_watching(model)
        unsaved.unguard_save_pretrained(model)


def activate(model: nn.Module, names: Collection[object]) -> None:
    reshard(model)
    for _, adapters in adapted_layers(model).values():
        adapters.activate(names)
        for name, parts in adapters.by_name.items():
            for adapter in parts.values():
                for factor in adapter.factors:
                    factor.requires_grad_(name in names)
    idle.watch(model)
    unsaved.guard_save_pretrained(model)
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            idle.warn_if_ddp_misses_any(module, model)
