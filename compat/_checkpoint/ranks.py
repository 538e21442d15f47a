"""Notices ranks that hold different weights and save them to one path."""

import json
import os
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from compat._atomic import written_path
from compat._checkpoint.files import portable
from compat._checkpoint.files.regions import Region
from compat._checkpoint.files.safetensors_files import read_header
from compat._checkpoint.lazy import Lazy, bytes_of
from compat._checkpoint.quantized import Quantized
from compat._errors import Error


class PathTaken(Exception):
    """Another rank is saving other parameters to the same file."""

    def __init__(self, rank: int) -> None:
        self.rank = rank


def claim(destination: Path, staged: Path, ignored: Collection[str]) -> None:
    """Raises PathTaken if `staged` would replace another rank's different parameters.

    The other ranks may never call, so there is no collective: each rank leaves a line in the job's
    store, and its n-th save to a path is compared with their n-th. Replicas may differ in the
    `ignored` keys.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    rank, (own_checksum, own_tensors) = dist.get_rank(), _checksums(staged, ignored)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store outlives a restart
    key = f"te_compat/save/{attempt}/{str(written_path(destination))!a}"
    try:
        store: Any = dist.distributed_c10d._get_default_store()
        key += f"/{store.add(f'{key}/rank{rank}', 1)}"
        store.append(key, json.dumps([rank, own_checksum, str(staged)]) + "\n")
        claims = store.get(key).splitlines()
    except RuntimeError:  # the rank that held the store has exited, which must not stop a save
        return
    for other_rank, other_checksum, other_staged in map(json.loads, claims):
        if other_rank == rank:  # later claims give way to this one
            return
        if other_checksum == own_checksum:
            continue
        # Its file is still staged, or has been renamed. If neither, it is on another node's disk.
        for path in (Path(other_staged), destination):
            with suppress(Error, OSError, LookupError, ValueError):
                checksum, tensors = _checksums(path, ignored)
                if checksum == other_checksum and tensors != own_tensors:
                    raise PathTaken(other_rank)


def differing(entries: Mapping[str, Any], groups: Iterable[Any]) -> list[str]:
    """The keys whose tensors are not the same on all ranks of the groups. Every rank calls."""
    own = {key: _crc32(entry) for key, entry in entries.items()}
    keys: set[str] = set()
    for group in dict.fromkeys(groups):
        by_rank: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(by_rank, own, group=group)
        keys.update(key for theirs in by_rank for key, _ in theirs.items() ^ own.items())
    return sorted(keys)


def _checksums(path: Path, ignored: Collection[str]) -> tuple[str, dict[str, str]]:
    whole, by_name = portable.checksums(read_header(Region.of_file(path)))
    return whole, {name: crc for name, crc in by_name.items() if name.split(":")[0] not in ignored}


def _crc32(entry: Lazy | Quantized) -> int:
    crc32 = 0
    for part in entry.parts if isinstance(entry, Quantized) else [entry]:
        crc32 = zlib.crc32(bytes_of(part.read()), crc32)
    return crc32
