"""Traces which modules use each parameter, and adds FSDP2 units until every parameter is sound.

A parameter is sound if exactly one unit owns it, and that unit is running whenever it is used.
"""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compat._utils.errors import InvalidType, InvalidValue, Unsupported
from compat._utils.modules import ADAPTER_CHILDREN, has_forward
from compat._utils.torch import tree_leaves, tree_map_only

CallStack = tuple[nn.Module, ...]  # outermost first
# Calls that give the same answer for a sharded parameter, and so are not uses.
_METADATA = {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
_DATA_ATTRIBUTES = {"data", "T", "mT", "H", "mH"}
Unit = tuple[nn.Module, ...]  # several modules where `fully_shard` is given a list
Path = tuple[nn.Module, ...]  # from the model down to a module that holds a parameter
_Added = dict[nn.Module, Unit] | None  # a unit on trial, by its modules


class Trace(NamedTuple):
    uses: Mapping[Tensor, set[CallStack]]
    called: set[nn.Module]


class Unfixable(Unsupported):
    """`blamed` are the units that own a parameter which no further unit can fix."""

    blamed: set[Unit]


def trace(model: nn.Module, sample: Any) -> Trace:
    """Run one forward, leaving buffers and RNG as they were. Meta parameters count as zeros."""
    args, kwargs = _as_call(sample)
    tensors = _tensors_in(args, kwargs)
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))
    tracer = _Tracer(model, device)
    gpus = {tensor.device.index for tensor in (*tensors, *model.parameters()) if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices=gpus), ExitStack() as restore:
        for buffer in model.buffers():
            restore.callback(buffer.copy_, buffer.clone())
        for module in model.modules():
            if module._buffers:  # dynamic RoPE replaces its buffers, and notes that in attributes
                restore.callback(vars(module).update, dict(vars(module)))
                restore.callback(module._buffers.update, dict(module._buffers))
            restore.enter_context(module.register_forward_pre_hook(tracer.enter, prepend=True))
            restore.enter_context(module.register_forward_hook(tracer.leave, always_call=True))
        try:
            with tracer:
                model(*args, **kwargs)
        except Exception as error:
            raise InvalidValue(
                f"The model's forward fails on the sample, so it cannot be traced: {error!r}. "
                "Pass as `sample` the keyword arguments of a real training step."
            ) from error
    return Trace(tracer.uses, tracer.called)


