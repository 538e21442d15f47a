"""`low_memory_resume`: loads a model and its optimizer, one tensor at a time."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compat._checkpoint.io.entries import Entries, is_tensor, nested, under, with_tensors_read
from compat._checkpoint.io.opening import PathLike, open_checkpoint
from compat._checkpoint.keys import find_prefix
from compat._checkpoint.load_checks import describe_overflow, overflow_warning
from compat._checkpoint.loading import LoadReport, ModelLoad
from compat._te.objects import is_te
from compat._te.tensors import as_quantized
from compat._utils.distributed import is_sharded, local_shard, reshard, shard_of, sharded_like
from compat._utils.errors import InvalidType, InvalidValue, Unsupported, some
from compat._utils.lazy import Lazy
from compat._utils.modules import unwrapped, without_wrappers

_FIRST_GROUP = "param_groups.0.params"
# Other states, such as Adafactor's, have shapes of their own.
_SHAPED_AS_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "master_param", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev"),
}


def low_memory_resume(
    model: nn.Module,
    optimizer: Optimizer,
    path: PathLike,
    *,
    strict: bool = True,
    prefix: str | None = None,
    optimizer_path: PathLike | None = None,
    optimizer_prefix: str | None = None,
    fnuz: bool | None = None,
    allow: str | Iterable[str] = (),
) -> LoadReport:
    """Restore a model and its optimizer through the CPU, so that the GPU never holds either twice.

    The checkpoint is a nested state with both state dicts in it, under any keys, unless the
    optimizer's is at `optimizer_path`. The rest is as for `load_checkpoint`.
    """
    if not isinstance(optimizer, Optimizer):
        raise InvalidType(f"Pass a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    reshard(model)
    opened = open_checkpoint(path, fnuz, allow)
    saved = opened.entries
    if optimizer_path is not None:
        saved = open_checkpoint(optimizer_path, fnuz, allow).entries
    found = find_prefix({_FIRST_GROUP: 0}, saved, optimizer_prefix, "optimizer_prefix")
    optimizer_load = _OptimizerLoad(model, optimizer, under(saved, found))
    if optimizer_path is None:
        others = {key: entry for key, entry in saved.items() if not key.startswith(f"{found}.")}
        opened = opened._replace(entries=others)
    model_load = ModelLoad(model, opened, strict, prefix)
    overflows = {f"{found}.{key}".lstrip("."): why for key, why in optimizer_load.overflows.items()}
    model_load.report.converted.update(overflows)
    for message in (*model_load.warnings, *overflow_warning(overflows)):
        warnings.warn(message, stacklevel=2)
    model_load.apply()
    optimizer_load.apply()
    return model_load.report


class _OptimizerLoad:
    """A planned load. Building it runs every check, and only `apply` changes the optimizer."""

    def __init__(self, model: nn.Module, optimizer: Any, entries: Entries) -> None:
        if _FIRST_GROUP not in entries:
            raise InvalidValue(
                "The checkpoint holds no optimizer there. Save optimizer.state_dict() beside the "
                "model's, or restore the model alone with load_checkpoint."
            )
        self._optimizer, self._is_fused = optimizer, is_te(optimizer, "FusedAdam")
        self._groups = list(with_tensors_read(nested(under(entries, "param_groups"))))
        self._parameters = [param for group in optimizer.param_groups for param in group["params"]]
        if {*map(id, self._parameters)} - {*map(id, model.parameters())}:
            raise Unsupported(
                "The optimizer holds parameters that the model does not, such as master copies, "
                "and they would keep their old values. Pass a module that holds them all."
            )
        self._states = self._by_position(under(entries, "state"), self._positions(model))
        self.overflows: dict[str, str] = {}  # by key, in words
        for position, state in self._states.items():
            self._check_state(self._parameters[position], state)
            self._find_overflows(position, with_tensors_read(state))  # reading verifies it
        self._check_class()

    def apply(self) -> None:
        optimizer = self._optimizer
        sizes = (len(group["params"]) for group in optimizer.param_groups)
        # Ranges, since torch searches these for every tensor of the state.
        positions = starmap(range, pairwise(accumulate(sizes, initial=0)))
        groups = [
            {name: _on_device_of(value, own.get(name)) for name, value in saved.items()}
            | {"params": next(positions)}
            for saved, own in zip(self._groups, optimizer.param_groups, strict=True)
        ]
        optimizer.state.clear()  # the old state makes room for the new
        if not self._is_fused:
            states = {position: self._read_state(position) for position in self._states}
            optimizer.load_state_dict({"state": states, "param_groups": groups})
            return
        # Its own `load_state_dict` would first put a whole copy on the GPU.
        optimizer.load_state_dict({"state": {}, "param_groups": groups})
        for group in optimizer.param_groups if optimizer.capturable else ():
            if isinstance(group.get("step"), Tensor):
                group["step"] = group["step"].to(group["params"][0].device)
        for position, state in self._states.items():
            parameter = self._parameters[position]
            for name, entry in state.items():
                values = entry.read()
                values = values if values.dtype == torch.int16 else values.float()
                if is_sharded(parameter):
                    values = shard_of(parameter, values)
                if optimizer.name_to_dtype_map[name] != torch.float32:  # scaled by a kernel
                    values = values.to(parameter.device)
                optimizer.set_scaled_state(parameter, name, values)
        optimizer.register_step_pre_hook(_TransposeCheck())

    def _find_overflows(self, position: int, state: Any) -> None:
        """Note values that overflow when torch casts them to the parameter's dtype."""
        parameter = self._parameters[position]
        if self._is_fused or not parameter.is_floating_point():  # FusedAdam scales them
            return
        for name, values in state.items():
            is_cast = name != "step" and isinstance(values, Tensor)
            if is_cast and (overflow := describe_overflow(Lazy.of(values), parameter.dtype)):
                self.overflows[f"state.{position}.{name}"] = overflow

    def _positions(self, model: nn.Module) -> dict[str, int]:
        """Map each saved parameter's number, or its name from `get_state_dict`, to a position."""
        own_groups = self._optimizer.param_groups
        if not all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in self._groups):
            raise InvalidValue("The saved optimizer's groups list no parameters. Save it again.")
        saved_sizes = [len(group["params"]) for group in self._groups]
        own_sizes = [len(group["params"]) for group in own_groups]
        if saved_sizes != own_sizes:
            raise InvalidValue(
                f"The saved optimizer has groups of {saved_sizes} parameters, and this one of "
                f"{own_sizes}. Build it as it was saved."
            )
        saved = [key for group in self._groups for key in group["params"]]
        if not all(isinstance(key, str) for key in saved):
            return {str(key): position for position, key in enumerate(saved)}
        places = {id(param): position for position, param in enumerate(self._parameters)}
        named = unwrapped(model).named_parameters(remove_duplicate=False)
        by_name = {without_wrappers(name): places[id(p)] for name, p in named if id(p) in places}
        if unknown := [name for name in saved if name not in by_name]:
            raise InvalidValue(f"This optimizer lacks {some(unknown)}. Build it as it was saved.")
        group_of = [index for index, size in enumerate(own_sizes) for _ in range(size)]
        if moved := [n for i, n in enumerate(saved) if group_of[by_name[n]] != group_of[i]]:
            raise InvalidValue(
                f"This optimizer has {some(moved)} in another group. Give it the groups in the "
                "saved order."
            )
        return {name: by_name[name] for name in saved}

    def _by_position(self, entries: Entries, positions: dict[str, int]) -> dict[int, Any]:
        states: defaultdict[int, Entries] = defaultdict(dict)
        for key, entry in entries.items():
            parts = key.split(".")
            cuts = (cut for cut in range(1, len(parts)) if ".".join(parts[:cut]) in positions)
            if (cut := next(cuts, None)) is None:
                raise InvalidValue(f"The optimizer's {key!r} is of no parameter. Save it again.")
            if entry is not None or not self._is_fused:
                states[positions[".".join(parts[:cut])]][".".join(parts[cut:])] = entry
        return {position: nested(state) for position, state in states.items()}

    def _check_state(self, parameter: Tensor, state: dict[str, Any]) -> None:
        for name in sorted(state.keys() & _SHAPED_AS_PARAMETER):
            if is_tensor(state[name]) and state[name].shape != tuple(parameter.shape):
                raise InvalidValue(
                    f"The optimizer's {name} is {state[name].shape} for a parameter of "
                    f"{tuple(parameter.shape)}. Give it the parameters in the saved order."
                )
        if not self._is_fused:
            return
        optimizer = self._optimizer
        wanted = {"exp_avg", "exp_avg_sq", *(["master_param"] if optimizer.master_weights else [])}
        if state.keys() != wanted or not all(map(is_tensor, state.values())):
            raise InvalidValue(
                f"The saved optimizer keeps {sorted(state)}, and this FusedAdam {sorted(wanted)}. "
                "Build it as it was saved."
            )
        has_remainders = getattr(optimizer, "store_param_remainders", False)
        is_remainder = has_remainders and parameter.dtype == torch.bfloat16
        if "master_param" in state and (state["master_param"].dtype == torch.int16) != is_remainder:
            raise InvalidValue("The saved FusedAdam differs in store_param_remainders. Match it.")

    def _check_class(self) -> None:
        """Refuse another class's state. A trial copy loads it first, to fill in newer options."""
        optimizer = self._optimizer
        groups = [
            saved | {"params": own["params"]}
            for saved, own in zip(self._groups, optimizer.param_groups, strict=True)
        ]
        states: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        for position, state in self._states.items():
            scalars = {k: v.read() for k, v in state.items() if is_tensor(v) and not v.shape}
            states[self._parameters[position]] = state | scalars
        try:
            vars(trial := object.__new__(type(optimizer))).update(vars(optimizer))
            trial.__setstate__({"state": states, "param_groups": groups})
            lacking = [name for group in groups for name in optimizer.defaults if name not in group]
        except KeyError as error:
            lacking = list(error.args)
        # torch adds this one to the defaults of every optimizer that has loaded a state.
        if lacking := [name for name in lacking if name != "differentiable"]:
            raise InvalidValue(
                f"The saved optimizer has no {lacking[0]!r}, which {type(optimizer).__name__} "
                "needs. Resume with the class that saved it."
            )

    def _read_state(self, position: int) -> dict[str, Any]:
        parameter, staged = self._parameters[position], {}
        for name, entry in self._states[position].items():
            values = with_tensors_read(entry)
            if is_sharded(parameter) and getattr(values, "shape", None) == parameter.shape:
                values = sharded_like(parameter, shard_of(parameter, values).clone())
            staged[name] = values
        return staged


