"""Carries a frozen signature's arguments to the installed callable, by its own signature."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from compat._errors import Unsupported
from compat._registry.compiling import constant_when_compiled
from compat._registry.locating import locate, require_package
from compat._registry.names import path_for
from compat._registry.symbols import resolve

Arguments = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Route(NamedTuple):
    names: tuple[str, ...]  # the present one, then any former one
    former_keywords: Mapping[str, str] = {}
    # Makes, from the arguments, each parameter that only old releases require.
    suppliers: Mapping[str, Callable[[Arguments], Any]] = {}


class Adapted(NamedTuple):
    function: Callable[..., Any]
    route: Route
    defaults: Arguments


ADAPTED: dict[str, Adapted] = {}


def adapted(route: Route) -> Callable[[_Function], _Function]:
    """Gives its body to a function that has only a signature and a docstring."""

    def register(frozen: _Function) -> _Function:
        name, parameters = frozen.__name__, inspect.signature(frozen).parameters
        defaults = {key: each.default for key, each in parameters.items()}
        keys = tuple(parameters)

        @functools.wraps(frozen)
        def function(*args: Any, **kwargs: Any) -> Any:
            frozen(*args, **kwargs)  # for Python's own errors; Dynamo cannot trace `bind`
            return _call(
                name, {**defaults, **{keys[at]: arg for at, arg in enumerate(args)}, **kwargs}
            )

        ADAPTED[name] = Adapted(function, route, defaults)
        return cast(_Function, function)

    return register


def installed(name: str) -> Callable[..., Any]:
    upstream: Callable[..., Any] = resolve(_installed_name(name))
    return upstream


def _call(name: str, arguments: Arguments) -> Any:
    _, route, defaults = ADAPTED[name]
    taken, required = _installed_parameters(name)
    passed = {key: make(arguments) for key, make in route.suppliers.items() if key in required}
    for key, value in arguments.items():
        if key in taken:
            passed[key] = value
        elif route.former_keywords.get(key) in taken:
            passed[route.former_keywords[key]] = value
        elif not _asks_for_nothing(key, value, defaults[key]):
            raise refusal(name, f"has no argument {key!r}. Leave it at its default")
    return installed(name)(**passed)


def refusal(name: str, what: str) -> Unsupported:
    package = str(path_for(ADAPTED[name].route.names[0])).partition(".")[0]
    return Unsupported(f"{name} in {require_package(name, package)[1]} {what}, or upgrade.")


@constant_when_compiled
def _installed_name(name: str) -> str:
    return _first_present(ADAPTED[name].route.names)


@functools.cache
def _first_present(names: tuple[str, ...]) -> str:
    return next((name for name in names[:-1] if locate(name)), names[-1])


@constant_when_compiled
def _installed_parameters(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return _parameters(installed(name))


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of all, and of those with no default."""
    parameters = inspect.signature(function).parameters
    required = (name for name, each in parameters.items() if each.default is each.empty)
    return tuple(parameters), tuple(required)


def _asks_for_nothing(key: str, value: Any, default: Any) -> bool:
    if key == "quantization_params":  # None, or a None for each group
        return value is None or (isinstance(value, list | tuple) and all(e is None for e in value))
    return value is default or (isinstance(value, int | float) and value == default)
