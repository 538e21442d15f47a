"""Finds a Megatron model's state in one of Megatron's checkpoints, which stack layers and experts.

The model's own `sharded_state_dict` says where each of its tensors lies in the stored ones.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._checkpoint.io.dcp import Chunked
from compat._checkpoint.io.entries import Entries, is_tensor, nested, under
from compat._checkpoint.io.extra_state import KEY
from compat._checkpoint.io.megatron import BACKEND_KEY, state_key
from compat._te.fp8_state import Fp8State
from compat._utils.errors import InvalidValue
from compat._utils.lazy import Lazy
from compat._utils.modules import ADAPTER_CHILDREN, unwrapped
from compat._utils.torch import tree_leaves, tree_map_only

_LATER_EXPERT = re.compile(rf"(.*{KEY})\d+")  # a grouped layer lists a state for each expert
_DDP_MODULE = "megatron.core.distributed.distributed_data_parallel"
_NUMBER = re.compile(r"\b\d+\b")
_LAYER = re.compile(r".*?\blayers\.(\d+\.)?")  # one layer, or all that are stacked
_LEAF = re.compile(rf"\.(?:(?:{'|'.join(ADAPTER_CHILDREN)})\..*|[^.]*)$")


def inner_model(model: nn.Module) -> nn.Module:
    """The model inside Megatron's DDP and `Float16Module`, whose state has its keys."""
    is_megatrons = any(cls.__module__.startswith("megatron.") for cls in type(model).__mro__)
    inner = getattr(model, "module", None) if is_megatrons else None
    return inner_model(inner) if isinstance(inner, nn.Module) else model


def is_sharded_for(model: nn.Module, entries: Entries) -> bool:
    if BACKEND_KEY not in entries:
        return False
    if isinstance(model, nn.ModuleList) and any(hasattr(m, "sharded_state_dict") for m in model):
        raise InvalidValue("Load a Megatron checkpoint into each virtual pipeline stage in turn.")
    return hasattr(unwrapped(model), "sharded_state_dict")


def without_numbers(name: str) -> str:
    """What the names of all layers or experts that a checkpoint may stack have in common."""
    return _NUMBER.sub("", name)


def is_ddp_hook(hook: object) -> bool:
    """With `overlap_param_gather`, its DDP finishes gathering parameters in a forward pre-hook."""
    return getattr(hook, "__module__", None) == _DDP_MODULE


def gather_warning(model: nn.Module) -> Iterator[str]:
    if any(map(is_ddp_hook, model._forward_pre_hooks.values())):
        yield (
            "With Megatron's overlap_param_gather, other ranks' updates arrive only in the next "
            "forward pass, so this can save stale values. Call its DDP's "
            "disable_forward_pre_hook() first."
        )


def optimizer_warning(parameters: Iterable[Tensor]) -> Iterator[str]:
    if any(getattr(parameter, "main_param", None) is not None for parameter in parameters):
        yield (
            "Megatron's optimizer has its own FP32 copy of these parameters, and its next step "
            "would undo this load. Call optimizer.reload_model_params() now, or load before you "
            "build it."
        )


@dataclass
class Unstacked:
    entries: Entries = field(default_factory=dict)  # by the model's keys, and then any unexpected
    ignored: list[str] = field(default_factory=list)  # the checkpoint's other parts
    converted: dict[str, str] = field(default_factory=dict)


