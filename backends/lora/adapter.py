"""A layer's adapters: their state, attaching them, the patched forward, and finding them again."""

import copy
import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from compat._backends.expert_forwards import reclaim
from compat._backends.expert_modules import activation_of, forget_unused_activation
from compat._backends.lora import idle_warnings
from compat._backends.lora.factors import as_te_linear, new_holders
from compat._backends.lora.forwards import FORWARDS, fast_path, has_fast_path
from compat._backends.lora.frameworks import framework_of
from compat._backends.lora.sharded import gathered
from compat._backends.lora.sites import ADAPTERS, PLAIN_KEY, Kind, Site, kind_of, site_name
from compat._backends.lora.subclasses import Forward, needs_merged_weight, with_merged_weight
from compat._backends.lora.tensor_parallel import Split, split_of, sync_factors
from compat._backends.lora.update import Update
from compat._te.objects import ignore_dtypes_of_children
from compat._utils.errors import InvalidValue, did_you_mean
from compat._utils.modules import ADAPTER_CHILDREN, base_modules
from compat._utils.torch import backward_sequence_nr, next_sequence_nr
from compat._utils.wrapping import unwrap_forward, wrap_forward

Backend = Literal["torch", "te", "grouped"]
DEFAULT_NAME = "default"
_MAX_HISTORY = 8


@dataclass(frozen=True)
class Settings:
    r: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False

    def __post_init__(self) -> None:
        if not _is_number(self.r, Integral) or self.r < 1:
            raise InvalidValue(f"The rank r must be a whole number from 1, not {self.r!r}.")
        if not _is_number(self.alpha, Real) or not math.isfinite(self.alpha):
            raise InvalidValue(f"alpha must be a finite number, not {self.alpha!r}.")
        if not _is_number(self.dropout, Real) or not 0 <= self.dropout < 1:
            raise InvalidValue(f"Dropout must be at least 0 and below 1, not {self.dropout!r}.")
        if not isinstance(self.rslora, bool):
            raise InvalidValue(f"rslora must be True or False, not {self.rslora!r}.")

    @property
    def scaling(self) -> float:
        return self.alpha / (math.sqrt(self.r) if self.rslora else self.r)


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


@dataclass
class Adapter:
    """One adapter of one site."""

    key: str
    holders: tuple[Any, Any]  # the lora_A and lora_B modules: FSDP2 replaces their parameters
    settings: Settings
    arithmetic: Backend  # what runs its GEMMs
    split: Split | None
    batches: int = 0  # if it gathers its own shards: the data-parallel size

    @classmethod
    def new(
        cls,
        site: Site,
        settings: Settings,
        dtype: torch.dtype | None,
        backend: Backend,
        batches: int,
    ) -> "Adapter":
        holder_a, holder_b = (
            as_te_linear(holder) if backend == "te" else holder
            for holder in new_holders(site, settings.r, dtype)
        )
        return cls(site.key, (holder_a, holder_b), settings, backend, split_of(site), batches)

    @property
    def parameters(self) -> tuple[Tensor, Tensor]:
        holder_a, holder_b = self.holders  # `Module.__getattr__` is too slow for each forward
        return holder_a._parameters[self.key], holder_b._parameters[self.key]

    @property
    def lora_a(self) -> Tensor:
        return self.parameters[0]

    def update(self, layer: nn.Module) -> Update:
        (lora_a, lora_b), settings = self.parameters, self.settings
        dropout = settings.dropout if layer.training else 0.0
        te_a, te_b = self.holders if self.arithmetic == "te" else (None, None)
        if self.batches:
            lora_a, lora_b = gathered(lora_a, self.batches), gathered(lora_b, self.batches)
        if (split := self.split) and split.is_reduced_outside:
            (lora_a, lora_b), split = sync_factors(split, lora_a, lora_b), None
        return Update(layer, lora_a, lora_b, settings.scaling, dropout, split, te_a, te_b)


