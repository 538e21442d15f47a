"""The frozen signatures of transformers' mask functions, taken from transformers 5.27."""

from typing import Any

from compat._registry.adapting.calling import Arguments, Route, adapted, refusal


def _cache_position(name: str, arguments: Arguments) -> Any:
    """Where the new tokens stand, which later releases work out themselves."""
    import torch

    embeds, mask, cache = (arguments[key] for key in ("inputs_embeds", "attention_mask", "cache"))
    is_padding = isinstance(mask, torch.Tensor) and mask.ndim == 2
    if cache is None and is_padding and mask.shape[1] != embeds.shape[1]:
        what = "needs a cache for a mask whose length is not the input's. Pass one"
        raise refusal(name, what)
    positions = torch.arange(embeds.shape[1], device=embeds.device)
    return positions if cache is None else positions + cache.get_seq_length()


def _route(name: str) -> Route:
    return Route(
        (f"transformers.masking_utils.{name}",),
        former_keywords={"inputs_embeds": "input_embeds", "cache": "past_key_values"},
        suppliers={"cache_position": lambda arguments: _cache_position(name, arguments)},
    )


@adapted(_route("create_causal_mask"))
def create_causal_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    cache: Any,
    position_ids: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    block_sequence_ids: Any = None,
    layer_idx: int | None = None,
    allow_is_causal_skip: bool = True,
) -> Any:
    """Each token sees itself and all before it."""


@adapted(_route("create_sliding_window_causal_mask"))
def create_sliding_window_causal_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    cache: Any,
    position_ids: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    block_sequence_ids: Any = None,
    layer_idx: int | None = None,
    allow_is_causal_skip: bool = True,
) -> Any:
    """Each token sees the last `config.sliding_window` tokens."""


@adapted(_route("create_chunked_causal_mask"))
def create_chunked_causal_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    cache: Any,
    position_ids: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    block_sequence_ids: Any = None,
    layer_idx: int | None = None,
    allow_is_causal_skip: bool = True,
) -> Any:
    """Each token sees those before it in its chunk of `config.attention_chunk_size`."""


@adapted(_route("create_bidirectional_mask"))
def create_bidirectional_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    encoder_hidden_states: Any = None,
    cache: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    allow_is_bidirectional_skip: bool = True,
    position_ids: Any = None,
) -> Any:
    """Each token sees all that is not padding."""


@adapted(_route("create_bidirectional_sliding_window_mask"))
def create_bidirectional_sliding_window_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    encoder_hidden_states: Any = None,
    cache: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    allow_is_bidirectional_skip: bool = True,
    position_ids: Any = None,
) -> Any:
    """Each token sees `config.sliding_window` tokens on either side."""


@adapted(_route("create_recurrent_attention_mask"))
def create_recurrent_attention_mask(
    config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any = None
) -> Any:
    """The padding mask, for layers without attention."""


@adapted(_route("create_masks_for_generate"))
def create_masks_for_generate(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    cache: Any,
    position_ids: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    block_sequence_ids: Any = None,
) -> Any:
    """The mask, or one for each layer type, that the model's config calls for."""
