"""`enable_recompute`: through transformers' switch where a model has one, else block by block."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat._training.recomputation import recompute, was_just_recomputed
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.handle import Handle, set_attribute
from compat._utils.modules import repeated_blocks, unwrapped
from compat._utils.wrapping import has_foreign_forward, wrap_forward, wrappers_of

# The three names that transformers has kept while its public switch changed.
_SWITCH = "gradient_checkpointing"
_FUNCTION = "_gradient_checkpointing_func"
_SETTER = "_set_gradient_checkpointing"


def enable_recompute(model: nn.Module) -> Handle:
    """In training, run each of the model's layers through `recompute`.

    transformers' own calls to enable and disable checkpointing still work, and keep using it.
    """
    model = unwrapped(model)
    models = [module for module in model.modules() if hasattr(type(module), _SETTER)]
    switched = [module for module in model.modules() if _has_own(module, _SWITCH)]
    if models and not any(submodel.supports_gradient_checkpointing for submodel in models):
        raise Unsupported(
            f"{type(models[0]).__name__} declares that its layers cannot be checkpointed. "
            "Call compat.recompute on the parts that you know to be safe."
        )
    with ExitStack() as restore:
        if switched and not any(map(_calls_torch_itself, models)):
            for module in switched:
                restore.callback(set_attribute(module, _SWITCH, True))
                restore.callback(set_attribute(module, _FUNCTION, recompute))
            for module in models:
                setter = vars(module).get(_SETTER) or partial(_set_switch, module)
                restore.callback(set_attribute(module, _SETTER, setter))
            for layer in filter(_checkpoints_in_forward, switched):
                if _check_recomputed not in layer._forward_hooks.values():
                    restore.enter_context(layer.register_forward_hook(_check_recomputed))
            wrapped, wrapper = list(filter(_has_lost_its_checkpoint, switched)), _when_switched_on
        else:
            wrapped, wrapper = list(repeated_blocks(model).values()), _recomputed
            if not wrapped:
                raise InvalidValue(
                    f"{type(model).__name__} has no list of layers to recompute. "
                    "Call compat.recompute in its forward instead."
                )
        for module in wrapped:
            if wrapper not in wrappers_of(module):
                restore.callback(wrap_forward(module, wrapper))
        return Handle(restore.pop_all().close)


def _has_own(module: nn.Module, name: str) -> bool:
    """`hasattr` without `__getattr__`, which PEFT's wrappers forward to the model inside."""
    return name in vars(module) or hasattr(type(module), name)


def _calls_torch_itself(model: nn.Module) -> bool:
    """Whether it is old custom code that ignores `_FUNCTION`. Its setter's signature tells."""
    return "value" in inspect.signature(getattr(type(model), _SETTER)).parameters


def _set_switch(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    getattr(type(model), _SETTER)(model, *args, **kwargs)
    for module in model.modules():
        function = vars(module).get(_FUNCTION)
        # A function or an option of the caller's own, such as offloading, is left in place.
        is_plain = isinstance(function, partial) and function.keywords.keys() <= {"use_reentrant"}
        if function is checkpoint or (is_plain and getattr(function, "func", None) is checkpoint):
            setattr(module, _FUNCTION, recompute)


def _checkpointing_base(layer: nn.Module) -> type | None:
    return next(
        (c for c in type(layer).__mro__ if c.__name__ == "GradientCheckpointingLayer"), None
    )


def _checkpoints_in_forward(layer: nn.Module) -> bool:
    """Whether replacing `forward` drops the checkpoint, as it does from transformers 5.23."""
    base = _checkpointing_base(layer)
    return base is not None and "__call__" not in vars(base)


def _has_lost_its_checkpoint(layer: nn.Module) -> bool:
    if not _checkpoints_in_forward(layer):
        return False
    defined_in = getattr(type(layer).forward, "__globals__", {}).get("__name__")
    return has_foreign_forward(layer) or defined_in != _checkpointing_base(layer).__module__


def _check_recomputed(layer: nn.Module, *_: Any) -> None:
    """Warn if the layer was not recomputed. A hook, so it survives a replaced `forward`."""
    if torch.compiler.is_compiling() or not (layer.training and torch.is_grad_enabled()):
        return
    is_expected = getattr(layer, _SWITCH) and vars(layer).get(_FUNCTION) is recompute
    is_compiled = hasattr(layer.forward, "_torchdynamo_orig_callable")
    is_missed = is_expected and not is_compiled and not was_just_recomputed(layer)
    if is_missed and _has_lost_its_checkpoint(layer):
        warnings.warn(
            f"The forward of {type(layer).__name__} was replaced after enable_recompute, and no "
            "longer recomputes. Undo the handle before you patch, and call enable_recompute after.",
            stacklevel=1,
        )


def _recomputed(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (layer.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
        raise InvalidValue(
            f"{type(layer).__name__} is given a cache, which a second run would fill again. "
            "Train with use_cache=False."
        )
    return recompute(forward, *args, **kwargs)


def _when_switched_on(
    layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not getattr(layer, _SWITCH):
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # which traces once, and takes no write inside a checkpoint
        return _switched_off(layer, partial(_recomputed, layer, forward), *args, **kwargs)
    return _recomputed(layer, partial(_switched_off, layer, forward), *args, **kwargs)


def _switched_off(
    layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call with the switch off: a replaced `forward` may call the original, which checkpoints."""
    was_on = getattr(layer, _SWITCH)
    setattr(layer, _SWITCH, False)
    try:
        return forward(*args, **kwargs)
    finally:
        setattr(layer, _SWITCH, was_on)
