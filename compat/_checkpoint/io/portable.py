"""The portable checkpoint: safetensors whose metadata describes every entry.

Pickles, the portable form and the hash all describe them in this way.
"""

import base64
import json
import re
import zlib
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

from compat._checkpoint.io import safetensors_files
from compat._checkpoint.io.limits import MAX_DEPTH, MAX_KEY, check_depth, check_key, shape_of
from compat._checkpoint.io.pickles import TORCH_DTYPES
from compat._checkpoint.io.safetensors_files import Header, Progress
from compat._quant.formats import STORED_FIELDS, stored_format
from compat._quant.tensor import Layout, Quantized
from compat._te.fp8_state import Fp8State
from compat._utils.errors import InvalidType, Unsupported
from compat._utils.lazy import Lazy

_NUMPY_CODE = re.compile(r"[<>|=]?([biufcSU]\d{1,8}|[Mm]8(\[\d{0,9}[a-zA-Z]{1,2}\])?)", re.ASCII)


def taken_apart(value: Any) -> tuple[str, list[Any]] | None:
    """None for any other value."""
    match value:
        case np.generic() if _NUMPY_CODE.fullmatch(value.dtype.str):
            return "numpy", [value.dtype.str, value.tobytes()]
        case complex():
            return "complex", [value.real, value.imag]
        case range() | slice():
            return type(value).__name__, [value.start, value.stop, value.step]
        case set() | frozenset() if all(map(is_key, value)):
            return "set" if isinstance(value, set) else "frozenset", sorted(value, key=_order)
        case bytearray():
            return "bytearray", [bytes(value)]
        case deque() if all(map(is_key, value)):
            return "deque", [value.maxlen, *value]
    return None


def put_together(kind: str, parts: list[Any]) -> Any:
    """None if the parts make no such value, as when they are tensors or other objects."""
    match kind, parts:
        case "numpy", [str(code), bytes(data)] if (dtype := numpy_dtype(code)) is not None:
            return np.ndarray((), dtype, data)[()]
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "range", [int(start), int(stop), int(step)]:
            return range(start, stop, step)
        case "slice", [_, _, _] if all(map(is_key, parts)):
            return slice(*parts)
        case "set" | "frozenset", _ if all(map(is_key, parts)):
            return set(parts) if kind == "set" else frozenset(parts)
        case "bytearray", [bytes(data)]:
            return bytearray(data)
        case "deque", [int() | None as length, *items] if all(map(is_key, items)):
            return deque(items, length)
    return None


def numpy_dtype(code: str) -> "np.dtype[Any] | None":
    """The dtype of numbers, text or times that the code names. None for objects and records."""
    return np.dtype(code) if _NUMPY_CODE.fullmatch(code) else None


def is_key(value: Any) -> bool:
    """Whether it is plain data that is safe to hash. Long integers could share one hash."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_key, value))
    if isinstance(value, int):
        return not abs(value) >> 64
    return isinstance(value, str | bytes | float | complex | range | np.generic | None)


def _order(member: Any) -> tuple[int, Any]:
    """An order that does not depend on Python's hash seed."""
    if isinstance(member, frozenset | tuple):
        inner = [*map(_order, member)]
        return (2, inner) if isinstance(member, tuple) else (3, sorted(inner))
    return (0, member) if isinstance(member, int) else (1, repr(member))


VERSION = "1"
_VERSION_KEY = "te_compat_checkpoint_version"
_CONTENTS_KEY = "te_compat_checkpoint"
_CHECKSUM_KEY = "te_compat_checkpoint_crc32"
_PARTS = {"codes": "qdata", "scales": "scales", "amax": "amax"}  # a `Layout`'s, by key in the file
_WAYS = ("rowwise", "columnwise")


def is_portable(header: Header) -> bool:
    return bool(header.metadata.keys() & {_VERSION_KEY, _CONTENTS_KEY, _CHECKSUM_KEY})