def unstack(model: Any, saved: Entries, prefix: str) -> Unstacked:
    metadata = nested(under(saved, "content_metadata"))
    sharded = unwrapped(model).sharded_state_dict(prefix=prefix, metadata=metadata)  # type: ignore[operator]
    result, used = Unstacked(), set[str]()
    read_whole = cache(lambda key: saved[key].read())
    for key, value in sharded.items():
        key = key.removeprefix(prefix)
        if hasattr(value, "unique_key"):  # a ShardedObject
            if (stored := state_key(value)) in saved:
                used.add(stored)
                result.entries[key] = saved[stored]
            continue
        tree = value.build() if hasattr(value, "build") else value
        pieces = [piece for piece in tree_leaves(tree) if hasattr(piece, "global_offset")]
        used.update(piece.key for piece in pieces)
        if not pieces or not all(is_tensor(saved.get(piece.key)) for piece in pieces):
            continue
        for piece in pieces:
            if change := _padding(piece, saved[piece.key].shape):
                result.converted[key] = change
        read = partial(_read, value, tree, partial(_read_piece, saved, read_whole))
        result.entries[key] = Lazy(tuple(value.data.shape), saved[pieces[0].key].dtype, read)
    _join_experts_states(result.entries)

    own = {prefix + name for name, _ in unwrapped(model).named_children()}
    is_anothers = _of_other_ranks(getattr(unwrapped(model), "config", None), used)
    ignored: dict[str, None] = {}
    for key, entry in saved.items():
        root = prefix + key.removeprefix(prefix).partition(".")[0].partition("/")[0]
        if root not in own:
            ignored[root] = None
        elif is_tensor(entry) and key not in used and not is_anothers(key):
            result.entries.setdefault(key, entry)
    result.ignored = list(ignored)
    return result


def _of_other_ranks(config: Any, used: set[str]) -> Callable[[str], bool]:
    """Tells whether a key that this rank has not used may be another stage's or other experts'."""
    has_stages = getattr(config, "pipeline_model_parallel_size", 1) > 1
    shares_experts = getattr(config, "expert_model_parallel_size", 1) > 1

    def owner(key: str) -> str:
        return layer[0] if (layer := _LAYER.match(key)) else _LEAF.sub("", key)

    owners, patterns = set(map(owner, used)), set(map(without_numbers, used))

    def is_anothers(key: str) -> bool:
        is_unstacked = "/" in key  # an adapter of one layer or expert
        if has_stages and (is_unstacked or owner(key) not in owners):
            return True
        is_like_ours = is_unstacked or without_numbers(key) in patterns
        return shares_experts and ".experts." in key and is_like_ours

    return is_anothers


def _padding(piece: Any, stored: tuple[int, ...]) -> str | None:
    """Only the vocabulary may differ, since it is padded to suit the tensor-parallel size."""
    wanted = tuple(piece.global_shape)
    if stored == wanted:
        return None
    if not piece.allow_shape_mismatch or stored[1:] != wanted[1:]:
        raise InvalidValue(
            f"{piece.key!r} is {stored} in the checkpoint and {wanted} over the model's layers and "
            "ranks. Build the model as it was saved."
        )
    return f"{stored[0]} rows {'cut' if stored > wanted else 'padded with zeros'} to {wanted[0]}"


def _read(value: Any, tree: Any, read_piece: Callable[[Any], Tensor]) -> Tensor:
    def read(node: Any) -> Any:
        return read_piece(node) if hasattr(node, "global_offset") else node.unwrap()

    pieces = tree_map_only(object, read, tree)
    whole: Tensor = pieces if tree is value else value.merge_fn(pieces)
    return whole


def _read_piece(saved: Entries, read_whole: Callable[[str], Tensor], piece: Any) -> Tensor:
    stacked, entry = piece.prepend_axis_num, saved[piece.key]
    index, offsets = tuple(piece.global_offset[:stacked]), piece.global_offset[stacked:]
    box = [(start, start + size) for start, size in zip(offsets, piece.local_shape, strict=True)]
    if isinstance(entry, Chunked):
        return entry.read_box(index, box)
    found = read_whole(piece.key)[(*index, *(slice(*bounds) for bounds in box))]
    values = found.new_zeros(piece.local_shape)
    values[tuple(map(slice, found.shape))] = found
    return values


def _join_experts_states(entries: Entries) -> None:
    """Make `_extra_state`, `_extra_state1` and so on into the one that TE's grouped layer has."""
    later: dict[str, list[Any]] = {}
    for key in list(entries):
        if found := _LATER_EXPERT.fullmatch(key):
            later.setdefault(found[1], []).append(entries.pop(key))
    for key, others in later.items():
        if isinstance(first := entries.get(key), Fp8State) and first.tensors:
            states = [first, *others]
            joined = {
                name: torch.cat([s.tensors[name] for s in states], -1) for name in first.tensors
            }
            entries[key] = replace(first, **joined)  # type: ignore[arg-type]
