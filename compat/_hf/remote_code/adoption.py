"""Finds the classes that were written for transformers 4, and gives them its behavior.

Each gets a mixin as its first base, which so comes between its code and that of transformers 5.
Stock classes, and custom ones written for 5, get none.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

from compat._hf.remote_code.configs import Config4
from compat._hf.remote_code.generation import Generation4, with_arguments_of_4
from compat._hf.remote_code.models import Model4, is_stock, with_missing_keys
from compat._registry.symbols import resolve
from compat._utils.handle import set_attribute

# A module that imports one of these cannot have been written for transformers 4.
_SINCE_5 = (
    "PreTrainedConfig",
    "RopeParameters",
    "capture_outputs",
    "maybe_autocast",
    "merge_with_config_defaults",
    "use_kernelized_func",
)
# Methods that old classes override, and that transformers 5 calls with other arguments.
_OVERRIDES = {
    "prepare_inputs_for_generation": with_arguments_of_4,
    "tie_weights": with_missing_keys,
}


def adopt_old_classes(changes: ExitStack) -> None:
    """Adopt those that exist, and those defined until `changes` is closed."""
    _watch(resolve("transformers.PretrainedConfig"), _adopt_config, changes)
    _watch(resolve("transformers.PreTrainedModel"), _adopt_model, changes)


def _watch(base: Any, adopt: Callable[[Any, ExitStack], None], changes: ExitStack) -> None:
    adopted = changes.enter_context(ExitStack())
    original = vars(base).get("__init_subclass__")

    def on_subclass(cls: Any, /, **keywords: Any) -> None:
        if original:
            original.__func__(cls, **keywords)
        else:
            super(base, cls).__init_subclass__(**keywords)
        if not is_stock(cls):
            adopt(cls, adopted)

    changes.callback(set_attribute(base, "__init_subclass__", classmethod(on_subclass)))
    for cls in sorted(set(_subclasses(base)), key=lambda cls: len(cls.__mro__)):
        if not is_stock(cls):
            adopt(cls, adopted)


def _adopt_config(cls: Any, changes: ExitStack) -> None:
    # A subclass of a stock model's config has 5's fields, whatever it was written for.
    if not _is_own_config(cls) or _needs_5(cls):
        return
    parents = (base for base in cls.__bases__ if _is_own_config(base) and not is_stock(base))
    if not all(issubclass(parent, Config4) for parent in parents):
        return
    code = inspect.unwrap(cls.__init__).__code__
    if code.co_filename != "<string>":
        if "rope_parameters" not in (*code.co_names, *code.co_varnames):
            _mix_in(cls, Config4, changes)
    # 5 has made it a dataclass. Unless it was meant as one, it must inherit its constructor.
    elif not (inspect.get_annotations(cls).keys() - {"model_type"} or "__post_init__" in vars(cls)):
        _mix_in(cls, Config4, changes)
        changes.callback(set_attribute(cls, "__init__", super(cls, cls).__init__))


def _is_own_config(cls: type) -> bool:
    return next(filter(is_stock, cls.__mro__), None) is resolve("transformers.PretrainedConfig")


def _adopt_model(cls: Any, changes: ExitStack) -> None:
    if not issubclass(cls, Model4) and not _is_old_model(cls):
        return
    _mix_in(cls, Model4, changes)
    if issubclass(cls, resolve("transformers.GenerationMixin")):
        _mix_in(cls, Generation4, changes, before=resolve("transformers.GenerationMixin"))
    for name, adapt in _OVERRIDES.items():
        method = vars(cls).get(name)
        if inspect.isfunction(method) and (adapted := adapt(method)) is not method:
            changes.callback(set_attribute(cls, name, adapted))


def _is_old_model(cls: Any) -> bool:
    if any(map(_is_model_for_5, takewhile(lambda base: not is_stock(base), cls.__mro__))):
        return False
    config = cls.config_class
    if isinstance(config, type) and _is_own_config(config) and not is_stock(config):
        return issubclass(config, Config4)
    # Its config says nothing. A program's own subclass of a stock model needs some other sign.
    is_remote = cls.__module__.startswith("transformers_modules.")
    takes_old_cache = not _own_parameters(cls).isdisjoint(("past_key_values", "cache_params"))
    return is_remote or takes_old_cache or bool(vars(cls).get("_tied_weights_keys"))


def _is_model_for_5(cls: type) -> bool:
    tied = vars(cls).get("_tied_weights_keys")
    return _needs_5(cls) or isinstance(tied, dict) or "cache" in _own_parameters(cls)


def _own_parameters(cls: type) -> set[str]:
    """Those of its `forward`, unless it inherits that."""
    forward = vars(cls).get("forward")
    return set(inspect.signature(forward).parameters if inspect.isfunction(forward) else ())


def _needs_5(cls: type) -> bool:
    imported = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    has_init = getattr(imported.get("init"), "__name__", None) == "transformers.initialization"
    return has_init or any(name in imported for name in _SINCE_5)


def _mix_in(cls: Any, mixin: type, changes: ExitStack, before: type = object) -> None:
    """Insert the mixin ahead of the first base that is a subclass of `before`."""
    if not issubclass(cls, mixin):
        bases = cls.__bases__
        at = next(at for at, base in enumerate(bases) if issubclass(base, before))
        cls.__bases__ = (*bases[:at], mixin, *bases[at:])
        changes.callback(setattr, cls, "__bases__", bases)


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
