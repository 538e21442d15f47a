"""An adapter of one weight, a layer's set of them, and finding them in a model."""

import copy
import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import forget_unused_gate, gate_of
from compat._backends.lora import idle
from compat._backends.lora.factors import Factors, new_factors
from compat._backends.lora.forwards import FORWARDS, direct, is_direct
from compat._backends.lora.sites import ADAPTERS, PLAIN_KEY, Kind, Site, kind_of, site_name
from compat._backends.lora.subclasses import needs_merged_weight, with_merged_weight
from compat._backends.lora.tensor_parallel import Split, split_of
from compat._backends.lora.update import Update
from compat._backends.te_linear import new_te_linear
from compat._te.objects import ignore_dtypes_of_children
from compat._utils.errors import InvalidValue, did_you_mean
from compat._utils.modules import ADAPTER_CHILDREN, base_modules
from compat._utils.torch import backward_sequence_nr, next_sequence_nr
from compat._utils.wrapping import unwrap_forward, wrap_forward


@dataclass(frozen=True)
class Settings:
    r: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False

    def __post_init__(self) -> None:
        if not _is(self.r, Integral) or self.r < 1:
            raise InvalidValue(f"The rank r must be a whole number from 1, not {self.r!r}.")
        if not _is(self.alpha, Real) or not math.isfinite(self.alpha):
            raise InvalidValue(f"alpha must be a finite number, not {self.alpha!r}.")
        if not _is(self.dropout, Real) or not 0 <= self.dropout < 1:
            raise InvalidValue(f"Dropout must be at least 0 and below 1, not {self.dropout!r}.")
        if not isinstance(self.rslora, bool):
            raise InvalidValue(f"rslora must be True or False, not {self.rslora!r}.")

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.r) if self.rslora else self.r)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


Arithmetic = Literal["torch", "te", "grouped"]
DEFAULT_NAME = "default"
_REMEMBERED_SWITCHES = 8


@dataclass
class Adapter:
    key: str
    holders: tuple[Any, Any]  # of A and B, since FSDP2 and `to_empty` replace parameters
    settings: Settings
    arithmetic: Arithmetic
    split: Split | None

    @classmethod
    def new(
        cls, site: Site, settings: Settings, dtype: torch.dtype | None, arithmetic: Arithmetic
    ) -> "Adapter":
        a, b = (
            _te_holder(factor) if arithmetic == "te" else _holder(site.key, factor, start)
            for factor, start in new_factors(site, settings.r, dtype)
        )
        return cls(site.key, (a, b), settings, arithmetic, split_of(site))

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        a, b = self.holders  # whose own attribute lookup is slow, for a step of each forward
        return a._parameters[self.key], b._parameters[self.key]

    def update(self, layer: nn.Module) -> Update:
        (a, b), settings = self.factors, self.settings
        dropout = settings.dropout if layer.training else 0.0
        on_te = self.holders if self.arithmetic == "te" else None
        return Update(layer, a, b, settings.scale, dropout, self.split, on_te)


