import multiprocessing

import torch

import compat
from tests.ranks import PRELOADED

if not (compat.installed("megatron.core") and compat.installed("transformer_engine")):
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():  # on a GPU, importing TE would leave CUDA unfit for a fork
    multiprocessing.set_forkserver_preload([*PRELOADED, "tests.frameworks.megatron.models"])
