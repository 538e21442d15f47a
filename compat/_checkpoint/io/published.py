"""Quantized weights that other libraries store as codes, with their scales under other keys.

Block FP8 (`weight` beside `weight_scale_inv`) becomes one quantized entry. The codes of any other
layout become an entry that cannot be read, so that nothing takes them for values.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from compat._checkpoint.io.entries import Entries
from compat._checkpoint.io.pickles import TORCH_DTYPES
from compat._quant.formats import FORMATS, block_fp8, stored_format
from compat._quant.reference import FP8_DTYPES
from compat._quant.tensor import Layout, Quantized, matrix_shape
from compat._utils.errors import InvalidValue, some
from compat._utils.lazy import Lazy

SCALE_INV = "_scale_inv"
_ELEMENTS = {dtype: element for element, dtype in FP8_DTYPES.items()}
_PACKED = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32)
# The end of a scale's key. What is left names the codes, or their module.
_SCALE = re.compile(
    r"[._]{0,2}(?:(?:q_?|global_)?scales?(?:_inv|_2|_weight)?|absmax|SCB)$", re.ASCII
)
# The end of a key that tells codes from their scales, as in `down_proj_blocks`.
_CODES = re.compile(r"[._]{1,2}(?:blocks|packed|q?data)$")
# Codes whose scales may be named after the module alone, as in `w1.weight` and `w1.scale`.
_WEIGHT = re.compile(r"(?:^|\.)(?:q_?weight|weight|codes|W_q)$")
# State that only the code which saved it interprets.
_OPAQUE = re.compile(r"(?:^|\.)(?:_extra_state\.|exp_avg|momentum_buffer)")
# For messages: the first row whose two endings match the keys of the codes and of a scale.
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
    stored: dict[str, Lazy] = field(default_factory=dict)  # codes and scales, by name in the module


@dataclass(frozen=True, eq=False)
class UnreadCodes(Lazy):
    """Has the shape and dtype of the codes. Reading it raises the refusal."""

    stored: dict[str, Lazy] = field(default_factory=dict)


def with_scales_applied(entries: Entries, name: str, config: Callable[[], Any]) -> Entries:
    """`config` gives the contents of config.json, and is called only if there are FP8 codes."""
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Lazy)}
    scale_keys, result = find_scales(tensors), dict(entries)
    fp8 = [key for key, tensor in tensors.items() if _is_fp8_matrix(key, tensor)]
    settings = _settings(config() if fp8 else {})
    # Where a weight of this name has block scales, one without has lost them.
    scaled_names = {_leaf(key) for key in fp8 if key + SCALE_INV in tensors}
    scaled_names |= {"weight"} if settings.get("quant_method") == "fp8" else set()
    scale_keys |= {key: [] for key in fp8 if _leaf(key) in scaled_names and key not in scale_keys}
    for key, scales in scale_keys.items():
        qdata, start = tensors[key], len(key) - len(_leaf(key))
        stored = {part[start:]: tensors[part] for part in (key, *scales)}
        is_block_fp8 = qdata.dtype in _ELEMENTS and scales == [key + SCALE_INV]
        if is_block_fp8 and (weight := _block_fp8(stored, settings)):
            result[key] = weight
            del result[scales[0]]
        else:
            refuse = partial(_refuse, name, key, scales, is_block_fp8)
            result[key] = UnreadCodes(qdata.shape, qdata.dtype, refuse, stored=stored)
    return result


def find_scales(tensors: Mapping[str, Lazy | Tensor]) -> dict[str, list[str]]:
    """For each tensor of codes, the keys of its scales."""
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
            for stem in (key, _CODES.sub("", key), _WEIGHT.sub("", key)):
                if scales := [name for name in by_stem.get(stem, ()) if name.startswith(module)]:
                    found[key] = scales
                    break
    return found


def refuse_unread(entries: Entries) -> None:
    for entry in entries.values():
        if isinstance(entry, UnreadCodes):
            entry.read()


def _refuse(name: str, key: str, scales: list[str], is_block_fp8: bool) -> NoReturn:
    if not scales:
        raise InvalidValue(
            f"{name} holds {key!r} as FP8 codes, and lacks their scales, {key + SCALE_INV!r}. "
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
        for codes_end, scale_end, layout in _LAYOUT_NAMES
        if key.endswith(codes_end) and any(scale.endswith(scale_end) for scale in scales)
    )
    raise InvalidValue(
        f"{name} holds {key!r} as quantized codes with scales in {some(scales)}, a layout that is "
        f"not read{next(layouts, '')}. The codes alone are not the weights. Load it with "
        "from_pretrained or the library that wrote it, or dequantize it there first."
    )


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _is_fp8_matrix(key: str, tensor: Lazy) -> bool:
    return tensor.dtype in _ELEMENTS and len(tensor.shape) > 1 and not _OPAQUE.search(key)


def _settings(config: Any) -> dict[str, Any]:
    """The quantization config, with the model's dtype. Multimodal models nest either."""
    settings: dict[str, Any] = {}
    for part in (config.get("text_config") or {}, config):
        settings |= part.get("quantization_config") or {}
        if dtype := TORCH_DTYPES.get(f"torch.{part.get('dtype') or part.get('torch_dtype')}"):
            settings["model_dtype"] = dtype
    return settings


def _block_fp8(stored: dict[str, Lazy], settings: dict[str, Any]) -> BlockFp8 | None:
    """None if the scales fit no block size that is known."""
    qdata, scales = stored.values()
    *batch, rows, columns = qdata.shape
    if not (scales.dtype.is_floating_point or scales.dtype == torch.uint8) or not qdata.nbytes:
        return None
    is_per_tensor = not batch and scales.shape in ((), (1,))
    grid = (*batch, 1, 1) if is_per_tensor or scales.shape == tuple(batch) else scales.shape
    # Without a config: DeepSeek's blocks, and for one-byte scales MXFP8's too.
    usual = [FORMATS["block_2d"].block, *[FORMATS["mxfp8"].block] * (scales.dtype.itemsize == 1)]
    given = [settings["weight_block_size"]] if "weight_block_size" in settings else usual
    for height, width in filter(None, [*given, (rows, columns), (1, columns)]):
        if min(height, width) > 0 and grid == (*batch, -(-rows // height), -(-columns // width)):
            break
    else:
        return None
    # The matrices of a stack are joined by rows, so a ragged block needs a scale for each row.
    is_ragged = math.prod(batch) > 1 and rows % height > 0
    element, shape = _ELEMENTS[qdata.dtype], matrix_shape(qdata.shape)
    if is_per_tensor:
        format = stored_format("per_tensor", element)
    else:
        format = block_fp8(1 if is_ragged else height, width, element)

    def read_scales() -> Tensor:
        values = scales.read()
        values = values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values
        values = values.float().reshape(grid)
        if is_ragged:
            values = values[..., torch.arange(rows, device="cpu") // height, :]
        return values.reshape(-1, grid[-1])

    layout = Layout(
        Lazy(shape, torch.uint8, lambda: qdata.read().view(torch.uint8).reshape(shape)),
        Lazy(format.grid(*shape), torch.float32, read_scales),
    )
    dtype = settings.get("model_dtype")
    dtype = dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
    identity = qdata.identity and scales.identity and (qdata.identity, scales.identity)
    return BlockFp8(qdata.shape, dtype, format, layout, identity=identity, stored=stored)
