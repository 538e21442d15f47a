"""Adapters on weights that are sharded already: by transformers, or if quantized by `apply_fsdp`.

FSDP2 takes no parameters after `fully_shard`. So A and B are DTensors, placed as their base weight
is, and each call gathers them itself. Only the experts' dimension stays split.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from compat._backends.lora.sites import Site
from compat._backends.lora.tensor_parallel import all_gather, all_reduce_grad, divide_grad
from compat._utils.distributed import is_sharded, is_sharded_by_rows
from compat._utils.modules import HAS_QUANTIZED_SHARDS, unwrapped

_EP = "ep"
_DATA_PARALLEL = ("dp_replicate", "fsdp", "efsdp")  # the names of transformers' mesh dimensions


def data_parallel_size(model: nn.Module) -> int:
    """How many ranks see different batches. 0 unless transformers has distributed the model."""
    config = getattr(getattr(unwrapped(model), "config", None), "distributed_config", None)
    return getattr(config, "dp_size", 0) if dist.is_initialized() else 0


def batches_at(site: Site, size: int) -> int:
    """`Adapter.batches` for the site, in a model of that `data_parallel_size`."""
    weight: Any = site.weights[0]
    if not is_sharded(weight):
        return 0
    return weight.device_mesh.size() if HAS_QUANTIZED_SHARDS in vars(site.module) else size


def sharding_obstacle(site: Site, is_distributed: bool) -> str | None:
    weight: Any = site.weights[0]
    if HAS_QUANTIZED_SHARDS in vars(site.module):
        return None
    if not is_distributed:
        return "its weight is sharded. Apply LoRA before sharding"
    names = weight.device_mesh.mesh_dim_names or [""]
    if not {*_DATA_PARALLEL, _EP}.issuperset(names):
        return "its weight is tensor-parallel. Pass tp_plan={} in DistributedConfig, or no tp_size"
    if not is_sharded_by_rows(weight):
        return "its weight is not sharded by rows or by experts. Use the model's own ep_plan"
    return None


@contextmanager
def first_ranks_seeds(model: nn.Module) -> Iterator[None]:
    """Every rank draws what the first does, so adapters start the same at any world size."""
    has_shards = data_parallel_size(model) and any(map(is_sharded, model.parameters()))
    if not (has_shards or any(HAS_QUANTIZED_SHARDS in vars(m) for m in model.modules())):
        yield
        return
    states = [torch.get_rng_state()]
    dist.broadcast_object_list(states)
    with torch.random.fork_rng(devices=[], enabled=dist.get_rank() > 0):
        torch.set_rng_state(states[0])
        yield


def gathered(factor: Any, batches: int) -> Tensor:
    """A or B whole, or this rank's experts of it. Its gradient is the mean over `batches`."""
    mesh, local = factor.device_mesh, divide_grad(factor.to_local(), batches)
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    rows = factor.shape[0] // (mesh.size(names.index(_EP)) if _EP in names else 1)
    for dim, placement in enumerate(factor.placements):
        if names[dim] == _EP or (size := mesh.size(dim)) == 1:
            continue
        if placement.is_replicate():
            local = all_reduce_grad(local, mesh.get_group(dim))
            continue
        if rows % size:  # the last shards are short, or empty
            local = F.pad(local, (0, 0) * (local.ndim - 1) + (0, -(-rows // size) - len(local)))
        local = all_gather(local, mesh.get_group(dim))[:rows]
    return local
