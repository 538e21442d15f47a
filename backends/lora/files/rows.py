"""What a fused weight's rows are made of, as far as its module says."""

from collections.abc import Mapping
from typing import NamedTuple

from compat._backends.lora.sites import Site
from compat._registry.te_objects import is_te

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
