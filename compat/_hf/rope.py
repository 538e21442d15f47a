"""`rope_parameters` and `set_rope_parameters`, in transformers 5's form on every release.

Models derive more from them than `inv_freq`: DeepSeek's attention takes its scale from YaRN's.
So the decoder is built twice without weights, before and after, and what differs is carried over.
"""

import copy
import gc
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._hf.decoder import Decoder, find_decoder, text_config
from compat._hf.skeleton import build_skeleton
from compat._registry.symbols import resolve
from compat._utils.errors import Error, InvalidValue, Unsupported, did_you_mean
from compat._utils.modules import base_modules

_Parameters = dict[str, Any]
# By layer type, or under None where all layers share them.
_Table = dict[str | None, _Parameters]

# Attributes of the config that hold a parameter, in transformers 4 and in custom code.
_ATTRIBUTES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    "original_max_position_embeddings": ("original_max_position_embeddings",),
}
# Endings of the module attributes that are derived from RoPE parameters.
_DERIVED = ("inv_freq", "scaling", "softmax_scale")
_PLAIN = (bool, int, float, str, list, tuple, dict, type(None))
# A new `rope_type` drops the old one's parameters, and keeps all others.
_SCALING_KEYS = (
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "short_factor",
    "long_factor",
    "low_freq_factor",
    "high_freq_factor",
)


class _Slot(NamedTuple):
    """Where a config of transformers 4 keeps one layer type's parameters."""

    theta: str  # the attribute's name
    is_scaled: bool  # whether `rope_scaling` applies


def rope_parameters(model_or_config: Any, *, layer_type: str | None = None) -> dict[str, Any]:
    """A copy of the text model's RoPE parameters: `rope_type`, `rope_theta` and any others.

    Where they differ by layer type and none is given, a dict of such dicts, by layer type.
    """
    table = _read(text_config(model_or_config))
    if None in table:
        return table[None]
    if layer_type is None:
        return {str(key): parameters for key, parameters in table.items()}
    return _entry(table, layer_type)


def set_rope_parameters(
    model_or_config: Any, *, layer_type: str | None = None, **parameters: Any
) -> None:
    """Change RoPE parameters, in the config and in all that a model has derived from them.

    None removes a parameter. On an error nothing changes.
    """
    config = text_config(model_or_config)
    table = _read(config)
    wanted = _merged(config, _entry(table, layer_type), parameters)
    changed = _validated_copy(config, layer_type, {**table, layer_type: wanted})
    configs = [config]
    if isinstance(model_or_config, nn.Module):
        decoder = find_decoder(model_or_config)
        configs += [owner.config for owner in decoder.owners]
        # Other parameters, and custom code's, may be read from the config on each forward.
        is_new = any(wanted[key] != table[layer_type][key] for key in ("rope_type", "rope_theta"))
        _rebuild(decoder, changed, must_differ=is_new and not _is_custom(config))
    elif wanted != table[layer_type] and _is_held_by_a_model(config):
        warnings.warn(
            "A model has been built from this config, and keeps the rotary embedding that it has. "
            "To change that too, pass the model to set_rope_parameters.",
            stacklevel=2,
        )
    for target in configs:
        _write(target, layer_type, _read(changed)[layer_type])


def _is_held_by_a_model(config: Any) -> bool:
    # Building a model sets `_attn_implementation`. Only then is the heap worth searching.
    if getattr(config, "_attn_implementation", None) is None:
        return False
    gc.collect()  # a model that was deleted can live on in a cycle
    return any(
        isinstance(holder, nn.Module) or (type(holder) is dict and "_modules" in holder)
        for holder in gc.get_referrers(config)
    )


def _entry(table: _Table, layer_type: str | None) -> _Parameters:
    if layer_type in table:
        return table[layer_type]
    if None in table:
        raise InvalidValue("All layers share their RoPE parameters. Leave `layer_type` out.")
    raise InvalidValue(
        f"The RoPE parameters differ by layer type. Pass layer_type as one of {list(table)}."
    )


