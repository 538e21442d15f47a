"""Adapters in Megatron's `sharded_state_dict`, which its checkpoints and optimizers go by.

Megatron takes a parameter that it does not know for replicated, and a grouped layer lists only its
own weights. Each factor is therefore listed here with its place in the whole:

    lora_a [*layers, *experts, R, K]    lora_b [*layers, *experts, N, R]

B's rows are in the order of the weight's, such as all of gate and then all of up.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._backends.lora.adapter import Adapter, adapters_of
from compat._backends.lora.sites import Site
from compat._backends.lora.tensor_parallel import expert_group
from compat._registry.symbols import resolve
from compat._utils.distributed import is_sharded
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute
from compat._utils.modules import ADAPTER_CHILDREN

_MAPPING = "megatron.core.dist_checkpointing.mapping"
_LISTING = "_compat_listing"
_CURRENT = "current"
Offsets = Sequence[tuple[int, int, int]]  # each an axis, this rank's piece, and how many there are


@dataclass
class _Listing:
    undo: Callable[[], None]
    segments: Sequence[int] = ()  # of B's rows on this rank, each split over the ranks on its own
    unstacked: Collection[str] = ()  # the adapters that the layers stacked with this one lack


class _Placement(NamedTuple):
    stacks: Offsets  # the axes that Megatron puts first, for layers and single experts
    offsets: Offsets  # of the factor's own axes, counted from its first
    replica_id: tuple[int, ...]


def list_adapters(layer: Any, segments: Sequence[int], unstacked: Collection[str]) -> None:
    if _LISTING not in vars(layer):
        method = partial(_sharded_state_dict, layer, layer.sharded_state_dict)
        vars(layer)[_LISTING] = _Listing(set_attribute(layer, "sharded_state_dict", method))
    listing = vars(layer)[_LISTING]
    listing.segments, listing.unstacked = segments, unstacked


def stop_listing_adapters(layer: nn.Module) -> None:
    if listing := vars(layer).pop(_LISTING, None):
        listing.undo()


def weight_segments(parent: Any, child: str) -> tuple[int, ...]:
    """The sizes into which the parent's checkpoints cut the rows of that layer's weight."""
    layer = getattr(parent, child)
    group = getattr(layer, "_tp_group", None) or layer.tp_group  # any will do, for shapes
    weight = _weight_entry(parent.sharded_state_dict("", (), {"dp_cp_group": group}), f"{child}.")
    pieces = weight.build() if hasattr(weight, "build") else [weight]
    return tuple(piece.local_shape[0] for piece in pieces)


def _weight_entry(state: dict[str, Any], prefix: str) -> Any:
    return state.get(f"{prefix}weight") or state[f"{prefix}weight0"]


def _sharded_state_dict(
    layer: nn.Module,
    earlier: Callable[..., dict[str, Any]],
    /,
    prefix: str = "",
    sharded_offsets: Offsets = (),
    metadata: dict[str, Any] | None = None,
) -> dict[str, Any]:
    state = earlier(prefix, sharded_offsets, metadata)
    if (adapters := adapters_of(layer)) is None:
        return state
    listing, replica_id = vars(layer)[_LISTING], _weight_entry(state, prefix).replica_id
    for name, parts in adapters.by_name.items():
        adapter, stacks, suffix = parts[""], sharded_offsets, ""
        if name in listing.unstacked:
            stacks, suffix = (), "".join(f"/{index}" for _, index, _ in sharded_offsets)
        for child, factor in zip(ADAPTER_CHILDREN, adapter.parameters, strict=True):
            key = f"{prefix}{child}.{name}.{adapter.key}"
            if key in state and not (adapter.split or suffix):  # rightly listed as replicated
                continue
            if is_sharded(factor):
                raise Unsupported(
                    f"{key!r} is sharded by FSDP as well as by tensor or expert parallelism, or is "
                    "in only some layers. Megatron's checkpoint cannot hold it: use save_adapter."
                )
            is_b = child == ADAPTER_CHILDREN[1]
            placement = _placement(Site(layer), adapter, is_b, stacks, replica_id)
            segments = listing.segments if is_b and adapter.split else ()
            state[key] = _entry(key + suffix, factor, placement, segments)
    return state


def _placement(
    site: Site, adapter: Adapter, is_b: bool, stacks: Offsets, replica_id: tuple[int, ...]
) -> _Placement:
    """`replica_id` is the weight's: for pipeline, tensor and data parallelism."""
    offsets, rows_axis = [], adapter.lora_a.ndim - 2
    if (group := expert_group(site)) is not None:
        offsets.append((0, group.rank(), group.size()))
    if (split := adapter.split) and split.column_parallel == is_b:
        offsets.append((rows_axis if is_b else rows_axis + 1, split.rank, split.size))
    elif split:
        replica_id = (replica_id[0], split.rank, *replica_id[2:])
    return _Placement(stacks, offsets, replica_id)


def _entry(key: str, factor: Tensor, placement: _Placement, segments: Sequence[int]) -> Any:
    if len(segments) < 2:
        return _sharded_tensor(key, factor, placement)
    # A factory, since the optimizer finds its parameters here, and splits its states likewise.
    build = partial(_build, placement, segments)
    return resolve(f"{_MAPPING}.ShardedTensorFactory")(
        key, factor, build, _merge, placement.replica_id
    )


def _sharded_tensor(key: str, tensor: Tensor, placement: _Placement) -> Any:
    stacks, offsets, replica_id = placement
    own = [(len(stacks) + axis, index, count) for axis, index, count in offsets]
    return resolve(f"{_MAPPING}.ShardedTensor").from_rank_offsets(
        key, tensor, *stacks, *own, replica_id=replica_id, prepend_axis_num=len(stacks)
    )


@torch.no_grad()
def _build(
    placement: _Placement,
    segments: Sequence[int],
    key: str,
    lora_b: Tensor,
    replica_id: Any,
    _flattened_range: None,
) -> dict[str, Any]:
    """B's rows in pieces of one size, as a regular grid needs, each at its place in its segment.

    Each is contiguous, since a fully parallel load broadcasts into it. B itself comes along, to be
    kept if the checkpoint has no adapter.
    """
    *experts, (axis, rank, ranks) = placement.offsets
    size, indices = math.gcd(*segments), list[int]()
    for count in (rows // size for rows in segments):
        first = ranks * len(indices) + rank * count
        indices += range(first, first + count)
    pieces = {_CURRENT: resolve(f"{_MAPPING}.LocalNonpersistentObject")(lora_b)}
    for number, (index, rows) in enumerate(zip(indices, lora_b.split(size, axis), strict=True)):
        offsets = [*experts, (axis, index, ranks * len(indices))]
        pieces[str(number)] = _sharded_tensor(
            key, rows.contiguous(), _Placement(placement.stacks, offsets, replica_id)
        )
    return pieces


@torch.no_grad()
def _merge(pieces: dict[str, Tensor]) -> Tensor:
    loaded = [pieces[str(number)] for number in range(len(pieces) - 1)]
    return torch.cat(loaded, -2) if loaded else pieces[_CURRENT]
