"""Routes a call with a frozen signature to the function that is installed."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from compat._registry.locating import locate, require_package
from compat._registry.names import path_for
from compat._registry.symbols import resolve
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import Unsupported

Arguments = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class Route(NamedTuple):
    """How a frozen signature maps to the installed function."""

    names: tuple[str, ...]  # the current one, then any former one
    former_keywords: Mapping[str, str] = {}
    # For each parameter that only old releases require, how to compute it from the arguments.
    suppliers: Mapping[str, Callable[[Arguments], Any]] = {}
    # For the manual: the releases that honor a parameter, where the signatures would mislead.
    honored: Mapping[str, str] = {}

    @property
    def package(self) -> str:
        return str(path_for(self.names[0])).partition(".")[0]


class Adapted(NamedTuple):
    function: Callable[..., Any]
    route: Route
    defaults: Arguments


ADAPTED: dict[str, Adapted] = {}


def adapted(route: Route) -> Callable[[Function], Function]:
    """Register a function whose body translates its arguments, and passes them to `call`."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        ADAPTED[function.__name__] = Adapted(function, route, defaults)
        return function

    return register


def routed(route: Route) -> Callable[[Function], Function]:
    """Register a bare signature, and replace it with a function that calls upstream's."""

    def register(frozen: Function) -> Function:
        name, keys = frozen.__name__, tuple(inspect.signature(frozen).parameters)

        @functools.wraps(frozen)
        def function(*args: Any, **kwargs: Any) -> Any:
            frozen(*args, **kwargs)  # for Python's own errors; Dynamo cannot trace `bind`
            positional = {keys[at]: arg for at, arg in enumerate(args)}
            return _call(name, {**ADAPTED[name].defaults, **positional, **kwargs})

        return adapted(route)(cast(Function, function))

    return register


def call(name: str, /, **arguments: Any) -> Any:
    """Call the installed function. An argument that it lacks must have its default."""
    return _call(name, arguments)


def _call(name: str, arguments: Arguments) -> Any:
    _, route, defaults = ADAPTED[name]
    taken, required = _installed_parameters(name)
    passed = {key: make(arguments) for key, make in route.suppliers.items() if key in required}
    for key, value in arguments.items():
        if key in taken:
            passed[key] = value
        elif route.former_keywords.get(key) in taken:
            passed[route.former_keywords[key]] = value
        elif not _is_default(key, value, defaults[key]):
            raise refusal(name, f"has no argument {key!r}. Leave it at its default, or upgrade")
    return resolve(installed_name(name))(**passed)


def refusal(name: str, what: str) -> Unsupported:
    _, installed = require_package(name, ADAPTED[name].route.package)
    return Unsupported(f"{name} in {installed} {what}.")


def takes(name: str, keyword: str) -> bool:
    """Whether the installed function names this parameter."""
    return keyword in _installed_parameters(name)[0]


@constant_when_compiled
def installed_name(name: str) -> str:
    return _first_present(ADAPTED[name].route.names)


@functools.cache
def _first_present(names: tuple[str, ...]) -> str:
    return next((name for name in names[:-1] if locate(name)), names[-1])


@constant_when_compiled
def _installed_parameters(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return _parameters(resolve(installed_name(name)))


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of all parameters, and of the required ones."""
    parameters = inspect.signature(function).parameters
    required = (name for name, p in parameters.items() if p.default is p.empty)
    return tuple(parameters), tuple(required)


def _is_default(key: str, value: Any, default: Any) -> bool:
    if key == "quantization_params":  # None, or a None for each group
        return value is None or (isinstance(value, list | tuple) and all(q is None for q in value))
    return value is default or (isinstance(value, int | float) and value == default)
