"""Runs a test's body on gloo ranks."""

import datetime
import faulthandler
import multiprocessing
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

# Imported once, in a server that each rank is forked from.
PRELOADED = ["torch.distributed.fsdp", "transformers.modeling_utils"]
multiprocessing.set_forkserver_preload(PRELOADED)


def on_two_ranks(body, *args):
    on_ranks(2, body, *args)


def on_ranks(count, body, *args):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank, (count, folder, body, args), nprocs=count, start_method="forkserver"
        )


def _all_gather_tensor(tensor, gather_dim, group, tag=""):
    """For DTensor's `full_tensor`, since torch's own crashes on gloo with tensors on a GPU."""
    group = group[0].get_group(group[1])
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts, gather_dim)


def _rank(rank, count, folder, body, args):
    faulthandler.enable()
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": count, "timeout": datetime.timedelta(seconds=120)}
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", **options)
    if torch.cuda.is_available():
        functional.all_gather_tensor = _all_gather_tensor
    body(*args)
    dist.barrier()
    dist.destroy_process_group()
