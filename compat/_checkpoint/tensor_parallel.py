"""Notices two tensor-parallel ranks that load one file."""

import os
import socket
from collections.abc import Iterable, Iterator

import torch.distributed as dist
from torch import nn

from compat._sharding import is_sharded


def shared_path_warning(
    modules: Iterable[nn.Module], path: str | os.PathLike[str]
) -> Iterator[str]:
    """The first rank to load a path claims it in the job's store, so no rank waits for another."""
    split = next(filter(_holds_a_slice, modules), None)
    if split is None or not dist.is_initialized():
        return
    rank = str(dist.get_rank(vars(split)["tp_group"]))
    key = f"te_compat/load/{socket.gethostname()}/{os.path.realpath(path)}"
    try:
        owner = dist.distributed_c10d._get_default_store().compare_set(key, "", rank).decode()
    except RuntimeError:  # the rank that held the store has exited, which must not stop a load
        return
    if owner != rank:
        yield (
            f"Tensor-parallel ranks {owner} and {rank} both load {os.fspath(path)!r}. Each holds a "
            "different slice of the weights, and a file holds one. Give each rank its own path."
        )


def _holds_a_slice(module: nn.Module) -> bool:
    is_parallel = vars(module).get("tp_size", 1) != 1 and vars(module).get("tp_group") is not None
    return is_parallel and any(
        getattr(parameter, "tensor_model_parallel", False) and not is_sharded(parameter)
        for parameter in module.parameters(recurse=False)
    )
