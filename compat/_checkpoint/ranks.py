"""Compares the weights that ranks are about to save."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from compat._checkpoint.files import portable
from compat._checkpoint.files.regions import Region
from compat._checkpoint.files.safetensors_files import read_header
from compat._checkpoint.lazy import Lazy, bytes_of
from compat._checkpoint.quantized import Quantized


def differing(entries: Mapping[str, Any], groups: Iterable[Any]) -> list[str]:
    """The keys whose tensors are not the same on all ranks of the groups. Every rank calls."""
    own = {key: _crc32(entry) for key, entry in entries.items()}
    keys: set[str] = set()
    for group in dict.fromkeys(groups):
        by_rank: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(by_rank, own, group=group)
        keys.update(key for theirs in by_rank for key, _ in theirs.items() ^ own.items())
    return sorted(keys)


def checksums(path: Path, ignored: Collection[str]) -> tuple[str, dict[str, str]]:
    whole, by_name = portable.checksums(read_header(Region.of_file(path)))
    return whole, {name: crc for name, crc in by_name.items() if name.split(":")[0] not in ignored}


def _crc32(entry: Lazy | Quantized) -> int:
    crc32 = 0
    for part in entry.parts if isinstance(entry, Quantized) else [entry]:
        crc32 = zlib.crc32(bytes_of(part.read()), crc32)
    return crc32
