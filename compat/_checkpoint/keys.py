"""Lists a model's state by checkpoint key, and finds those keys in a nested checkpoint."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compat._te.fp8_state import has_extra_state
from compat._te.tensors import members_of
from compat._utils.errors import InvalidType, InvalidValue, Unsupported, some
from compat._utils.handle import set_attribute
from compat._utils.modules import ADAPTER_CHILDREN, unwrapped, without_wrappers

# What PEFT adds to the path of a module that it wraps.
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")
_ADAPTERS = frozenset({*ADAPTER_CHILDREN, "lora_embedding_A", "lora_embedding_B"})


class TeModule(NamedTuple):
    """Stands for a TE module's `_extra_state`, so that TE never pickles it."""

    module: nn.Module


def model_entries(model: nn.Module) -> dict[str, Any]:
    """By key: a parameter or buffer itself, a `TeModule`, or another library's extra state."""
    model = unwrapped(model)
    with ExitStack() as stack:
        for module in filter(has_extra_state, model.modules()):
            stack.callback(set_attribute(module, "get_extra_state", partial(TeModule, module)))
        state = model.state_dict(keep_vars=True)
    entries: dict[str, Any] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            _check_values(key, value)
        members = members_of(value)
        named = {key: value} if members is None else {f"{key}{i}": m for i, m in enumerate(members)}
        entries |= {without_wrappers(name): entry for name, entry in named.items()}
    return entries


def find_prefix(
    wanted: Mapping[str, Hashable], keys: Iterable[str], given: str | None, option: str
) -> str:
    """The prefix under which `keys` has the most of `wanted`, unless the user has `given` one.

    `wanted` maps each key to an identity, so that tied weights count once.
    """
    if not isinstance(given, str | None):
        raise InvalidType(f"`{option}` is a key such as 'model'; got {given!r}.")
    if given is not None:
        return given.removesuffix(".")
    found: defaultdict[str, set[Hashable]] = defaultdict(set)
    for parts in (key.split(".") for key in keys):
        for cut in range(len(parts)):
            if (suffix := ".".join(parts[cut:])) in wanted:
                found[".".join(parts[:cut])].add(wanted[suffix])
    counts = Counter({prefix: len(matches) for prefix, matches in found.items()})
    most = max(counts.values(), default=0)
    if counts[""] == most:
        return ""
    best = [prefix for prefix, count in counts.items() if count == most]
    if len(best) > 1:
        raise InvalidValue(
            f"The checkpoint has a match under each of {some(best)}. Pass `{option}`."
        )
    return best[0]


def is_adapter(key: str) -> bool:
    return not _ADAPTERS.isdisjoint(key.split("."))


def without_peft_wrappers(name: str) -> str:
    return _PEFT_WRAPPERS.sub("", name)


def without_base_layer(key: str) -> str:
    """A base weight's key as it was before PEFT adapted its layer. An adapter's stays."""
    return key if is_adapter(key) else re.sub(r"\.base_layer(?=\.)", "", key)


def _check_values(key: str, tensor: Tensor) -> None:
    if is_lazy(tensor):
        raise InvalidValue(f"{key!r} has no shape yet. Run the model once first.")
    if tensor.is_meta:
        raise InvalidValue(f"{key!r} is on the meta device. Call model.to_empty() first.")
    if tensor.layout != torch.strided:
        raise Unsupported(f"{key!r} is sparse. Make it dense, or a buffer that is not persistent.")
