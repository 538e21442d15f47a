"""Checks that DDP's ranks hold the same quantized experts, which DDP cannot broadcast."""

import warnings
import zlib
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compat._backends.quantized.weight import QuantizedWeight

_SAMPLE = 2**12  # bytes of each tensor
_checked: "WeakSet[DistributedDataParallel]" = WeakSet()


def warn_if_replicas_differ(model: nn.Module, _args: Any) -> None:
    """A forward pre-hook. It runs one collective, in the first training step under DDP."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or ddp in _checked:
        return
    _checked.add(ddp)
    weights = [weight for weight in model.parameters() if isinstance(weight, QuantizedWeight)]
    if not weights:
        return
    checksum = _checksum(weights)
    extremes = torch.tensor([checksum, -checksum], device=weights[0].device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, ddp.process_group)
    if extremes.sum():
        warnings.warn(
            "DDP's ranks hold different quantized experts, so they train different models. DDP "
            "cannot broadcast these weights: load the same ones on every rank, or use one seed.",
            stacklevel=1,
        )


def _checksum(weights: Iterable[QuantizedWeight]) -> int:
    """Of a sample of each weight's codes and scales."""
    checksum = 0
    for weight in weights:
        for tensor in weight._packed.tensors:
            data = tensor.flatten().view(torch.uint8)
            sample = data[:: len(data) // _SAMPLE | 1]  # odd, to meet every byte of a scale
            checksum = zlib.crc32(sample.cpu().numpy().tobytes(), checksum)
    return checksum
