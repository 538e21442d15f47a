"""Joins the qdata that other libraries store with the scales that lie under other keys.

A weight in a known layout becomes one quantized entry, under its unquantized key. Any
other becomes an entry that refuses to be read, so that nothing takes its qdata for values.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

import torch

from compat._checkpoint.io.entries import Entries, add
from compat._checkpoint.io.layouts import (
    LAYOUTS,
    PublishedLayout,
    form_of,
)
from compat._checkpoint.io.published import (
    QDATA_ENDING,
    SCALE_INV,
    Published,
    UnreadQdata,
    find_scales,
    is_named_as_qdata,
    leaf_of,
    may_be_qdata,
)
from compat._checkpoint.io.quantization_config import METHODS, Configs, stated_blocks, unread_scheme
from compat._utils.errors import InvalidValue, Refusal, some
from compat._utils.lazy import Lazy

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


def with_scales_applied(entries: Entries, name: str, configs: Callable[[], Configs]) -> Entries:
    """Join qdata with its scales. `configs` is called only if there is any qdata."""
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Lazy)}
    scale_keys = find_scales(tensors)
    bare = [k for k, tensor in tensors.items() if k not in scale_keys and may_be_qdata(k, tensor)]
    if not (scale_keys or bare):
        return entries
    reader = _WeightReader(tensors, configs())
    # Where a weight of this name has scales, one without has lost them.
    kinds = {
        (leaf_of(key), tensors[key].dtype)
        for key, found in scale_keys.items()
        if found == [key + SCALE_INV]
    }
    for key in bare:
        is_named = is_named_as_qdata(key) or ".experts." in key
        if (is_named and reader.method in METHODS) or (leaf_of(key), tensors[key].dtype) in kinds:
            scale_keys[key] = []
    result = dict(entries)
    for key, scales in scale_keys.items():
        module, qdata = key.removesuffix(leaf_of(key)), tensors[key]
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


class _WeightReader:
    def __init__(self, tensors: Mapping[str, Lazy], configs: Configs) -> None:
        settings, is_half = configs.quantization, configs.dtype in (torch.bfloat16, torch.float16)
        self._tensors, self.method = tensors, settings.get("quant_method")
        self._unread, self._blocks = unread_scheme(settings), stated_blocks(settings)
        self._dtype = configs.dtype if configs.dtype and is_half else torch.float32

    def weight(self, key: str, scales: list[str]) -> tuple[str, Published]:
        """The weight's key and entry. A `Refusal` completes "... holds the key as"."""
        module = key.removesuffix(leaf_of(key))
        unread = [self._unread] if self._unread and scales != [key + SCALE_INV] else []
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
                if weight != key or not QDATA_ENDING.search(key):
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


def _refuse(message: str) -> NoReturn:
    raise InvalidValue(message)