def _merged(config: Any, current: _Parameters, changes: _Parameters) -> _Parameters:
    known = {*current, *_SCALING_KEYS}
    for key in changes.keys() - known:
        raise InvalidValue(
            f"{config.model_type!r} has no RoPE parameter {key!r}.{did_you_mean(key, known)} "
            f"It takes {sorted(known)}."
        )
    if changes.get("rope_type", current["rope_type"]) != current["rope_type"]:
        types = {"default", *resolve("transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS")}
        is_custom = changes["rope_type"] is not None and _is_custom(config)
        if changes["rope_type"] not in types and not is_custom:
            raise InvalidValue(
                f"rope_type={changes['rope_type']!r} is unknown. Use one of {sorted(types)}."
            )
        current = {key: value for key, value in current.items() if key not in _SCALING_KEYS}
    merged = {key: value for key, value in (current | changes).items() if value is not None}
    for key in {"rope_theta"} | ({"factor"} & merged.keys()) | ({"partial_rotary_factor"} & known):
        if not (isinstance(merged.get(key), int | float) and 0 < merged[key] < math.inf):
            raise InvalidValue(f"{key} must be a positive number; got {merged.get(key)!r}.")
    idle = sorted(changes.keys() & merged.keys() & {*_SCALING_KEYS})
    if merged["rope_type"] == "default" and idle:
        raise InvalidValue(f"{idle} would do nothing under rope_type='default'. Pass a type.")
    return merged


def _validated_copy(config: Any, layer_type: str | None, wanted: _Table) -> Any:
    """A changed copy of the config, shown to be valid and to survive saving and loading."""
    changed = copy.deepcopy(config)
    try:
        _write(changed, layer_type, wanted[layer_type])
        loaded = _read(type(config).from_dict(changed.to_dict()))
    except Error:
        raise
    except Exception as error:  # transformers raises KeyError, ValueError and classes of its own
        raise InvalidValue(
            f"{config.model_type!r} rejects the RoPE parameters {wanted[layer_type]}: {error}"
        ) from error
    if not all(loaded.get(key, {}).items() >= entry.items() for key, entry in wanted.items()):
        raise Unsupported(
            f"On this transformers, a config of {config.model_type!r} cannot hold {wanted}: "
            f"it would load as {loaded}. Upgrade, or leave those parameters alone."
        )
    _write(changed, layer_type, loaded[layer_type])  # with the defaults that loading adds
    return changed


def _read(config: Any) -> _Table:
    table = _read_dict(config) if _has_dict(config) else _read_attributes(config)
    if not table:
        raise InvalidValue(
            f"The config of {config.model_type!r} has no RoPE parameters in the usual fields: the "
            "model uses no rotary embedding, or sets it up in a way of its own."
        )
    return table


def _write(config: Any, layer_type: str | None, parameters: _Parameters) -> None:
    parameters = copy.deepcopy(parameters)
    if layer_type is None:
        for key in _ATTRIBUTES.keys() & parameters.keys():
            for name in _ATTRIBUTES[key]:
                if name in vars(config):
                    setattr(config, name, parameters[key])
    if not _has_dict(config):
        _write_attributes(config, _slots(config)[layer_type], parameters)
    elif layer_type is None:
        config.rope_parameters = _with_legacy_type(config, parameters)
    else:
        config.rope_parameters = {**config.rope_parameters, layer_type: parameters}


def _is_custom(config: Any) -> bool:
    return not type(config).__module__.startswith("transformers.")


def _has_dict(config: Any) -> bool:
    # transformers 4 keeps the dict of a config that 5 saved, and ignores it.
    is_read = resolve("transformers.modeling_rope_utils.RopeParameters", None) is not None
    return is_read and bool(getattr(config, "rope_parameters", None))


def _read_dict(config: Any) -> _Table:
    stored = config.rope_parameters
    if nested := {key: value for key, value in stored.items() if isinstance(value, dict)}:
        return {key: _normalized(value) for key, value in nested.items()}
    theta = {"rope_theta": getattr(config, "rope_theta", None)}
    return {None: _normalized(theta | _normalized(stored))}


def _slots(config: Any) -> dict[str | None, _Slot]:
    if hasattr(config, "rope_local_base_freq"):
        full, sliding = _Slot("rope_theta", True), _Slot("rope_local_base_freq", False)
    elif hasattr(config, "local_rope_theta"):
        full, sliding = _Slot("global_rope_theta", True), _Slot("local_rope_theta", True)
    else:
        names = [name for name in _ATTRIBUTES["rope_theta"] if getattr(config, name, None)]
        return {None: _Slot(names[0], True)} if names else {}
    return {"full_attention": full, "sliding_attention": sliding}


