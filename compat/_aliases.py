"""`install_aliases`: makes other people's code run on releases that it was not written for."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from compat._environment.packages import load_package, load_te
from compat._registry.aliases import Aliases, alias_te_names
from compat._registry.locating import require_package
from compat._registry.transformers_aliases import alias_transformers_names, is_past_transformers_4
from compat._utils.errors import InvalidType, InvalidValue, did_you_mean


def _nothing() -> Aliases:
    return Aliases(lambda: None, (), {})


def _install_te() -> Aliases:
    if load_te().state == "absent":
        return _nothing()
    require_package("install_aliases", "transformer_engine")
    return alias_te_names()


def _install_transformers() -> Aliases:
    if load_package("transformers").state == "absent":
        return _nothing()
    require_package("install_aliases", "transformers")
    if not is_past_transformers_4():
        return _nothing()
    if load_package("torch").state == "absent":  # tokenizers work without it
        return alias_transformers_names({})

    from compat._hf.remote_code.adoption import adopt_old_classes
    from compat._hf.remote_code.functions import REBUILT, restore_functions

    with ExitStack() as changes:
        restore_functions(changes)
        adopt_old_classes(changes)
        names = changes.enter_context(alias_transformers_names(REBUILT))
        return Aliases(changes.pop_all().close, names.added, names.left_out)


_INSTALLERS: dict[str, Callable[[], Aliases]] = {
    "transformer_engine": _install_te,
    "transformers": _install_transformers,
}
# Several libraries may ask for a package's aliases, which stay until the last has undone its call.
_holders: dict[str, list[Aliases]] = defaultdict(list)  # the same object, once for each call
_changing = threading.RLock()


def install_aliases(*, packages: str | Iterable[str] = ("transformer_engine",)) -> Aliases:
    """Make TE's moved names import, or code written for transformers 4 run on 5.

    Does nothing for a package that is absent, and raises for one that is broken.
    """
    added: list[str] = []
    left_out: dict[str, str] = {}
    with _changing, ExitStack() as releases:
        for package in _checked(packages):
            holders = _holders[package]
            shared = holders[0] if holders else _INSTALLERS[package]()
            holders.append(shared)
            releases.callback(_release, holders)
            added += shared.added
            left_out |= shared.left_out
        return Aliases(releases.pop_all().close, tuple(added), left_out)


def _release(holders: list[Aliases]) -> None:
    with _changing:
        shared = holders.pop()
        if not holders:
            shared.undo()


def _checked(packages: Any) -> list[str]:
    is_several = isinstance(packages, Iterable) and not isinstance(packages, str)
    names = list(packages) if is_several else [packages]
    for name in names:
        if not isinstance(name, str):
            raise InvalidType(f"`packages` takes names, such as ['transformers']; got {name!r}.")
        if name not in _INSTALLERS:
            raise InvalidValue(
                f"There are no aliases for {name!r}.{did_you_mean(name, _INSTALLERS)} "
                f"`packages` takes any of {list(_INSTALLERS)}."
            )
    return list(dict.fromkeys(names))
