"""`apply_fsdp`."""

import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from compat._errors import InvalidValue, Unsupported
from compat._hf.fsdp.plan import Incurable, Plan, Unit
from compat._hf.fsdp.tracing import Trace, trace
from compat._hf.fsdp.units import (
    as_argument,
    as_names,
    as_units,
    listed,
    require_unsharded,
    warn_of_untraced,
)
from compat._modules import is_packed, repeated_blocks


def apply_fsdp(
    model: nn.Module, *, units: Iterable[Any] | None = None, sample: Any = None, **options: Any
) -> list[Any]:
    """Shard the model in place with FSDP2, and return the names of the units below the model.

    By default each repeated block is a unit, and the model owns the rest, tied weights included.
    The plan is completed as by `fsdp_units`. `options`, such as `mesh`, go to `fully_shard`.
    """
    from torch.distributed.fsdp import fully_shard

    require_unsharded(model)
    ignored = set(options.get("ignored_params") or ())
    if packed := set(filter(is_packed, model.parameters())):  # frozen, and whole on every rank
        ignored = options["ignored_params"] = ignored | packed
    _require_shardable(model, ignored)
    planned = None if units is None else as_units(model, listed(units))
    traced = _trace_on_tokens(model) if sample is None else trace(model, sample)
    if planned is None:
        plan = _default_plan(model, traced, ignored)
    else:
        plan = Plan(model, planned, traced, ignored)
        plan.cure()
        warn_of_untraced(model, planned, traced)
    inner = [unit for unit in plan.units() if unit != (model,)]
    for unit in (*inner, (model,)):
        fully_shard(as_argument(unit), **options)
    _move_to_mesh(packed, options.get("mesh"))
    return as_names(model, inner)


def _move_to_mesh(parameters: Iterable[Tensor], mesh: Any) -> None:
    """FSDP2 moves only those that it shards."""
    device = mesh.device_type if mesh else "cuda" if torch.cuda.is_available() else "cpu"
    for parameter in parameters:
        if parameter.device.type not in (device, "meta"):
            parameter.data = parameter.to(device)


def _require_shardable(model: nn.Module, ignored: Collection[Tensor]) -> None:
    """What `fully_shard` would refuse only after it has sharded some units."""
    as_units(model, [model])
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
    """A block that shares weights, or is read from outside, is left to the model."""
    units: list[Unit] = [(block,) for block in repeated_blocks(model).values()]
    unfit = Plan(model, units, traced, ignored).splitting_ties()
    while True:
        units = [unit for unit in units if unit not in unfit]
        plan = Plan(model, units, traced, ignored)
        try:
            plan.cure()
        except Incurable as error:
            unfit = error.blamed.intersection(units)
            if not unfit:
                raise
        else:
            return plan


def _trace_on_tokens(model: nn.Module) -> Trace | None:
    """A few tokens are a sample for a language model. For any other, none can be made up."""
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