class Plan:
    def __init__(
        self,
        model: nn.Module,
        units: Iterable[Unit],
        trace: Trace | None,
        ignored: Collection[Tensor] = (),
    ) -> None:
        self._root: Unit = (model,)
        self._trace = trace
        self._unit_of = {module: unit for unit in units for module in unit}
        self._names: dict[object, str] = {module: name for name, module in model.named_modules()}
        self._paths: defaultdict[Tensor, list[Path]] = defaultdict(list)
        self._below: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)
        self._last_broken: dict[Unit, Tensor] = {}  # by rejected unit
        self._index((model,), set(ignored))

    def units(self) -> list[Unit]:
        """The units in sharding order: each comes after those inside it."""
        inside: defaultdict[Unit, list[Unit]] = defaultdict(list)
        for module, unit in self._unit_of.items():
            inside[unit] += [self._unit_of[m] for m in module.modules() if m in self._unit_of]
        ordered: dict[Unit, None] = {}

        def visit(unit: Unit) -> None:
            for inner in inside.pop(unit, ()):  # popped, so that a unit is entered once
                if inner in inside:
                    visit(inner)
            ordered[unit] = None

        for unit in self._unit_of.values():
            visit(unit)
        return list(ordered)

    def units_that_split_ties(self) -> set[Unit]:
        owners = map(self._owners, self._paths)
        return {unit for units in owners if len(units) > 1 for unit in units}

    def fix(self) -> None:
        """Add units until every parameter is sound. An error explains the first that is not."""
        unsound: dict[Tensor, str] = {}
        for parameter in self._paths:
            if not self._is_sound(parameter) and not self._give_own_unit(parameter):
                unsound[parameter] = self._why_unsound(parameter)
        for parameter, owner, usual in [] if unsound else list(self._minority_dtypes()):
            is_still_mixed = self._owners(parameter) == [owner]
            if is_still_mixed and not self._give_own_unit(parameter, one_dtype=True):
                unsound[parameter] = (
                    f"trains in {parameter.dtype} beside {usual} parameters, which FSDP2 refuses "
                    "in one unit, and no module holds it apart from them. Give them one dtype, and "
                    "choose the arithmetic's with a MixedPrecisionPolicy"
                )
        if unsound:
            first, why = next(iter(unsound.items()))
            error = Unfixable(f"{self._names[first]!r} {why}.")
            error.blamed = set(chain.from_iterable(map(self._owners, unsound))) - {self._root}
            raise error

    def _index(self, path: Path, ignored: set[Tensor]) -> None:
        holder = path[-1]
        for name, parameter in holder.named_parameters(self._names[holder], recurse=False):
            if parameter not in ignored:
                self._names.setdefault(parameter, name)
                self._paths[parameter].append(path)
                for module in path:
                    self._below[module].append(parameter)
        for child in holder.children():
            self._index((*path, child), ignored)

    def _owners(self, parameter: Tensor, added: _Added = None) -> list[Unit]:
        unit_of = ChainMap(added, self._unit_of) if added else self._unit_of
        nearest = (
            next((unit_of[m] for m in reversed(path) if m in unit_of), self._root)
            for path in self._paths[parameter]
        )
        return list({id(unit): unit for unit in nearest}.values())  # a long unit is slow to hash

    def _uses_outside(self, parameter: Tensor, unit: Unit) -> list[CallStack]:
        uses = self._trace.uses.get(parameter, ()) if self._trace else ()
        members = set(unit)
        return [running for running in uses if members.isdisjoint(running)]

    def _is_sound(self, parameter: Tensor, added: _Added = None) -> bool:
        owner, *others = self._owners(parameter, added)
        return not others and not self._uses_outside(parameter, owner)

    def _minority_dtypes(self) -> Iterator[tuple[Tensor, Unit, torch.dtype]]:
        trainable = {param: self._owners(param)[0] for param in self._paths if param.requires_grad}
        sizes: defaultdict[Unit, Counter[torch.dtype]] = defaultdict(Counter)
        for parameter, owner in trainable.items():
            sizes[owner][parameter.dtype] += parameter.numel()
        for parameter, owner in trainable.items():
            if parameter.dtype != (usual := sizes[owner].most_common(1)[0][0]):
                yield parameter, owner, usual

    def _give_own_unit(self, parameter: Tensor, one_dtype: bool = False) -> bool:
        """Adds the largest unit that fixes this parameter and breaks no other, if there is one."""
        dtype = parameter.dtype if one_dtype else None
        for unit in self._candidates(parameter):
            added = dict.fromkeys(unit, unit)
            if self._owners(parameter, added) != [unit] or self._uses_outside(parameter, unit):
                continue
            # A large module is a candidate for every parameter in it. What ruled it out last time
            # usually does so again, which saves walking it.
            suspect = [self._last_broken[unit]] if unit in self._last_broken else []
            below = chain(suspect, *(self._below[module] for module in unit))
            broken = next((other for other in below if self._breaks(added, other, dtype)), None)
            if broken is None:
                self._unit_of.update(added)
                return True
            self._last_broken[unit] = broken
        return False

    def _breaks(
        self, added: dict[nn.Module, Unit], parameter: Tensor, dtype: torch.dtype | None
    ) -> bool:
        """Whether the added unit breaks the parameter, or would train it beside `dtype`."""
        is_odd = dtype not in (None, parameter.dtype) and parameter.requires_grad
        if is_odd and self._owners(parameter, added)[0][0] in added:
            return True
        return self._is_sound(parameter) and not self._is_sound(parameter, added)

    def _candidates(self, parameter: Tensor) -> Iterator[Unit]:
        first, *others = paths = self._paths[parameter]
        for module in first[1:]:
            is_new = module not in self._unit_of
            if is_new and has_forward(module) and all(module in path for path in others):
                yield (module,)
        # Tied weights: their holders, with what these are grouped with already, as one unit.
        holders = (self._unit_of.get(path[-1], path[-1:]) for path in paths)
        group = tuple(dict.fromkeys(module for unit in holders for module in unit))
        is_nested = not {module for path in paths for module in path[:-1]}.isdisjoint(group)
        # FSDP2 shards a group again only once each of its modules has run.
        all_run = self._trace is None or self._trace.called.issuperset(group)
        if len(group) > 1 and all_run and not is_nested and all(map(has_forward, group)):
            yield group

    def _why_unsound(self, parameter: Tensor) -> str:
        owners = self._owners(parameter)
        named = " and ".join(self._describe(module) for unit in owners for module in unit)
        if len(owners) > 1:
            return (
                f"is shared by {named}, and the modules that hold it cannot be one unit, since "
                "one is never called or is read from outside. Leave out the units that divide it"
            )
        reader = min(self._uses_outside(parameter, owners[0]), key=len)[-1]
        return (
            f"belongs to {named}, but {self._describe(reader)} uses it while that is not running. "
            "No further unit can fix that, since no module around the parameter runs at its "
            f"every use. Leave {named} out of the units"
        )

    def _describe(self, module: nn.Module) -> str:
        return repr(self._names[module]) if self._names[module] else "the model"


