"""How a tensor-parallel layer's adapter is split over T ranks, and the collectives that it needs.

    column-parallel    lora_a [R, K], replicated    lora_b [N/T, R]
    row-parallel       lora_a [R, K/T]              lora_b [N, R], replicated

The collectives leave each gradient complete, with nothing for a framework to reduce. A layer
with experts has them as a first dimension, which expert parallelism splits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compat._backends.lora.frameworks import framework_of
from compat._backends.lora.sites import TE_KINDS, Site

_Op = Callable[[Tensor, Any], Tensor]  # a collective, of a tensor and a process group


class Split(NamedTuple):
    column_parallel: bool  # or else row-parallel
    sequence_parallel: bool  # between layers, each rank holds a slice of the first dimension
    group: Any
    # As in expert tensor parallelism: the layer gets whole rows, and its caller sums the ranks'
    # outputs and dgrads. Only the replicated factor's gradient is left to reduce.
    is_reduced_outside: bool = False

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)


def parallel_mode(site: Site) -> str | None:
    layer = site.module
    if split := framework_of(layer).split_of(layer):
        return "column" if split.column_parallel else "row"
    if site.kind not in TE_KINDS or layer.tp_size == 1:
        return None
    if site.part:
        return {"fc1": "column", "fc2": "row"}[site.part] if layer.set_parallel_mode else None
    mode: str | None = layer.parallel_mode
    return mode


def split_of(site: Site) -> Split | None:
    if split := framework_of(site.module).split_of(site.module):
        return split
    if (mode := parallel_mode(site)) is None:
        return None
    return Split(mode == "column", site.module.sequence_parallel, site.module.tp_group)


def expert_group(site: Site) -> Any:
    return framework_of(site.module).expert_group(site.module)


def full_shape(site: Site) -> tuple[int, ...]:
    """`site.shape` over all ranks."""
    shape = list(site.shape)
    if split := split_of(site):
        shape[-2 if split.column_parallel else -1] *= split.size
    if (group := expert_group(site)) is not None:
        shape[0] *= group.size()
    return tuple(shape)


def sync_factors(split: Split, lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
    """All that a split which is reduced outside its layer needs."""
    if split.column_parallel:
        return all_reduce_grad(lora_a, split.group), lora_b
    return lora_a, all_reduce_grad(lora_b, split.group)


def sync_operands(split: Split, x: Tensor, lora_a: Tensor, dropout: bool) -> tuple[Tensor, Tensor]:
    if split.column_parallel and (split.sequence_parallel or dropout):
        lora_a = all_reduce_grad(lora_a, split.group)
    if split.column_parallel and dropout and not split.sequence_parallel:
        # Ranks may draw different masks, so their gradients are summed after dropout's backward.
        x = all_reduce_grad(x, split.group)
    return x, lora_a


def sync_xa(split: Split, xa: Tensor, dropout: bool) -> Tensor:
    """From this rank's `x @ lora_a.T` to what its lora_b multiplies."""
    if split.column_parallel and split.sequence_parallel:
        return all_gather(xa, split.group)
    if split.sequence_parallel:
        return _collective(xa, split.group, _reduce_scatter, _all_gather)
    if split.column_parallel:
        return xa if dropout else all_reduce_grad(xa, split.group)
    return _collective(xa, split.group, _all_reduce, _identity)


def sync_lora_b(split: Split, lora_b: Tensor) -> Tensor:
    sees_some_tokens = split.sequence_parallel and not split.column_parallel
    return all_reduce_grad(lora_b, split.group) if sees_some_tokens else lora_b


def all_gather(tensor: Tensor, group: Any) -> Tensor:
    return _collective(tensor, group, _all_gather, _reduce_scatter)


def all_reduce_grad(tensor: Tensor, group: Any) -> Tensor:
    return _collective(tensor, group, _identity, _all_reduce)


def divide_grad(tensor: Tensor, divisor: int) -> Tensor:
    return _collective(tensor, divisor, _identity, torch.div)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, forward_op: _Op, backward_op: _Op) -> Tensor:
        ctx.group, ctx.backward_op = group, backward_op
        return forward_op(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.backward_op(grad, ctx.group), None, None, None


_collective: Callable[..., Tensor] = _Collective.apply


def _identity(x: Tensor, _: Any) -> Tensor:
    return x


def _all_reduce(x: Tensor, group: Any) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(out, group=group)
    return out


def _all_gather(x: Tensor, group: Any) -> Tensor:
    out = x.new_empty(len(x) * dist.get_world_size(group), *x.shape[1:])
    dist.all_gather_into_tensor(out, x.contiguous(), group)
    return out


def _reduce_scatter(x: Tensor, group: Any) -> Tensor:
    out = x.new_empty(len(x) // dist.get_world_size(group), *x.shape[1:])
    dist.reduce_scatter_tensor(out, x.contiguous(), group=group)
    return out
