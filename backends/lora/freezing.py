"""Freezes a model's own parameters, and remembers which trained before."""

from functools import partial
from typing import Any

from torch import nn

from compat._modules import FROZEN_BY_LORA, FROZEN_BY_QUANTIZING, base_modules, is_packed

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
