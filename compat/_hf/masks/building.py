"""`layer_masks`: builds each kind of mask once, and gives it to each layer by its own keyword."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compat._hf.decoder import Decoder, find_decoder, index_of
from compat._hf.masks.evidence import evidence_for
from compat._hf.masks.kinds import Layer, layers_of
from compat._hf.masks.layer_types import BUILT_IN, Mask, family_of
from compat._registry.signatures import adapt
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidType, InvalidValue, Unsupported

_CREATORS = {
    "full": "create_causal_mask",
    "sliding": "create_sliding_window_causal_mask",
    "chunked": "create_chunked_causal_mask",
}
_CACHE_KEYWORDS = ("cache", "past_key_values", "past_key_value", "layer_past", "cache_params")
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
    if torch.compiler.is_compiling():  # reading bytecode and signatures cannot be traced
        untraced: Callable[..., list[dict[str, Any]]] = torch.compiler.disable(layer_masks)
        return untraced(
            model, inputs_embeds, attention_mask, cache=cache, position_ids=position_ids
        )
    decoder = find_decoder(model)
    layers = layers_of(decoder)
    _require_usual_masks(decoder.config)
    masks = _Masks(decoder, inputs_embeds, attention_mask, cache, position_ids)
    pairs = list(zip(decoder.layers.values(), layers, strict=True))
    masks.warn_if_mid_forward([module for module, layer in pairs if layer.mask in _CREATORS])
    masks.mark_cache_as_used()
    return [_keywords(module, layer, masks) for module, layer in pairs]


@dataclass
class _Masks:
    """The masks of one forward pass. Each kind is built on first use."""

    decoder: Decoder
    embeds: Tensor
    attention_mask: Any
    cache: Any
    position_ids: Tensor | None

    def __post_init__(self) -> None:
        _check(self.embeds, self.attention_mask, self.position_ids)
        self._stage_cache = _stage_view(self.cache, self.decoder)
        self._built: dict[Mask, Any] = {"none": None}
        if _is_2d(self.attention_mask) and isinstance(seen := self._tokens_seen(), int):
            covered, length = self.attention_mask.shape[1], self.embeds.shape[1]
            if covered < seen + length:
                raise InvalidValue(
                    f"attention_mask covers {covered} tokens, and there are {seen} "
                    f"in the cache and {length} new ones. Pass a mask over them all."
                )

    def get(self, mask: Mask, layer_type: str | None = None) -> Any:
        if isinstance(self.attention_mask, Mapping) and mask != "none":
            return self._prepared(mask, layer_type)
        if mask not in self._built:
            self._built[mask] = self._build(mask)
        return self._built[mask]

    @functools.cached_property
    def cache_position(self) -> Tensor:
        length, seen = self.embeds.shape[1], self._tokens_seen()
        if self.cache is not None and not hasattr(self.cache, "get_seq_length"):
            # Mamba's own caches count positions in the convolution's state, which a prompt fills.
            width = getattr(self.decoder.config, "conv_kernel", length)
            length, seen = (length, max(seen, width)) if seen else (width, 0)
        positions: Tensor = torch.arange(length, device=self.embeds.device) + seen
        return positions

    def mark_cache_as_used(self) -> None:
        """Older hybrid models set this flag after their loop over the layers, which is not run."""
        if getattr(self.cache, "has_previous_state", None) is False and self._tokens_seen():
            self.cache.has_previous_state = True

    def warn_if_mid_forward(self, attention_layers: list[Any]) -> None:
        """Warn if the first of these layers has cached the new tokens, and the last has not."""
        cached = getattr(self.cache, "layers", None)
        shared_layers = getattr(self.decoder.config, "num_kv_shared_layers", 0)
        if not isinstance(cached, list) or shared_layers:
            return
        ends = map(index_of, [*attention_layers[:1], *attention_layers[-1:]])
        lengths = [_cached_length(cached, index) for index in ends if index is not None]
        # A static cache counts in tensors, which it would take a host sync to compare.
        are_known = len(lengths) == 2 and all(isinstance(length, int) for length in lengths)
        if are_known and lengths[0] - lengths[1] == self.embeds.shape[1]:
            warnings.warn(
                "Some layers have cached these tokens already, so the masks count them twice. Call "
                "layer_masks once, before the first layer runs.",
                stacklevel=3,
            )

    def _tokens_seen(self) -> Any:
        if self.cache is None:
            return 0
        keys = getattr(self.cache, "key_cache", None)
        if keys and not any(isinstance(key, Tensor) and key.numel() for key in keys):
            return 0  # older hybrid caches give the batch size when they are empty
        if hasattr(self.cache, "get_seq_length"):
            with suppress(ValueError):  # raised by a cache that has no attention layer
                return self._stage_cache.get_seq_length()
        if _is_2d(self.attention_mask):
            return self.attention_mask.shape[1] - self.embeds.shape[1]
        raise InvalidValue(
            f"A {type(self.cache).__name__} does not count its tokens. "
            "Pass a 2-D attention_mask over the cached tokens and the new ones."
        )

    def _build(self, mask: Mask) -> Any:
        inputs = (self.decoder.config, self.embeds, self.attention_mask, self._stage_cache)
        if mask == "counts":
            return resolve("transformers.masking_utils.create_compression_mask")(*inputs)
        if mask == "padding_2d":
            length = self.embeds.shape[1]  # a token that is being generated is never padding
            is_needed = _is_2d(self.attention_mask) and length > 1
            return self.attention_mask[:, -length:].contiguous() if is_needed else None
        if own := getattr(self.decoder.owners[-1], "_update_causal_mask", None):
            return self._from_older_code(own)
        # Under SDPA a plain causal mask is left as None, which an indexer cannot work with.
        may_skip = "allow_is_causal_skip" not in evidence_for(self.decoder).names
        return adapt(_CREATORS[mask])(
            *inputs, position_ids=self.position_ids, allow_is_causal_skip=may_skip
        )

    def _from_older_code(self, update_causal_mask: Any) -> Any:
        """Call the model's own mask method: its attention and cache expect that mask."""
        if self._is_packed() and "flash" not in str(self.decoder.config._attn_implementation):
            warnings.warn(
                "position_ids mark packed sequences, but this model builds its mask without them, "
                "so each sequence sees those before it. Pass a finished 4-D mask.",
                stacklevel=1,
            )
        known = {
            "attention_mask": self.attention_mask,
            "input_tensor": self.embeds,
            "cache_position": self.cache_position,
            "past_key_values": self._stage_cache,
            "output_attentions": False,
            "head_mask": None,
            "alibi": None,
        }
        taken = inspect.signature(update_causal_mask).parameters
        return update_causal_mask(**{name: known[name] for name in known if name in taken})

    def _is_packed(self) -> bool:
        positions = self.position_ids
        if positions is None or self.attention_mask is not None or self.cache is not None:
            return False
        return bool((positions.diff() < 0).any())

    def _prepared(self, mask: Mask, layer_type: str | None) -> Any:
        """Pick from a dict of finished masks, as `generate` and multimodal models pass."""
        keys = [layer_type, *(name for name, kind in BUILT_IN.items() if kind == mask)]
        if mask == "counts":
            keys.append("compression")
        for key in keys:
            if key in self.attention_mask:
                return self.attention_mask[key]
        raise InvalidValue(
            f"attention_mask is a dict of {sorted(self.attention_mask)}, and a layer needs "
            f"{layer_type or keys[1]!r}. Add that mask, or pass the 2-D padding mask."
        )


