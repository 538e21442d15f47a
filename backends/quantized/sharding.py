"""What FSDP2 and DTensor need of a `QuantizedWeight`, to split it by expert and gather it packed.

Every part of a weight has the experts first, so each operator here just applies to the parts.
"""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from compat._backends.quantized.handlers import implements
from compat._te.tensors import dequantize
from compat._utils.distributed import local_shard
from compat._utils.errors import Unsupported
from compat._utils.torch import (
    disabled_torch_function,
    functional_collectives,
    make_wrapper_subclass,
)

if TYPE_CHECKING:
    from compat._backends.quantized.weight import QuantizedWeight

_C10D = torch.ops.c10d
_DDP = " DDP needs init_sync=False, unless it wraps the very model that was quantized."
HINTS = {
    "aten::split.Tensor": " It shards only by expert, as Shard(0).",
    "aten::add_.Tensor": " Merge adapters in a model that is not sharded.",
    "c10d::broadcast_": " Load it on every rank, with cpu_ram_efficient_loading turned off.",
}


class Shardable(Tensor):
    """FSDP2's all-gather extension."""

    # FSDP2 pads a short shard with `new_zeros`, and slices that. This is the length before slicing.
    _padded_len = 0

    def fsdp_pre_all_gather(self: Any, mesh: Any) -> tuple[list[Tensor], None]:
        """The longer signature tells the length, but then refuses padding of any packed shape."""
        missing = self._padded_len - len(self)
        padded = _padded(self, missing) if missing > 0 else self
        return [_bytes(part) for part in padded._packed.tensors], None

    def fsdp_post_all_gather(
        self: Any, outputs: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """The weight views FSDP2's own buffers, which it frees and fills again."""
        # On a mesh of one rank, FSDP2 copies only the first part.
        left_out = self._packed.tensors[len(outputs) :]
        if out is not None:
            if not self._is_packed_like(gathered := local_shard(out)):
                raise Unsupported(
                    "A quantized weight has changed its format since FSDP2 first gathered it. Load "
                    "it without `assign`, or before the first forward pass."
                )
            for copy, part in zip(gathered._packed.tensors[len(outputs) :], left_out, strict=True):
                copy.data.copy_(part)  # unseen by autograd, which may have saved it
            return None
        copies = [part.to(outputs[0].device, copy=True) for part in left_out]
        return _with_bytes(self, [*outputs, *copies], dtype), copies

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """Stay frozen when FSDP2 moves it, which it does as a new `Parameter`, under `no_grad`."""
        is_moved = not (torch.is_grad_enabled() or isinstance(self, torch.nn.Parameter))
        return super().requires_grad_(mode and not is_moved)


class _Flattened(Tensor):
    """A weight's `view(-1)`. FSDP2 keeps one, and never reads it. DDP would."""

    __torch_function__ = disabled_torch_function

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Unsupported(
            f"A flattened quantized weight cannot take part in {func}. Call compat.dequantize "
            f"before flattening it.{_DDP}"
        )


def _bytes(part: Tensor) -> Tensor:
    """Collectives, and some operators on a CPU, take no FP8."""
    return part.contiguous().view(torch.uint8)


def _with_bytes(
    weight: "QuantizedWeight", parts: Sequence[Tensor], dtype: torch.dtype | None = None
) -> "QuantizedWeight":
    """A weight like this one, of those parts."""
    new = dict(zip(weight._packed.tensors, parts, strict=True))
    result = weight._map_parts(lambda part: new[part].view(part.dtype), dtype)
    result._padded_len = 0
    return result


def _map_bytes(weight: "QuantizedWeight", change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
    return _with_bytes(weight, [change(_bytes(part)) for part in weight._packed.tensors])


def _padded(weight: "QuantizedWeight", experts: int) -> "QuantizedWeight":
    return _map_bytes(weight, lambda t: torch.cat([t, t.new_zeros(experts, *t.shape[1:])]))


@implements("aten::split.Tensor")
def _split(weight: "QuantizedWeight", size: int, dim: int = 0) -> Any:
    if dim % 3:
        return NotImplemented
    return [weight[start : start + size] for start in range(0, max(len(weight), 1), size or 1)]


@implements("aten::new_zeros", "aten::new_empty")
def _new(
    weight: "QuantizedWeight",
    size: list[int],
    *,
    dtype: Any = None,
    device: Any = None,
    **_: Any,
) -> Tensor:
    """Any number of experts like these is quantized, and anything else is plain."""
    if size[1:] != list(weight.shape[1:]) or dtype not in (None, weight.dtype):
        return torch.zeros(size, dtype=dtype or weight.dtype, device=device or weight.device)
    zeros = weight._zeros(size[0], weight.dtype, device or weight.device)
    zeros._padded_len = size[0]
    return zeros


@implements("aten::view")
def _view(weight: "QuantizedWeight", size: list[int]) -> Any:
    if size == list(weight.shape):
        return weight._map_parts(Tensor.detach)
    if size not in ([-1], [weight.numel()]):
        return NotImplemented
    like = {"dtype": weight.dtype, "device": weight.device}
    return make_wrapper_subclass(_Flattened, (weight.numel(),), **like)


@implements("aten::as_strided")
def _first_experts(
    weight: "QuantizedWeight", size: list[int], stride: list[int], offset: Any = None
) -> Any:
    is_alike = size[1:] == list(weight.shape[1:]) and stride == list(weight.stride())
    if offset or not is_alike or size[0] > len(weight):
        return NotImplemented
    return weight._map_parts(lambda part: part[: size[0]])


@implements("aten::constant_pad_nd")
def _pad(weight: "QuantizedWeight", pad: list[int], value: float = 0) -> Any:
    is_at_end = len(pad) == 6 and pad[-1] >= 0 and not any((*pad[:-1], value))
    return _padded(weight, pad[-1]) if is_at_end else NotImplemented


@implements("aten::index_select")
def _select(weight: "QuantizedWeight", dim: int, index: Tensor) -> Any:
    return NotImplemented if dim % 3 else _map_bytes(weight, lambda t: t.index_select(0, index))


@implements("aten::cat")
def _cat(weights: list[Any], dim: int = 0) -> Any:
    """For `full_tensor` over two mesh dimensions, on older releases of torch."""
    first = weights[0]
    if dim % 3 or not all(isinstance(w, Shardable) and first._is_packed_like(w) for w in weights):
        return NotImplemented
    groups = zip(*(map(_bytes, weight._packed.tensors) for weight in weights), strict=True)
    return _with_bytes(first, [torch.cat(group) for group in groups])


@implements("aten::is_pinned")
def _is_pinned(weight: "QuantizedWeight", *_: Any) -> bool:
    return weight._qdata.is_pinned()


@implements("aten::_pin_memory")
def _pin(weight: "QuantizedWeight", *_: Any) -> Tensor:
    return weight._map_parts(Tensor.pin_memory)


@implements("_c10d_functional::all_gather_into_tensor")
def _gather(weight: "QuantizedWeight", *args: Any) -> Tensor:
    """One part after another, since gloo's threads can corrupt the heap if they run together."""
    gather, wait = functional_collectives.all_gather_into_tensor, functional_collectives.wait_tensor
    return _map_bytes(weight, lambda part: wait(gather(part, *args)))


@implements("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def _wait(weight: "QuantizedWeight") -> Tensor:
    """`_gather` has waited. The wrapper that waits on first use would hide what the weight is."""
    return weight


@implements("c10d::scatter_")
def _scatter(outputs: list[Any], inputs: list[Any], group: Any, root: int, *options: Any) -> Any:
    """For `distribute_tensor`. The caller waits for the last part."""
    weights = [*outputs, *(inputs[0] if inputs else ())]
    *parts, last = zip(*(map(_bytes, weight._packed.tensors) for weight in weights), strict=True)
    for own, *shards in parts:
        dist.scatter(own, shards, group=dist.ProcessGroup.unbox(group), group_src=root)
    own, *shards = last
    return outputs, _C10D.scatter_([own], [shards] if shards else [], group, root, *options)[1]


@implements("c10d::broadcast_")
def _broadcast(weights: list[Any], group: Any, root: int, *options: Any) -> Any:
    """Send the values, since ranks that resume from a full state dict receive a plain tensor."""
    # Accelerate's first load would then make those their parameters.
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("1", "true"):
        return NotImplemented
    values = [dequantize(weight) for weight in weights]
    _, work = _C10D.broadcast_(values, group, root, *options)
    if dist.ProcessGroup.unbox(group).rank() != root:
        if (pending := dist.Work.unbox(work)) is not None:  # NCCL has none on the current stream
            pending.wait()
        for weight, received in zip(weights, values, strict=True):
            weight.copy_(received)
    return weights, work
