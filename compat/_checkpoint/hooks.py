"""`install_state_dict_hooks`: state dicts of plain tensors that load in any release."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._checkpoint.io import extra_state
from compat._checkpoint.io.extra_state import KEY, decode_in_memory, is_embedded
from compat._te import fp8_state, weights
from compat._te.fp8_state import Fp8State, has_extra_state, slot_counts
from compat._te.tensors import as_quantized, dequantize, is_quantized, members_of
from compat._utils.distributed import is_sharded, local_shard
from compat._utils.errors import InvalidValue
from compat._utils.handle import Handle, set_attribute
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight, unwrapped

_LOAD = "_load_from_state_dict"
_MARK = "_compat_state_dict_hooks"


def install_state_dict_hooks(
    model: nn.Module, *, fp8_state: bool = True, amax_history_len: int = 1024
) -> Handle:
    """Make the model's state dict plain tensors of fixed sizes, and its loading free of pickles.

    With `fp8_state=False` the state dict has the keys of the plain torch model and no others.
    `amax_history_len` is the longest history that there must be room for.
    """
    modules = list(unwrapped(model).modules())
    if type(amax_history_len) is not int or amax_history_len < 1:
        raise InvalidValue(
            f"amax_history_len must be a positive integer; got {amax_history_len!r}."
        )
    if any(_MARK in vars(module) for module in modules):
        raise InvalidValue(
            "The model has these hooks already. Undo them before installing others. A copy keeps "
            "its original's for good, so copy a model before it has any."
        )
    history_len = amax_history_len if fp8_state else None
    with ExitStack() as stack:
        stack.callback(set_attribute(nn.Linear, _LOAD, _lenient_linear_load()))
        for module in modules:
            is_te = has_extra_state(module)
            hooks = _te_hooks(module, history_len) if is_te else _torch_hooks(module)
            for name, hook in (hooks | {_MARK: is_te}).items():
                stack.callback(set_attribute(module, name, hook))
        stack.enter_context(modules[0].register_state_dict_pre_hook(_check_modules))
        stack.enter_context(modules[0].register_load_state_dict_pre_hook(_check_modules))
        return Handle(stack.pop_all().close)


def _check_modules(model: nn.Module, *_: object) -> None:
    """Refuse a TE module added after the hooks, which would silently pickle its state again."""
    for name, module in model.named_modules():
        if has_extra_state(module) != vars(module).get(_MARK, False):
            raise InvalidValue(
                f"{name!r} was added or converted after install_state_dict_hooks. Undo the hooks, "
                "and install them again."
            )


def _lenient_linear_load() -> Any:
    """While any model has hooks, an `nn.Linear` ignores the one key that those hooks add."""
    earlier = vars(nn.Linear).get(_LOAD)

    def load(module: nn.Linear, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if _has_no_extra_state(module) and is_embedded(state.get(prefix + KEY)):
            del state[prefix + KEY]
        inherited = super(nn.Linear, module)._load_from_state_dict
        (partial(earlier, module) if earlier else inherited)(state, prefix, *args, **kwargs)

    # All models share one, or each would add a level of calls.
    return earlier if getattr(earlier, "__module__", None) == __name__ else load


def _torch_hooks(module: nn.Module) -> dict[str, Any]:
    hooks = {_LOAD: partial(_load_torch, module)}
    # Any stack of experts, quantized or not, since `use_experts` may quantize it later.
    if any(param.ndim == 3 for param in module.parameters(recurse=False)):
        hooks["_save_to_state_dict"] = partial(_save_torch, module)
    return hooks


def _save_torch(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    type(module)._save_to_state_dict(module, state, prefix, keep_vars)
    for key in (prefix + name for name in module._parameters if not keep_vars):
        if is_quantized_weight(local_shard(state.get(key))):
            state[key] = weights.dequantize_to_cpu(state[key])


def _load_torch(module: nn.Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
    key = prefix + KEY
    if _has_no_extra_state(module):
        saved = decode_in_memory(state.get(key), repr(key))
        if isinstance(saved, Fp8State | None):  # a TE module's, which this one has no use for
            state.pop(key, None)
    _dequantize_parameters(module, state, prefix)
    type(module)._load_from_state_dict(module, state, prefix, *args)


def _dequantize_parameters(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    for name, parameter in module._parameters.items():
        saved = state.get(key := prefix + name)
        if is_quantized(saved) and not is_quantized_weight(local_shard(parameter)):
            state[key] = dequantize(state[key])


def _has_no_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is nn.Module.set_extra_state


def _te_hooks(module: nn.Module, history_len: int | None) -> dict[str, Any]:
    """The attributes to set on a TE module. Partials, so that a deep copy rebinds them."""
    slots = sum(slot_counts(module).values())
    size = extra_state.size_for(slots, history_len) if slots and history_len else 0
    hooks = {
        "get_extra_state": partial(_get_extra_state, module, size),
        "set_extra_state": partial(_set_extra_state, module),
        "_save_to_state_dict": partial(_save_te, module),
        _LOAD: partial(_load_te, module),
        # transformers 5.0 to 5.3 takes the state for a parameter: it checks its shape, and sets it.
        KEY: torch.empty(size, dtype=torch.uint8, device="meta"),
        "register_parameter": partial(_register_parameter, module),
    }
    if hasattr(type(module), "sharded_state_dict"):
        hooks["sharded_state_dict"] = partial(
            _sharded_state_dict, module, module.sharded_state_dict
        )
    return hooks


def _sharded_state_dict(module: nn.Module, earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "get_extra_state" in vars(module):  # LoRA's method may still call this after an undo
        warnings.warn(
            "Megatron's sharded_state_dict expects TE's own pickled _extra_state, which "
            "install_state_dict_hooks replaces, so its checkpoint may not load. Undo the hooks "
            "first.",
            stacklevel=2,
        )
    return earlier(*args, **kwargs)


def _get_extra_state(module: nn.Module, size: int) -> Tensor:
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    scales = {}
    for name, weight in _te_weights(module).items():
        local = local_shard(weight)
        if not local.is_meta and (scale := weights.scale_of(as_quantized(local))):
            scales[name] = scale
    state = fp8_state.state_of(module)
    packed = extra_state.pack(state and replace(state, weight_scales=scales), size)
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
def _save_te(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    type(module)._save_to_state_dict(module, state, prefix, keep_vars)
    if isinstance(extra := state.get(prefix + KEY), Tensor) and not extra.numel():
        del state[prefix + KEY]
    for name, weight in () if keep_vars else _te_weights(module).items():
        on_meta = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        state[prefix + name] = on_meta if weight.is_meta else dequantize(weight)


def _load_te(
    module: nn.Module, state: dict[str, Any], prefix: str, local_metadata: Any, *args: Any
) -> None:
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
    _dequantize_parameters(module, state, prefix)
    state[key] = None
    # Hide them from torch, which would report their keys missing, or requantize them.
    module._parameters.update(dict.fromkeys(written))
    try:
        type(module)._load_from_state_dict(module, state, prefix, local_metadata, *args)
    finally:
        module._parameters.update(written)
    if has_new_weights:
        # transformers 4 assigns one key at a time, so the state may have come just before.
        is_assigned = local_metadata.get("assign_to_params_buffers", False)
        if is_assigned and getattr(module, "primary_weights_in_fp8", False):
            weights.update_fp8_flag(module)
        fp8_state.follow_new_weights(module, has_new_state or is_assigned)


def _te_weights(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(recurse=False)
    return {name: p for name, p in named if is_quantized(p) or members_of(p) is not None}


def _decoded(value: Any, name: str) -> Fp8State | None:
    if type(value).__name__ == "_EXTRA_STATE":  # torch's `set_model_state_dict` fills a gap with it
        return None
    if not isinstance(state := decode_in_memory(value, name), Fp8State | None):
        raise InvalidValue(f"{name} is not a TE module's state. Take it out of the state dict.")
    return state


def _restore(module: nn.Module, state: Fp8State | None, name: str) -> bool:
    fitting, note, is_lossy = fp8_state.plan_restoration(module, state, name)
    if fitting:
        fp8_state.restore(module, fitting)
    if is_lossy or (not fitting and state and state.tensors):
        warnings.warn(f"{name}: {note}.", stacklevel=2)
    return bool(fitting)


def _write(weight: Any, values: Any, scale: float | None) -> None:
    if is_sharded(values) and is_sharded(weight):
        values = values.redistribute(placements=weight.placements)
        weight, values = local_shard(weight), local_shard(values)
    source = as_quantized(values) or Lazy.of(dequantize(values))
    if weights.needs_new_scales(source, weight):
        warnings.warn(f"A block-FP8 weight is {weights.REQUANTIZED}.", stacklevel=2)
    weights.load_into(weight, source, scale)
