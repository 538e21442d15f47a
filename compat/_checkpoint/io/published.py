"""Quantized weights that other libraries store as qdata, with the scales under other keys.

Block FP8 (`weight` beside `weight_scale_inv`) becomes one quantized entry. Any other layout becomes
an entry that refuses to be read, so that nothing takes its qdata for values.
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

from compat._checkpoint.io.entries import Entries, is_tensor
from compat._checkpoint.io.pickles import TORCH_DTYPES
from compat._quant.formats import FORMATS, block_fp8, stored_format
from compat._quant.reference import FP8_DTYPES
from compat._quant.tensor import Layout, Quantized, matrix_shape
from compat._utils.errors import InvalidValue, some
from compat._utils.lazy import Lazy

_SCALE_INV = "_scale_inv"
_ELEMENTS = {dtype: element for element, dtype in FP8_DTYPES.items()}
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
# For messages: the first row whose two endings match the keys of the qdata and of a scale.
_LAYOUT_NAMES = (
    ("blocks", "scales", "gpt-oss's MXFP4"),
    ("qweight", "scales", "GPTQ or AWQ"),
    ("", "absmax", "bitsandbytes"),
    ("", "SCB", "bitsandbytes"),
    ("_packed", "", "compressed-tensors"),
    ("", "_scale_2", "ModelOpt's NVFP4"),
    ("", "weight_scale", "compressed-tensors or ModelOpt"),
    ("weight", ".scale", "DeepSeek V4"),
)


@dataclass(frozen=True, eq=False)
class BlockFp8(Quantized):
    stored: dict[str, Lazy] = field(default_factory=dict)  # qdata and scales, by attribute name


@dataclass(frozen=True, eq=False)
class UnreadQdata(Lazy):
    """Qdata in a layout that we do not decode. Reading it raises an error that says so."""

    stored: dict[str, Lazy] = field(default_factory=dict)


def with_scales_applied(entries: Entries, name: str, config: Callable[[], Any]) -> Entries:
    """Join qdata with its scales. `config` reads config.json, and is called only for FP8."""
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Lazy)}
    scale_keys, result = _find_scales(tensors), dict(entries)
    matrices = [key for key, tensor in tensors.items() if len(tensor.shape) > 1]
    fp8 = [key for key in matrices if tensors[key].dtype in _ELEMENTS and not _OPAQUE.search(key)]
    settings = _settings(config() if fp8 else {})
    # Where a weight of this name has block scales, one without has lost them.
    scaled_names = {_leaf(key) for key in fp8 if key + _SCALE_INV in tensors}
    scaled_names |= {"weight"} if settings.get("quant_method") == "fp8" else set()
    scale_keys |= {key: [] for key in fp8 if _leaf(key) in scaled_names and key not in scale_keys}
    for key, scales in scale_keys.items():
        qdata, start = tensors[key], len(key) - len(_leaf(key))
        stored = {part[start:]: tensors[part] for part in (key, *scales)}
        is_block_fp8 = qdata.dtype in _ELEMENTS and scales == [key + _SCALE_INV]
        if is_block_fp8 and (weight := _block_fp8(stored, settings)):
            result[key] = weight
            del result[scales[0]]
        else:
            refuse = partial(_refuse, name, key, scales, is_block_fp8)
            result[key] = UnreadQdata(qdata.shape, qdata.dtype, refuse, stored=stored)
    return result


def refuse_unread(entries: Entries) -> None:
    for entry in entries.values():
        if isinstance(entry, UnreadQdata):
            entry.read()


def match_model_layout(entries: Entries, model_state: Mapping[str, Any]) -> Entries:
    """Split quantized entries for a model that holds qdata and scales itself, as FP8Linear does.

    Raises if the model would get qdata without its scales.
    """
    tensors = {key: value for key, value in model_state.items() if isinstance(value, Tensor)}
    model_scales, result = _find_scales(tensors), dict(entries)
    for key, entry in entries.items():
        target, scale_keys = tensors.get(key), model_scales.get(key, [])
        is_qdata = isinstance(entry, Lazy) and target is not None and target.dtype == entry.dtype
        if isinstance(entry, BlockFp8 | UnreadQdata):
            module = key.removesuffix(_leaf(key))
            stored = {module + name: part for name, part in entry.stored.items()}
            if stored.keys() <= tensors.keys() and (len(stored) > 1 or is_qdata):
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
        is_qdata = tensor.dtype in _ELEMENTS or tensor.dtype in _PACKED
        # bitsandbytes can store its bytes in any dtype.
        if is_qdata or f"{key}.absmax" in tensors:
            module = key.removesuffix(_leaf(key))
            for stem in (key, _QDATA.sub("", key), _WEIGHT.sub("", key)):
                if scales := [name for name in by_stem.get(stem, ()) if name.startswith(module)]:
                    found[key] = scales
                    break
    return found


def _refuse(name: str, key: str, scales: list[str], is_block_fp8: bool) -> NoReturn:
    if not scales:
        raise InvalidValue(
            f"{name} holds {key!r} as FP8 qdata, and lacks its scales, {key + _SCALE_INV!r}. "
            "Pass the folder with all the shards."
        )
    if is_block_fp8:
        raise InvalidValue(
            f"{name} holds {key!r} as block FP8, and {scales[0]!r} does not fit its blocks. They "
            "are 128 x 128, unless config.json beside the checkpoint gives weight_block_size. "
            "Put the model's own config.json there."
        )
    layouts = (
        f" ({layout})"
        for qdata_end, scale_end, layout in _LAYOUT_NAMES
        if key.endswith(qdata_end) and any(scale.endswith(scale_end) for scale in scales)
    )
    raise InvalidValue(
        f"{name} holds {key!r} as qdata with scales in {some(scales)}, a layout that is "
        f"not read{next(layouts, '')}. The qdata alone is not the weights. Load it with "
        "from_pretrained or the library that wrote it, or dequantize it there first."
    )


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _settings(config: Any) -> dict[str, Any]:
    """The quantization config, with the model's dtype. Multimodal models nest either."""
    settings: dict[str, Any] = {}
    for part in (config.get("text_config") or {}, config):
        settings |= part.get("quantization_config") or {}
        if dtype := TORCH_DTYPES.get(f"torch.{part.get('dtype') or part.get('torch_dtype')}"):
            settings["model_dtype"] = dtype
    return settings


