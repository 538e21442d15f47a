"""`save_checkpoint`: writes a model's state as a portable checkpoint, from one rank or many."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compat._checkpoint import megatron
from compat._checkpoint.io import portable
from compat._checkpoint.io.extra_state import is_extra_state
from compat._checkpoint.io.limits import warn
from compat._checkpoint.io.opening import PathLike, as_path
from compat._checkpoint.io.regions import Region, crc32_of
from compat._checkpoint.io.safetensors_files import read_header
from compat._checkpoint.keys import TeModule, model_entries
from compat._quant.tensor import Quantized
from compat._te import weights
from compat._te.fp8_state import state_of
from compat._te.tensors import as_quantized, dequantize, is_quantized
from compat._utils.atomic import replacing_file
from compat._utils.distributed import (
    PathTaken,
    claim,
    is_first_rank,
    is_sharded,
    local_shard,
    on_first_rank,
)
from compat._utils.errors import some
from compat._utils.lazy import Lazy, bytes_of
from compat._utils.modules import is_quantized_weight


@torch.no_grad()
def save_checkpoint(model: nn.Module, path: PathLike) -> None:
    """Write the model's weights and FP8 state as one safetensors file, with no pickle in it.

    The file that was there stays whole until the new one is on the disk. If the model is sharded,
    every rank calls and the first writes. A rank whose parameters would replace another rank's
    writes beside the path, and warns.
    """
    model = megatron.inner_model(model)
    destination, state = as_path(path), model_entries(model)
    for message in megatron.gather_warning(model):
        warnings.warn(message, stacklevel=2)
    sharded = {id(value): value for value in state.values() if is_sharded(value)}
    groups = [group for value in sharded.values() for group in value.device_mesh.get_all_groups()]
    is_writer = is_first_rank(groups)
    gathered = {identity: _gathered(value, is_writer) for identity, value in sharded.items()}
    # Data-parallel replicas may differ in these, as in a batch norm's statistics.
    buffers = set(map(id, model.buffers()))
    per_rank = {key for key, value in state.items() if id(value) in buffers or is_extra_state(key)}
    differing = []
    if groups:
        plain = (key for key in state if key not in per_rank and id(state[key]) not in sharded)
        tensors = {key: _entry(state[key]) for key in plain if isinstance(state[key], Tensor)}
        differing = _differing(tensors, groups)

    def write() -> None:
        entries = {key: gathered.get(id(value)) or _entry(value) for key, value in state.items()}
        # A TE module that has no FP8 state is left out.
        entries = {k: v for k, v in entries.items() if v is not None or state[k] is None}
        _write(entries, destination, per_rank)

    on_first_rank(groups, write)
    if differing:
        warn(
            f"The ranks hold different values of {some(differing)}, which are not DTensors, and "
            f"{destination} has only the first rank's. Save those from each rank to a path of its "
            "own, or shard them as DTensors."
        )


def _write(entries: dict[str, Any], destination: Path, per_rank: set[str]) -> None:
    try:
        with replacing_file(destination) as file:
            portable.write(file, entries)
            file.flush()
            claim(destination, Path(file.name), lambda path: _checksums(path, per_rank))
    except PathTaken as taken:
        own_path = destination.with_stem(f"{destination.stem}.rank{dist.get_rank()}")
        with replacing_file(own_path) as file:
            portable.write(file, entries)
        warn(
            f"Rank {taken.rank} saved other parameters to {destination}, so this rank's are in "
            f"{own_path}. With tensor, pipeline or expert parallelism, give each rank a path of "
            "its own."
        )


def _checksums(path: Path, ignored: Collection[str]) -> tuple[str, dict[str, str]]:
    whole, by_name = portable.checksums(read_header(Region.of_file(path)))
    return whole, {name: crc for name, crc in by_name.items() if name.split(":")[0] not in ignored}


def _entry(value: Any) -> Any:
    if isinstance(value, TeModule):
        return state_of(value.module)
    if quantized := as_quantized(value):
        return quantized.essential()
    if is_quantized(value):  # of a class whose qdata we cannot read
        return Lazy(tuple(value.shape), value.dtype, lambda: dequantize(value), id(value))
    return Lazy.of(value) if isinstance(value, Tensor) else value


def _gathered(tensor: Any, is_writer: bool) -> Any:
    """Gather a DTensor. TE's stays quantized only if one scale fits all of its shards."""
    if is_quantized_weight(local_shard(tensor)):
        packed = tensor.full_tensor()
        return replace(packed.cpu()._as_quantized(), identity=id(tensor)) if is_writer else None
    whole = dequantize(tensor).full_tensor()  # type: ignore[attr-defined]
    if not is_writer:
        return None
    whole, shard = whole.cpu(), as_quantized(local_shard(tensor))
    quantized = shard and weights.recover_qdata(whole, shard.format, weights.scale_of(shard))
    return quantized or Lazy.of(whole)


def _differing(entries: Mapping[str, Any], groups: Iterable[Any]) -> list[str]:
    """The keys whose tensors are not the same on all ranks of the groups. Every rank calls."""
    own = {}
    for key, entry in entries.items():
        parts = entry.parts if isinstance(entry, Quantized) else [entry]
        own[key] = crc32_of(bytes_of(part.read()) for part in parts)
    keys: set[str] = set()
    for group in dict.fromkeys(groups):
        by_rank: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(by_rank, own, group=group)
        keys.update(key for theirs in by_rank for key, _ in theirs.items() ^ own.items())
    return sorted(keys)
