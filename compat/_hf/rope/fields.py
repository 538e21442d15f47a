"""Reads and writes a config's RoPE fields, in transformers 5's form on every release."""

import copy
from typing import Any, NamedTuple

from compat._errors import InvalidValue
from compat._registry.symbols import resolve

Parameters = dict[str, Any]
# By layer type, or under None where all layers share them.
Table = dict[str | None, Parameters]

# Attributes of the config that hold a parameter, in transformers 4 and in custom code.
_ATTRIBUTES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    "original_max_position_embeddings": ("original_max_position_embeddings",),
}


class _Slot(NamedTuple):
    theta: str
    is_scaled: bool


def read(config: Any) -> Table:
    table = _read_dict(config) if _has_dict(config) else _read_attributes(config)
    if not table:
        raise InvalidValue(
            f"The config of {config.model_type!r} has no RoPE parameters in the usual fields: the "
            "model uses no rotary embedding, or sets it up in a way of its own."
        )
    return table


def write(config: Any, layer_type: str | None, parameters: Parameters) -> None:
    parameters = copy.deepcopy(parameters)
    if layer_type is None:
        for key in _ATTRIBUTES.keys() & parameters.keys():
            for name in _ATTRIBUTES[key]:
                if name in vars(config):
                    setattr(config, name, parameters[key])
    if not _has_dict(config):
        _write_attributes(config, _slots(config)[layer_type], parameters)
    elif layer_type is None:
        config.rope_parameters = _spelled(config, parameters)
    else:
        config.rope_parameters = {**config.rope_parameters, layer_type: parameters}


def is_custom(config: Any) -> bool:
    return not type(config).__module__.startswith("transformers.")


def _has_dict(config: Any) -> bool:
    # transformers 4 keeps the dict of a config that 5 saved, and ignores it.
    is_read = resolve("transformers.modeling_rope_utils.RopeParameters", None) is not None
    return is_read and bool(getattr(config, "rope_parameters", None))


def _read_dict(config: Any) -> Table:
    stored = config.rope_parameters
    if nested := {key: each for key, each in stored.items() if isinstance(each, dict)}:
        return {key: _normal(each) for key, each in nested.items()}
    return {None: _normal({"rope_theta": getattr(config, "rope_theta", None)} | _normal(stored))}


def _slots(config: Any) -> dict[str | None, _Slot]:
    if hasattr(config, "rope_local_base_freq"):
        full, sliding = _Slot("rope_theta", True), _Slot("rope_local_base_freq", False)
    elif hasattr(config, "local_rope_theta"):
        full, sliding = _Slot("global_rope_theta", True), _Slot("local_rope_theta", True)
    else:
        names = [name for name in _ATTRIBUTES["rope_theta"] if getattr(config, name, None)]
        return {None: _Slot(names[0], True)} if names else {}
    return {"full_attention": full, "sliding_attention": sliding}


def _read_attributes(config: Any) -> Table:
    scaling = getattr(config, "rope_scaling", None) or {}
    if scaling and (length := getattr(config, "original_max_position_embeddings", None)):
        scaling = {**scaling, "original_max_position_embeddings": length}
    fraction = {"partial_rotary_factor": getattr(config, "partial_rotary_factor", None)}
    return {
        layer_type: _normal(
            {**fraction, **(scaling if slot.is_scaled else {})}
            | {"rope_theta": getattr(config, slot.theta)}
        )
        for layer_type, slot in _slots(config).items()
    }


def _write_attributes(config: Any, slot: _Slot, parameters: Parameters) -> None:
    setattr(config, slot.theta, parameters.pop("rope_theta"))
    parameters.pop("partial_rotary_factor", None)
    if slot.is_scaled:
        is_plain = parameters == {"rope_type": "default"}
        config.rope_scaling = None if is_plain else _spelled(config, parameters)
        try:
            getattr(config, "_rope_scaling_validation", lambda: None)()
        except ValueError:  # the oldest checks allow exactly the oldest spelling, and no more
            kept = {key: value for key, value in parameters.items() if key not in vars(config)}
            config.rope_scaling = {"type": kept.pop("rope_type"), **kept}


def _spelled(config: Any, parameters: Parameters) -> Parameters:
    """Custom code often reads the kind of scaling as "type"."""
    return {**parameters, "type": parameters["rope_type"]} if is_custom(config) else parameters


def _normal(stored: Parameters) -> Parameters:
    kept = {key: copy.deepcopy(value) for key, value in stored.items() if value is not None}
    return {"rope_type": kept.pop("type", "default"), **kept}
