"""Runs a test's body on gloo ranks."""

import datetime
import faulthandler
import multiprocessing
import tempfile

import torch
import torch.distributed as dist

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


def _rank(rank, count, folder, body, args):
    faulthandler.enable()
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": count, "timeout": datetime.timedelta(seconds=120)}
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", **options)
    body(*args)
    dist.barrier()
    dist.destroy_process_group()
