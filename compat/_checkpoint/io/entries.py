"""Flattens a nested state to dotted keys, as `torch.distributed.checkpoint` does."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import Tensor

from compat._checkpoint.io import extra_state
from compat._checkpoint.io.limits import check_key
from compat._checkpoint.io.records import Interpreter
from compat._checkpoint.io.te_records import Members
from compat._quant.tensor import Quantized
from compat._utils.errors import Refusal
from compat._utils.lazy import Lazy

# Each value is a `Lazy`, a `Quantized`, an `Fp8State` or plain data. Plain data holds dicts and
# tensors only inside another library's `_extra_state`.
Entries = dict[str, Any]
# Megatron stacks its layers, and numbers the state of each in the key.
_MEGATRON_SHARD = re.compile(r"(.*)\._extra_state(/shard_[\d._]+)")


def flatten(state: Any, interpreter: Interpreter) -> Entries:
    entries: Entries = {}

    def visit(key: str, node: Any) -> None:
        check_key(key)
        interpreter.reading.budget.spend(size=len(key))
        if (shard := _MEGATRON_SHARD.fullmatch(key)) and isinstance(node, list) and len(node) == 1:
            visit(f"{shard[1]}{shard[2]}.{extra_state.KEY}", node[0])
        elif extra_state.is_extra_state(key):
            # A plain None stays, since it may be another library's whole state.
            if (decoded := extra_state.decode(node, interpreter)) is not None or node is None:
                add(entries, key, decoded)
        elif isinstance(node, Members):
            for index, member in enumerate(node):
                visit(f"{key}{index}", member)
        elif isinstance(node, dict) or (isinstance(node, list | tuple) and not _is_plain(node)):
            for name, child in node.items() if isinstance(node, dict) else enumerate(node):
                visit(f"{key}.{name}" if key else str(name), child)
        else:
            add(entries, key, node)

    visit("", state)
    return entries


def add(entries: Entries, key: str, entry: Any) -> None:
    if key in entries:
        raise Refusal(f"has two entries that are both called {key!r}. Rename one, and save again.")
    entries[key] = entry


def under(entries: Mapping[str, Any], prefix: str) -> Entries:
    """The entries below `prefix`, with the prefix removed from their keys."""
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    return {key[len(start) :]: entry for key, entry in entries.items() if key.startswith(start)}


def is_tensor(entry: Any) -> bool:
    return isinstance(entry, Lazy | Quantized)


def nested(entries: Mapping[str, Any]) -> Any:
    """Undo `flatten`. Children numbered 0, 1, ... become a list."""
    children: defaultdict[str, Entries] = defaultdict(dict)
    for key, entry in entries.items():
        name, _, subkey = key.partition(".")
        children[name][subkey] = entry
    tree = {name: child[""] if "" in child else nested(child) for name, child in children.items()}
    numbers = [str(index) for index in range(len(tree))]
    return [tree[name] for name in numbers] if tree and tree.keys() == set(numbers) else tree


def with_tensors_read(node: Any, read: Callable[[Any], Tensor] | None = None) -> Any:
    """A copy with every lazy tensor read. A tensor that occurs twice is read once."""
    # A recursive closure would be a reference cycle, and keep the tensors alive until the next GC.
    read = read or cache(lambda tensor: tensor.read())
    if isinstance(node, dict):
        items = {key: with_tensors_read(child, read) for key, child in node.items()}
        return Counter(items) if isinstance(node, Counter) else items
    if isinstance(node, list | tuple):
        children = [with_tensors_read(child, read) for child in node]
        return tuple(children) if isinstance(node, tuple) else children
    return read(node) if is_tensor(node) else node


def _is_plain(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return all(map(_is_plain, node))
    return not (isinstance(node, dict) or is_tensor(node))