@dataclass(eq=False)
class Adapters:
    """All of one layer's. A and B are children named as PEFT names them."""

    kind: Kind | None
    by_name: dict[str, dict[str, Adapter]] = field(default_factory=dict)  # and then by part
    active: tuple[str, ...] = ()
    is_on: bool = True
    sole: Adapter | None = None  # the only active one, if it is of the simplest kind
    merges_weight: bool = False  # in each forward pass
    watched: frozenset[str] = frozenset()  # the adapters that `idle` has seen through training
    is_watched: bool = False  # whether an active one is not among those
    # For each `disable_adapters` that still holds, all that it has disabled.
    disabled_by: "tuple[WeakSet[Adapters], ...]" = ()
    # The adapters that ran before the latest switches, with autograd's node numbers of that time.
    history: tuple[tuple[range, tuple[str, ...]], ...] = ()
    switched_at: int | None = None

    def running(self) -> list[Adapter]:
        return [adapter for name in self.active for adapter in self.by_name[name].values()]

    def activate(self, names: Collection[object]) -> None:
        self._switch(tuple(name for name in self.by_name if name in names))
        self.is_watched = not self.watched.issuperset(self.active)
        running = self.running()
        is_simple = [
            (each.key, each.arithmetic, each.split, each.settings.dropout)
            == (PLAIN_KEY, "torch", None, 0)
            for each in running
        ]
        self.sole = running[0] if is_simple == [True] else None

    def mark_watched(self) -> None:
        self.watched, self.is_watched = self.watched.union(self.active), False

    def disable(self, group: "WeakSet[Adapters]") -> None:
        group.add(self)
        self.disabled_by = (*self.disabled_by, group)
        self._switch(self.active)

    def enable(self, group: "WeakSet[Adapters]") -> None:
        self.disabled_by = tuple(other for other in self.disabled_by if other is not group)
        self._switch(self.active)

    def warn_if_recomputed_differently(self) -> None:
        if (number := backward_sequence_nr()) is None:
            return
        now = self.active if self.is_on else ()
        if any(number in nodes and then != now for nodes, then in self.history):
            warnings.warn(
                "Activation checkpointing is recomputing a layer with other LoRA adapters than its "
                "forward pass had, so the gradients are wrong. Call backward before set_adapter, "
                "and on the same side of disable_adapters as the forward pass.",
                stacklevel=2,
            )

    def _switch(self, active: tuple[str, ...]) -> None:
        at = next_sequence_nr()
        if self.switched_at is not None and self.switched_at < at:
            ended = range(self.switched_at, at), self.active if self.is_on else ()
            self.history = (*self.history, ended)[-_REMEMBERED_SWITCHES:]
        self.active, self.is_on, self.switched_at = active, not self.disabled_by, at

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"disabled_by": (), "history": (), "switched_at": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.is_on:
            warnings.warn(
                "This model was pickled under disable_adapters, and runs without its adapters. "
                "Call compat.set_adapter to turn them on.",
                stacklevel=2,
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapters":
        """A copy is disabled for as long as its original is."""
        twin = memo[id(self)] = object.__new__(Adapters)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        for group in self.disabled_by:
            twin.disable(group)
        return twin


def adapters_of(layer: nn.Module) -> Adapters | None:
    return vars(layer).get(ADAPTERS)


def attach(site: Site, name: str, adapter: Adapter) -> None:
    layer = site.module
    parts = (adapters_of(layer) or _patch(layer)).by_name.setdefault(name, {})
    if parts:  # the layer's other weight has this adapter already, and both share two holders
        shared = next(iter(parts.values())).holders
        for holder, own in zip(shared, adapter.holders, strict=True):
            holder._add(adapter.key, *own._pop(adapter.key))
        adapter.holders = shared
    for child, holder in zip(ADAPTER_CHILDREN, adapter.holders, strict=True):
        getattr(layer, child)[name] = holder.train(layer.training)
    parts[site.part] = adapter


def detach(layer: nn.Module, name: str) -> dict[str, Adapter]:
    """The adapter's parts, which `attach` takes again."""
    adapters: Adapters = getattr(layer, ADAPTERS)
    parts = adapters.by_name.pop(name)
    adapters.watched -= {name}
    adapters.activate(adapters.active)
    for child in ADAPTER_CHILDREN:
        del getattr(layer, child)[name]
    if not adapters.by_name:
        unwrap_forward(layer, _adapted_forward)
        for attribute in (*ADAPTER_CHILDREN, ADAPTERS):
            delattr(layer, attribute)
        forget_unused_gate(layer)
    return parts


def _holder(key: str, factor: nn.Parameter, start: Any) -> Factors:
    holder = Factors()
    holder._add(key, factor, start)
    return holder


def _te_holder(factor: nn.Parameter) -> nn.Module:
    outputs, inputs = factor.shape
    linear = new_te_linear(inputs, outputs, bias=False, dtype=factor.dtype, device=factor.device)
    linear.weight = factor
    return linear


def _patch(layer: nn.Module) -> Adapters:
    adapters = Adapters(kind_of(layer), merges_weight=needs_merged_weight(layer))
    vars(layer)[ADAPTERS] = adapters
    for child in ADAPTER_CHILDREN:
        layer.add_module(child, nn.ModuleDict().train(layer.training))
    wrap_forward(layer, _adapted_forward, innermost=True)  # so that recomputation replays it
    if adapters.kind == "experts":
        gate_of(layer)  # now, since a first forward may be compiled
    # torch's fused encoder layer reads weights directly, unless some module in it has a hook.
    getattr(layer, ADAPTER_CHILDREN[0]).register_forward_pre_hook(_do_nothing)
    return adapters


def _do_nothing(*_: Any) -> None:
    pass


def _adapted_forward(
    layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    adapters: Adapters = getattr(layer, ADAPTERS)
    if torch.compiler.is_compiling():
        idle.note_trace()
    else:
        if adapters.is_watched and adapters.is_on:
            idle.note_call(layer)
        if adapters.history:
            adapters.warn_if_recomputed_differently()
    if adapters.kind != "experts" and not isinstance(layer, nn.Linear):
        ignore_dtypes_of_children(layer)
    if (sole := adapters.sole) and adapters.is_on and len(args) == 1:
        a, b = sole.factors
        if is_direct(layer, forward, args[0], a, b):
            return direct(layer, forward, args[0], a, b, sole.settings.scale, kwargs)
    updates: dict[str, list[Update]] = {}
    for name in adapters.active if adapters.is_on else ():
        for part, adapter in adapters.by_name[name].items():
            updates.setdefault(part, []).append(adapter.update(layer))
    if not updates:
        return forward(*args, **kwargs)
    run = with_merged_weight if adapters.merges_weight else FORWARDS[adapters.kind]
    return run(layer, forward, updates, *args, **kwargs)


def adapted_layers(model: nn.Module) -> dict[str, tuple[nn.Module, Adapters]]:
    modules = base_modules(model).items()
    return {path: (layer, found) for path, layer in modules if (found := adapters_of(layer))}


def adapted_sites(model: nn.Module, name: str) -> dict[str, tuple[Site, Adapter]]:
    return {
        site_name(path, part): (Site(layer, part), adapter)
        for path, (layer, adapters) in adapted_layers(model).items()
        for part, adapter in adapters.by_name.get(name, {}).items()
    }


def adapter_names(model: nn.Module, *, only_active: bool = False) -> list[str]:
    names = (
        name
        for _, adapters in adapted_layers(model).values()
        for name in adapters.by_name
        if name in adapters.active or not only_active
    )
    return list(dict.fromkeys(names))


def require_adapters(model: nn.Module, caller: str, *names: str) -> None:
    """That the model has adapters, and among them any that are named."""
    if not (known := adapter_names(model)):
        raise InvalidValue(
            f"{caller}: the model has no adapters. apply_lora, load_adapter and unmerge_lora add "
            "them; merge_lora and remove_lora take them away."
        )
    for name in names:
        if name not in known:
            raise InvalidValue(
                f"{caller}: the model has no adapter {name!r}, only {known}."
                f"{did_you_mean(str(name), known)}"
            )


def meant_name(model: nn.Module, name: str | None, caller: str) -> str:
    """Unless one is given, that of the model's only adapter, or of its only active one."""
    if name is not None:
        return name
    candidates = adapter_names(model, only_active=True) or adapter_names(model) or [DEFAULT_NAME]
    if len(candidates) > 1:
        raise InvalidValue(f"{caller} takes one adapter, and could mean {candidates}. Pass `name`.")
    return candidates[0]
