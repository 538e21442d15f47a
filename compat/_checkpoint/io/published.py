"""Quantized weights that other libraries store as qdata, with the scales under other keys.

Those in a known layout become one quantized entry, under the key of the unquantized weight. Any
other becomes an entry that refuses to be read, so that nothing takes its qdata for values.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from compat._checkpoint.io.entries import Entries, add, is_tensor
from compat._checkpoint.io.layouts import (
    ELEMENT_NAMES,
    LAYOUTS,
    Form,
    PublishedLayout,
    form_of,
    scale_values,
)
from compat._checkpoint.io.quantization_config import METHODS, Configs, stated_blocks, unread_scheme
from compat._quant.reference import FP8_DTYPES
from compat._quant.tensor import Quantized
from compat._utils.errors import InvalidValue, Refusal, some
from compat._utils.lazy import Lazy

_SCALE_INV = "_scale_inv"
_PACKED = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32)
# The end of a scale's key. What is left names the qdata, or its module.
_SCALE = re.compile(
    r"[._]{0,2}(?:(?:q_?|global_)?scales?(?:_inv|_2|_weight)?|absmax|SCB)$", re.ASCII
)
# The end of a key that tells qdata from its scales, as in `down_proj_blocks`.
_QDATA = re.compile(r"[._]{1,2}(?:blocks|packed|q?data)$")
# Qdata whose scales may be named after the module alone, as in `w1.weight` and `w1.scale`.
_WEIGHT = re.compile(r"(?:^|\.)(?:q_?weight|weight|codes|W_q)$")
# State that only the code which saved it interprets.
_OPAQUE = re.compile(r"(?:^|\.)(?:_extra_state\.|exp_avg|momentum_buffer)")
# The scales with which an inference engine quantizes activations and the KV cache.
_FOR_ACTIVATIONS = re.compile(
    r"(?:[._](?:input|input_global|output|activation)|\.[qkv])_scale$|\.[kv]_proj\.[kv]_bias$"
)
# Tensors of a module that change what its qdata means.
_UNREAD_COMPANIONS = {
    "weight_zero_point": "asymmetric weights",
    "weight_g_idx": "an activation order",
    "pre_quant_scale": "AWQ's or SmoothQuant's scales of the input",
    "svdquant_lora_a": "SVDQuant's low-rank term",
}
# For messages: the first row whose two endings match the keys of the qdata and of a scale.
_UNREAD_NAMES = (
    ("qweight", "scales", "GPTQ or AWQ"),
    ("", "absmax", "bitsandbytes"),
    ("", "SCB", "bitsandbytes"),
    ("_packed", "", "compressed-tensors"),
    ("", "weight_scale", "compressed-tensors or ModelOpt"),
)
_NOT_READ = (
    "The qdata alone is not the weights. Load it with the library that wrote it, or dequantize it "
    "there first."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Published(Quantized):
    form: Form
    stored: dict[str, Lazy]  # the file's tensors, by attribute name


@dataclass(frozen=True, eq=False)
class UnreadQdata(Lazy):
    """Qdata that we cannot decode. Reading it raises an error that says why."""

    stored: dict[str, Lazy] = field(default_factory=dict)


def with_scales_applied(entries: Entries, name: str, configs: Callable[[], Configs]) -> Entries:
    """Join qdata with its scales. `configs` is called only if there is any qdata."""
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Lazy)}
    scale_keys = _find_scales(tensors)
    bare = [k for k, tensor in tensors.items() if k not in scale_keys and _may_be_qdata(k, tensor)]
    if not (scale_keys or bare):
        return entries
    reader = _WeightReader(tensors, configs())
    # Where a weight of this name has scales, one without has lost them.
    kinds = {
        (_leaf(key), tensors[key].dtype)
        for key, found in scale_keys.items()
        if found == [key + _SCALE_INV]
    }
    for key in bare:
        is_named = reader.method in METHODS and (_WEIGHT.search(key) or _QDATA.search(key))
        if is_named or (_leaf(key), tensors[key].dtype) in kinds:
            scale_keys[key] = []
    result = dict(entries)
    for key, scales in scale_keys.items():
        module, qdata = key.removesuffix(_leaf(key)), tensors[key]
        try:
            weight_key, weight = reader.weight(key, scales)
        except Refusal as refusal:
            stored = {part.removeprefix(module): tensors[part] for part in (key, *scales)}
            refuse = partial(_refuse, f"{name} holds {key!r} as {refusal}")
            result[key] = UnreadQdata(qdata.shape, qdata.dtype, refuse, stored=stored)
            continue
        for part in {module + leaf for leaf in weight.stored} - {weight_key}:
            result.pop(part, None)
        if weight_key == key:
            result[key] = weight
        else:
            add(result, weight_key, weight)
    return result


def refuse_unread(entries: Entries) -> None:
    for entry in entries.values():
        if isinstance(entry, UnreadQdata):
            entry.read()


def scales_activations(key: str) -> bool:
    return bool(_FOR_ACTIVATIONS.search(key))


def match_model_layout(entries: Entries, model_state: Mapping[str, Any]) -> Entries:
    """Split quantized entries for a model that holds qdata and scales itself, as FP8Linear does.

    Raises if the model would get qdata without its scales.
    """
    tensors = {key: value for key, value in model_state.items() if isinstance(value, Tensor)}
    model_scales, result = _find_scales(tensors), dict(entries)
    for key, entry in entries.items():
        target, scale_keys = tensors.get(key), model_scales.get(key, [])
        is_qdata = isinstance(entry, Lazy) and target is not None and target.dtype == entry.dtype
        if isinstance(entry, Published | UnreadQdata):
            module = key.removesuffix(_leaf(key))
            stored = {module + name: part for name, part in entry.stored.items()}
            if stored.keys() <= tensors.keys() and (len(stored) > 1 or is_qdata):
                del result[key]
                result |= stored
                if (scale := key + _SCALE_INV) in stored:
                    result[scale] = _scales_like(stored[scale], tensors[scale])
                continue
            if isinstance(entry, UnreadQdata):
                entry.read()  # raises the refusal
            if target is not None and target.dtype != entry.dtype:  # round once, not twice
                result[key] = replace(entry, dtype=torch.float32)
        if is_tensor(entry) and not is_qdata and any(name not in entries for name in scale_keys):
            result |= _split_quantized(key, entry, scale_keys, tensors)
    return result


class _WeightReader:
    def __init__(self, tensors: Mapping[str, Lazy], configs: Configs) -> None:
        settings, is_half = configs.quantization, configs.dtype in (torch.bfloat16, torch.float16)
        self._tensors, self.method = tensors, settings.get("quant_method")
        self._unread, self._blocks = unread_scheme(settings), stated_blocks(settings)
        self._dtype = configs.dtype if configs.dtype and is_half else torch.float32

    def weight(self, key: str, scales: list[str]) -> tuple[str, Published]:
        """The weight's key and entry. A `Refusal` completes "... holds the key as"."""
        module = key.removesuffix(_leaf(key))
        unread = [self._unread] if self._unread and scales != [key + _SCALE_INV] else []
        for leaf, meaning in _UNREAD_COMPANIONS.items():
            unread += [f"{meaning} in {module + leaf!r}"] * (module + leaf in self._tensors)
        if unread:
            raise Refusal(f"qdata with {unread[0]}, a scheme that is not read. {_NOT_READ}")
        layout, weight_key = self._layout(key, scales)
        keys = layout.keys(weight_key)
        tensors = {part: self._tensors[name] for part, name in keys.items()}
        if not (form := form_of(layout, tensors, self._blocks)):
            raise self._misfit(layout, keys)
        *batch, n, k = form.shape
        identities = tuple(part.identity for part in tensors.values())
        return weight_key, Published(
            (*batch, k, n) if layout.is_swapped else form.shape,
            self._dtype,
            form.format,
            form.parts(tensors, weight_key),
            identity=identities if all(identities) else None,
            is_swapped=layout.is_swapped,
            form=form,
            stored={name.removeprefix(module): tensors[part] for part, name in keys.items()},
        )

    def _layout(self, key: str, scales: list[str]) -> tuple[PublishedLayout, str]:
        """The row that has these keys and dtypes, and the weight's key in it."""
        lacking: dict[str, None] = {}
        for layout in LAYOUTS:
            if (
                not (weight := layout.weight_key(key))
                or self._tensors[key].dtype not in layout.qdata_dtypes
            ):
                continue
            keys = layout.keys(weight)
            own = self._tensors.get(keys["scales"])
            if set(scales) <= {*keys.values()} and (not own or own.dtype in layout.scale_dtypes):
                if not (absent := [name for name in keys.values() if name not in self._tensors]):
                    return layout, weight
                if weight != key or not _QDATA.search(key):
                    lacking[absent[0]] = None
        if lacking:
            raise Refusal(
                f"qdata, and lacks its scales, {' or '.join(map(repr, lacking))}. Pass the folder "
                "with all the shards."
            )
        names = (
            f" ({name})"
            for qdata_end, scale_end, name in _UNREAD_NAMES
            if key.endswith(qdata_end) and any(scale.endswith(scale_end) for scale in scales)
        )
        where = f"with scales in {some(scales)}" if scales else "with no scales"
        raise Refusal(f"qdata {where}, a layout that is not read{next(names, '')}. {_NOT_READ}")

    def _misfit(self, layout: PublishedLayout, keys: dict[str, str]) -> Refusal:
        shapes = ", ".join(f"{key!r} is {list(self._tensors[key].shape)}" for key in keys.values())
        remedy = "Download the checkpoint again."
        if layout.scheme in (None, "int4"):
            remedy = "Put the model's own config.json, which gives their size, beside it."
        return Refusal(
            f"{layout.name}, and {keys['scales']!r} does not fit its blocks: {shapes}. {remedy}"
        )


def _may_be_qdata(key: str, tensor: Lazy) -> bool:
    if len(tensor.shape) < 2 or _OPAQUE.search(key) or _SCALE.search(key):
        return False
    is_named = _WEIGHT.search(key) or _QDATA.search(key)
    return tensor.dtype in ELEMENT_NAMES or (tensor.dtype in _PACKED and bool(is_named))


def _find_scales(tensors: Mapping[str, Lazy | Tensor]) -> dict[str, list[str]]:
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
            module = key.removesuffix(_leaf(key))
            for stem in (key, _QDATA.sub("", key), _WEIGHT.sub("", key), f"{key}_weight"):
                if scales := [name for name in by_stem.get(stem, ()) if name.startswith(module)]:
                    found[key] = scales
                    break
    return found


def _refuse(message: str) -> NoReturn:
    raise InvalidValue(message)


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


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
        and scale_keys == [key + _SCALE_INV]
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
