"""Has a TE module save plain tensors of fixed sizes, and load any form without unpickling."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._checkpoint import module_state, weights
from compat._checkpoint.files import embedded
from compat._checkpoint.files.extra_state import KEY, decode_in_memory
from compat._checkpoint.fp8_state import Fp8State
from compat._checkpoint.hooks.torch_modules import dequantize_parameters
from compat._checkpoint.lazy import Lazy
from compat._checkpoint.te_tensors import as_quantized, dequantize, is_quantized, members_of
from compat._errors import InvalidValue
from compat._registry.te_scaling import slot_counts
from compat._registry.te_weights import note_kind_of_weights
from compat._sharding import is_sharded, local_part


def hooks(module: nn.Module, history_len: int | None) -> dict[str, Any]:
    """Partials, since a copy of the module then gets hooks of its own."""
    slots = sum(slot_counts(module).values())
    size = embedded.size_for(slots, history_len) if slots and history_len else 0
    own = {
        "get_extra_state": partial(_get_extra_state, module, size),
        "set_extra_state": partial(_set_extra_state, module),
        "_save_to_state_dict": partial(_save, module),
        "_load_from_state_dict": partial(_load, module),
        # transformers 5.0 to 5.3 takes the state for a parameter: it checks its shape, and sets it.
        KEY: torch.empty(size, dtype=torch.uint8, device="meta"),
        "register_parameter": partial(_register_parameter, module),
    }
    if hasattr(type(module), "sharded_state_dict"):
        own["sharded_state_dict"] = partial(_sharded_state_dict, module)
    return own


def _sharded_state_dict(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    warnings.warn(
        "Megatron's sharded_state_dict expects TE's own pickled _extra_state, which "
        "install_state_dict_hooks replaces, so its checkpoint may not load. Undo the hooks first.",
        stacklevel=2,
    )
    return type(module).sharded_state_dict(module, *args, **kwargs)


def _get_extra_state(module: nn.Module, size: int) -> Tensor:
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    own = {name: local_part(each) for name, each in _te_weights(module).items()}
    found = {k: weights.scale_of(as_quantized(v)) for k, v in own.items() if not v.is_meta}
    scales = {name: scale for name, scale in found.items() if scale}
    state = module_state.state_of(module)
    packed = embedded.pack(state and replace(state, weight_scales=scales), size)
    if len(packed) > size:
        raise InvalidValue(
            f"The amax history of a {type(module).__name__} is longer than the hooks have room "
            "for. Install them with the recipe's amax_history_len."
        )
    return packed


def _set_extra_state(module: nn.Module, value: Any) -> None:
    name = f"A {type(module).__name__}'s {KEY}"
    _restore(module, _decoded(value, name), name)


def _register_parameter(module: nn.Module, name: str, param: Any) -> None:
    if name != KEY:
        type(module).register_parameter(module, name, param)
        return
    vars(module)[KEY] = torch.empty_like(param, device="meta")  # setting it removed the old one
    _set_extra_state(module, param)


@torch.no_grad()
def _save(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    type(module)._save_to_state_dict(module, state, prefix, keep_vars)
    if isinstance(extra := state.get(prefix + KEY), Tensor) and not extra.numel():
        del state[prefix + KEY]
    for name, weight in () if keep_vars else _te_weights(module).items():
        on_meta = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        state[prefix + name] = on_meta if weight.is_meta else dequantize(weight)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, options: Any, *rest: Any) -> None:
    key = prefix + KEY
    saved = _decoded(state.get(key), repr(key))
    has_new_state = _restore(module, saved, key)
    has_new_weights = any(prefix + name in state for name in module._parameters)
    written: dict[str, Any] = {
        name: weight
        for name, weight in _te_weights(module).items()
        if not weight.is_meta and getattr(state.get(prefix + name), "shape", None) == weight.shape
    }
    for name, weight in written.items():
        _write(weight, state.pop(prefix + name), saved.weight_scales.get(name) if saved else None)
    dequantize_parameters(module, state, prefix)
    state[key] = None
    # Hidden from torch, which would miss their keys, or quantise them by the delayed scale.
    module._parameters.update(dict.fromkeys(written))
    try:
        type(module)._load_from_state_dict(module, state, prefix, options, *rest)
    finally:
        module._parameters.update(written)
    if has_new_weights:
        # transformers 4 assigns one key at a time, so the state may have come just before.
        is_assigned = options.get("assign_to_params_buffers", False)
        if is_assigned and getattr(module, "primary_weights_in_fp8", False):
            note_kind_of_weights(module)
        module_state.follow_new_weights(module, has_new_state or is_assigned)


def _te_weights(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(recurse=False)
    return {k: each for k, each in named if is_quantized(each) or members_of(each) is not None}


def _decoded(value: Any, name: str) -> Fp8State | None:
    if type(value).__name__ == "_EXTRA_STATE":  # torch's `set_model_state_dict` fills a gap with it
        return None
    if not isinstance(state := decode_in_memory(value, name), Fp8State | None):
        raise InvalidValue(f"{name} is not a TE module's state. Take it out of the state dict.")
    return state


def _restore(module: nn.Module, state: Fp8State | None, name: str) -> bool:
    fitting, note, is_loss = module_state.plan_restoration(module, state, name)
    if fitting:
        module_state.restore(module, fitting)
    if is_loss or (not fitting and state and state.tensors):
        warnings.warn(f"{name}: {note}.", stacklevel=2)
    return bool(fitting)


def _write(weight: Any, values: Any, scale: float | None) -> None:
    if is_sharded(values) and is_sharded(weight):
        values = values.redistribute(placements=weight.placements)
        weight, values = local_part(weight), local_part(values)
    source = as_quantized(values) or Lazy.of(dequantize(values))
    if weights.needs_new_scales(source, weight):
        warnings.warn(f"A block-FP8 weight is {weights.REQUANTIZED}.", stacklevel=2)
    weights.write(weight, source, scale)
