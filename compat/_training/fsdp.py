"""`fsdp_units` and `apply_fsdp`: choose FSDP2 units that work for the model, and shard it."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from compat._training.fsdp_plan import Plan, Trace, Unfixable, Unit, trace
from compat._utils.distributed import (
    is_fsdp_unit,
    is_sharded,
    local_shard,
    placed_like,
    sharded_like,
)
from compat._utils.errors import InvalidType, InvalidValue, Unsupported, did_you_mean
from compat._utils.modules import (
    HAS_QUANTIZED_SHARDS,
    has_forward,
    is_quantized_weight,
    repeated_blocks,
    unwrapped,
)


def fsdp_units(model: nn.Module, units: Iterable[Any], sample: Any) -> list[Any]:
    """The planned units and those that a forward on `sample` shows are needed, innermost first.

    A unit is a module, its name, or a list of them that share weights. The result has names if
    the plan has. Pass each to `fully_shard` in order, then the model.
    """
    _require_unsharded(model)
    given = _as_list(units)
    plan = _given_plan(model, _as_units(model, given), trace(model, sample), set())
    by_name = bool(given) and all(isinstance(m, str) for unit in given for m in _members(unit))
    return _as_names(model, plan.units()) if by_name else [_as_argument(u) for u in plan.units()]


def apply_fsdp(
    model: nn.Module, *, units: Iterable[Any] | None = None, sample: Any = None, **options: Any
) -> list[Any]:
    """Shard the model in place with FSDP2, and return the names of the units below the model.

    By default each repeated block is a unit, and the model owns the rest, tied weights included.
    The plan is completed as by `fsdp_units`. `options`, such as `mesh`, go to `fully_shard`.
    """
    from torch.distributed.fsdp import fully_shard

    _require_unsharded(model)
    quantized = set[Tensor](filter(is_quantized_weight, model.parameters()))
    options |= _options_for(quantized, options) if quantized else {}
    ignored = set(options.get("ignored_params") or ())
    _require_shardable(model, ignored)
    planned = None if units is None else _as_units(model, _as_list(units))
    traced = _trace_on_tokens(model) if sample is None else trace(model, sample)
    if planned is None:
        plan = _default_plan(model, traced, ignored)
    else:
        plan = _given_plan(model, planned, traced, ignored)
    packed = quantized - ignored
    holders = [m for m in model.modules() if not packed.isdisjoint(m.parameters(recurse=False))]
    inner = [unit for unit in plan.units() if unit != (model,)]
    for unit in (*inner, (model,)):
        fully_shard(_as_argument(unit), **options)
    _move_to_mesh(quantized & ignored, options.get("mesh"))
    for module in holders:
        vars(module)[HAS_QUANTIZED_SHARDS] = True
        module.register_load_state_dict_pre_hook(fit_to_shards)
    return _as_names(model, inner)


def _options_for(quantized: set[Tensor], options: dict[str, Any]) -> dict[str, Any]:
    """What must change in `fully_shard`'s options, since quantized weights shard only by expert."""
    mesh, ranks = options.get("mesh"), options.get("reshard_after_forward")
    ignored = set(options.get("ignored_params") or ())
    if type(ranks) is int and torch.distributed.is_initialized() and not quantized <= ignored:
        size = mesh.size(-1) if mesh else torch.distributed.get_world_size()
        if ranks not in (1, size):
            warnings.warn(
                f"FSDP2 cannot reshard a quantized weight to {ranks} ranks, so each rank keeps "
                "those whole. To shard them, pass reshard_after_forward=True or False.",
                stacklevel=3,
            )
            return {"ignored_params": ignored | quantized}
    if place := options.get("shard_placement_fn"):
        return {"shard_placement_fn": lambda p: None if is_quantized_weight(p) else place(p)}
    return {}


