"""`rope_parameters` and `set_rope_parameters`."""

import copy
import gc
import math
import warnings
from typing import Any

from torch import nn

from compat._errors import Error, InvalidValue, Unsupported, did_you_mean
from compat._hf.decoder import find_decoder, text_config
from compat._hf.rope import fields
from compat._hf.rope.fields import Parameters, Table
from compat._hf.rope.rebuilding import rebuild
from compat._registry.symbols import resolve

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


def rope_parameters(model_or_config: Any, *, layer_type: str | None = None) -> dict[str, Any]:
    """A copy of the text model's RoPE parameters: `rope_type`, `rope_theta` and any others.

    Where they differ by layer type and none is given, a dict of such dicts, by layer type.
    """
    table = fields.read(text_config(model_or_config))
    if None in table:
        return table[None]
    if layer_type is None:
        return {str(key): each for key, each in table.items()}
    return _entry(table, layer_type)


def set_rope_parameters(
    model_or_config: Any, *, layer_type: str | None = None, **parameters: Any
) -> None:
    """Change RoPE parameters, in the config and in all that a model has worked out from them.

    None removes a parameter. On an error nothing changes.
    """
    config = text_config(model_or_config)
    table = fields.read(config)
    wanted = _merged(config, _entry(table, layer_type), parameters)
    changed = _rehearse(config, layer_type, {**table, layer_type: wanted})
    configs = [config]
    if isinstance(model_or_config, nn.Module):
        decoder = find_decoder(model_or_config)
        configs += [owner.config for owner in decoder.owners]
        # Other parameters, and custom code's, may be read from the config on each forward.
        is_new = any(wanted[key] != table[layer_type][key] for key in ("rope_type", "rope_theta"))
        rebuild(decoder, changed, must_differ=is_new and not fields.is_custom(config))
    elif wanted != table[layer_type] and _is_held_by_a_model(config):
        warnings.warn(
            "A model has been built from this config, and keeps the rotary embedding that it has. "
            "To change that too, pass the model to set_rope_parameters.",
            stacklevel=2,
        )
    for each in configs:
        fields.write(each, layer_type, fields.read(changed)[layer_type])


def _is_held_by_a_model(config: Any) -> bool:
    # Building a model settles the config's attention. Only then is the heap worth searching.
    if getattr(config, "_attn_implementation", None) is None:
        return False
    gc.collect()  # a model that was deleted can live on in a cycle
    return any(
        isinstance(holder, nn.Module) or (type(holder) is dict and "_modules" in holder)
        for holder in gc.get_referrers(config)
    )


def _entry(table: Table, layer_type: str | None) -> Parameters:
    if layer_type in table:
        return table[layer_type]
    if None in table:
        raise InvalidValue("All layers share their RoPE parameters. Leave `layer_type` out.")
    raise InvalidValue(
        f"The RoPE parameters differ by layer type. Pass layer_type as one of {list(table)}."
    )


def _merged(config: Any, current: Parameters, changes: Parameters) -> Parameters:
    known = {*current, *_SCALING_KEYS}
    for key in changes.keys() - known:
        raise InvalidValue(
            f"{config.model_type!r} has no RoPE parameter {key!r}.{did_you_mean(key, known)} "
            f"It takes {sorted(known)}."
        )
    if changes.get("rope_type", current["rope_type"]) != current["rope_type"]:
        types = {"default", *resolve("transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS")}
        if changes["rope_type"] not in types and not fields.is_custom(config):
            raise InvalidValue(
                f"rope_type={changes['rope_type']!r} is unknown. Use one of {sorted(types)}."
            )
        current = {key: value for key, value in current.items() if key not in _SCALING_KEYS}
    merged = {key: value for key, value in (current | changes).items() if value is not None}
    for key in {"rope_theta"} | ({"factor"} & merged.keys()) | ({"partial_rotary_factor"} & known):
        if not (isinstance(merged.get(key), int | float) and 0 < merged[key] < math.inf):
            raise InvalidValue(f"{key} must be a positive number; got {merged.get(key)!r}.")
    if merged["rope_type"] == "default" and (
        idle := changes.keys() & merged.keys() & {*_SCALING_KEYS}
    ):
        raise InvalidValue(
            f"{sorted(idle)} would do nothing under rope_type='default'. Pass a type."
        )
    return merged


def _rehearse(config: Any, layer_type: str | None, wanted: Table) -> Any:
    """A changed copy of the config, shown to be valid and to survive saving and loading."""
    changed = copy.deepcopy(config)
    try:
        fields.write(changed, layer_type, wanted[layer_type])
        kept = fields.read(type(config).from_dict(changed.to_dict()))
    except Error:
        raise
    except Exception as error:  # transformers raises KeyError, ValueError and classes of its own
        raise InvalidValue(
            f"{config.model_type!r} rejects the RoPE parameters {wanted[layer_type]}: {error}"
        ) from error
    if not all(kept.get(key, {}).items() >= each.items() for key, each in wanted.items()):
        raise Unsupported(
            f"On this transformers, a config of {config.model_type!r} cannot hold {wanted}: "
            f"it would load as {kept}. Upgrade, or leave those parameters alone."
        )
    fields.write(changed, layer_type, kept[layer_type])  # with the defaults that loading adds
    return changed