def _as_call(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    if isinstance(sample, Tensor | tuple | list):
        return (sample,) if isinstance(sample, Tensor) else tuple(sample), {}
    raise InvalidType(
        f"`sample` is a {type(sample).__name__}. Pass the forward's keyword arguments as a dict, "
        "its positional ones as a tuple, or one tensor."
    )


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.uses: defaultdict[Tensor, set[CallStack]] = defaultdict(set)
        self.called: set[nn.Module] = set()
        self._parameters = {id(param) for param in model.parameters()}
        self._device = device
        self._running: list[nn.Module] = []
        self._meta_parameters: list[list[tuple[nn.Module, str, nn.Parameter]]] = []

    def enter(self, module: nn.Module, _: Any) -> None:
        self.called.add(module)
        self._running.append(module)
        # A native kernel reads its module's parameters unseen, and needs them to be real.
        # So does a layer with those of its adapters, whose modules it never calls.
        adapters = (child for name, child in module.named_children() if name in ADAPTER_CHILDREN)
        holders = (h for child in adapters for h in child.children() if not has_forward(h))
        own = [
            (owner, name, param)
            for owner in (module, *holders)
            for name, param in owner._parameters.items()
            if param is not None
        ]
        self._meta_parameters.append([entry for entry in own if entry[2].is_meta])
        self._note([param for _, _, param in own])
        for owner, name, param in self._meta_parameters[-1]:
            owner._parameters[name] = nn.Parameter(self._real(param), requires_grad=False)

    def leave(self, module: nn.Module, *_: Any) -> None:
        self._running.pop()
        for owner, name, param in self._meta_parameters.pop():
            owner._parameters[name] = param

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        if attribute == "device" and args[0].is_meta:
            return self._device
        if name in _METADATA or (attribute is not None and attribute not in _DATA_ATTRIBUTES):
            return func(*args, **kwargs)
        tensors = _tensors_in(args, kwargs)
        self._note(tensors)
        if any(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs)

    def _note(self, tensors: list[Any]) -> None:
        for tensor in tensors:
            if id(tensor) in self._parameters:
                self.uses[tensor].add(tuple(self._running))

    def _real(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=self._device)


def _tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
