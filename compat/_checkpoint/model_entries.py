"""A model's state by the keys that a checkpoint has, with nothing copied or pickled."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compat._checkpoint.te_tensors import members_of
from compat._errors import InvalidValue, Unsupported
from compat._handle import set_attribute
from compat._modules import unwrapped, without_wrappers
from compat._registry.te_scaling import has_extra_state


class TeModule(NamedTuple):
    """Stands in the place of its `_extra_state`."""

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
        entries |= {without_wrappers(name): each for name, each in named.items()}
    return entries


def _check_values(key: str, tensor: Tensor) -> None:
    if is_lazy(tensor):
        raise InvalidValue(f"{key!r} has no shape yet. Run the model once first.")
    if tensor.is_meta:
        raise InvalidValue(f"{key!r} is on the meta device. Call model.to_empty() first.")
    if tensor.layout != torch.strided:
        raise Unsupported(f"{key!r} is sparse. Make it dense, or a buffer that is not persistent.")
