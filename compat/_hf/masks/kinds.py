"""`mask_kinds`: each layer's mask, from its declared type and the decoder's code."""

import warnings
from typing import Any, NamedTuple

from torch import nn

from compat._hf.decoder import Decoder, find_decoder, index_of, text_config
from compat._hf.masks.evidence import Evidence, evidence_for, evidence_for_config
from compat._hf.masks.layer_types import Kind, Mask, built_in_mask, family_of, registered_kind
from compat._utils.errors import InvalidValue, Unsupported

_CONFIG_FIELDS = ("layer_types", "layers_block_type")
_LAYER_FIELDS = ("attention_type", "layer_type", "block_type")


class Layer(NamedTuple):
    declared: str | None  # its layer type
    mask: Mask


def mask_kinds(model_or_config: Any) -> list[Kind]:
    """For each decoder layer: "full", "sliding", "chunked", "padding_2d" or "none".

    A layer that takes a 4-D mask and a 2-D one counts by the first. A model gives one answer for
    each layer that it holds, so a pipeline stage gives its own.
    """
    if isinstance(model_or_config, nn.Module):
        layers = layers_of(find_decoder(model_or_config))
    else:
        config = text_config(model_or_config)
        evidence = evidence_for_config(config)
        _require_causal(config, evidence)
        types = _types_in(config) or [None] * _layer_count(config)
        layers = [Layer(declared, _mask(declared, config, evidence)) for declared in types]
        is_guessed = not evidence.builds_any and not family_of(config).every_layer
        if is_guessed and any(layer.declared is None and layer.mask != "full" for layer in layers):
            warnings.warn(
                f"The config of {_name(config)} has a window, and only the model's code shows "
                "whether its layers obey it. Pass the model, or set config.layer_types.",
                stacklevel=2,
            )
    return ["padding_2d" if layer.mask == "counts" else layer.mask for layer in layers]


def layers_of(decoder: Decoder) -> list[Layer]:
    evidence = evidence_for(decoder)
    _require_causal(decoder.config, evidence)
    return [Layer(name, _mask(name, decoder.config, evidence)) for name in _types_of(decoder)]


def _mask(layer_type: str | None, config: Any, evidence: Evidence) -> Mask:
    if layer_type is not None and (kind := registered_kind(layer_type)):
        return kind
    declared = None if layer_type is None else built_in_mask(layer_type)
    family = family_of(config)
    if family.every_layer:
        return family.every_layer
    if family.same_mask_for_all or (evidence.builds_any and not evidence.tells_layers_apart):
        return _mask_for_all(config, evidence)
    if declared is None:
        if evidence.tells_layers_apart:
            raise Unsupported(
                f"{_name(config)} picks a mask by layer, but neither its config nor its layers "
                "name their types. Set config.layer_types."
            )
        return _mask_for_all(config, evidence)
    if declared == "counts" and not evidence.builds_counts:
        return "full"
    if declared == "full" and family.window_narrows_full_layers:
        return _mask_for_all(config, evidence)
    return declared


def _mask_for_all(config: Any, evidence: Evidence) -> Mask:
    unseen = not evidence.builds_any  # then the config is all there is to go by
    switched_off = not getattr(config, "use_sliding_window", True) and (
        unseen or "use_sliding_window" in evidence.names
    )
    has_window = getattr(config, "sliding_window", None) is not None and not switched_off
    if has_window and (unseen or evidence.builds_sliding):
        return "sliding"
    if getattr(config, "attention_chunk_size", None) and (unseen or evidence.builds_chunked):
        return "chunked"
    return "counts" if evidence.builds_counts else "full"


def _require_causal(config: Any, evidence: Evidence) -> None:
    family = family_of(config)
    if family.no_kinds:
        why = family.no_kinds
    elif getattr(config, "is_encoder_decoder", False):
        why = "has an encoder and a decoder"
    elif (
        getattr(config, "is_causal", True) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or ("is_decoder" in evidence.names and getattr(config, "is_decoder", True) is False)
    ):
        why = "is set up to attend in both directions"
    elif evidence.is_stock and not evidence.builds_any and not family.every_layer:
        why = "builds no causal mask in any of transformers' usual ways"
    else:
        return
    raise Unsupported(
        f"{_name(config)} {why}, so no kind of mask describes its layers. "
        "Run them through the model's own forward."
    )


def _types_in(config: Any) -> list[str | None]:
    return list(next(filter(None, (getattr(config, f, None) for f in _CONFIG_FIELDS)), ()))


def _layer_count(config: Any) -> int:
    field = family_of(config).layer_count
    if not isinstance(count := getattr(config, field, None), int):
        raise InvalidValue(f"{_name(config)}'s config has no `{field}`. Pass the model instead.")
    return count


def _types_of(decoder: Decoder) -> list[str | None]:
    types = _types_in(decoder.config)
    if not types:
        return [_type_on(layer) for layer in decoder.layers.values()]
    if len(set(types)) == 1:
        return types[:1] * len(decoder.layers)
    if list(decoder.layers) == [str(index) for index in range(len(types))]:
        return types
    indices = [_index(key, layer) for key, layer in decoder.layers.items()]
    if not all(index in range(len(types)) for index in indices):
        raise InvalidValue(
            f"The model holds {len(indices)} layers and its config types {len(types)}, so which is "
            "which is unclear. Give each layer a `layer_idx` into config.layer_types."
        )
    return [types[index] for index in indices]


def _type_on(layer: nn.Module | None) -> str | None:
    holders = (layer, getattr(layer, "self_attn", None))
    values = (getattr(holder, field, None) for holder in holders for field in _LAYER_FIELDS)
    return next((value for value in values if isinstance(value, str)), None)


def _index(key: str, layer: nn.Module | None) -> int:
    """The layer's index in the whole model. Prefers `layer_idx`, since slices are renumbered."""
    if (index := index_of(layer)) is not None:
        return index
    return int(key) if layer is None and key.isdigit() else -1


def _name(config: Any) -> str:
    return repr(getattr(config, "model_type", None) or type(config).__name__)
