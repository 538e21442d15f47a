"""Helpers for DTensors and FSDP2 modules, and for saving a file from several ranks."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from compat._utils.atomic import written_path
from compat._utils.errors import Error, FileFailure
from compat._utils.modules import unwrapped
from compat._utils.torch import default_store, follow_new_parameters, local_tensor


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local_shard(tensor: Any) -> Any:
    return local_tensor(tensor) if is_sharded(tensor) else tensor


def is_sharded_by_rows(tensor: Any) -> bool:
    """Whether each rank holds a range of the first dimension, such as of the experts."""
    splits = [p for p in getattr(tensor, "placements", ()) if not p.is_replicate()]
    # On its own, a strided split takes some rows of each segment, such as of gate and of up.
    is_interleaved = splits and hasattr(splits[-1], "split_factor")
    return not is_interleaved and all(getattr(split, "dim", None) == 0 for split in splits)


def local_rows(tensor: Any) -> slice:
    """The range of the first dimension that this rank holds."""
    start, stop = 0, len(tensor)
    # FSDP2 marks as strided its split of what another mesh dimension has split first.
    placements = enumerate(getattr(tensor, "placements", ()))
    for dim, placement in sorted(placements, key=lambda item: hasattr(item[1], "split_factor")):
        if getattr(placement, "dim", None) == 0:
            size = -((start - stop) // tensor.device_mesh.size(dim))
            start = min(start + size * tensor.device_mesh.get_local_rank(dim), stop)
            stop = min(start + size, stop)
    return slice(start, stop)


def set_shard(model: nn.Module, module: nn.Module, name: str, local: Tensor) -> nn.Parameter:
    """Replace a parameter of a resharded model with a frozen one, of which this rank has `local`.

    One may be quantized and the other plain.
    """
    old = module._parameters[name]
    new = sharded_like(old, local).to(local.device) if is_sharded(old) else local
    parameter = module._parameters[name] = nn.Parameter(new, requires_grad=False)
    for unit in filter(is_fsdp_unit, model.modules()) if is_sharded(old) else ():
        follow_new_parameters(unit, module)
    return parameter


def placed_like(sharded: Any, whole: Tensor) -> Any:
    """`whole` as a DTensor that is placed like `sharded`, with no communication."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)


def shard_of(sharded: Any, whole: Tensor) -> Tensor:
    shard: Tensor = placed_like(sharded, whole).to_local()
    return shard


def sharded_like(sharded: Any, local: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    layout = {"shape": sharded.shape, "stride": sharded.stride()}
    return DTensor.from_local(local, sharded.device_mesh, sharded.placements, **layout)


def copy_into(tensor: Tensor, whole: Tensor) -> None:
    """Copy `whole` into `tensor`. If that is a DTensor, each rank fills its own shard."""
    tensor.copy_(sharded_like(tensor, shard_of(tensor, whole)) if is_sharded(tensor) else whole)


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def reshard(model: nn.Module) -> None:
    """Reshard every FSDP2 unit. Writes to the gathered copies left by a forward are lost."""
    for module in unwrapped(model).modules():
        if is_fsdp_unit(module):
            module.reshard()  # type: ignore[operator]


def all_gather_objects(groups: Iterable[Any], value: Any) -> list[Any]:
    """The value of every rank in the grid that these groups span."""
    values = [value]
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, values, group)
        values = [item for items in gathered for item in items]
    return values


def all_arrive(group: Any, seconds: float) -> bool:
    """Whether every rank of the group makes this call in time. All that do get the same answer.

    It goes through the job's store, since a collective would wait for ever.
    """
    store: Any = default_store()
    key = _store_key("arrive", dist.get_process_group_ranks(group))
    key += f"/{store.add(f'{key}/rank{dist.get_rank()}', 1)}"
    is_last = store.add(f"{key}/arrived", 1) == group.size()
    if not is_last:
        with suppress(RuntimeError):  # the time is up
            store.wait([key], timedelta(seconds=seconds))
    return bool(store.compare_set(key, "", "all" if is_last else "some") == b"all")


def _store_key(topic: str, subject: object) -> str:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store outlives a restart
    return f"te_compat/{topic}/{attempt}/{subject!a}"


def is_first_rank(groups: Iterable[Any]) -> bool:
    return all(dist.get_rank(group) == 0 for group in groups)


def on_first_rank(groups: Iterable[Any], write: Callable[[], object]) -> None:
    """Call `write` on the first rank. The others wait, and raise if it failed."""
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
    """Raise `PathTaken` if `staged` would replace another rank's different parameters.

    The other ranks may never call, so there is no collective: each rank appends a line to the job's
    store, and its n-th save to a path is compared with their n-th. `checksums(path)` gives one for
    the whole file, and one for the part on which replicas must agree.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    rank, (own_checksum, own_tensors) = dist.get_rank(), checksums(staged)
    key = _store_key("save", str(written_path(destination)))
    try:
        store: Any = default_store()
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
