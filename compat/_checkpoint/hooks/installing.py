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
        raise InvalidValue(
            "The model has these hooks already. Undo them before installing others. A copy keeps "
            "its original's for good, so copy a model before it has any."
        )
    room = amax_history_len if fp8_state else None
    with ExitStack() as stack:
        stack.enter_context(torch_modules.every_linear)
        for module in modules:
            is_te = has_extra_state(module)
            hooks = te_modules.hooks(module, room) if is_te else torch_modules.hooks(module)
            for name, hook in (hooks | {_MARK: is_te}).items():
                stack.callback(set_attribute(module, name, hook))
        stack.enter_context(modules[0].register_state_dict_pre_hook(_check_modules))
        stack.enter_context(modules[0].register_load_state_dict_pre_hook(_check_modules))
        return Handle(stack.pop_all().close)


def _check_modules(model: nn.Module, *_: object) -> None:
    """A TE module that came later would pickle its state again, with nothing to show for it."""
    for name, module in model.named_modules():
        if has_extra_state(module) != vars(module).get(_MARK, False):
            raise InvalidValue(
                f"{name!r} was added or converted after install_state_dict_hooks. Undo the hooks, "
                "and install them again."
            )
