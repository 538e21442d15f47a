"""An autograd function's `apply` shows `**kwargs`, but takes at most its `forward`'s keywords."""

import functools
from types import MethodType
from typing import Any, cast

_HOMES = ("torch.autograd.function", "torch._C")  # it is compiled code from torch 2.14


def is_autograd_apply(function: object) -> bool:
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, type) or getattr(function, "__name__", None) != "apply":
        return False
    definers = [base for base in owner.__mro__ if "apply" in vars(base)]
    return bool(definers) and definers[0].__module__ in _HOMES


def keyword_receivers(owner: Any) -> list[Any]:
    """The `forward` that gets the keywords of `owner.apply`, if this torch passes any on."""
    has_setup = owner.setup_context.__module__ not in _HOMES  # and so no `ctx`
    if not _passes_keywords(has_setup):
        return []
    return [owner.forward if has_setup else MethodType(owner.forward, owner)]


@functools.cache
def _passes_keywords(has_setup: bool) -> bool:
    """torch learnt to for each kind of function in a different release."""
    import torch

    class Classic(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: int) -> int:
            return value

    class WithSetup(torch.autograd.Function):
        @staticmethod
        def forward(value: int) -> int:
            return value

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None: ...

    try:
        cast(Any, WithSetup if has_setup else Classic).apply(value=0)  # which torch leaves untyped
    except TypeError:
        return False
    return True
