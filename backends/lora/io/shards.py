"""Gathers and scatters an adapter that FSDP2 or tensor parallelism has split over ranks.

A fused weight's rows are made of segments, such as Q, K and V, or gate and up. A column-parallel
rank holds a slice of each segment, so lora_b is gathered and scattered segment by segment.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compat._backends.lora.adapter import Adapter
from compat._backends.lora.io.storage import Pair
from compat._backends.lora.sites import Site
from compat._backends.lora.tensor_parallel import Split
from compat._te.objects import is_te
from compat._utils.distributed import copy_into, is_sharded

_QUERY_KEY_VALUE = ("layernorm_qkv", "qkv")
_KEY_VALUE = "key_value"


class Segments(NamedTuple):
    sizes: tuple[int, ...]  # in rows, on this rank
    interleaved: bool = False  # whether they repeat for each GQA group

    def sharded_sizes(self, rows: int) -> list[int]:
        """Of the segments that are split over ranks. Interleaved ones are split as one."""
        return [rows] if self.interleaved else list(self.sizes)


def segments_of(name: str, sites: Mapping[str, Site]) -> Segments:
    site, (parent, _, child) = sites[name], name.rpartition(".")
    attention, rows = sites[parent].module, site.shape[-2]
    if child in (*_QUERY_KEY_VALUE, _KEY_VALUE) and is_te(attention, "MultiheadAttention"):
        groups = attention.num_gqa_groups_per_partition
        queries = attention.num_attention_heads_per_partition // groups
        heads = (1, 1) if child == _KEY_VALUE else (queries, 1, 1)
        interleaved = attention.qkv_weight_interleaved
        size = attention.hidden_size_per_attention_head * (1 if interleaved else groups)
        return Segments(tuple(count * size for count in heads), interleaved)
    if site.part == "fc1":  # two segments if the activation is gated
        inner = site.module.fc2_weight.shape[1]
        return Segments((inner,) * (rows // inner))
    if len(site.shape) == 2 and len(site.weights) > 1:
        return Segments(tuple(weight.shape[0] for weight in site.weights))
    count = getattr(site.weights[0], "partition_stride", 1)  # Megatron's mark of a gated weight
    return Segments((rows // count,) * count)


def gather(adapter: Adapter, segments: Segments) -> Pair:
    """The full lora_a and lora_b, on the CPU. Every rank that holds a shard must call this."""
    detached: list[Any] = [parameter.detach() for parameter in adapter.parameters]
    lora_a, lora_b = (matrix.full_tensor() if is_sharded(matrix) else matrix for matrix in detached)
    if (split := adapter.split) and split.column_parallel:
        sizes = segments.sharded_sizes(len(lora_b))
        by_rank = [shard.split(sizes) for shard in _all_gather(lora_b, split)]
        lora_b = torch.cat([shard for segment in zip(*by_rank, strict=True) for shard in segment])
    elif split:
        lora_a = torch.cat(_all_gather(lora_a, split), 1)
    return Pair(lora_a.cpu(), lora_b.cpu())


@torch.no_grad()
def scatter(adapter: Adapter, segments: Segments, full: Pair) -> None:
    """Copy this rank's shards of the full lora_a and lora_b into the adapter."""
    lora_a, lora_b = full
    if (split := adapter.split) and split.column_parallel:
        sizes = [size * split.size for size in segments.sharded_sizes(len(lora_b) // split.size)]
        lora_b = torch.cat([rows.chunk(split.size)[split.rank] for rows in lora_b.split(sizes)])
    elif split:
        lora_a = lora_a.chunk(split.size, 1)[split.rank]
    for parameter, values in zip(adapter.parameters, (lora_a, lora_b), strict=True):
        copy_into(parameter, values)


def process_groups(adapter: Adapter) -> list[Any]:
    lora_a: Any = adapter.lora_a
    fsdp_groups = lora_a.device_mesh.get_all_groups() if is_sharded(lora_a) else []
    return [*fsdp_groups, *([adapter.split.group] if adapter.split else [])]


def _all_gather(shard: Tensor, split: Split) -> list[Tensor]:
    shards = [torch.empty_like(shard) for _ in range(split.size)]
    dist.all_gather(shards, shard, split.group)
    return shards
