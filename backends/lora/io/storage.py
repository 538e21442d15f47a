"""Reads and writes adapter_config.json and adapter_model.safetensors."""

import hashlib
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import save
from torch import Tensor

from compat._checkpoint.io.opening import as_path
from compat._registry.symbols import resolve
from compat._utils.atomic import replacing_files
from compat._utils.distributed import PathTaken, claim
from compat._utils.errors import FileFailure, InvalidValue, MissingFile, Unsupported

_CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
_KEY = re.compile(
    r"base_model\.model\.(?:(?P<layer>.+)\.)?lora_(?P<matrix>[AB])\.(?P<key>weight|linear|experts|fc[12])"
)
# PEFT saves the frozen weight of an adapted `lm_head` too.
_BASE_KEY = re.compile(r"base_model\.model\.(?P<layer>.+)\.base_layer\.(?P<name>weight|bias)")
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", re.ASCII)
# In the tensor file's metadata, because PEFT warns of unknown keys in the config.
_VERSION_KEY, _VERSION = "te_compat_adapter_version", "1"
# The two files are tied together: the tensor file's metadata has a copy of the config, and the
# config has its own digest as it was saved. PEFT ignores this field, and an edit keeps it.
_CONFIG_KEY = "te_compat_adapter_config"
OUR_FIELD, _DIGEST_KEY = "auto_mapping", "te_compat_digest"
_FROM_STATE = (
    "Those are a model's state keys, as Automodel's checkpointer writes them. Resume it there, and "
    "call save_adapter."
)
_SCALING_FIELDS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


class Pair(NamedTuple):
    lora_a: Tensor
    lora_b: Tensor

    def oriented(self, is_transposed: bool) -> "Pair":
        """Between a linear layer's orientation and that of a weight which may be [E, K, N]."""
        return Pair(self.lora_a.mT, self.lora_b.mT) if is_transposed else self


class Entry(NamedTuple):
    """The name of a pair of tensors, `LAYER.lora_A.KEY` and `LAYER.lora_B.KEY`."""

    layer: str
    key: str


def write(directory: Path, config: Mapping[str, Any], pairs: Mapping[Entry, Pair]) -> None:
    tensors = {
        ".".join(filter(None, ("base_model.model", layer, f"lora_{matrix}", key))): (
            values.to("cpu", copy=True, memory_format=torch.contiguous_format)
        )
        for (layer, key), pair in pairs.items()
        for matrix, values in zip("AB", pair, strict=True)
    }
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]
    ours = {**config.get(OUR_FIELD, {}), _DIGEST_KEY: digest}
    text = json.dumps({**config, OUR_FIELD: ours}, indent=2) + "\n"
    contents = {  # the tensors first, so that a kill in between leaves a copy of their config
        TENSORS: save(tensors, {"format": "pt", _VERSION_KEY: _VERSION, _CONFIG_KEY: text}),
        _CONFIG: text.encode(),
    }
    try:
        with replacing_files(directory, *contents) as staged:
            for name, content in contents.items():
                staged[name].write_bytes(content)
            claim(directory / TENSORS, staged[TENSORS], _checksums)
    except PathTaken as taken:
        fallback = directory / f"rank{torch.distributed.get_rank()}"
        write(fallback, config, pairs)
        warnings.warn(
            f"Rank {taken.rank} saved another adapter to {directory}, so this rank's is in "
            f"{fallback}. With pipeline parallelism, give each stage a directory of its own.",
            stacklevel=5,
        )


def _checksums(path: Path) -> tuple[str, str]:
    # Not of the file's bytes: safetensors orders the metadata differently in each process.
    digest = hashlib.sha256()
    for name, tensor in sorted(deserialize(path.read_bytes())):
        digest.update(name.encode() + tensor["data"])
    return digest.hexdigest(), digest.hexdigest()


def digest_of(config: Mapping[str, Any]) -> Any:
    """None for PEFT's configs, and for those of te-compat's first release."""
    field = config.get(OUR_FIELD)
    return field.get(_DIGEST_KEY) if isinstance(field, dict) else None


def locate(source: str | os.PathLike[str]) -> Path:
    """The directory itself, or for a hub id its place in Hugging Face's cache."""
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    download = None
    if hub_id and not Path(hub_id["owner"]).exists():
        download = resolve("huggingface_hub.snapshot_download", None)
    if download is None:
        return as_path(source)
    try:
        return Path(download(source, allow_patterns=[_CONFIG, TENSORS]))
    except Exception as error:  # its HTTP library's too
        raise MissingFile(
            f"{source} does not exist here, and cannot be downloaded from the Hugging Face Hub. "
            f"Check the path or the id, and log in if it is private. {error}"
        ) from error


