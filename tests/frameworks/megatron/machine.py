"""What Megatron needs to run over gloo, and with no GPU. Import this before Megatron.

With no GPU, TE is its Python source alone. Its layers are then built and saved, and do not run.
"""

import contextlib
import multiprocessing
import sys
import types
from unittest import mock

import torch

import compat

HAS_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if HAS_GPU else ("cpu", torch.float32)

if sys.version_info < (3, 12):  # Megatron Core 0.21 uses it here, and in one warning below
    import typing

    import typing_extensions

    typing.override = typing_extensions.override
if not HAS_GPU:
    compat.probe()
    compat.resolve("Linear")
    sys.modules["transformer_engine.pytorch.optimizers"] = None  # so that Megatron takes torch's


class Finished:
    def wait(self):
        pass


def prepare_rank():
    """Change this process for good."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    # gloo cannot coalesce collectives on a GPU, so each runs at once.
    buffers._coalescing_manager = lambda *_, **__: contextlib.nullcontext(Finished())
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        setattr(buffers, name, blocking(getattr(buffers, name)))
    torch.distributed.all_reduce = blocking(torch.distributed.all_reduce)
    torch.compiler.set_stance("force_eager")  # Megatron compiles each of its small fusions
    fork = multiprocessing.get_context("fork")  # spawning a saver's helpers takes seconds
    torch.multiprocessing.get_context = lambda *_: fork
    if sys.version_info < (3, 12):
        from megatron.core import process_groups_config

        process_groups_config.warn_process_group_deprecation = lambda *_, **__: None
    if not HAS_GPU:
        pose_as_a_gpu()


def blocking(collective):
    def run(*args, async_op=False, **kwargs):
        collective(*args, **kwargs)
        return Finished()

    return run


def is_gpu(device):
    return isinstance(device, int) or (
        isinstance(device, str | torch.device) and "cuda" in str(device)
    )


def on_the_cpu(function):
    def run(*args, **kwargs):
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if function.__name__ == "to" and args[1:] and is_gpu(args[1]):
            args = (args[0], "cpu", *args[2:])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return run


def pose_as_a_gpu():
    from megatron.core.optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None
    cuda = torch.cuda
    cuda.current_device = lambda: 0
    cuda.synchronize = cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *_, **__: None
    cuda.get_device_capability = lambda *_: (9, 0)
    cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.stream = mock.MagicMock()
    cuda.is_current_stream_capturing = lambda: False
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    cuda.get_rng_state = torch.get_rng_state
    for name in ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_the_cpu(getattr(torch, name)))
    torch.Tensor.new_empty = on_the_cpu(torch.Tensor.new_empty)
    torch.Tensor.to, torch.Tensor.cuda = on_the_cpu(torch.Tensor.to), lambda self, *_, **__: self

    # Megatron tells parameters by their CUDA types, and turns only a GPU's counts into lists.
    type_of, all_to_all = torch.Tensor.type, torch.distributed.all_to_all_single
    torch.Tensor.type = lambda self, *args: (
        type_of(self, *args) if args else type_of(self).replace("torch.", "torch.cuda.")
    )

    def with_lists(*args, **kwargs):
        lists = {key: v.tolist() for key, v in kwargs.items() if isinstance(v, torch.Tensor)}
        return all_to_all(*args, **kwargs | lists)

    torch.distributed.all_to_all_single = with_lists
    load = DistributedOptimizer._set_main_param_and_optimizer_states

    def load_with_steps(self, parameter, tensors):
        """Megatron gives all of torch's Adam one step counter, or fails to find it."""
        for state in self.optimizer.state.values():
            state["step"] = step = state["step"].clone()
        load(self, parameter, {"step": step} | tensors)

    DistributedOptimizer._set_main_param_and_optimizer_states = load_with_steps


def building():
    """TE asks for CUDA when a layer is built."""
    return mock.patch("torch.cuda.is_available", return_value=True)
