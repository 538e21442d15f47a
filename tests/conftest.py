import gc
import os
from importlib.util import find_spec

import pytest
from hypothesis import settings

import compat
from compat._environment.report import Gpu
from tests.machines import NO_TUNING_FILE, Machine

settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("seeded")

collect_ignore = [] if find_spec("peft") else ["hf"]
if find_spec("torch"):
    import torch

    HAS_GPU = torch.cuda.is_available()
else:
    HAS_GPU = False
    collect_ignore += [
        "checkpoint",
        "experts",
        "grouped_gemm",
        "lora",
        "quantized",
        "test_example.py",
        "tuning",
    ]

os.environ["COMPAT_TUNING_FILE"] = NO_TUNING_FILE  # and not the developer's own
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("te") and compat.probe().te.state != "ready":
        pytest.skip(f"Transformer Engine is {compat.probe().te.state}")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """Workers share a GPU, and each would otherwise keep the memory of its largest test."""
    if HAS_GPU and torch.cuda.memory_allocated() > 2**30:
        gc.collect()  # too slow for every test
    if HAS_GPU and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def new_plans():
    """For a test that changes what kernels are planned on."""
    from compat._backends.kernels.launch import forget_plans  # which needs torch

    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def pose_as(request, monkeypatch):
    """Runs another GPU's kernels and tile configs on the GPU at hand, or in the interpreter."""

    def pose(arch, tma=True):
        request.getfixturevalue("new_plans")
        gpu = Gpu(arch, arch, "rocm" if arch.startswith("gfx") else "cuda")
        monkeypatch.setattr("compat._backends.problem.torch_gpu", lambda index: gpu)
        if not HAS_GPU:
            monkeypatch.setattr("compat._backends.problem.gpu_at", lambda device: gpu)
        if not tma:
            monkeypatch.setattr("compat._backends.kernels.operands.has_ragged_tma", lambda _: False)

    return pose


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Spares Triton's interpreter two costs that would be most of a test's time.

    It reduces a kernel's BLOCK_E vectors one element at a time, and it patches the whole language
    again for each call of a device function.
    """
    if HAS_GPU or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    monkeypatch.setattr("compat._backends.kernels.scheduler._MIN_BLOCK_E", 4)
    function, patched = interpreter.InterpretedFunction, set()
    run, call = function.run, function.__call__

    def run_anew(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(function, "run", run_anew)
    monkeypatch.setattr(function, "__call__", call_patched)


@pytest.fixture
def dirty_memory():
    from compat._utils import memory  # which needs torch

    with memory.dirty_memory():
        assert torch.empty(1).isnan()
        yield
