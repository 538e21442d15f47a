"""Which layers a user's targets name, and whether each can take an adapter."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from compat._backends.lora.adapter import base_weights
from compat._errors import InvalidValue, Unsupported
from compat._modules import (
    ADAPTER_CHILDREN,
    base_modules,
    is_sharded,
    name_list,
    named_by,
    unwrapped,
)
from compat._registry.te_objects import is_te

_ALL_LINEAR = "all-linear"
_CLASSIFIER_HEADS = ("score", "classifier")
_FUSED_TE_MODULES = ("LayerNormLinear", "LayerNormMLP", "GroupedLinear")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def find_targets(model: nn.Module, targets: str | Iterable[str]) -> dict[str, nn.Module]:
    """In the model's order."""
    modules, wanted = base_modules(model), name_list(targets, "targets")
    if not wanted:
        raise InvalidValue(f"`targets` is empty. Name some layers, or pass {_ALL_LINEAR!r}.")
    names: set[str] = set()
    for target in wanted:
        names.update(_all_linear(model) if target == _ALL_LINEAR else named_by(target, modules))
    return {name: module for name, module in modules.items() if name in names}


def require_adaptable(layers: Mapping[str, nn.Module]) -> None:
    for name, layer in layers.items():
        if why := _obstacle(layer):
            raise Unsupported(f"LoRA cannot adapt {name!r} ({type(layer).__name__}): {why}.")


def _all_linear(model: nn.Module) -> list[str]:
    """All but heads, and those that torch never calls. TE's fused layers count, to be refused."""
    root, heads = unwrapped(model), []
    if output_embeddings := getattr(root, "get_output_embeddings", None):  # a transformers model
        heads = [output_embeddings(), *(getattr(root, name, None) for name in _CLASSIFIER_HEADS)]
    names = [
        name
        for name, module in base_modules(model).items()
        if (_is_linear(module) or any(is_te(module, kind) for kind in _FUSED_TE_MODULES))
        and module not in heads
        and not isinstance(module, NonDynamicallyQuantizableLinear)
    ]
    if not names:
        raise InvalidValue(f"{_ALL_LINEAR!r} matches nothing: the model has no linear layers.")
    return names


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_te(module, "Linear")


def _obstacle(layer: nn.Module) -> str | None:
    if any(hasattr(layer, child) for child in ADAPTER_CHILDREN):
        return "it has an adapter already. Merge or remove that first"
    if not _is_linear(layer):
        return "only nn.Linear and te.Linear take adapters. Name such layers as targets"
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it. Leave it out"
    weight = base_weights(layer)[0]
    if nn.parameter.is_lazy(weight):
        return "its size is not known yet. Run one forward pass first"
    if weight.dtype not in _DTYPES:
        return f"its weight is {weight.dtype}. Load the model in a 16- or 32-bit float"
    if is_sharded(weight):
        return "its weight is sharded. Apply LoRA before sharding"
    if getattr(layer, "tp_size", 1) > 1:
        return "it is tensor-parallel, and the adapter would not be. Leave it out"
    return None
