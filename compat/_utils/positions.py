"""The `cache_position` that transformers' mask functions required before 5.4."""

from typing import Any


def cache_position(embeds: Any, attention_mask: Any, cache: Any) -> Any:
    """The new tokens' positions. None if the mask covers past tokens and there is no cache."""
    import torch

    is_padding = isinstance(attention_mask, torch.Tensor) and attention_mask.ndim == 2
    if cache is None and is_padding and attention_mask.shape[1] != embeds.shape[1]:
        return None
    positions = torch.arange(embeds.shape[1], device=embeds.device)
    return positions if cache is None else positions + cache.get_seq_length()
