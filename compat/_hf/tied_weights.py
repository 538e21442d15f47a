"""`fix_tied_weights`: transformers 4's list of tied names, as the dict that 5 reads."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import filterfalse
from typing import Any, TypeGuard

from torch import nn

from compat._utils.errors import InvalidType
from compat._utils.handle import Handle, set_attribute

_KEYS = "_tied_weights_keys"
_ALL_KEYS = "all_tied_weights_keys"  # missing where the code never calls `post_init`
_EXPAND = "get_expanded_tied_weights_keys"  # came with the dict


def fix_tied_weights(model_or_class: nn.Module | type[nn.Module]) -> Handle:
    """Let a model written for transformers 4 save and load on 5. No weight changes.

    A model that ties its embeddings fails in its constructor, so pass its class before that.
    """
    with ExitStack() as restore:
        if isinstance(model_or_class, nn.Module):
            _fix_model(model_or_class, restore)
        elif isinstance(model_or_class, type) and issubclass(model_or_class, nn.Module):
            _fix_class(model_or_class, restore)
        else:
            raise InvalidType(
                f"fix_tied_weights takes a transformers model or its class; got {model_or_class!r}."
            )
        return Handle(restore.pop_all().close)


def _fix_model(model: nn.Module, restore: ExitStack) -> None:
    models = [module for module in model.modules() if hasattr(type(module), _EXPAND)]
    for module in model.modules() if models else ():
        keys = vars(module).get(_KEYS, getattr(type(module), _KEYS, None))
        if _is_list(keys):
            restore.callback(set_attribute(module, _KEYS, _as_dict(keys, module)))
    for module in models:
        if not hasattr(module, _ALL_KEYS):
            restore.callback(set_attribute(module, _ALL_KEYS, _all_keys(module)))


def _fix_class(model_class: type[nn.Module], restore: ExitStack) -> None:
    if not hasattr(model_class, _EXPAND):
        return
    if _is_list(keys := getattr(model_class, _KEYS, None)):
        computed = _FromInstance(_KEYS, partial(_as_dict, keys), on_class=keys)
        restore.callback(set_attribute(model_class, _KEYS, computed))
        # transformers 4 tied by default, and so left the field out of the configs that it saved.
        config_class = getattr(model_class, "config_class", None)
        if config_class is not None and not hasattr(config_class, "tie_word_embeddings"):
            restore.callback(set_attribute(config_class, "tie_word_embeddings", True))
    restore.callback(set_attribute(model_class, _ALL_KEYS, _FromInstance(_ALL_KEYS, _all_keys)))


class _FromInstance:
    """A class attribute that needs the built model. It is computed on first use and cached."""

    def __init__(self, name: str, compute: Callable[[Any], Any], on_class: Any = None) -> None:
        self._name, self._compute, self._on_class = name, compute, on_class

    def __get__(self, model: nn.Module | None, _: type) -> Any:
        if model is None:
            return self._on_class
        return vars(model).setdefault(self._name, self._compute(model))


def _is_list(keys: object) -> TypeGuard[Iterable[str]]:
    return isinstance(keys, list | tuple | set)


def _all_keys(model: Any) -> Any:
    return getattr(model, _EXPAND)(all_submodels=True)


def _as_dict(patterns: Iterable[str], model: Any) -> dict[str, str]:
    """Map each listed parameter to the one that it shares a tensor with, or would if tied."""
    names: defaultdict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    head, embedding = (_weight(model, f"get_{end}_embeddings") for end in ("output", "input"))
    if head is not embedding and head in names and embedding in names:
        names[embedding] += names.pop(head)
    mapping, is_listed = {}, _matcher(patterns)
    for sharing in (sharing for sharing in names.values() if len(sharing) > 1):
        source = next(filterfalse(is_listed, sharing), sharing[0])
        mapping.update({name: source for name in sharing if name != source and is_listed(name)})
    return mapping


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A test for whether any pattern occurs in a name.

    Plain names go in a set: each layer may list its own, so trying them in turn is quadratic.
    """
    plain = {pattern for pattern in patterns if re.fullmatch(r"[\w.]+", pattern)}
    lengths = set(map(len, plain))
    regexes = [re.compile(pattern) for pattern in patterns if pattern not in plain]

    def is_listed(name: str) -> bool:
        parts = (name[at : at + size] for size in lengths for at in range(len(name) - size + 1))
        return not plain.isdisjoint(parts) or any(regex.search(name) for regex in regexes)

    return is_listed


def _weight(model: Any, getter: str) -> Any:
    try:
        return getattr(model, getter)().weight
    except (AttributeError, NotImplementedError):
        return None
