"""Names the GPUs, without creating a context on any."""

import functools
import subprocess
from pathlib import Path

from compat._environment.packages import load_package
from compat._environment.report import Gpu

CHECK_THE_DRIVER = "nvidia-smi || rocm-smi  # the driver must work, and be new enough for torch"
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


@functools.cache
def torch_gpu(index: int) -> Gpu:
    """The GPU that torch calls `cuda:index`."""
    import torch

    properties = torch.cuda.get_device_properties(index)
    if load_package("torch").vendor == "rocm":
        return Gpu(properties.name, properties.gcnArchName.partition(":")[0], "rocm")
    return Gpu(properties.name, f"sm_{properties.major}{properties.minor}", "cuda")


def current_gpu() -> Gpu | None:
    """The one that torch would use now. Raises what `find_gpus` raises."""
    if load_package("torch").vendor is None:
        return None
    import torch

    return torch_gpu(torch.cuda.current_device()) if torch.cuda.device_count() else None


def find_gpus() -> tuple[Gpu, ...]:
    """The GPUs that torch sees or, without a GPU build of torch, those that the drivers list.

    Raises what torch raises for a driver that is too old, or in a forked process.
    """
    if load_package("torch").vendor is None:
        return _nvidia_gpus() + _amd_gpus()
    import torch

    return tuple(torch_gpu(index) for index in range(torch.cuda.device_count()))


def _nvidia_gpus() -> tuple[Gpu, ...]:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):  # no driver
        return ()
    rows = (line.rpartition(", ") for line in listing.stdout.splitlines())
    return tuple(Gpu(name, f"sm_{cap.replace('.', '')}", "cuda") for name, _, cap in rows if name)


def _amd_gpus() -> tuple[Gpu, ...]:
    gpus = []
    for node in sorted(_AMD_NODES.glob("*/properties")):
        try:
            words = node.read_text().split()
            target = int(words[words.index("gfx_target_version") + 1])
        except (OSError, ValueError):  # a container may not read other containers' GPUs
            continue
        if target:  # CPUs are nodes too
            arch = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
            gpus.append(Gpu("AMD GPU", arch, "rocm"))
    return tuple(gpus)
