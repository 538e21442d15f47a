"""Brings a built model in line with changed RoPE parameters.

Models work out more from them than `inv_freq`: DeepSeek's attention takes its scale from YaRN's.
So the decoder is built twice without weights, before and after, and what differs is carried over.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from compat._errors import Unsupported
from compat._hf.decoder import Decoder
from compat._modules import base_modules
from compat._skeleton import build_skeleton

_DERIVED = ("inv_freq", "scaling", "softmax_scale")
_PLAIN = (bool, int, float, str, list, tuple, dict, type(None))


def rebuild(decoder: Decoder, changed_config: Any, must_differ: bool) -> None:
    model = next((m for m in reversed(decoder.owners) if hasattr(m, "base_model_prefix")), None)
    if model is None:
        raise Unsupported(
            "The decoder is not a transformers model, so it cannot be built again. "
            "Set the parameters on its config, then build it."
        )
    _, before = _skeleton(model, decoder.config)
    config, after = _skeleton(model, changed_config)
    changes = {
        live: _changes(live, before[name], after[name], config)
        for name, live in base_modules(model).items()
        if name in before and name in after
    }
    if must_differ and not any(changes.values()):
        raise Unsupported(
            f"{type(model).__name__} ignores that change on this transformers: it builds the same "
            "rotary embedding. Upgrade, or leave those parameters alone."
        )
    for live, values in changes.items():
        for key, value in values.items():
            setattr(live, key, _placed_like(value, getattr(live, key, None)))


def _changes(live: nn.Module, before: nn.Module, after: nn.Module, config: Any) -> dict[str, Any]:
    # The config may have been changed since the model was built, so these are judged as they are.
    actual = {key: value for key, value in _state(live).items() if key.endswith(_DERIVED)}
    old, new = _state(before), _state(after)
    differing = {
        key: value
        for key, value in new.items()
        if not (_same(old.get(key), value) and _same(actual.get(key, value), value))
    }
    is_rotary = not live._parameters and not live._modules
    if not is_rotary or (not differing and type(before) is type(after)):
        return differing
    # All of it, so that what dynamic scaling has grown starts afresh too.
    has_variant = vars(after).get("config", config) is not config
    return {"__class__": type(after), **new, **({"config": after.config} if has_variant else {})}


def _skeleton(model: nn.Module, config: Any) -> tuple[Any, dict[str, nn.Module]]:
    config = copy.deepcopy(config)
    try:
        return config, base_modules(build_skeleton(model, config))
    except Exception as error:
        raise Unsupported(
            f"{type(model).__name__} cannot be built from its config with these RoPE parameters "
            f"({error!r}). Check them, or set them on the config and build the model from that."
        ) from error


def _state(module: nn.Module) -> dict[str, Any]:
    attributes = {
        key: value
        for key, value in vars(module).items()
        if not key.startswith("_") and key != "training"
        if isinstance(value, (*_PLAIN, Tensor)) or hasattr(value, "__globals__")  # a function
        if not hasattr(value, "__self__")
    }
    return attributes | dict(module._buffers)


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if old.is_meta or new.is_meta:
            return True
        return old.shape == new.shape and torch.allclose(old, new.to(old), 0, 0, True)
    if callable(old) and callable(new):  # each build makes its own closures
        return getattr(old, "__code__", old) is getattr(new, "__code__", new)
    return repr(old) == repr(new)


def _placed_like(value: Any, live: Any) -> Any:
    if isinstance(value, Tensor) and isinstance(live, Tensor):
        return value.to(live.device, live.dtype)
    return value
