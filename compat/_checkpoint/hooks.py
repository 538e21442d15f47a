"""`install_state_dict_hooks`.

They are methods set on each instance. torch's own hooks would come too late: a TE module with
quantised weights unpickles its `_extra_state` before them, and transformers calls
`set_extra_state` itself.
"""

import io
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._checkpoint import module_state, weights
from compat._checkpoint.files import embedded, extra_state
from compat._checkpoint.files.embedded import Embedded
from compat._checkpoint.files.limits import Budget, refusing
from compat._checkpoint.files.pickles import Reading
from compat._checkpoint.files.records import Interpreter
from compat._checkpoint.fp8_state import Fp8State
from compat._checkpoint.lazy import Lazy
from compat._checkpoint.te_tensors import as_quantized, dequantize, is_quantized, members_of
from compat._errors import InvalidValue
from compat._handle import Handle, set_attribute
from compat._modules import is_sharded, local_part, unwrapped
from compat._registry.te_scaling import has_extra_state, slot_counts

_MARK = "_compat_state_dict_hooks"


@dataclass(frozen=True)
class _Options:
    fp8_state: bool
    amax_history_len: int


def install_state_dict_hooks(
    model: nn.Module, *, fp8_state: bool = True, amax_history_len: int = 1024
) -> Handle:
    """Make the model's state dict plain tensors of fixed sizes, and its loading free of pickles.

    With `fp8_state=False` the state dict has the keys of the plain torch model and no others.
    `amax_history_len` is the longest history that there must be room for.
    """
    modules = list(unwrapped(model).modules())
    if type(amax_history_len) is not int or amax_history_len < 1:
        raise InvalidValue(
            f"amax_history_len must be a positive integer; got {amax_history_len!r}."
        )
    if any(_MARK in vars(module) for module in modules):
        raise InvalidValue("The model has these hooks already. Undo them before installing others.")
    options = _Options(bool(fp8_state), amax_history_len)
    with ExitStack() as stack:
        stack.callback(_let_linear_ignore_our_state())
        for module in modules:
            methods: dict[str, Callable[..., Any]] = {"_load_from_state_dict": _load_plain}
            if has_extra_state(module):
                methods = {
                    "get_extra_state": partial(_get_extra_state, options),
                    "set_extra_state": _set_extra_state,
                    "_save_to_state_dict": partial(_save, options),
                    "_load_from_state_dict": _load,
                }
            stack.callback(set_attribute(module, _MARK, True))
            for name, method in methods.items():
                stack.callback(set_attribute(module, name, partial(method, module)))
        return Handle(stack.pop_all().close)


def _get_extra_state(options: _Options, module: nn.Module) -> Tensor:
    slots = sum(slot_counts(module).values())
    if not (options.fp8_state and slots):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    own = {name: local_part(each) for name, each in module.named_parameters(recurse=False)}
    found = {k: weights.scale_of(as_quantized(v)) for k, v in own.items() if not v.is_meta}
    scales = {name: scale for name, scale in found.items() if scale}
    size = embedded.size_for(slots, options.amax_history_len)
    packed = embedded.pack(Embedded(module_state.state_of(module), scales), size)
    if len(packed) > size:
        raise InvalidValue(
            f"The amax history of a {type(module).__name__} is longer than the hooks have room "
            f"for, {options.amax_history_len}. Install them with the recipe's amax_history_len."
        )
    return packed


