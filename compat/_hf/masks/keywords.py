"""`layer_masks`: each layer's masks and cache, under the keywords that its `forward` declares."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compat._errors import Unsupported
from compat._hf.decoder import Decoder, find_decoder
from compat._hf.masks.building import Masks
from compat._hf.masks.evidence import evidence_for
from compat._hf.masks.kinds import Layer, layers_of
from compat._hf.masks.layer_types import family_of

_CACHE_KEYWORDS = ("cache", "past_key_values", "past_key_value", "layer_past", "cache_params")
_CAUSAL_MASKS = ("full", "sliding", "chunked")
_PADDING_KEYWORDS = ("conv_mask", "mamba_attention_mask")


def layer_masks(
    model: nn.Module,
    inputs_embeds: Tensor,
    attention_mask: Any,
    *,
    cache: Any = None,
    position_ids: Tensor | None = None,
) -> list[dict[str, Any]]:
    """For each decoder layer that the model holds, the keywords that carry its masks.

    They include `cache`, if given, and `cache_position`, where a layer still takes it. Call this
    before the first layer runs: the masks depend on how much the cache holds.
    """
    if torch.compiler.is_compiling():  # reading source and signatures cannot be traced
        untraced: Callable[..., list[dict[str, Any]]] = torch.compiler.disable(layer_masks)
        return untraced(
            model, inputs_embeds, attention_mask, cache=cache, position_ids=position_ids
        )
    decoder = find_decoder(model)
    layers = layers_of(decoder)
    _require_usual_masks(decoder.config)
    masks = Masks(decoder, inputs_embeds, attention_mask, cache, position_ids)
    pairs = list(zip(decoder.layers.values(), layers, strict=True))
    masks.warn_if_mid_forward([module for module, layer in pairs if layer.mask in _CAUSAL_MASKS])
    masks.mark_cache_as_used()
    return [
        {} if _is_placeholder(module) else _keywords(module, layer, decoder, masks)
        for module, layer in pairs
    ]


def _keywords(module: Any, layer: Layer, decoder: Decoder, masks: Masks) -> dict[str, Any]:
    declared = _declared(module)
    keywords = _mask_keywords(declared, layer, decoder, masks)
    if masks.cache is not None:
        keywords[_cache_keyword(module, decoder)] = masks.cache
    # A layer that takes only **kwargs hands them on to an attention that needs the positions.
    if "cache_position" in declared or "cache_position" in evidence_for(decoder).names:
        keywords["cache_position"] = masks.cache_position
    return keywords


def _mask_keywords(
    declared: frozenset[str], layer: Layer, decoder: Decoder, masks: Masks
) -> dict[str, Any]:
    if layer.mask == "none" and "attention_mask" not in declared:
        return {}
    main = masks.get(layer.mask, layer.declared)
    if "causal_mask" in declared:
        return {"causal_mask": main, "attention_mask": masks.get("padding_2d")}
    keys = family_of(decoder.config).mask_keys
    if keys and keys[1] in evidence_for(decoder).names:
        second = masks.get("counts" if keys[1] == "compression" else "padding_2d")
        main = {keys[0]: main, keys[1]: second}
    beside = {name: masks.get("padding_2d") for name in _PADDING_KEYWORDS if name in declared}
    return {"attention_mask": main, **beside}


def _cache_keyword(module: nn.Module, decoder: Decoder) -> str:
    # A layer that takes it in **kwargs gets its model's keyword.
    for holder in (module, *reversed(decoder.owners)):
        for keyword in _CACHE_KEYWORDS:
            if keyword in _declared(holder):
                return keyword
    raise Unsupported(
        f"{type(module).__name__}.forward takes no cache under any of {_CACHE_KEYWORDS}. "
        "Leave `cache` out, and pass the layer its state yourself."
    )


def _declared(module: Any) -> frozenset[str]:
    """A framework's wrapper that hands everything on takes what the layer inside it does."""
    classes: Iterator[type] = map(type, module.modules())
    return next(filter(None, map(_parameters, classes)), frozenset())


@functools.cache
def _parameters(module_class: type) -> frozenset[str]:
    """Those of the nearest `forward` that names its arguments, past any that only hand them on."""
    for base in module_class.__mro__:
        if "forward" in vars(base):
            names = frozenset(inspect.signature(vars(base)["forward"]).parameters)
            if names.intersection(("attention_mask", *_CACHE_KEYWORDS)):
                return names
    return frozenset()


def _is_placeholder(module: nn.Module | None) -> bool:
    return module is None or isinstance(module, nn.Identity)


def _require_usual_masks(config: Any) -> None:
    family = family_of(config)
    if family.own_masks and (not family.own_masks_flag or getattr(config, family.own_masks_flag)):
        raise Unsupported(
            f"layer_masks cannot serve {config.model_type!r}, which {family.own_masks}. "
            "Run its layers through the model's own forward."
        )