def _block_fp8(stored: dict[str, Lazy], settings: dict[str, Any]) -> BlockFp8 | None:
    """The weight as one quantized tensor, or None if the scales fit no known block size."""
    qdata, scales = stored.values()
    *batch, n, k = qdata.shape
    if not (scales.dtype.is_floating_point or scales.dtype == torch.uint8) or not qdata.nbytes:
        return None
    is_per_tensor = not batch and scales.shape in ((), (1,))
    grid = (*batch, 1, 1) if is_per_tensor or scales.shape == tuple(batch) else scales.shape
    # Without a config: DeepSeek's blocks, and for one-byte scales MXFP8's too.
    usual = [FORMATS["block_2d"].block, *[FORMATS["mxfp8"].block] * (scales.dtype.itemsize == 1)]
    given = [settings["weight_block_size"]] if "weight_block_size" in settings else usual
    for block_n, block_k in filter(None, [*given, (n, k), (1, k)]):
        if min(block_n, block_k) > 0 and grid == (*batch, -(-n // block_n), -(-k // block_k)):
            break
    else:
        return None
    # The matrices of a stack are joined by rows, so a ragged block needs a scale for each row.
    is_ragged = math.prod(batch) > 1 and n % block_n > 0
    element, shape = _ELEMENTS[qdata.dtype], matrix_shape(qdata.shape)
    if is_per_tensor:
        format = stored_format("per_tensor", element)
    else:
        format = block_fp8(1 if is_ragged else block_n, block_k, element)

    def read_scales() -> Tensor:
        values = scales.read()
        values = values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values
        values = values.float().reshape(grid)
        if is_ragged:
            values = values[..., torch.arange(n, device="cpu") // block_n, :]
        return values.reshape(-1, grid[-1])

    layout = Layout(
        Lazy(shape, torch.uint8, lambda: qdata.read().view(torch.uint8).reshape(shape)),
        Lazy(format.grid(*shape), torch.float32, read_scales),
    )
    dtype = settings.get("model_dtype")
    dtype = dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
    identity = qdata.identity and scales.identity and (qdata.identity, scales.identity)
    return BlockFp8(qdata.shape, dtype, format, layout, identity=identity, stored=stored)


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
        and entry.format.has_fnuz_variant
        and FP8_DTYPES[entry.format.element] == tensors[key].dtype
        and not entry.is_swapped
        and (layout := entry.essential().rowwise)
        and layout.scales.shape == (math.prod(target.shape[:-1]), *(target.shape[-1:] or [1]))
    ):
        scales = layout.scales.read().reshape(target.shape)
        if target.is_floating_point() and torch.equal(scales.to(target.dtype).float(), scales):
            qdata = layout.qdata.viewed(lambda q: q.view(tensors[key].dtype).reshape(entry.shape))
            return {key: qdata, scale_keys[0]: Lazy.of(scales)}
    raise InvalidValue(
        f"The model holds {key!r} as qdata with scales in {some(scale_keys)}, and the checkpoint "
        "has no such scales. Load it into a model that is not quantized, or load the checkpoint "
        "that this model was built for."
    )