def _stage_view(cache: Any, decoder: Decoder) -> Any:
    """A view of the cache in which a pipeline stage's own layers stand in for those it lacks.

    transformers measures a cache by its first layers, which a later stage leaves empty.
    """
    layers = getattr(cache, "layers", None)
    if not isinstance(layers, list) or index_of(next(iter(decoder.layers.values()), None)) == 0:
        return cache
    own_indices = set(map(index_of, decoder.layers.values()))
    own = {type(layer): layer for index, layer in enumerate(layers) if index in own_indices}
    if not own:
        return cache
    view, any_own = copy.copy(cache), next(iter(own.values()))
    view.layers = [own.get(type(layer), any_own) for layer in layers]
    return view


def _cached_length(cache_layers: list[Any], index: int) -> Any:
    if index >= len(cache_layers):  # a dynamic cache adds a layer when that first runs
        return 0
    layer = cache_layers[index]
    return layer.get_seq_length() if hasattr(layer, "get_seq_length") else None


def _is_2d(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _check(embeds: object, mask: object, position_ids: object) -> None:
    if not isinstance(embeds, Tensor) or not embeds.is_floating_point() or embeds.ndim != 3:
        raise InvalidType(
            "inputs_embeds must be a floating-point tensor of [batch, length, hidden]. "
            "Pass the embeddings or the hidden states, not the token ids."
        )
    if not (mask is None or isinstance(mask, Mapping) or hasattr(mask, "shape")):
        raise InvalidType(f"attention_mask must be a tensor or None, not {type(mask).__name__}.")
    if isinstance(mask, Tensor) and mask.ndim != 4:
        batch, length = embeds.shape[:2]
        if mask.ndim != 2 or mask.shape[0] != batch or mask.shape[1] < length:
            raise InvalidValue(
                f"attention_mask is {list(mask.shape)}, and the input has {batch} rows of {length} "
                "tokens. Pass [batch, cached + new tokens], or a finished 4-D mask."
            )
    if position_ids is not None and not _is_2d(position_ids):
        raise InvalidValue(
            "position_ids must be a tensor of [batch, length]. "
            "Of multimodal RoPE's positions, pass the text's."
        )


def _keywords(module: nn.Module | None, layer: Layer, masks: _Masks) -> dict[str, Any]:
    if module is None or isinstance(module, nn.Identity):  # a placeholder
        return {}
    declared, decoder = _declared(module), masks.decoder
    keywords = _mask_keywords(declared, layer, masks)
    if masks.cache is not None:
        keywords[_cache_keyword(module, decoder)] = masks.cache
    # A layer that takes only **kwargs hands them on to an attention that needs the positions.
    if "cache_position" in declared or "cache_position" in evidence_for(decoder).names:
        keywords["cache_position"] = masks.cache_position
    return keywords


def _mask_keywords(declared: frozenset[str], layer: Layer, masks: _Masks) -> dict[str, Any]:
    if layer.mask == "none" and "attention_mask" not in declared:
        return {}
    main = masks.get(layer.mask, layer.declared)
    if "causal_mask" in declared:
        return {"causal_mask": main, "attention_mask": masks.get("padding_2d")}
    keys = family_of(masks.decoder.config).mask_keys
    if keys and keys[1] in evidence_for(masks.decoder).names:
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
    """The layer's `forward` parameters, looking through wrappers that pass everything on."""
    classes: Iterator[type] = map(type, module.modules())
    return next(filter(None, map(_parameters, classes)), frozenset())


@functools.cache
def _parameters(module_class: type) -> frozenset[str]:
    """The parameters of the nearest `forward` in the MRO that names a mask or a cache."""
    for base in module_class.__mro__:
        if "forward" in vars(base):
            names = frozenset(inspect.signature(vars(base)["forward"]).parameters)
            if names.intersection(("attention_mask", *_CACHE_KEYWORDS)):
                return names
    return frozenset()


def _require_usual_masks(config: Any) -> None:
    family = family_of(config)
    if family.own_masks and (not family.own_masks_flag or getattr(config, family.own_masks_flag)):
        raise Unsupported(
            f"layer_masks cannot serve {config.model_type!r}, which {family.own_masks}. "
            "Run its layers through the model's own forward."
        )
