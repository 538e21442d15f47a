"""Decides whether a model takes a quantized weight by value, or as codes and scales.

Some models hold the scales themselves, as transformers' FP8Linear holds `weight_scale_inv`.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.files.companions import SCALE_INV, BlockFp8, UnreadCodes, find_scales
from compat._checkpoint.files.entries import Entries, is_tensor
from compat._checkpoint.lazy import Lazy
from compat._checkpoint.matching import some
from compat._checkpoint.quantized import FP8_DTYPES, Quantized
from compat._errors import InvalidValue


def as_model_holds(entries: Entries, own: Mapping[str, Any]) -> Entries:
    """The entries for a model with these tensors. Raises where codes and scales would part."""
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    own_scales, result = find_scales(tensors), dict(entries)
    for key, entry in entries.items():
        target, scale_keys = tensors.get(key), own_scales.get(key, [])
        are_codes = isinstance(entry, Lazy) and target is not None and target.dtype == entry.dtype
        if isinstance(entry, BlockFp8 | UnreadCodes):
            module = key.removesuffix(key.rpartition(".")[2])
            stored = {module + name: part for name, part in entry.stored.items()}
            if stored.keys() <= tensors.keys() and (len(stored) > 1 or are_codes):
                result |= stored
                if (scale := key + SCALE_INV) in stored:
                    result[scale] = _as_held(stored[scale], tensors[scale])
                continue
            if isinstance(entry, UnreadCodes):
                entry.read()  # raises the refusal
            if target is not None and target.dtype != entry.dtype:  # round once, not twice
                result[key] = replace(entry, dtype=torch.float32)
        if is_tensor(entry) and not are_codes and any(name not in entries for name in scale_keys):
            result |= _split(key, entry, scale_keys, tensors)
    return result


def _as_held(part: Lazy, target: Tensor) -> Lazy:
    """Some files store E8M0 scales as bytes."""
    is_e8m0 = part.dtype == torch.uint8 and target.dtype.is_floating_point
    return part.viewed(lambda data: data.view(torch.float8_e8m0fnu)) if is_e8m0 else part


def _split(key: str, entry: Any, scale_keys: list[str], tensors: Mapping[str, Tensor]) -> Entries:
    """The codes and scales of a quantized entry, as from `compat checkpoint convert`."""
    target = tensors[scale_keys[0]]
    if (
        isinstance(entry, Quantized)
        and scale_keys == [key + SCALE_INV]
        and entry.encoding.scale == "float32"
        and FP8_DTYPES[entry.encoding.element] == tensors[key].dtype
        and not entry.is_swapped
        and (layout := entry.essential().rowwise)
        and layout.scales.shape == (math.prod(target.shape[:-1]), *(target.shape[-1:] or [1]))
    ):
        scales = layout.scales.read().reshape(target.shape)
        if target.is_floating_point() and torch.equal(scales.to(target.dtype).float(), scales):
            codes = layout.codes.viewed(lambda data: data.view(tensors[key].dtype))
            codes = codes.viewed(lambda data: data.reshape(entry.shape))
            return {key: codes, scale_keys[0]: Lazy.of(scales)}
    raise InvalidValue(
        f"The model holds {key!r} as codes with scales in {some(scale_keys)}, and the checkpoint "
        "has no such scales. Load it into a model that is not quantized, or load the checkpoint "
        "that this model was built for."
    )