def _read_attributes(config: Any) -> _Table:
    scaling = getattr(config, "rope_scaling", None) or {}
    if scaling and (length := getattr(config, "original_max_position_embeddings", None)):
        scaling = {**scaling, "original_max_position_embeddings": length}
    fraction = {"partial_rotary_factor": getattr(config, "partial_rotary_factor", None)}
    return {
        layer_type: _normalized(
            {**fraction, **(scaling if slot.is_scaled else {})}
            | {"rope_theta": getattr(config, slot.theta)}
        )
        for layer_type, slot in _slots(config).items()
    }


def _write_attributes(config: Any, slot: _Slot, parameters: _Parameters) -> None:
    setattr(config, slot.theta, parameters.pop("rope_theta"))
    parameters.pop("partial_rotary_factor", None)
    if slot.is_scaled:
        is_plain = parameters == {"rope_type": "default"}
        config.rope_scaling = None if is_plain else _with_legacy_type(config, parameters)
        try:
            getattr(config, "_rope_scaling_validation", lambda: None)()
        except ValueError:  # the oldest checks allow exactly the oldest spelling, and no more
            legacy = {key: value for key, value in parameters.items() if key not in vars(config)}
            config.rope_scaling = {"type": legacy.pop("rope_type"), **legacy}


def _with_legacy_type(config: Any, parameters: _Parameters) -> _Parameters:
    """Custom code often reads the kind of scaling as "type"."""
    return {**parameters, "type": parameters["rope_type"]} if _is_custom(config) else parameters


def _normalized(stored: _Parameters) -> _Parameters:
    values = {key: copy.deepcopy(value) for key, value in stored.items() if value is not None}
    return {"rope_type": values.pop("type", "default"), **values}


def _rebuild(decoder: Decoder, changed_config: Any, must_differ: bool) -> None:
    """Update the live model with what differs in one built from the changed config."""
    model = next((m for m in reversed(decoder.owners) if hasattr(m, "base_model_prefix")), None)
    if model is None:
        raise Unsupported(
            "The decoder is not a transformers model, so it cannot be built again. "
            "Set the parameters on its config, then build it."
        )
    _, before = _skeleton(model, decoder.config)
    config, after = _skeleton(model, changed_config)
    changes = {
        live: _changes(live, before[name], after[name], config)
        for name, live in base_modules(model).items()
        if name in before and name in after
    }
    if must_differ and not any(changes.values()):
        raise Unsupported(
            f"{type(model).__name__} ignores that change on this transformers: it builds the same "
            "rotary embedding. Upgrade, or leave those parameters alone."
        )
    for live, values in changes.items():
        for key, value in values.items():
            setattr(live, key, _placed_like(value, getattr(live, key, None)))


def _changes(live: nn.Module, before: nn.Module, after: nn.Module, config: Any) -> dict[str, Any]:
    # The config may have changed since the model was built, so compare with the live values too.
    actual = {key: value for key, value in _state(live).items() if key.endswith(_DERIVED)}
    old, new = _state(before), _state(after)
    differing = {
        key: value
        for key, value in new.items()
        if not (_same(old.get(key), value) and _same(actual.get(key, value), value))
    }
    is_rotary = not live._parameters and not live._modules
    if not is_rotary or (not differing and type(before) is type(after)):
        return differing
    # Replace all of its state, which also resets what dynamic scaling has grown.
    has_variant = vars(after).get("config", config) is not config
    return {"__class__": type(after), **new, **({"config": after.config} if has_variant else {})}


def _skeleton(model: nn.Module, config: Any) -> tuple[Any, dict[str, nn.Module]]:
    config = copy.deepcopy(config)
    try:
        return config, base_modules(build_skeleton(model, config))
    except Exception as error:
        raise Unsupported(
            f"{type(model).__name__} cannot be built from its config with these RoPE parameters "
            f"({error!r}). Check them, or set them on the config and build the model from that."
        ) from error


def _state(module: nn.Module) -> dict[str, Any]:
    attributes = {
        key: value
        for key, value in vars(module).items()
        if not key.startswith("_") and key != "training"
        if isinstance(value, (*_PLAIN, Tensor)) or hasattr(value, "__globals__")  # a function
        if not hasattr(value, "__self__")
    }
    return attributes | dict(module._buffers)


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if old.is_meta or new.is_meta:
            return True
        return old.shape == new.shape and torch.allclose(old, new.to(old), 0, 0, True)
    if callable(old) and callable(new):  # each build makes its own closures
        return getattr(old, "__code__", old) is getattr(new, "__code__", new)
    return repr(old) == repr(new)


def _placed_like(value: Any, live: Any) -> Any:
    if isinstance(value, Tensor) and isinstance(live, Tensor):
        return value.to(live.device, live.dtype)
    return value
