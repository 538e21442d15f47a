"""Runs PEFT's own LoRA layers on our kernels, in a model that `use_experts` has been given.

PEFT puts one `ParamWrapper` around the experts for each weight, and forms the merged weight. With
our forward, a wrapper hands its A and B down to the block instead. The patches are on PEFT's
classes and act by what a layer wraps, so PEFT's layers may come before `use_experts` or after it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import (
    Lora,
    cat_ranks,
    expert_weight_names,
    has_other_forward,
    has_parallel_forward,
    is_selected,
    is_transposed,
)
from compat._backends.lora.forwards import around_gemm, fast_path, has_fast_path
from compat._backends.lora.update import Update, shrink_dtype
from compat._backends.quantized.weight import QuantizedWeight
from compat._registry.peft_layouts import LORA_LINEAR, PARAM_WRAPPER, delta_is_b_times_a
from compat._registry.symbols import resolve
from compat._te.tensors import dequantize
from compat._utils.distributed import is_sharded
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute
from compat._utils.modules import ADAPTER_CHILDREN, FROZEN_BY_QUANTIZING, base_modules, peft_layers

_Method = Callable[..., Any]
_IS_OURS = "_compat_folds"
_MAY_FUSE = "_compat_fuses_peft"  # on a linear layer
_UNMERGED = "_compat_quantized"  # on a wrapper, the weight that its merge has replaced


def patch_peft() -> Callable[[], None]:
    """Returns what undoes it."""
    patches = (
        (PARAM_WRAPPER, "forward", _folding),
        (PARAM_WRAPPER, "merge", _merging),
        (PARAM_WRAPPER, "unmerge", _unmerging),
        (LORA_LINEAR, "forward", _fusing),
    )
    with ExitStack() as restore:
        for class_name, name, patch in patches:
            if (cls := resolve(class_name, None)) is None:
                continue
            if not hasattr(method := getattr(cls, name), _IS_OURS):
                method = wraps(method)(patch(method))
                setattr(method, _IS_OURS, True)
            restore.callback(set_attribute(cls, name, method))
        return restore.pop_all().close


def mark_linears(model: nn.Module, restore: ExitStack) -> None:
    for module in base_modules(model).values():
        if type(module) is nn.Linear:
            restore.callback(set_attribute(module, _MAY_FUSE, True))


def unfolded_adapters(model: nn.Module) -> dict[nn.Module, str]:
    """The experts modules with an adapter that stays on PEFT's path, and why it does."""
    return {
        experts: f"PEFT forms its merged {wrapper.parameter_name}, since {why}"
        for wrapper in peft_layers(model).values()
        if "parameter_name" in vars(wrapper) and is_selected(experts := wrapper.get_base_layer())
        if (why := _obstacle(wrapper, experts))
    }


def _obstacle(wrapper: Any, experts: nn.Module) -> str | None:
    if not hasattr(type(wrapper).forward, _IS_OURS):
        return f"{type(wrapper).__name__} has a forward of its own"
    if wrapper.parameter_name not in expert_weight_names(experts):
        return "only the experts' weights fold"
    if wrapper.num_experts == 1:
        return "it takes a single expert for a linear layer"
    if wrapper.lora_variant:
        return "the adapter is a variant of LoRA"
    if ADAPTER_CHILDREN[0] in experts._modules:
        return "the experts have te-compat's adapters too"
    if has_other_forward(experts):
        return "something has replaced the experts' forward"
    return None


def _folding(peft_forward: _Method) -> _Method:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        experts = self.get_base_layer()
        names = [name for name in self.active_adapters if name in self.lora_A]
        is_on = names and not (self.disable_adapters or self.merged or "adapter_names" in kwargs)
        if not (is_on and is_selected(experts)):
            return peft_forward(self, x, *args, **kwargs)
        if _obstacle(self, experts):
            if has_parallel_forward(experts) and is_sharded(self.get_param()):
                raise Unsupported(
                    "PEFT cannot adapt experts that transformers has split over ranks. Use "
                    "compat.apply_lora(model, 'experts') instead, whose files PEFT loads."
                )
            return peft_forward(self, x, *args, **kwargs)
        dtype = shrink_dtype(x, self.get_param())
        loras = [_as_lora(self, name, experts, dtype) for name in names]
        if loras[0][0].is_meta and not x.is_meta:
            raise Unsupported(
                "PEFT's adapter of these experts is on the meta device, where PEFT leaves that of "
                "an offloaded layer. Use compat.apply_lora, or keep the layer on its device."
            )
        updates, weight = dict(kwargs.pop("updates", {})), self.parameter_name
        loras += [updates[weight]] if weight in updates else []  # from a wrapper around this one
        updates[weight] = cat_ranks(loras, is_transposed(experts))
        return self.base_layer(x, *args, **kwargs, updates=updates)

    return forward