def read_config(directory: Path) -> dict[str, Any]:
    with _reading(directory / _CONFIG) as path:
        text = path.read_bytes()
    try:
        config = json.loads(text)
    except ValueError as error:
        raise InvalidValue(f"{path} is not JSON ({error}). Save the adapter again.") from error
    if not isinstance(config, dict):
        raise InvalidValue(f"{path} holds no JSON object. Save the adapter again.")
    return config


def read_pairs(directory: Path, config: Mapping[str, Any]) -> tuple[dict[Entry, Pair], bool]:
    """The tensors, and whether te-compat's first release wrote them."""
    tensors: defaultdict[Entry, dict[str, Tensor]] = defaultdict(dict)
    try:
        with _reading(directory / TENSORS) as path, safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get(_VERSION_KEY, _VERSION)) != _VERSION:
                raise Unsupported(f"{path} has format version {version}. Upgrade te-compat.")
            _require_same_save(directory, config, metadata)
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if _BASE_KEY.fullmatch(key):
                    continue
                if not (found := _KEY.fullmatch(key)):
                    has_name = re.search(r"\.lora_[AB]\.\w+\.\w+$", key)
                    raise Unsupported(
                        f"{directory} holds tensors that are not a linear layer's A or B, such as "
                        f"{key!r}. {_FROM_STATE if has_name else 'Load this adapter with PEFT.'}"
                    )
                entry = Entry(found["layer"] or "", found["key"])
                tensors[entry][found["matrix"]] = file.get_tensor(key)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InvalidValue(f"{path} is damaged ({error}). Copy or save it again.") from error
    if not tensors:
        raise InvalidValue(f"{directory} holds no tensors. Save the adapter again.")
    if lone := [entry.layer for entry, both in tensors.items() if len(both) < 2]:
        raise InvalidValue(f"{path} needs A and B for {lone[0]!r}, and has one. Save it again.")
    pairs = {entry: Pair(both["A"], both["B"]) for entry, both in tensors.items()}
    return pairs, _VERSION_KEY in metadata and _CONFIG_KEY not in metadata


def read_base_weights(directory: Path) -> Iterator[tuple[str, str, Tensor]]:
    """Each frozen tensor that was saved with the adapter, after its layer and its name in that."""
    with safe_open(directory / TENSORS, "pt") as file:
        for found in filter(None, map(_BASE_KEY.fullmatch, file.keys())):
            yield found["layer"], found["name"], file.get_tensor(found[0])


def _require_same_save(
    directory: Path, config: Mapping[str, Any], metadata: Mapping[str, str]
) -> None:
    digest = digest_of(config)
    mixed = f"{directory} has {TENSORS} from one save and {_CONFIG} from another"
    if _CONFIG_KEY not in metadata:
        if _VERSION_KEY in metadata and digest is not None:
            raise InvalidValue(f"{mixed}. Copy both files from the same save.")
        return
    saved = json.loads(metadata[_CONFIG_KEY])
    if not (isinstance(saved, dict) and saved.keys() >= set(_SCALING_FIELDS)):
        raise InvalidValue(f"{directory / TENSORS} has damaged metadata. Copy or save it again.")
    changed = [key for key in _SCALING_FIELDS if (config.get(key) or None) != (saved[key] or None)]
    if digest != digest_of(saved) and (changed or digest is not None):
        raise InvalidValue(
            f"{mixed}, as a save or a copy that was interrupted leaves it. The tensors' own config "
            f"is in their metadata under {_CONFIG_KEY!r}: write that to {_CONFIG}."
        )
    if changed:
        warnings.warn(
            f"{directory / _CONFIG} has been edited since the save. With another "
            f"{' and '.join(changed)}, the adapter's scaling is not that of its training.",
            stacklevel=5,
        )


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        if path.is_file():
            yield path
            return
    except OSError as error:
        raise FileFailure(f"Cannot read {path}: {error}. Check its path and rights.") from error
    raise MissingFile(
        f"{path} does not exist. Pass a hub id or a local directory that holds {_CONFIG} and "
        f"{TENSORS}; pickled adapters (.bin) are not read."
    )
