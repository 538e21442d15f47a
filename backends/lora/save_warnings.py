"""Warns where trained weights would be missing from what is saved, or from what is loaded back."""

import traceback
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from compat._backends.lora.adapter import adapted_layers
from compat._utils.modules import base_modules, execution_device, peft_layers, unwrapped

_SAVE = "save_pretrained"
_TASK_HEADS = ("score", "classifier", "qa_outputs")
_LOADED = "_is_hf_initialized"  # from_pretrained's mark on a parameter that it found in the files


def guard_save_pretrained(model: nn.Module) -> None:
    """Make `save_pretrained` warn: the model's, its submodules' and its parents'."""
    root = unwrapped(model)
    for module in root.modules():
        if hasattr(type(module), _SAVE) and not _is_guard(vars(module).get(_SAVE)):
            vars(module)[_SAVE] = partial(_save_pretrained, module, vars(module).get(_SAVE))
    if _guard_caller not in root._state_dict_pre_hooks.values():
        root.register_state_dict_pre_hook(_guard_caller)


def unguard_save_pretrained(model: nn.Module) -> None:
    for module in unwrapped(model).modules():
        if _is_guard(vars(module).get(_SAVE)) and (earlier := vars(module).pop(_SAVE).args[1]):
            vars(module)[_SAVE] = earlier
        for key, hook in list(module._state_dict_pre_hooks.items()):
            if hook is _guard_caller:
                del module._state_dict_pre_hooks[key]


def warn_of_peft_adapters(model: nn.Module, stacklevel: int) -> bool:
    """Warn if the model has PEFT's adapters beside ours. Returns whether it has."""
    if theirs := list(peft_layers(model)):
        warnings.warn(
            f"The model has te-compat's adapters and also PEFT's, such as on {theirs[0]!r}. "
            "save_adapter drops PEFT's, and PEFT's save_pretrained drops ours. Merge one kind "
            "first, or save the whole model with compat.save_checkpoint.",
            stacklevel=stacklevel + 1,
        )
    return bool(theirs)


def warn_of_new_heads(model: nn.Module) -> None:
    """Warn if freezing the base model will freeze a randomly initialized head."""
    new = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in base_modules(model).items()
        if hasattr(type(module), "base_model_prefix")
        for name in _new_head_parameters(module)
    ]
    if new:
        warnings.warn(
            f"LoRA freezes {new[0]!r}, which is newly initialized: it would stay random, and "
            "save_adapter does not save it. After this call, unfreeze the head with "
            "requires_grad_(), and save the whole model with compat.save_checkpoint. If it is "
            "trained already, freeze it before this call.",
            stacklevel=4,
        )


def _new_head_parameters(model: Any) -> list[str]:
    """The trainable parameters outside a transformers model's base model that were not loaded."""
    base = {id(parameter): parameter for parameter in model.base_model.parameters()}
    heads = {
        name: parameter
        for prefix, module in base_modules(model).items()
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.requires_grad and id(parameter) not in base
        if execution_device(module, parameter) == parameter.device  # offloading drops the mark
    }
    if any(getattr(parameter, _LOADED, False) for parameter in base.values()):
        return [name for name, parameter in heads.items() if not getattr(parameter, _LOADED, False)]
    # transformers 4 sets no marks, a copy has lost them, and a model from a config never had any.
    task_heads, config = [name for name in heads if name.split(".")[0] in _TASK_HEADS], model.config
    if not task_heads or type(model).__name__ not in (config.architectures or ()):
        return task_heads
    with suppress(OSError, ValueError):  # the config may have come from no file
        saved, _ = config.get_config_dict(config.name_or_path, local_files_only=True)
        if saved and len(saved.get("id2label") or range(2)) != config.num_labels:
            return task_heads
    return []


def _is_guard(save: Any) -> bool:
    return getattr(save, "func", None) is _save_pretrained


def _save_pretrained(model: Any, earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    _warn_of_save_pretrained(model)
    return (earlier or partial(type(model).save_pretrained, model))(*args, **kwargs)


def _guard_caller(*_: Any) -> None:
    """Warn if a parent's `save_pretrained` is on the stack. A module has no link to its parent."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    if any(frame.f_code is _save_pretrained.__code__ for frame in frames):
        return
    for frame in frames:
        if frame.f_code.co_name == _SAVE and isinstance(frame.f_locals.get("self"), nn.Module):
            _warn_of_save_pretrained(frame.f_locals["self"])
            return


def _warn_of_save_pretrained(model: nn.Module) -> None:
    if adapted_layers(model) and not warn_of_peft_adapters(model, stacklevel=3):
        warnings.warn(
            "from_pretrained will load what save_pretrained and Trainer.save_model write as the "
            "base model, without te-compat's adapters. Save them with compat.save_adapter, or "
            "call compat.merge_lora first.",
            stacklevel=3,
        )
