"""`save_pretrained` of a model with quantized experts."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from compat._te.weights import dequantize_to_cpu
from compat._utils.handle import set_attribute
from compat._utils.modules import (
    is_quantized_weight,
    unwrapped,
)


def save_as_values(model: nn.Module, restore: ExitStack) -> None:
    for module in unwrapped(model).modules():
        if hasattr(type(module), "base_model_prefix"):  # not PEFT's model, which saves adapters
            save = partial(_save_values, module, module.save_pretrained)
            restore.callback(set_attribute(module, "save_pretrained", save))


def _save_values(
    model: Any, save: Any, /, *args: Any, state_dict: Any = None, **options: Any
) -> Any:
    """`save_pretrained` with the weights dequantized, since its files hold only plain tensors."""
    state = model.state_dict() if state_dict is None else state_dict
    plain = {key: dequantize_to_cpu(v) if is_quantized_weight(v) else v for key, v in state.items()}
    return save(*args, state_dict=plain, **options)