@dataclass(eq=False)
class Adapters:
    """All adapters of one layer, and which of them run."""

    kind: Kind | None
    by_name: dict[str, dict[str, Adapter]] = field(default_factory=dict)  # and then by part
    active: tuple[str, ...] = ()
    is_on: bool = True  # False under `disable_adapters`
    sole: Adapter | None = None  # the only active one, if it is plain enough for `fast_path`
    merges_weight: bool = False  # whether the forward is `with_merged_weight`
    run: Forward | None = None  # the forward, if the layer is a framework's own
    watched: frozenset[str] = frozenset()  # the names that `idle_warnings` has finished with
    is_watched: bool = False  # whether an active name is not among those
    # For each `disable_adapters` in force, the set of all that it has disabled.
    disabled_by: "tuple[WeakSet[Adapters], ...]" = ()
    # For the latest switches: the autograd sequence numbers before each, and the names that ran.
    history: tuple[tuple[range, tuple[str, ...]], ...] = ()
    switched_at: int | None = None

    def active_adapters(self) -> list[Adapter]:
        return [adapter for name in self.active for adapter in self.by_name[name].values()]

    def holders(self) -> list[Any]:
        """The modules with the parameters of all adapters. A layer's parts share theirs."""
        return [h for parts in self.by_name.values() for h in next(iter(parts.values())).holders]

    def note_call(self, layer: nn.Module) -> None:
        if torch.compiler.is_compiling():
            idle_warnings.note_trace()
            return
        if self.is_watched and self.is_on:
            idle_warnings.note_call(layer)
        if self.history:
            self.warn_if_recomputed_differently()

    def updates(self, layer: nn.Module) -> dict[str, list[Update]]:
        """Of the adapters that run now, by part."""
        updates: dict[str, list[Update]] = {}
        for name in self.active if self.is_on else ():
            for part, adapter in self.by_name[name].items():
                updates.setdefault(part, []).append(adapter.update(layer))
        return updates

    def activate(self, names: Collection[object]) -> None:
        self._switch(tuple(name for name in self.by_name if name in names))
        self.is_watched = not self.watched.issuperset(self.active)
        self.sole = None
        if len(active := self.active_adapters()) == 1:
            (only,) = active
            is_plain = (
                only.key == PLAIN_KEY and only.arithmetic == "torch" and self.kind != "router"
            )
            has_more = only.split or only.batches or only.settings.dropout
            self.sole = only if is_plain and not has_more else None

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
        if (node := backward_sequence_nr()) is None:
            return
        now = self.active if self.is_on else ()
        if any(node in nodes and then != now for nodes, then in self.history):
            warnings.warn(
                "Activation checkpointing is recomputing a layer with other LoRA adapters than its "
                "forward pass had, so the gradients are wrong. Call backward before set_adapter, "
                "and on the same side of disable_adapters as the forward pass.",
                stacklevel=2,
            )

    def _switch(self, active: tuple[str, ...]) -> None:
        node = next_sequence_nr()
        if self.switched_at is not None and self.switched_at < node:
            ended = range(self.switched_at, node), self.active if self.is_on else ()
            self.history = (*self.history, ended)[-_MAX_HISTORY:]
        self.active, self.is_on, self.switched_at = active, not self.disabled_by, node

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


