"""DDP cannot broadcast quantized experts, so it leaves them out and the ranks compare them."""

import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compat._backends.quantized.weight import QuantizedWeight
from compat._utils.handle import set_attribute
from compat._utils.modules import (
    unwrapped,
)
from compat._utils.torch import active_ddp

_PEFT_PREFIX = "base_model.model."
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
_SAMPLE_BYTES = 2**12  # of each tensor
_checked_ddps: "WeakSet[DistributedDataParallel]" = WeakSet()


def keep_from_ddp(model: nn.Module, restore: ExitStack) -> None:
    inner = unwrapped(model)
    ignored = _IgnoredByDdp(inner, getattr(inner, _DDP_IGNORES, ()))
    restore.callback(set_attribute(inner, _DDP_IGNORES, ignored))
    restore.callback(inner.register_forward_pre_hook(_warn_if_replicas_differ).remove)


class _IgnoredByDdp:
    """The names that DDP cannot broadcast. Lazy, since a merge can make a weight plain."""

    def __init__(self, model: nn.Module, others: Iterable[str]) -> None:
        self._model, self._others = model, others

    def __iter__(self) -> Iterator[str]:
        yield from self._others
        named = self._model.named_parameters(remove_duplicate=False)
        names = [name for name, weight in named if isinstance(weight, QuantizedWeight)]
        yield from names
        yield from (_PEFT_PREFIX + name for name in names)  # PEFT's model hands DDP this attribute


def _warn_if_replicas_differ(model: nn.Module, _args: Any) -> None:
    """A forward pre-hook. It runs one collective, in the first training step under DDP."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    ddp = active_ddp()
    if ddp is None or ddp in _checked_ddps:
        return
    _checked_ddps.add(ddp)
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
    """A CRC of a sample of each weight's qdata and scales."""
    checksum = 0
    for weight in weights:
        for tensor in weight._packed.tensors:
            data = tensor.flatten().view(torch.uint8)
            sample = data[:: len(data) // _SAMPLE_BYTES | 1]  # odd, to meet every byte of a scale
            checksum = zlib.crc32(sample.cpu().numpy().tobytes(), checksum)
    return checksum
