"""Saving from several ranks: which one writes, and whether two write to one path."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from compat._atomic import written_path
from compat._errors import Error, FileFailure


def is_first_rank(groups: Iterable[Any]) -> bool:
    return all(dist.get_rank(group) == 0 for group in groups)


def on_first_rank(groups: Iterable[Any], write: Callable[[], object]) -> None:
    """The others wait to learn how it went."""
    groups = list(dict.fromkeys(groups))
    messages: list[str | None] = [None]
    try:
        if is_first_rank(groups):
            write()
    except BaseException as error:
        messages = [str(error) or repr(error)]
        raise
    finally:
        for group in groups:
            dist.broadcast_object_list(messages, group=group, group_src=0)
    if messages[0]:
        raise FileFailure(messages[0])


class PathTaken(Exception):
    """Another rank is saving other parameters to the same file."""

    def __init__(self, rank: int) -> None:
        self.rank = rank


def claim(destination: Path, staged: Path, checksums: Callable[[Path], tuple[str, object]]) -> None:
    """Raises PathTaken if `staged` would replace another rank's different parameters.

    The other ranks may never call, so there is no collective: each rank leaves a line in the job's
    store, and its n-th save to a path is compared with their n-th. `checksums` gives one of the
    whole file, and one of the part in which replicas must agree.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    rank, (own_checksum, own_tensors) = dist.get_rank(), checksums(staged)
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
                checksum, tensors = checksums(path)
                if checksum == other_checksum and tensors != own_tensors:
                    raise PathTaken(other_rank)
