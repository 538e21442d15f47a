"""How an adapter is spread over ranks: gathering it, scattering it, and its layers' global names.

A fused weight's rows are made of segments, such as Q, K and V, or gate and up. A column-parallel
rank holds a slice of each segment, so lora_b is gathered and scattered segment by segment.
"""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compat._backends.expert_modules import is_experts, pairing_of
from compat._backends.lora.adapter import Adapter
from compat._backends.lora.factors import mark_loaded
from compat._backends.lora.frameworks import Framework, Segments
from compat._backends.lora.io.storage import Pair
from compat._backends.lora.sites import Site, possible_sites, site_name
from compat._backends.lora.tensor_parallel import expert_group
from compat._te.objects import is_te
from compat._utils.distributed import all_arrive, all_gather_objects, copy_into, is_sharded

_Value = TypeVar("_Value")
PATIENCE = 60  # seconds
_QUERY_KEY_VALUE = ("layernorm_qkv", "qkv")
_KEY_VALUE = "key_value"


class Stage:
    """The layers that this rank holds, by their names in the whole model.

    If a pipeline or expert parallelism gives others to other ranks, creating it waits for those.
    Without them it goes on alone, as a program that saves stage by stage expects.
    """

    def __init__(self, model: nn.Module, framework: Framework) -> None:
        self._framework, self._names = framework, framework.global_names(model)
        groups = framework.stage_groups(model)
        self.groups = [group for group in groups if all_arrive(group, PATIENCE)]
        if len(self.groups) < len(groups):
            warnings.warn(
                f"Not all of the model's stages made this call within {PATIENCE} s, so it covers "
                "only this stage's layers. For the whole adapter, call it on every rank at once.",
                stacklevel=3,
            )
        self.sites = self.renamed(possible_sites(model))
        self.all_names = [name for names in self.gather(list(self.sites)) for name in names]
        self.segments_of = cache(self._find_segments)  # Megatron lists a module's state for it

    def renamed(self, by_local_name: Mapping[str, _Value]) -> dict[str, _Value]:
        return {self.global_name(name): value for name, value in by_local_name.items()}

    def global_name(self, name: str) -> str:
        if name in self._names or not self._names:
            return self._names.get(name, name)
        module, _, part = name.rpartition(".")
        return site_name(self._names[module], part)

    def gather(self, value: _Value) -> list[_Value]:
        """Every stage's value."""
        return all_gather_objects(self.groups, value)

    def _find_segments(self, name: str) -> Segments:
        return self._framework.segments_of(name, self.sites) or _segments_of(name, self.sites)


def _segments_of(name: str, sites: Mapping[str, Site]) -> Segments:
    site, (parent, _, child) = sites[name], name.rpartition(".")
    attention, rows = sites[parent].module, site.shape[-2]
    if child in (*_QUERY_KEY_VALUE, _KEY_VALUE) and is_te(attention, "MultiheadAttention"):
        groups = attention.num_gqa_groups_per_partition
        queries = attention.num_attention_heads_per_partition // groups
        heads = (1, 1) if child == _KEY_VALUE else (queries, 1, 1)
        interleaved = attention.qkv_weight_interleaved
        size = attention.hidden_size_per_attention_head * (1 if interleaved else groups)
        return Segments(tuple(count * size for count in heads), interleaved)
    if site.kind == "experts" and site.part and is_experts(site.module):
        pairing = pairing_of(site.module) if site.part == "gate_up_proj" else "none"
        sizes = {"none": (rows,), "halves": (rows // 2,) * 2, "interleaved": (1, 1)}[pairing]
        return Segments(sizes, pairing == "interleaved")
    if site.part == "fc1":  # two segments if the activation is gated
        inner = site.module.fc2_weight.shape[1]
        return Segments((inner,) * (rows // inner))
    if len(site.shape) == 2 and len(site.weights) > 1:
        return Segments(tuple(weight.shape[0] for weight in site.weights))
    count = getattr(site.weights[0], "partition_stride", 1)  # Megatron's mark of a gated weight
    return Segments((rows // count,) * count)


def gather(site: Site, adapter: Adapter, segments: Segments) -> Pair:
    """The full lora_a and lora_b, on the CPU. Every rank that holds a shard must call this."""
    detached: list[Any] = [parameter.detach() for parameter in adapter.parameters]
    lora_a, lora_b = (matrix.full_tensor() if is_sharded(matrix) else matrix for matrix in detached)
    if (split := adapter.split) and split.column_parallel:
        sizes = segments.sharded_sizes(lora_b.shape[-2])
        by_rank = [shard.split(sizes, -2) for shard in _all_gather(lora_b, split.group)]
        lora_b = torch.cat(
            [shard for segment in zip(*by_rank, strict=True) for shard in segment], -2
        )
    elif split:
        lora_a = torch.cat(_all_gather(lora_a, split.group), -1)
    if (group := expert_group(site)) is not None:
        lora_a, lora_b = (torch.cat(_all_gather(matrix, group)) for matrix in (lora_a, lora_b))
    return Pair(lora_a.cpu(), lora_b.cpu())


@torch.no_grad()
def scatter(site: Site, adapter: Adapter, segments: Segments, full: Pair) -> None:
    """Copy this rank's shards of the full lora_a and lora_b into the adapter."""
    lora_a, lora_b = full
    if (group := expert_group(site)) is not None:
        lora_a, lora_b = (matrix.chunk(group.size())[group.rank()] for matrix in full)
    if (split := adapter.split) and split.column_parallel:
        sizes = [size * split.size for size in segments.sharded_sizes(site.shape[-2])]
        own = [rows.chunk(split.size, -2)[split.rank] for rows in lora_b.split(sizes, -2)]
        lora_b = torch.cat(own, -2)
    elif split:
        lora_a = lora_a.chunk(split.size, -1)[split.rank]
    for parameter, values in zip(adapter.parameters, (lora_a, lora_b), strict=True):
        copy_into(parameter, values)
    for holder in adapter.holders:
        mark_loaded(holder)


def process_groups(site: Site, adapter: Adapter) -> list[Any]:
    lora_a: Any = adapter.lora_a
    fsdp_groups = lora_a.device_mesh.get_all_groups() if is_sharded(lora_a) else []
    others = (adapter.split and adapter.split.group, expert_group(site))
    return [*fsdp_groups, *(group for group in others if group is not None)]


def _all_gather(shard: Tensor, group: Any) -> list[Tensor]:
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard, group)
    return shards