def write(
    file: BinaryIO,
    entries: Mapping[str, Any],
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> None:
    for key, entry in entries.items():
        if len(key) > MAX_KEY or _is_deeper(entry, MAX_DEPTH):
            raise Unsupported(f"{key[:80]!r} is too long or too deeply nested to be read back.")
    encoder = _Encoder(entries)
    described = {key: encoder.encode(entry, key) for key, entry in entries.items()}

    def metadata(table: dict[str, Any], checksums: dict[str, int]) -> dict[str, str]:
        crc32 = {name: f"{checksum:08x}" for name, checksum in checksums.items()}
        text = json.dumps({"entries": described, "crc32": crc32}, separators=(",", ":"))
        return {_VERSION_KEY: VERSION, _CONTENTS_KEY: text, _CHECKSUM_KEY: _checksum(table, text)}

    safetensors_files.write(file, encoder.tensors, metadata, progress, executor)


def read(header: Header) -> dict[str, Any]:
    version, text = header.metadata[_VERSION_KEY], header.metadata[_CONTENTS_KEY]
    if version != VERSION:
        name = header.data.name
        raise Unsupported(f"{name} has format version {version!s:.20}. Upgrade te-compat.")
    if header.metadata[_CHECKSUM_KEY] != _checksum(header.table, text):
        raise ValueError("its header's checksum does not match")
    contents = json.loads(text)
    tensors = {name: header.tensor(name, int(contents["crc32"][name], 16)) for name in header.table}
    for key in contents["entries"]:
        check_key(key)
    decoder = _Decoder(tensors)
    return {key: decoder.decode(node, 0) for key, node in contents["entries"].items()}


def checksums(header: Header) -> tuple[str, dict[str, str]]:
    """The checksum of the header, and those of the stored tensors by name."""
    return header.metadata[_CHECKSUM_KEY], json.loads(header.metadata[_CONTENTS_KEY])["crc32"]


def _is_deeper(value: Any, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, dict | list | tuple)
    return is_nested and (not levels or any(_is_deeper(each, levels - 1) for each in items))


def _checksum(table: dict[str, Any], text: str) -> str:
    canonical = json.dumps(table, separators=(",", ":"), sort_keys=True)
    return f"{zlib.crc32((canonical + text).encode()):08x}"


class _Encoder:
    """Scalars and lists are themselves. Anything else is an object with one key: its kind."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Lazy] = {}
        self._keys = entries.keys()
        self._tied: dict[Hashable, Any] = {}

    def encode(self, value: Any, name: str) -> Any:
        identity = value.identity if isinstance(value, Lazy | Quantized) else None
        if identity is None:
            return self._encode(value, name)
        if identity not in self._tied:
            self._tied[identity] = self._encode(value, name)
        return self._tied[identity]

    def _encode(self, value: Any, name: str) -> Any:
        match value:
            case None | bool() | int() | str():
                return value
            case float():
                return value if value - value == 0 else {"float": str(value)}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case list() | tuple():
                items = [self.encode(each, f"{name}:{i}") for i, each in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
            case dict():
                kind = "counter" if isinstance(value, Counter) else "dict"
                return {kind: self.encode([list(item) for item in value.items()], name)}
            case Tensor():
                return self._encode(Lazy.of(value), name)
            case Lazy():
                return {"tensor": self._store(value, name)}
            case Quantized():
                return {"quantized": self._quantized(value, name)}
            case Fp8State(recipe=recipe, fnuz=fnuz):
                tensors = {k: self._store(Lazy.of(v), name, k) for k, v in value.tensors.items()}
                fields = {key: self.encode(each, f"{name}:{key}") for key, each in recipe.items()}
                scales = {"weight_scales": value.weight_scales} if value.weight_scales else {}
                return {"fp8": {"recipe": fields, "fnuz": fnuz, "tensors": tensors, **scales}}
        if described := taken_apart(value):
            return {"value": self.encode([described[0], *described[1]], name)}
        raise InvalidType(
            f"{name.partition(':')[0]!r} holds a {type(value).__name__}, which only a pickle could "
            "store. Have get_extra_state return tensors, numbers, text, lists and dicts."
        )

    def _quantized(self, tensor: Quantized, name: str) -> dict[str, Any]:
        described = {"shape": tensor.shape, "dtype": str(tensor.dtype), **tensor.format.stored}
        if not tensor.is_variant_known:
            described["assumes_ocp"] = True
        if tensor.is_swapped:
            described["swapped"] = True
        for way in _WAYS:
            if layout := getattr(tensor, way):
                parts = {
                    key: part for key, field in _PARTS.items() if (part := getattr(layout, field))
                }
                described[way] = {k: self._store(v, name, f"{way}_{k}") for k, v in parts.items()}
        return described

    def _store(self, tensor: Lazy, key: str, part: str = "") -> str:
        name = f"{key}:{part}" if part else key
        while name in self.tensors or (part and name in self._keys):
            name += "'"
        self.tensors[name] = tensor
        return name


class _Decoder:
    def __init__(self, tensors: dict[str, Lazy]) -> None:
        self._tensors = tensors
        self._unread = set(tensors)

    def decode(self, node: Any, depth: int) -> Any:
        check_depth(depth)
        match node:
            case list():
                return [self.decode(each, depth + 1) for each in node]
            case {"float": str(text)}:
                return float(text)
            case {"bytes": str(text)}:
                return base64.b64decode(text)
            case {"tuple": list(items)}:
                return tuple(self.decode(items, depth))
            case {"dict": list(items)}:
                return dict(self.decode(items, depth - 1))
            case {"counter": list(items)}:
                return Counter(dict(self.decode(items, depth - 1)))
            case {"value": [str(kind), *parts]}:
                if (value := put_together(kind, self.decode(parts, depth - 1))) is None:
                    raise ValueError("a value's parts do not fit its kind")
                return value
            case {"tensor": str(name)}:
                return self._tensors[name]
            case {"quantized": dict(described)}:
                return self._quantized(described)
            case {"fp8": {"recipe": dict(fields), "fnuz": None | bool() as fnuz, "tensors": names}}:
                recipe = {key: self.decode(each, depth + 1) for key, each in fields.items()}
                tensors = {k: self._read(v) for k, v in names.items()}
                scales = {k: float(v) for k, v in node["fp8"].get("weight_scales", {}).items()}
                return Fp8State(recipe, **tensors, fnuz=fnuz, weight_scales=scales)
            case dict():
                raise ValueError("an entry is of an unknown kind")
        return node

    def _read(self, name: str) -> Tensor:
        """Only once, so that what is held in memory is no larger than the file."""
        self._unread.remove(name)
        return self._tensors[name].read()

    def _quantized(self, described: dict[str, Any]) -> Quantized:
        format = stored_format(*(described[field] for field in STORED_FIELDS))
        rowwise, columnwise = (
            Layout(**{_PARTS[key]: self._tensors[name] for key, name in described[way].items()})
            if way in described
            else None
            for way in _WAYS
        )
        shape, dtype = shape_of(described["shape"]), TORCH_DTYPES[described["dtype"]]
        is_swapped = bool(described.get("swapped"))
        tensor = Quantized(shape, dtype, format, rowwise, columnwise, is_swapped=is_swapped)
        is_assumed = described.get("assumes_ocp") and format.could_be_fnuz
        is_known = not (is_assumed and format.has_float_scales)
        identity = (shape, dtype, format, is_swapped, *tensor.parts)
        return replace(tensor, identity=identity, is_variant_known=is_known)
