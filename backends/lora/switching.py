"""`set_adapter` and `disable_adapters`: which adapters run, and which parameters train."""

import warnings
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compat._backends.expert_forwards import follow_experts
from compat._backends.lora import idle_warnings, save_warnings
from compat._backends.lora.adapter import Adapters, adapted_layers, require_adapters
from compat._backends.lora.factors import lacks_values
from compat._backends.lora.frameworks import framework_in
from compat._utils.distributed import local_shard, reshard
from compat._utils.errors import InvalidValue
from compat._utils.handle import Handle
from compat._utils.modules import (
    FROZEN_BY_LORA,
    FROZEN_BY_QUANTIZING,
    base_modules,
    is_quantized_weight,
    one_or_many,
    unwrapped,
)

_RESET, _INITIALIZE = "reset_parameters", "initialize_weights"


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
    originals = set(adapted_layers(model).values())
    group: WeakSet[Adapters] = WeakSet()  # deep copies add themselves to it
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


def activate(model: nn.Module, names: Collection[object]) -> None:
    reshard(model)
    (framework := framework_in(model)).gather_adapters(model)  # while those that trained still do
    for adapters in adapted_layers(model).values():
        adapters.activate(names)
        for name, parts in adapters.by_name.items():
            for adapter in parts.values():
                for parameter in adapter.parameters:
                    parameter.requires_grad_(name in names)
    framework.follow_adapters(model)
    follow_experts(model)
    idle_warnings.watch(model)
    save_warnings.guard_save_pretrained(model)
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            idle_warnings.warn_if_ddp_misses_any(module, model)


def remove_unused_hooks(model: nn.Module) -> None:
    """Remove the hooks that `activate` added, if the model has no adapters left."""
    framework_in(model).follow_adapters(model)
    follow_experts(model)
    if not adapted_layers(model):
        idle_warnings.stop_watching(model)
        save_warnings.unguard_save_pretrained(model)


def freeze_base(model: nn.Module) -> None:
    """Freeze all but the adapters, and record on each module what would otherwise train."""
    for module in base_modules(model).values():
        frozen_by_quantizing = vars(module).get(FROZEN_BY_QUANTIZING, ())
        reset = getattr(type(module), _RESET, None)
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad or (
                is_quantized_weight(local_shard(parameter)) and name in frozen_by_quantizing
            ):
                parameter.requires_grad_(False)
                vars(module).setdefault(FROZEN_BY_LORA, set()).add(name)
            if parameter.is_meta and reset and not reset.__module__.startswith("torch."):
                vars(module).setdefault(_RESET, partial(_reset_and_keep_frozen, module))
    root = unwrapped(model)
    if hasattr(type(root), _INITIALIZE) and any(p.is_meta for p in root.parameters()):
        vars(root).setdefault(_INITIALIZE, partial(_initialize_adapters_too, root))


def unfreeze_base(model: nn.Module) -> None:
    for module in base_modules(model).values():
        frozen = vars(module).pop(FROZEN_BY_LORA, ())
        for name, parameter in module.named_parameters(recurse=False):
            if name in frozen and not is_quantized_weight(local_shard(parameter)):
                parameter.requires_grad_(True)
        for name, ours in (
            (_RESET, _reset_and_keep_frozen),
            (_INITIALIZE, _initialize_adapters_too),
        ):
            if getattr(vars(module).get(name), "func", None) is ours:
                del vars(module)[name]


def _initialize_adapters_too(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Automodel leaves the meta device by its own `to_empty`, and then calls this."""
    result = type(model).initialize_weights(model, *args, **kwargs)
    for adapters in adapted_layers(model).values():
        for holder in adapters.holders():
            if lacks_values(holder):
                holder.reset_parameters()
    return result


def _reset_and_keep_frozen(module: Any, /, *args: Any, **kwargs: Any) -> None:
    """On a meta module, TE's `reset_parameters` makes new parameters, which would all train."""
    frozen = [name for name, p in module.named_parameters(recurse=False) if not p.requires_grad]
    type(module).reset_parameters(module, *args, **kwargs)
    for name in frozen:
        getattr(module, name).requires_grad_(False)
