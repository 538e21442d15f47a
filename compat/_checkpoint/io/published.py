"""Entries for weights that are published as qdata and scales, and how a model takes them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.io.entries import Entries, is_tensor
from compat._checkpoint.io.layouts import (
    ELEMENT_NAMES,
    Form,
    scale_values,
)
from compat._quant.reference import FP8_DTYPES
from compat._quant.stacks import Entry, Stack
from compat._quant.tensor import Quantized
from compat._utils.distributed import local_shard
from compat._utils.errors import InvalidValue, some
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight

SCALE_INV = "_scale_inv"
_PACKED = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32)
# The end of a scale's key. What is left names the qdata, or its module.
_SCALE = re.compile(
    r"[._]{0,2}(?:(?:q_?|global_)?scales?(?:_inv|_2|_weight)?|absmax|SCB)$", re.ASCII
)
# The end of a key that tells qdata from its scales, as in `down_proj_blocks`.
QDATA_ENDING = re.compile(r"[._]{1,2}(?:blocks|packed|q?data)$")
# Qdata whose scales may be named after the module alone, as in `w1.weight` and `w1.scale`.
_WEIGHT = re.compile(r"(?:^|\.)(?:q_?weight|weight|codes|W_q)$")
# State that only the code which saved it interprets.
_OPAQUE = re.compile(r"(?:^|\.)(?:_extra_state\.|exp_avg|momentum_buffer)")
# The scales with which an inference engine quantizes activations and the KV cache.
_FOR_ACTIVATIONS = re.compile(
    r"(?:[._](?:input|input_global|output|activation)|\.[qkv])_scale$|\.[kv]_proj\.[kv]_bias$"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Published(Quantized):
    form: Form
    stored: dict[str, Lazy]  # the file's tensors, by attribute name


@dataclass(frozen=True, eq=False)
class UnreadQdata(Lazy):
    """Qdata that we cannot decode. Reading it raises an error that says why."""

    stored: dict[str, Lazy] = field(default_factory=dict)


def refuse_unread(entries: Entries) -> None:
    for entry in entries.values():
        if isinstance(entry, UnreadQdata):
            entry.read()


def scales_activations(key: str) -> bool:
    return bool(_FOR_ACTIVATIONS.search(key))


def is_named_as_qdata(key: str) -> bool:
    return bool(_WEIGHT.search(key) or QDATA_ENDING.search(key))


def may_be_qdata(key: str, tensor: Lazy) -> bool:
    if len(tensor.shape) < 2 or _OPAQUE.search(key) or _SCALE.search(key):
        return False
    return tensor.dtype in ELEMENT_NAMES or (tensor.dtype in _PACKED and is_named_as_qdata(key))


def find_scales(tensors: Mapping[str, Lazy | Tensor]) -> dict[str, list[str]]:
    """Map the key of each qdata tensor to the keys of its scales."""
    by_stem = defaultdict(list)
    for key in tensors:
        if (ending := _SCALE.search(key)) and not _OPAQUE.search(key):
            by_stem[key[: ending.start()]].append(key)
    found = {}
    for key, tensor in tensors.items() if by_stem else ():
        if len(tensor.shape) < 2 or _SCALE.search(key):
            continue
        is_qdata = tensor.dtype in ELEMENT_NAMES or tensor.dtype in _PACKED
        # bitsandbytes can store its bytes in any dtype.
        if is_qdata or f"{key}.absmax" in tensors:
            module = key.removesuffix(leaf_of(key))
            for stem in (key, QDATA_ENDING.sub("", key), _WEIGHT.sub("", key), f"{key}_weight"):
                if scales := [name for name in by_stem.get(stem, ()) if name.startswith(module)]:
                    found[key] = scales
                    break
    return found


def leaf_of(key: str) -> str:
    return key.rpartition(".")[2]


def match_model_layout(entries: Entries, model_state: Mapping[str, Any]) -> Entries:
    """Split quantized entries for a model that holds qdata and scales itself, as FP8Linear does.

    Raises if the model would get qdata without its scales.
    """
    tensors = {key: value for key, value in model_state.items() if isinstance(value, Tensor)}
    model_scales, result = find_scales(tensors), dict(entries)
    for key, entry in entries.items():
        target, scale_keys = tensors.get(key), model_scales.get(key, [])
        is_qdata = isinstance(entry, Lazy) and target is not None and target.dtype == entry.dtype
        if isinstance(entry, Published | UnreadQdata):
            module = key.removesuffix(leaf_of(key))
            stored = {module + name: part for name, part in entry.stored.items()}
            if stored.keys() <= tensors.keys() and (len(stored) > 1 or is_qdata):
                del result[key]
                result |= stored
                if (scale := key + SCALE_INV) in stored:
                    result[scale] = _scales_like(stored[scale], tensors[scale])
                continue
            if isinstance(entry, UnreadQdata):
                entry.read()  # raises the refusal
            elif target is not None:
                result[key] = _rounded_once(entry, target)
        if is_tensor(entry) and not is_qdata and any(name not in entries for name in scale_keys):
            result |= _split_quantized(key, entry, scale_keys, tensors)
    return result


def _rounded_once(entry: Published, target: Tensor) -> Entry:
    """By way of FP32 only where values could overflow, which loading then counts."""
    is_packed = is_quantized_weight(local_shard(target))
    is_direct = is_packed or target.dtype in (entry.dtype, torch.bfloat16)
    entry = replace(entry, dtype=target.dtype if is_direct else torch.float32)
    return Stack.of(entry) if is_packed and len(entry.shape) == 3 else entry


def _scales_like(part: Lazy, target: Tensor) -> Lazy:
    """View the bytes in which some files store E8M0 scales as E8M0."""
    is_e8m0 = part.dtype == torch.uint8 and target.dtype.is_floating_point
    return part.viewed(lambda data: data.view(torch.float8_e8m0fnu)) if is_e8m0 else part


def _split_quantized(
    key: str, entry: Any, scale_keys: list[str], tensors: Mapping[str, Tensor]
) -> Entries:
    """Split a quantized entry, as `compat checkpoint convert` writes, into qdata and scales."""
    target = tensors[scale_keys[0]]
    if (
        isinstance(entry, Quantized)
        and scale_keys == [key + SCALE_INV]
        and FP8_DTYPES.get(entry.format.element) == tensors[key].dtype
        and not entry.is_swapped
        and (layout := entry.essential().rowwise)
        and layout.scales.shape == (math.prod(target.shape[:-1]), *(target.shape[-1:] or [1]))
    ):
        scales = scale_values(layout.scales.read()).reshape(target.shape)
        if target.is_floating_point() and torch.equal(scales.to(target.dtype).float(), scales):
            qdata = layout.qdata.viewed(lambda q: q.view(tensors[key].dtype).reshape(entry.shape))
            return {key: qdata, scale_keys[0]: Lazy.of(scales)}
    raise InvalidValue(
        f"The model holds {key!r} as qdata with scales in {some(scale_keys)}, and the checkpoint "
        "has no such scales. Load it into a model that is not quantized, or load the checkpoint "
        "that this model was built for."
    )