def _on_device_of(value: Any, own: Any) -> Any:
    """Move a group's option to where it is now: a capturable optimizer's `lr` is on the GPU."""
    return value.to(own.device) if isinstance(value, Tensor) and isinstance(own, Tensor) else value


class _TransposeCheck:
    """A step pre-hook that warns of stale FP8 transposes, once, before the second step.

    By then a loop that refreshes the transposes has done so, and one that does not has used them.
    """

    def __init__(self) -> None:
        self._steps = 0

    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._steps += 1
        parameters = (param for group in optimizer.param_groups for param in group["params"])
        if self._steps == 2 and any(map(_has_stale_transpose, parameters)):
            warnings.warn(
                "FusedAdam updates FP8 weights and not their cached transposes, so dgrad uses old "
                "weights, and this resumed run will differ from an uninterrupted one. After each "
                "step, call weight._create_transpose() on every Float8Tensor parameter.",
                stacklevel=3,
            )


def _has_stale_transpose(parameter: Tensor) -> bool:
    local = local_shard(parameter)
    weight = None if getattr(local, "_transpose_invalid", True) else as_quantized(local)
    if not (weight and weight.rowwise and weight.columnwise):
        return False
    return not torch.equal(weight.rowwise.qdata.read().T, weight.columnwise.qdata.read())
