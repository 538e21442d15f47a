"""The GPUs to compile for, and how torch and Triton are made to see one."""

import itertools
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from compat._backends.grouped_gemm import autograd
from compat._backends.kernels import launch
from compat._backends.moe import block
from compat._environment.packages import load_package
from compat._environment.report import Gpu


class Target(NamedTuple):
    triton: GPUTarget
    shared_kib: int
    matrix_instruction: str
    scaled_instruction: str | None = None
    te_knobs: tuple[str, ...] = ()  # of `triton.knobs.amd`; AMD's TE can leave these switched on

    @property
    def is_amd(self):
        return self.triton.backend == "hip"

    @property
    def gpu(self):
        arch = self.triton.arch if self.is_amd else f"sm_{self.triton.arch}"
        return Gpu(arch, arch, "rocm" if self.is_amd else "cuda")


_GFX942_KNOBS = ("use_async_copy", "scalarize_packed_fops")
_GFX950_KNOBS = (*_GFX942_KNOBS, "use_block_pingpong")
TARGETS = {
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64, "v_mfma", None, _GFX942_KNOBS),
    "gfx950": Target(GPUTarget("hip", "gfx950", 64), 160, "v_mfma", "v_mfma_scale", _GFX950_KNOBS),
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163, "mma.sync"),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227, "wgmma"),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 227, "tcgen05.mma", "block_scale"),
}
_device_indices = itertools.count()


class AbsentDriver(NamedTuple):
    """All that Triton asks of a driver while it only compiles."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # keys Triton's cache

    def get_current_stream(self, device):
        return None


def compile_for(target):
    triton.runtime.driver.set_active(AbsentDriver(target.triton))


@contextmanager
def posing_as(target):
    """Tensors on the CPU say that they are on this GPU."""
    index = next(_device_indices)  # a new one, of which the library remembers nothing
    arch = target.gpu.arch
    properties = SimpleNamespace(
        name=arch, gcnArchName=arch, major=arch[3:-1], minor=arch[-1], multi_processor_count=132
    )
    stand_ins = {
        torch.Tensor: {"is_cuda": True, "is_cpu": False, "get_device": lambda _: index},
        torch.version: {"hip": target.is_amd, "cuda": not target.is_amd},
        torch.cuda: {
            "device": nullcontext,
            "is_current_stream_capturing": lambda: True,  # so that no offsets are read
            "device_count": lambda: index + 1,
            "current_device": lambda: index,
            "get_device_properties": lambda _: properties,
        },
        block: {"_other_backend": lambda *_: None},  # which reads a device's type
        autograd: {"current_device": lambda: index},
        launch: {"current_device": lambda: index},
    }
    compile_for(target)
    load_package.cache_clear()
    with ExitStack() as stack:
        for owner, attributes in stand_ins.items():
            stack.enter_context(patch.multiple(owner, create=True, **attributes))
        yield


def tensors_over_2_gib():
    """AMD's backend reads smaller ones with other instructions."""
    return patch.object(torch.Tensor, "ptr_range", lambda _: 2**32, create=True)
