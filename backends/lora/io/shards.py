"""Between the whole factors in a file and those that ranks hold, by FSDP2 or tensor parallelism."""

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


class Rows(NamedTuple):
    """The sizes of runs of rows, on this rank."""

    runs: tuple[int, ...]
    repeats: bool = False  # once for each group of heads


def rows_of(name: str, sites: Mapping[str, Site]) -> Rows:
    site, (parent, _, own) = sites[name], name.rpartition(".")
    attention, outputs = sites[parent].module, site.shape[-2]
    if own in (*_QUERY_KEY_VALUE, _KEY_VALUE) and is_te(attention, "MultiheadAttention"):
        groups = attention.num_gqa_groups_per_partition
        queries = attention.num_attention_heads_per_partition // groups
        heads = (1, 1) if own == _KEY_VALUE else (queries, 1, 1)
        repeats = attention.qkv_weight_interleaved
        size = attention.hidden_size_per_attention_head * (1 if repeats else groups)
        return Rows(tuple(each * size for each in heads), repeats)
    if site.part == "fc1":  # which has two runs if the activation is gated
        inner = site.module.fc2_weight.shape[1]
        return Rows((inner,) * (outputs // inner))
    if len(site.shape) == 2 and len(site.weights) > 1:
        return Rows(tuple(weight.shape[0] for weight in site.weights))
    count = getattr(site.weights[0], "partition_stride", 1)  # Megatron's mark of a gated weight
    return Rows((outputs // count,) * count)


def gathered(adapter: Adapter, rows: Rows) -> Pair:
    """On the CPU. Every rank that holds a part must call."""
    a, b = (_unsharded(factor.detach()) for factor in adapter.factors)
    if (split := adapter.split) and split.by_column:
        by_rank = [each.split(_runs(rows, len(b))) for each in _from_all(b, split)]
        b = torch.cat([piece for run in zip(*by_rank, strict=True) for piece in run])
    elif split:
        a = torch.cat(_from_all(a, split), 1)
    return a.cpu(), b.cpu()


@torch.no_grad()
def scatter(adapter: Adapter, rows: Rows, whole: Pair) -> None:
    a, b = whole
    if (split := adapter.split) and split.by_column:
        runs = b.split([size * split.size for size in _runs(rows, len(b) // split.size)])
        b = torch.cat([run.chunk(split.size)[split.rank] for run in runs])
    elif split:
        a = a.chunk(split.size, 1)[split.rank]
    for factor, values in zip(adapter.factors, (a, b), strict=True):
        copy_into(factor, values)


def sharing_groups(adapter: Adapter) -> list[Any]:
    a: Any = adapter.factors[0]
    of_mesh = a.device_mesh.get_all_groups() if is_sharded(a) else []
    return [*of_mesh, *([adapter.split.group] if adapter.split else [])]


def _runs(rows: Rows, count: int) -> list[int]:
    """Each rank holds a share of each run, unless it holds whole repeats of them."""
    return [count] if rows.repeats else list(rows.runs)


def _unsharded(factor: Any) -> Tensor:
    whole: Tensor = factor.full_tensor() if is_sharded(factor) else factor
    return whole


def _from_all(own: Tensor, split: Split) -> list[Tensor]:
    pieces = [torch.empty_like(own) for _ in range(split.size)]
    dist.all_gather(pieces, own, split.group)
    return pieces
