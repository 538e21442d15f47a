"""Runs a test's body on two gloo ranks."""

import datetime
import faulthandler
import multiprocessing
import tempfile

import torch
import torch.distributed as dist

# Imported once, in a server that each rank is forked from.
multiprocessing.set_forkserver_preload(["torch.distributed.fsdp", "transformers.modeling_utils"])


def on_two_ranks(body, *args):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank, (folder, body, args), nprocs=2, start_method="forkserver"
        )


def _rank(rank, folder, body, args):
    faulthandler.enable()
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": 2, "timeout": datetime.timedelta(seconds=120)}
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", **options)
    body(*args)
    dist.barrier()
    dist.destroy_process_group()
