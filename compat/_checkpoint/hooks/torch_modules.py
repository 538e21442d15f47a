"""Lets torch's modules load what TE's have saved, and save quantised experts as values."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from compat._checkpoint.files.embedded import is_embedded
from compat._checkpoint.files.extra_state import KEY, decode_in_memory
from compat._checkpoint.fp8_state import Fp8State
from compat._checkpoint.te_tensors import dequantize, is_quantized
from compat._checkpoint.weights import values_off_gpu
from compat._handle import set_attribute
from compat._modules import is_packed

_LOAD = "_load_from_state_dict"


def hooks(module: nn.Module) -> dict[str, Any]:
    own = {_LOAD: partial(_load, module)}
    # Also where there is no such weight yet, since `use_experts` may come later.
    has_experts = any(each.ndim == 3 for each in module.parameters(recurse=False))
    return own | ({"_save_to_state_dict": partial(_save, module)} if has_experts else {})


def dequantize_parameters(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    for key in (prefix + name for name in module._parameters):
        if is_quantized(state.get(key)) and not is_packed(getattr(module, key[len(prefix) :])):
            state[key] = dequantize(state[key])


def _save(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    type(module)._save_to_state_dict(module, state, prefix, keep_vars)
    for key in (prefix + name for name in module._parameters if not keep_vars):
        if is_packed(state.get(key)):
            state[key] = values_off_gpu(state[key])


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    key = prefix + KEY
    if _takes_no_state(module) and isinstance(
        decode_in_memory(state.get(key), repr(key)), Fp8State | None
    ):
        state.pop(key, None)
    dequantize_parameters(module, state, prefix)
    type(module)._load_from_state_dict(module, state, prefix, *rest)


def _takes_no_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is nn.Module.set_extra_state


class _EveryLinear:
    """While any model has hooks, an `nn.Linear` ignores the one key that those hooks add."""

    def __init__(self) -> None:
        self._users = 0
        self._undo: Callable[[], None] = lambda: None

    def __enter__(self) -> None:
        if not self._users:
            earlier = vars(nn.Linear).get(_LOAD)

            def load(module: nn.Linear, state: Any, prefix: str, *rest: Any, **more: Any) -> None:
                if _takes_no_state(module) and is_embedded(state.get(prefix + KEY)):
                    del state[prefix + KEY]
                inherited = super(nn.Linear, module)._load_from_state_dict
                (partial(earlier, module) if earlier else inherited)(state, prefix, *rest, **more)

            self._undo = set_attribute(nn.Linear, _LOAD, load)
        self._users += 1

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            self._undo()


every_linear = _EveryLinear()