def fit_to_shards(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Let `load_state_dict` take a quantized weight whole, and never assign it another format."""
    for name, parameter in module.named_parameters(recurse=False):
        saved, own = state.get(prefix + name), local_shard(parameter)
        if not (isinstance(saved, Tensor) and is_sharded(parameter) and is_quantized_weight(own)):
            continue
        saved = saved if is_sharded(saved) else placed_like(parameter, saved.detach())
        # Ranks must agree on the format, though a broadcast leaves codes only on the first.
        if metadata.get("assign_to_params_buffers") and saved.shape == parameter.shape:
            local = local_shard(saved)
            own = torch.empty_like(own, dtype=local.dtype, device=local.device).copy_(local)
            saved = sharded_like(parameter, own).to(local.device)
        state[prefix + name] = saved


def _given_plan(
    model: nn.Module, units: list[Unit], traced: Trace | None, ignored: set[Tensor]
) -> Plan:
    """Complete the user's units, and warn of those that train and that the sample never ran."""
    plan = Plan(model, units, traced, ignored)
    plan.fix()
    idle = [
        unit
        for unit in units
        if traced and traced.called.isdisjoint(unit)
        if any(parameter.requires_grad for module in unit for parameter in module.parameters())
    ]
    if idle:
        warnings.warn(
            f"The sample never runs {len(idle)} of the planned units, such as "
            f"{_as_names(model, idle[:1])[0]!r}, so the plan is unchecked for the inputs that do. "
            "Pass a `sample` with all that training has, such as images and labels, or freeze "
            "what it does not use.",
            stacklevel=3,
        )
    return plan


def _require_unsharded(model: nn.Module) -> None:
    has_shards = any(map(is_sharded, unwrapped(model).parameters()))
    if has_shards and any(map(is_fsdp_unit, model.modules())):
        raise Unsupported("The model is under FSDP2 already. Plan its units before sharding it.")


def _as_list(units: Iterable[Any]) -> list[Any]:
    is_one = isinstance(units, str) or (isinstance(units, nn.Module) and has_forward(units))
    if is_one or not isinstance(units, Iterable):
        raise InvalidType(
            f"`units` takes a list of modules or names, not a {type(units).__name__}."
        )
    return list(units.values() if isinstance(units, nn.ModuleDict) else units)


def _as_units(model: nn.Module, given: list[Any]) -> list[Unit]:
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


def _as_names(model: nn.Module, units: list[Unit]) -> list[Any]:
    names = {module: name for name, module in model.named_modules()}
    return [_as_argument(tuple(names[module] for module in unit)) for unit in units]


def _as_argument(unit: tuple[Any, ...]) -> Any:
    """A unit as `fully_shard` takes it: one module, or a list."""
    return unit[0] if len(unit) == 1 else list(unit)


def _members(unit: Any) -> list[Any]:
    return list(unit) if isinstance(unit, list | tuple) else [unit]


def _move_to_mesh(parameters: Iterable[Tensor], mesh: Any) -> None:
    """Move ignored parameters to the mesh's device. FSDP2 moves only those that it shards."""
    device = mesh.device_type if mesh else "cuda" if torch.cuda.is_available() else "cpu"
    for parameter in parameters:
        if parameter.device.type not in (device, "meta"):
            parameter.data = parameter.to(device)


def _require_shardable(model: nn.Module, ignored: Collection[Tensor]) -> None:
    """Refuse up front what `fully_shard` would refuse after it has sharded some units."""
    _as_units(model, [model])
    for name, parameter in model.named_parameters():
        if parameter not in ignored and not (parameter.ndim and parameter.is_contiguous()):
            raise Unsupported(
                f"FSDP2 cannot shard {name!r}, which is a scalar or is not contiguous. "
                "Give it one dimension and call .contiguous(), or pass it in ignored_params."
            )
    if not torch.distributed.is_initialized():
        raise InvalidValue(
            "apply_fsdp needs a process group. Call torch.distributed.init_process_group first."
        )


def _default_plan(model: nn.Module, traced: Trace | None, ignored: Collection[Tensor]) -> Plan:
    """One unit for each repeated block, except blocks with weights shared or used outside."""
    units: list[Unit] = [(block,) for block in repeated_blocks(model).values()]
    unfit = Plan(model, units, traced, ignored).units_that_split_ties()
    while True:
        units = [unit for unit in units if unit not in unfit]
        plan = Plan(model, units, traced, ignored)
        try:
            plan.fix()
        except Unfixable as error:
            unfit = error.blamed.intersection(units)
            if not unfit:
                raise
        else:
            return plan


def _trace_on_tokens(model: nn.Module) -> Trace | None:
    """Trace a language model on dummy tokens. None for any other model."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    device = next(model.parameters()).device
    if device.type == "meta":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dummies: Any = model.dummy_inputs
    inputs = {name: value.to(device) for name, value in dummies.items()}
    with suppress(InvalidValue):  # a loss can read parameters too, if these labels suit it
        return trace(model, inputs | {"labels": inputs["input_ids"]})
    try:
        return trace(model, inputs)
    except InvalidValue as error:
        warnings.warn(
            f"apply_fsdp leaves its plan unchecked, since the model fails on made-up tokens: "
            f"{error.__cause__!r}. Pass a real batch as `sample`.",
            stacklevel=3,
        )
        return None
