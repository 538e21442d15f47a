"""Lets `torch.compile` call the registry, which it could not trace."""

from collections.abc import Callable
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does, without importing torch."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
