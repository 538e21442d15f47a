"""Which layers a user's targets name, and whether each can take an adapter."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from compat._backends.experts.modules import expert_weight_names, is_experts
from compat._backends.lora.adapter import ATTRIBUTE, Target, target_name
from compat._backends.lora.linear import base_weights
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
from compat._wrapping import has_foreign_forward

_ALL_LINEAR = "all-linear"
_HAS_ADAPTER = "it has an adapter already. Merge or remove that first"
_CLASSIFIER_HEADS = ("score", "classifier")
_FUSED_TE_MODULES = ("LayerNormLinear", "LayerNormMLP", "GroupedLinear")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def possible_targets(model: nn.Module) -> dict[str, Target]:
    """Every module, and each weight of an experts module."""
    return {
        target_name(name, parameter): Target(module, parameter)
        for name, module in base_modules(model).items()
        for parameter in ("", *(expert_weight_names(module) if is_experts(module) else ()))
    }


def find_targets(model: nn.Module, targets: str | Iterable[str]) -> dict[str, Target]:
    """In the model's order. An experts module stands for both its weights."""
    possible, wanted = possible_targets(model), name_list(targets, "targets")
    if not wanted:
        raise InvalidValue(f"`targets` is empty. Name some layers, or pass {_ALL_LINEAR!r}.")
    named: set[Target] = set()
    for each in wanted:
        names = _all_linear(model) if each == _ALL_LINEAR else named_by(each, possible)
        named.update(possible[name] for name in names)
    return {
        name: target
        for name, target in possible.items()
        if target in named or Target(target.module) in named
        if target.parameter or not is_experts(target.module)
    }


def require_adaptable(targets: Mapping[str, Target]) -> None:
    for name, (layer, parameter) in targets.items():
        if why := _experts_obstacle(layer, parameter) if parameter else _obstacle(layer):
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


def _experts_obstacle(module: nn.Module, parameter: str) -> str | None:
    if parameter in vars(module).get(ATTRIBUTE, ()):
        return _HAS_ADAPTER
    if has_foreign_forward(module):
        return "something, such as a device map, has replaced its forward. Apply LoRA before that"
    return _weight_obstacle(getattr(module, parameter))


def _obstacle(layer: nn.Module) -> str | None:
    if any(hasattr(layer, child) for child in ADAPTER_CHILDREN):
        return _HAS_ADAPTER
    if not _is_linear(layer):
        return "only nn.Linear and te.Linear layers, and transformers 5's experts, take adapters"
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it. Leave it out"
    if getattr(layer, "tp_size", 1) > 1:
        return "it is tensor-parallel, and the adapter would not be. Leave it out"
    return _weight_obstacle(base_weights(layer)[0])


def _weight_obstacle(weight: Tensor) -> str | None:
    if nn.parameter.is_lazy(weight):
        return "its size is not known yet. Run one forward pass first"
    if weight.dtype not in _DTYPES:
        return f"its weight is {weight.dtype}. Load the model in a 16- or 32-bit float"
    if is_sharded(weight):
        return "its weight is sharded. Apply LoRA before sharding"
    return None
