"""`install_state_dict_hooks`."""

from contextlib import ExitStack

from torch import nn

from compat._checkpoint.hooks import te_modules, torch_modules
from compat._errors import InvalidValue
from compat._handle import Handle, set_attribute
from compat._modules import unwrapped
from compat._registry.te_scaling import has_extra_state

_MARK = "_compat_state_dict_hooks"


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
    room = amax_history_len if fp8_state else None
    with ExitStack() as stack:
        stack.enter_context(torch_modules.every_linear)
        for module in modules:
            is_te = has_extra_state(module)
            hooks = te_modules.hooks(module, room) if is_te else torch_modules.hooks(module)
            for name, hook in (hooks | {_MARK: True}).items():
                stack.callback(set_attribute(module, name, hook))
        return Handle(stack.pop_all().close)