def _adapted_forward(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Every call of an adapted layer starts here. `forward` is the layer's own."""
    adapters: Adapters = getattr(layer, ADAPTERS)
    adapters.note_call(layer)
    if adapters.run is not None:
        if updates := adapters.updates(layer):
            return adapters.run(layer, forward, updates, *args, **kwargs)
        return forward(*args, **kwargs)
    if adapters.kind not in ("experts", "router") and not isinstance(layer, nn.Linear):
        ignore_dtypes_of_children(layer)
    if (sole := adapters.sole) and adapters.is_on and len(args) == 1:
        lora_a, lora_b = sole.parameters
        if has_fast_path(layer, forward, args[0], lora_a, lora_b):
            return fast_path(layer, forward, args[0], lora_a, lora_b, sole.settings.scaling, kwargs)
    if not (updates := adapters.updates(layer)):
        return forward(*args, **kwargs)
    run = with_merged_weight if adapters.merges_weight else FORWARDS[adapters.kind]
    return run(layer, forward, updates, *args, **kwargs)


def attach(site: Site, name: str, adapter: Adapter) -> None:
    """Add an adapter to its layer, patching the layer if this is its first."""
    layer = site.module
    parts = (adapters_of(layer) or _patch(layer)).by_name.setdefault(name, {})
    if parts:  # the layer's other part has this adapter already, and they share its holders
        shared = next(iter(parts.values())).holders
        for holder, own in zip(shared, adapter.holders, strict=True):
            holder._take(own, adapter.key)
        adapter.holders = shared
    for child, holder in zip(ADAPTER_CHILDREN, adapter.holders, strict=True):
        getattr(layer, child)[name] = holder.train(layer.training)
    parts[site.part] = adapter


def detach(layer: nn.Module, name: str) -> dict[str, Adapter]:
    """Remove an adapter and return it by part, unpatching the layer if this was its last."""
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
        forget_unused_activation(layer)
    return parts


def _patch(layer: nn.Module) -> Adapters:
    run = framework_of(layer).forward_of(layer)
    kind = kind_of(layer)
    adapters = Adapters(kind, merges_weight=kind == "router" or needs_merged_weight(layer), run=run)
    vars(layer)[ADAPTERS] = adapters
    for child in ADAPTER_CHILDREN:
        layer.add_module(child, nn.ModuleDict().train(layer.training))
    if kind in ("experts", "router"):
        reclaim(layer)
    if kind == "experts" and not run:
        activation_of(layer)  # recognize it now, since the first forward may be compiled
    wrap_forward(layer, _adapted_forward, innermost=True)  # so that recomputation replays it
    # torch's fused encoder layer reads weights directly, unless some module in it has a hook.
    getattr(layer, ADAPTER_CHILDREN[0]).register_forward_pre_hook(_do_nothing)
    return adapters


def _do_nothing(*_: Any) -> None:
    pass


def adapters_of(layer: nn.Module) -> Adapters | None:
    return vars(layer).get(ADAPTERS)


def merges_weight(layer: nn.Module) -> bool:
    return (adapters := adapters_of(layer)) is not None and adapters.merges_weight


def adapted_layers(model: nn.Module) -> dict[nn.Module, Adapters]:
    layers = base_modules(model).values()
    return {layer: adapters for layer in layers if (adapters := adapters_of(layer))}


def named_adapters(model: nn.Module, name: str) -> dict[str, tuple[Site, Adapter]]:
    """Where the model has the adapter `name`, by the names of those sites."""
    return {
        site_name(path, part): (Site(layer, part), adapter)
        for path, layer in base_modules(model).items()
        if (adapters := adapters_of(layer))
        for part, adapter in adapters.by_name.get(name, {}).items()
    }


def adapter_names(model: nn.Module, *, only_active: bool = False) -> list[str]:
    names = (
        name
        for adapters in adapted_layers(model).values()
        for name in adapters.by_name
        if name in adapters.active or not only_active
    )
    return list(dict.fromkeys(names))


def require_adapters(model: nn.Module, caller: str, *names: str) -> None:
    """Raise unless the model has adapters, and all of `names` among them."""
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


def name_or_default(model: nn.Module, name: str | None, caller: str) -> str:
    """`name`, or else that of the model's only active adapter, or of its only adapter."""
    if name is not None:
        return name
    candidates = adapter_names(model, only_active=True) or adapter_names(model) or [DEFAULT_NAME]
    if len(candidates) > 1:
        raise InvalidValue(f"{caller} takes one adapter, and could mean {candidates}. Pass `name`.")
    return candidates[0]
