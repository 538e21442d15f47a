"""`disable_input_dtype_casting`, for our adapters and for PEFT's tuners.

Many tuners cast with a bare `x.to(dtype)` that no flag governs. So while a tuner layer runs, a
torch function mode follows its input and declines the casts that PEFT's own code makes of it.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from compat._registry.symbols import resolve
from compat._utils.errors import InvalidType
from compat._utils.handle import set_attribute
from compat._utils.modules import unwrapped
from compat._utils.wrapping import wrap_forward

_FLAG = "cast_input_dtype_enabled"  # PEFT's name, which our adapters obey too

# The casts that stay, by the module that makes them.
NEEDED_CASTS = {
    "peft.tuners.c3a.layer": "its FFT takes no BF16, and FP16 only at some sizes",
}

_innermost: "ContextVar[_DeclineCasts | None]" = ContextVar("innermost", default=None)


@contextmanager
def disable_input_dtype_casting(model: nn.Module) -> Iterator[None]:
    """Inside, the model's adapters take their input in its own dtype, as autocast allows."""
    tuner = resolve("peft.tuners.tuners_utils.BaseTunerLayer") if "peft" in sys.modules else ()
    with ExitStack() as restore:
        for module in unwrapped(model).modules():
            restore.callback(set_attribute(module, _FLAG, False))
            if isinstance(module, tuner):
                restore.callback(wrap_forward(module, _without_casts))
                if (base := module._modules.get("base_layer")) is not None:
                    restore.callback(wrap_forward(base, _following_output))
        yield


def cast_input(layer: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The one place where our adapters cast their input."""
    if x.dtype == dtype:
        return x
    if getattr(layer, _FLAG, True):
        return x.to(dtype)
    if not torch.is_autocast_enabled(x.device.type):
        raise InvalidType(
            f"Input casting is disabled, and a {dtype} adapter cannot take a {x.dtype} input. "
            "Run it under torch.autocast, or give the adapter the input's dtype."
        )
    return x


def _without_casts(
    layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():  # Dynamo would hide which code makes a cast
        return torch.compiler.disable(_without_casts)(layer, forward, *args, **kwargs)
    mode = _DeclineCasts(_carried_by(next(iter((*args, *kwargs.values())), None)))
    token = _innermost.set(mode)
    try:
        with mode:
            return forward(*args, **kwargs)
    finally:
        _innermost.reset(token)


def _following_output(
    _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """For tuners such as RoAd and Shadow, the input is what the base layer returns."""
    output = forward(*args, **kwargs)
    if mode := _innermost.get():
        mode.follow(_carried_by(output))
    return output


class _DeclineCasts(TorchFunctionMode):
    """Follows the input, and what is made from it alone, such as its dropout or a reshape."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._dtypes = {tensor.dtype for tensor in inputs}
        self._followed = WeakIdKeyDictionary(dict.fromkeys(inputs))

    def follow(self, tensors: list[Tensor]) -> None:
        # A tensor of another dtype is a result, which the tuner must be free to cast back.
        for tensor in tensors:
            if tensor.dtype in self._dtypes:
                self._followed[tensor] = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (args and isinstance(x := args[0], Tensor) and x in self._followed):
            return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.type_as) and _may_be_declined(sys._getframe(1)):
            result = x.to(func(x.new_empty(0), *args[1:], **kwargs).device)
        else:
            result = func(*args, **kwargs)
            if any(arg not in self._followed for arg in _floating((*args, *kwargs.values()))):
                return result
        self.follow(_floating([result]))
        return result


def _may_be_declined(caller: FrameType) -> bool:
    """Whether PEFT makes this cast. A base layer's own casts, as a quantized one makes, stay."""
    while caller.f_code.co_name == "__torch_function__" and caller.f_back:
        caller = caller.f_back
    module = str(caller.f_globals.get("__name__"))
    return module.startswith("peft.") and module not in NEEDED_CASTS


def _carried_by(value: Any) -> list[Tensor]:
    """A tensor, the first of a tuple, or the fields of an object such as Shadow's carrier."""
    if isinstance(value, Tensor | tuple):
        return _floating(value[:1] if isinstance(value, tuple) else [value])
    return _floating(getattr(value, "__dict__", {}).values())


def _floating(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
