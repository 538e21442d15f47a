"""Which adapters run, and which parameters train."""

import warnings
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compat._backends.lora import idle, unsaved
from compat._backends.lora.adapter import Adapters, adapted_layers, require_adapters
from compat._utils.distributed import reshard
from compat._utils.errors import InvalidType, InvalidValue
from compat._utils.handle import Handle
from compat._utils.modules import (
    FROZEN_BY_LORA,
    FROZEN_BY_QUANTIZING,
    base_modules,
    is_packed,
    one_or_many,
)

_RESET = "reset_parameters"


def freeze_base(model: nn.Module) -> None:
    for module in base_modules(model).values():
        for name, parameter in module.named_parameters(recurse=False):
            waits = is_packed(parameter) and name in vars(module).get(FROZEN_BY_QUANTIZING, ())
            if parameter.requires_grad or waits:
                parameter.requires_grad_(False)
                vars(module).setdefault(FROZEN_BY_LORA, set()).add(name)
            if parameter.is_meta and _has_a_reset_of_its_own(module):
                vars(module).setdefault(_RESET, partial(_reset_and_keep_frozen, module))


def unfreeze_base(model: nn.Module) -> None:
    for module in base_modules(model).values():
        frozen = vars(module).pop(FROZEN_BY_LORA, ())
        for name, parameter in module.named_parameters(recurse=False):
            if name in frozen and not is_packed(parameter):
                parameter.requires_grad_(True)
        if getattr(vars(module).get(_RESET), "func", None) is _reset_and_keep_frozen:
            del vars(module)[_RESET]


def _has_a_reset_of_its_own(module: nn.Module) -> bool:
    reset = getattr(type(module), _RESET, None)
    return reset is not None and not reset.__module__.startswith("torch.")


def _reset_and_keep_frozen(module: Any, /, *args: Any, **kwargs: Any) -> None:
    """TE's way to start a module from the meta device makes new parameters, which all train."""
    frozen = [
        name for name, each in module.named_parameters(recurse=False) if not each.requires_grad
    ]
    type(module).reset_parameters(module, *args, **kwargs)
    for name in frozen:
        getattr(module, name).requires_grad_(False)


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
