"""The portable checkpoint: a safetensors file whose metadata describes every entry as JSON."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, BinaryIO

from torch import Tensor

from compat._checkpoint.io import safetensors_files
from compat._checkpoint.io.limits import MAX_DEPTH, MAX_KEY, check_depth, check_key, shape_of
from compat._checkpoint.io.pickles import TORCH_DTYPES
from compat._checkpoint.io.safetensors_files import Header, Progress
from compat._checkpoint.io.values import from_parts, to_parts
from compat._quant.formats import STORED_FIELDS, stored_format
from compat._quant.tensor import Layout, Quantized
from compat._te.fp8_state import Fp8State
from compat._utils.errors import InvalidType, Unsupported
from compat._utils.lazy import Lazy

_VERSION = "1"
_VERSION_KEY = "te_compat_checkpoint_version"
_CONTENTS_KEY = "te_compat_checkpoint"
_CHECKSUM_KEY = "te_compat_checkpoint_crc32"
_PARTS = {"codes": "qdata", "scales": "scales", "amax": "global_scale"}  # file key to field
_USAGES = ("rowwise", "columnwise")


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
        return {_VERSION_KEY: _VERSION, _CONTENTS_KEY: text, _CHECKSUM_KEY: _checksum(table, text)}

    safetensors_files.write(file, encoder.tensors, metadata, progress, executor)


def read(header: Header) -> dict[str, Any]:
    version, text = header.metadata[_VERSION_KEY], header.metadata[_CONTENTS_KEY]
    if version != _VERSION:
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
    return is_nested and (not levels or any(_is_deeper(item, levels - 1) for item in items))


def _checksum(table: dict[str, Any], text: str) -> str:
    canonical = json.dumps(table, separators=(",", ":"), sort_keys=True)
    return f"{zlib.crc32((canonical + text).encode()):08x}"


class _Encoder:
    """Entries to JSON. Scalars and lists stay; the rest become `{kind: contents}`."""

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
                items = [self.encode(item, f"{name}:{i}") for i, item in enumerate(value)]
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
                tensors = {k: self._store(Lazy.of(t), name, k) for k, t in value.tensors.items()}
                fields = {key: self.encode(item, f"{name}:{key}") for key, item in recipe.items()}
                scales = {"weight_scales": value.weight_scales} if value.weight_scales else {}
                return {"fp8": {"recipe": fields, "fnuz": fnuz, "tensors": tensors, **scales}}
        if described := to_parts(value):
            kind, parts = described
            return {"value": self.encode([kind, *parts], name)}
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
        for usage in _USAGES:
            if layout := getattr(tensor, usage):
                described[usage] = {
                    key: self._store(part, name, f"{usage}_{key}")
                    for key, field in _PARTS.items()
                    if (part := getattr(layout, field))
                }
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
                return [self.decode(item, depth + 1) for item in node]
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
                if (value := from_parts(kind, self.decode(parts, depth - 1))) is None:
                    raise ValueError("a value's parts do not fit its kind")
                return value
            case {"tensor": str(name)}:
                return self._tensors[name]
            case {"quantized": dict(described)}:
                return self._quantized(described)
            case {"fp8": {"recipe": dict(fields), "fnuz": None | bool() as fnuz, "tensors": names}}:
                recipe = {key: self.decode(item, depth + 1) for key, item in fields.items()}
                tensors = {k: self._read(v) for k, v in names.items()}
                scales = {k: float(v) for k, v in node["fp8"].get("weight_scales", {}).items()}
                return Fp8State(recipe, **tensors, fnuz=fnuz, weight_scales=scales)
            case dict():
                raise ValueError("an entry is of an unknown kind")
        return node

    def _read(self, name: str) -> Tensor:
        """Read a tensor now. Each may be read once, so memory use stays within the file's size."""
        self._unread.remove(name)
        return self._tensors[name].read()

    def _quantized(self, described: dict[str, Any]) -> Quantized:
        format = stored_format(*(described[field] for field in STORED_FIELDS))
        rowwise, columnwise = (
            Layout(**{_PARTS[key]: self._tensors[name] for key, name in described[usage].items()})
            if usage in described
            else None
            for usage in _USAGES
        )
        shape, dtype = shape_of(described["shape"]), TORCH_DTYPES[described["dtype"]]
        is_swapped = bool(described.get("swapped"))
        tensor = Quantized(shape, dtype, format, rowwise, columnwise, is_swapped=is_swapped)
        is_assumed = described.get("assumes_ocp") and format.could_be_fnuz
        is_known = not (is_assumed and format.has_fnuz_variant)
        identity = (shape, dtype, format, is_swapped, *tensor.parts)
        return replace(tensor, identity=identity, is_variant_known=is_known)