def _as_lora(wrapper: Any, name: str, experts: nn.Module, dtype: torch.dtype) -> Lora:
    """PEFT's A is [E*R, inputs], and its B [outputs, R*E] with the expert as the fastest index."""
    E, lora_a, lora_b = wrapper.num_experts, wrapper.lora_A[name], wrapper.lora_B[name]
    a = lora_a.weight.unflatten(0, (E, -1))
    b = lora_b.weight.unflatten(1, (-1, E)).permute(2, 0, 1)
    b = b.to(dtype, memory_format=torch.contiguous_format, copy=True)  # one pass does both
    left, right = (b, a) if delta_is_b_times_a(wrapper) else (a.mT, b.mT)
    scaling = wrapper.scaling[name]
    return (left, right, scaling) if is_transposed(experts) else (right, left, scaling)


def _fusing(peft_forward: _Method) -> _Method:
    """Once the experts are fused, these layers' many small launches would set a step's time."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain_call = not (args or kwargs or torch.compiler.is_compiling())
        if not (is_plain_call and (update := _sole_update(self, x))):
            return peft_forward(self, x, *args, **kwargs)
        base, lora_a, lora_b = self.base_layer, update.lora_a, update.lora_b
        own = partial(nn.Linear.forward, base)
        if has_fast_path(base, own, x, lora_a, lora_b):
            return fast_path(base, own, x, lora_a, lora_b, update.scaling, kwargs)
        return around_gemm(own, [update], True, x)

    return forward


def _sole_update(layer: Any, x: Tensor) -> Update | None:
    """The layer's one plain adapter, if it computes in x's dtype and no call of it is observed."""
    children, names = layer._modules, layer.active_adapters  # `__getattr__` is too slow
    if _MAY_FUSE not in vars(base := children["base_layer"]) or len(names) != 1:
        return None
    (name,) = names
    is_on = name in children["lora_A"] and not (layer.disable_adapters or layer.merged)
    if not is_on or layer.lora_variant or type(children["lora_dropout"][name]) is not nn.Identity:
        return None
    linear_a, linear_b = children["lora_A"][name], children["lora_B"][name]
    if not (_is_bare(base) and _is_bare(linear_a) and _is_bare(linear_b)):
        return None
    lora_a, lora_b = linear_a._parameters["weight"], linear_b._parameters["weight"]
    if linear_b._parameters["bias"] is not None or x.dtype != shrink_dtype(x, lora_a):
        return None
    return Update(layer, lora_a, lora_b, layer.scaling[name])


def _is_bare(linear: nn.Module) -> bool:
    """Whether its call can be left out. FSDP, ZeRO-3 and device maps work through that call."""
    return (
        type(linear) is nn.Linear
        and type(linear._parameters.get("weight")) is nn.Parameter
        and "forward" not in vars(linear)
        and not (linear._forward_pre_hooks or linear._forward_hooks)
        and not (linear._backward_pre_hooks or linear._backward_hooks)
    )


def _merging(peft_merge: _Method) -> _Method:
    """A quantized weight becomes a plain one, to which PEFT can add."""

    def merge(self: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(weight := self.get_param(), QuantizedWeight):
            _set_weight(self, nn.Parameter(dequantize(weight).contiguous(), requires_grad=False))
            vars(self)[_UNMERGED] = weight
        try:
            peft_merge(self, *args, **kwargs)
        finally:
            if not self.merged:
                _restore_quantized(self)

    return merge


def _unmerging(peft_unmerge: _Method) -> _Method:
    def unmerge(self: Any) -> None:
        peft_unmerge(self)
        _restore_quantized(self)

    return unmerge


def _restore_quantized(wrapper: Any) -> None:
    weight, merged = vars(wrapper).pop(_UNMERGED, None), wrapper.get_param()
    if weight is not None and FROZEN_BY_QUANTIZING in vars(wrapper.get_base_layer()):  # not undone
        weight.data = weight.to(merged.device, merged.dtype)
        _set_weight(wrapper, weight)


def _set_weight(wrapper: Any, weight: nn.Parameter) -> None:
    wrapper.get_base_layer()._parameters[wrapper.parameter_name] = weight
