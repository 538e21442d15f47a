"""`fsdp_units`, and the forms in which users give and get units."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from compat._errors import InvalidType, InvalidValue, Unsupported, did_you_mean
from compat._hf.fsdp.plan import Plan, Unit
from compat._hf.fsdp.tracing import Trace, trace
from compat._modules import has_forward, unwrapped
from compat._sharding import is_fsdp_unit, is_sharded


def fsdp_units(model: nn.Module, units: Iterable[Any], sample: Any) -> list[Any]:
    """The planned units and those that a forward on `sample` shows are needed, innermost first.

    A unit is a module, its name, or a list of them that share weights. The result has names if
    the plan has. Pass each to `fully_shard` in order, then the model.
    """
    require_unsharded(model)
    given = listed(units)
    planned, traced = as_units(model, given), trace(model, sample)
    plan = Plan(model, planned, traced)
    plan.cure()
    warn_of_untraced(model, planned, traced)
    by_name = bool(given) and all(isinstance(m, str) for unit in given for m in _members(unit))
    return as_names(model, plan.units()) if by_name else [as_argument(u) for u in plan.units()]


def warn_of_untraced(model: nn.Module, planned: list[Unit], traced: Trace | None) -> None:
    """Warn of planned units that train, and that the sample never ran."""
    if traced is None:
        return
    idle = [
        unit
        for unit in planned
        if traced.called.isdisjoint(unit)
        and any(parameter.requires_grad for module in unit for parameter in module.parameters())
    ]
    if idle:
        warnings.warn(
            f"The sample never runs {len(idle)} of the planned units, such as "
            f"{as_names(model, idle[:1])[0]!r}, so the plan is unchecked for the inputs that do. "
            "Pass a `sample` with all that training has, such as images and labels, or freeze "
            "what it does not use.",
            stacklevel=3,
        )


def require_unsharded(model: nn.Module) -> None:
    has_shards = any(map(is_sharded, unwrapped(model).parameters()))
    if has_shards and any(map(is_fsdp_unit, model.modules())):
        raise Unsupported("The model is under FSDP2 already. Plan its units before sharding it.")


def listed(units: Iterable[Any]) -> list[Any]:
    is_one = isinstance(units, str) or (isinstance(units, nn.Module) and has_forward(units))
    if is_one or not isinstance(units, Iterable):
        raise InvalidType(
            f"`units` takes a list of modules or names, not a {type(units).__name__}."
        )
    return list(units.values() if isinstance(units, nn.ModuleDict) else units)


def as_units(model: nn.Module, given: list[Any]) -> list[Unit]:
    modules = dict(model.named_modules(remove_duplicate=False))
    names = {module: name for name, module in modules.items()}

    def find(member: object) -> nn.Module:
        if isinstance(member, str) and member not in modules:
            raise InvalidValue(
                f"The model has no module {member!r}.{did_you_mean(member, modules)} "
                "Give full names, as model.named_modules() has them."
            )
        module = modules[member] if isinstance(member, str) else member
        if not isinstance(module, nn.Module) or module not in names:
            raise InvalidValue(
                f"A {type(module).__name__} among the units is no module of the model."
            )
        if not has_forward(module):
            raise InvalidValue(
                f"{names[module]!r} has no forward, so FSDP2 could never gather it. "
                "List its members instead."
            )
        return module

    units = list(dict.fromkeys(tuple(map(find, _members(unit))) for unit in given))
    for module, count in Counter(module for unit in units for module in unit).items():
        if count > 1:
            raise InvalidValue(f"{names[module]!r} is in {count} units. Keep it in one.")
    return units


def as_names(model: nn.Module, units: list[Unit]) -> list[Any]:
    names = {module: name for name, module in model.named_modules()}
    return [as_argument(tuple(names[module] for module in unit)) for unit in units]


def as_argument(unit: tuple[Any, ...]) -> Any:
    return unit[0] if len(unit) == 1 else list(unit)


def _members(unit: Any) -> list[Any]:
    return list(unit) if isinstance(unit, list | tuple) else [unit]