def _save(
    options: _Options, module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    type(module)._save_to_state_dict(module, state, prefix, keep_vars)
    extra = state.get(key := prefix + extra_state.KEY)
    if isinstance(extra, Tensor) and not extra.numel():
        del state[key]
    for name, weight in () if keep_vars else _te_weights(module).items():
        with torch.no_grad():
            shape, dtype = weight.shape, weight.dtype
            on_meta = torch.empty(shape, dtype=dtype, device="meta")
            state[prefix + name] = on_meta if weight.is_meta else dequantize(weight)


def _te_weights(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(recurse=False)
    return {k: each for k, each in named if is_quantized(each) or members_of(each) is not None}


def _contents(value: Any, name: str) -> Any:
    """Ours, or any of TE's forms, as an `Embedded`. Another library's comes back as it is."""
    if embedded.is_embedded(value):
        return embedded.unpack(value, name)
    data = value.getvalue() if isinstance(value, io.BytesIO) else value
    data = Lazy.of(data) if isinstance(data, Tensor) else data
    with refusing(name):
        state = extra_state.decode(data, Interpreter(Reading(Budget(0)), name))
    return Embedded(state, {}) if isinstance(state, Fp8State | None) else value


def _te_contents(value: Any, name: str) -> Embedded:
    if not isinstance(contents := _contents(value, name), Embedded):
        raise InvalidValue(
            f"{name} is not the state of a TE module. Take it out of the state dict."
        )
    return contents


def _restore(module: nn.Module, state: Fp8State | None, name: str) -> bool:
    fitting, note = module_state.plan_restoration(module, state, name)
    if fitting:
        module_state.restore(module, fitting)
    elif state and state.tensors:
        warnings.warn(f"{name}: {note}.", stacklevel=2)
    return bool(fitting)


def _set_extra_state(module: nn.Module, value: Any) -> None:
    name = f"A {type(module).__name__}'s {extra_state.KEY}"
    _restore(module, _te_contents(value, name).state, name)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    key = prefix + extra_state.KEY
    contents = _te_contents(state.get(key), repr(key))
    has_new_state = _restore(module, contents.state, key)
    given = {name: state.get(prefix + name) for name in module._parameters}
    written = {
        name: weight
        for name, weight in _te_weights(module).items()
        if not weight.is_meta and getattr(given[name], "shape", None) == weight.shape
    }
    for name, weight in written.items():
        _write(weight, state.pop(prefix + name), contents.weight_scales.get(name))
    for name, values in given.items():
        if name not in written and is_quantized(values):
            state[prefix + name] = dequantize(values)  # type: ignore[arg-type]
    state[key] = None
    # torch would copy into these again, and quantise them by the delayed scale.
    module._parameters.update(dict.fromkeys(written))
    try:
        type(module)._load_from_state_dict(module, state, prefix, *rest)
    finally:
        module._parameters.update(written)  # type: ignore[arg-type]
    if any(each is not None for each in given.values()):
        module_state.follow_new_weights(module, has_new_state)


def _write(weight: Tensor, values: Any, scale: float | None) -> None:
    if is_sharded(values) and is_sharded(weight):
        values = values.redistribute(placements=weight.placements)  # type: ignore[attr-defined]
        weight, values = local_part(weight), local_part(values)
    source = as_quantized(values) or Lazy.of(dequantize(values))
    weights.write(weight, source, scale)


def _load_plain(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """For a module of torch's that is given what one of TE's saved."""
    key = prefix + extra_state.KEY
    takes_none = type(module).set_extra_state is nn.Module.set_extra_state
    if takes_none and key in state and isinstance(_contents(state[key], repr(key)), Embedded):
        del state[key]
    for name in module._parameters:
        if is_quantized(state.get(prefix + name)):
            state[prefix + name] = dequantize(state[prefix + name])
    type(module)._load_from_state_dict(module, state, prefix, *rest)


_installations: list[None] = []
_undo_on_linear: list[Callable[[], None]] = []


def _let_linear_ignore_our_state() -> Callable[[], None]:
    """So that a model with no hooks can load the state of a hooked one."""
    if not _installations:
        earlier = vars(nn.Linear).get("_load_from_state_dict")

        def load(
            module: nn.Linear, state: dict[str, Any], prefix: str, *rest: Any, **more: Any
        ) -> None:
            key = prefix + extra_state.KEY
            takes_none = type(module).set_extra_state is nn.Module.set_extra_state
            if takes_none and embedded.is_embedded(state.get(key)):
                del state[key]
            (earlier or nn.Module._load_from_state_dict)(module, state, prefix, *rest, **more)

        _undo_on_linear.append(set_attribute(nn.Linear, "_load_from_state_dict", load))
    _installations.append(None)

    def undo() -> None:
        _installations.pop()
        if not _installations:
            _undo_on_linear.pop()()

    return undo
