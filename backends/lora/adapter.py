"""An adapter of one weight, and a layer's set of them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from compat._backends.experts.modules import forget_unused_gate, gate_of
from compat._backends.lora.arithmetic import Update
from compat._backends.lora.factors import Factors, new_factors
from compat._backends.lora.forwards import FORWARDS
from compat._backends.lora.forwards.direct import direct, is_direct
from compat._backends.lora.settings import Settings
from compat._backends.lora.sites import PLAIN_KEY, Kind, Site, kind_of
from compat._backends.lora.tensor_parallel import Split, split_of
from compat._backends.te_linear import new_te_linear
from compat._modules import ADAPTER_CHILDREN
from compat._registry.te_objects import ignore_dtypes_of_children
from compat._wrapping import unwrap_forward, wrap_forward

Arithmetic = Literal["torch", "te", "grouped"]
DEFAULT_NAME = "default"
_ATTRIBUTE = "_compat_adapters"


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


@dataclass
class Adapters:
    """All of one layer's. A and B are children named as PEFT names them."""

    kind: Kind | None
    by_name: dict[str, dict[str, Adapter]] = field(default_factory=dict)  # and then by part
    active: tuple[str, ...] = ()
    is_on: bool = True
    sole: Adapter | None = None  # the only active one, if it is of the simplest kind

    def activate(self, names: Collection[object]) -> None:
        self.active = tuple(name for name in self.by_name if name in names)
        running = [each for name in self.active for each in self.by_name[name].values()]
        is_simple = [
            (each.key, each.arithmetic, each.split, each.settings.dropout)
            == (PLAIN_KEY, "torch", None, 0)
            for each in running
        ]
        self.sole = running[0] if is_simple == [True] else None


def adapters_of(layer: nn.Module) -> Adapters | None:
    return vars(layer).get(_ATTRIBUTE)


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
    adapters: Adapters = getattr(layer, _ATTRIBUTE)
    parts = adapters.by_name.pop(name)
    adapters.activate(adapters.active)
    for child in ADAPTER_CHILDREN:
        del getattr(layer, child)[name]
    if not adapters.by_name:
        unwrap_forward(layer, _adapted_forward)
        for attribute in (*ADAPTER_CHILDREN, _ATTRIBUTE):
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
    adapters = vars(layer)[_ATTRIBUTE] = Adapters(kind_of(layer))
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
    adapters: Adapters = getattr(layer, _ATTRIBUTE)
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
    return FORWARDS[adapters.kind](layer, forward, updates, *args, **kwargs)
