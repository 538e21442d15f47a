"""How a tensor-parallel layer's adapter is split, and what its ranks exchange.

Column parallelism splits B's rows and row parallelism A's columns; the other factor is whole on
every rank. The exchanges leave each gradient complete, with nothing for a framework to reduce.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compat._backends.lora.sites import TE_KINDS, Site

_Collective = Callable[[Tensor, Any], Tensor]


class Split(NamedTuple):
    by_column: bool
    by_sequence: bool  # between layers, each rank holds a run of the first dimension
    group: Any

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)


def parallel_mode(site: Site) -> str | None:
    layer = site.module
    if site.kind not in TE_KINDS or layer.tp_size == 1:
        return None
    if site.part:
        return {"fc1": "column", "fc2": "row"}[site.part] if layer.set_parallel_mode else None
    mode: str | None = layer.parallel_mode
    return mode


def split_of(site: Site) -> Split | None:
    mode, layer = parallel_mode(site), site.module
    return (
        None if mode is None else Split(mode == "column", layer.sequence_parallel, layer.tp_group)
    )


def whole_shape(site: Site) -> tuple[int, ...]:
    *experts, outputs, inputs = site.shape
    if (split := split_of(site)) is None:
        return (*experts, outputs, inputs)
    return (outputs * split.size, inputs) if split.by_column else (outputs, inputs * split.size)


def exchanged_operands(
    split: Split, x: Tensor, a: Tensor, has_dropout: bool
) -> tuple[Tensor, Tensor]:
    if split.by_column and (split.by_sequence or has_dropout):
        a = _used_by_all(a, split)
    if split.by_column and has_dropout and not split.by_sequence:
        # Ranks may draw different masks, so their gradients can be summed only behind them.
        x = _used_by_all(x, split)
    return x, a


def exchanged_product(split: Split, low: Tensor, has_dropout: bool) -> Tensor:
    """`low`, which is this rank's `x @ A.T`, as B needs it."""
    if split.by_sequence:
        ways = (_gather, _scatter) if split.by_column else (_scatter, _gather)
        return _exchange(low, split.group, *ways)
    if split.by_column:
        return low if has_dropout else _used_by_all(low, split)
    return _exchange(low, split.group, _sum, _keep)


def exchanged_b(split: Split, b: Tensor) -> Tensor:
    return _used_by_all(b, split) if split.by_sequence and not split.by_column else b


def _used_by_all(tensor: Tensor, split: Split) -> Tensor:
    return _exchange(tensor, split.group, _keep, _sum)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, there: _Collective, back: _Collective) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, ctx.group), None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


def _keep(x: Tensor, _: Any) -> Tensor:
    return x


def _sum(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(x: Tensor, group: Any) -> Tensor:
    whole = x.new_empty(len(x) * dist.get_world_size(group), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group)
    return whole


def _scatter(x: Tensor, group: Any) -> Tensor:
    own = x.new_empty(len(x) // dist.get_world_size(group), *x.shape[1:])
    dist.reduce_scatter_tensor(own, x.contiguous(), group=group)
    return own
