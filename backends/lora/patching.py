"""`apply_lora` and `remove_lora`, and the report of what was patched."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from compat._backends.lora import unsaved
from compat._backends.lora.adapter import (
    DEFAULT_NAME,
    Adapter,
    Arithmetic,
    Settings,
    adapted_layers,
    adapted_sites,
    adapters_of,
    attach,
    detach,
    require_adapters,
)
from compat._backends.lora.merging import forget_originals, has_originals
from compat._backends.lora.obstacles import (
    DTYPES,
    require_adaptable,
    require_no_dropout_on_experts,
    te_arithmetic_obstacle,
)
from compat._backends.lora.sites import Site
from compat._backends.lora.switching import (
    activate,
    freeze_base,
    release,
    require_valid_name,
    unfreeze_base,
)
from compat._backends.lora.targets import Target, find_sites, for_each_site, warn_of_missed_experts
from compat._backends.lora.tensor_parallel import parallel_mode
from compat._registry.symbols import resolve
from compat._utils.distributed import reshard
from compat._utils.errors import InvalidType, InvalidValue, Unsupported
from compat._utils.modules import one_or_many


@dataclass(frozen=True)
class PatchedLayer:
    name: str
    base: str
    adapters: Arithmetic
    r: int
    alpha: float
    notes: tuple[str, ...]


@dataclass(frozen=True)
class LoraReport:
    layers: tuple[PatchedLayer, ...]
    trainable_parameters: int
    total_parameters: int

    def __str__(self) -> str:
        kinds = Counter(
            f"{each.base}: rank {each.r}, alpha {each.alpha:g}, adapters on {each.adapters}"
            + "".join(f"; {note}" for note in each.notes)
            for each in self.layers
        )
        lines = [f"{count} x {kind}" for kind, count in kinds.items()]
        lines.append(f"{self.trainable_parameters:,} of {self.total_parameters:,} parameters train")
        return "\n".join(lines)


def report_on(model: nn.Module, name: str, paths: Iterable[str]) -> LoraReport:
    adapted, layers = adapted_sites(model, name), []
    for path in paths:
        site, adapter = adapted[path]
        sizes = (adapter.settings.r, adapter.settings.alpha)
        notes = _notes(site, adapter)
        layers.append(PatchedLayer(path, str(site.kind), adapter.arithmetic, *sizes, notes))
    return LoraReport(
        tuple(layers),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        total_parameters=sum(p.numel() for p in model.parameters()),
    )


def _notes(site: Site, adapter: Adapter) -> tuple[str, ...]:
    notes = [f"{mode}-parallel"] if (mode := parallel_mode(site)) else []
    if site.kind == "te.LayerNormMLP":
        notes.append("runs as LayerNormLinear, activation and Linear while an adapter is active")
    if (adapters := adapters_of(site.module)) and adapters.merges_weight:
        notes.append(f"{type(site.module).__name__} does more than its GEMM, so W + sBA is formed")
    if adapter.factors[0].dtype == torch.bfloat16:
        notes.append(
            "BF16 adapters round small steps away (at a learning rate of 1e-6, 98% of A never "
            "moves), which dtype=torch.float32 avoids"
        )
    return tuple(notes)


def apply_lora(
    model: nn.Module,
    targets: Target | Iterable[Target],
    *,
    r: int | Mapping[Target, int] = 8,
    alpha: float | Mapping[Target, float] = 16,
    dropout: float = 0.0,
    rslora: bool = False,
    dtype: torch.dtype | None = None,
    name: str = DEFAULT_NAME,
    adapters: str = "auto",
) -> LoraReport:
    """Give each target a rank-`r` update scaled by `alpha / r`, and freeze all else. In place.

    A target is the name of a module or of one of its weights, the last parts of one, a pattern, or
    "all-linear". The adapter `name` becomes the active one. `adapters` says what multiplies by a
    linear layer's A and B: "torch", "te", or "auto" for the faster. On an error nothing changes.
    """
    targets = one_or_many(targets)
    sites = find_sites(model, targets)
    ranks, alphas = for_each_site("r", r, sites), for_each_site("alpha", alpha, sites)
    settings = {path: Settings(ranks[path], alphas[path], dropout, rslora) for path in sites}
    reshard(model)
    built = build_adapters(sites, settings, dtype, name, adapters)
    warn_of_missed_experts(model, targets, sites)
    install(model, sites, name, built)
    return report_on(model, name, sites)


def remove_lora(model: nn.Module, *, name: str | None = None) -> None:
    """Discard one adapter, or all. With the last, unfreeze what `apply_lora` froze.

    Discarding all makes a reversible merge final.
    """
    if name is not None or not has_originals(model):
        require_adapters(model, "remove_lora", *([] if name is None else [name]))
    if name is None:
        forget_originals(model)
    for layer, adapters in adapted_layers(model).values():
        for each in [each for each in adapters.by_name if name in (None, each)]:
            detach(layer, each)
    if not adapted_layers(model) and not has_originals(model):
        reshard(model)
        unfreeze_base(model)
    release(model)


def build_adapters(
    sites: Mapping[str, Site],
    settings: Mapping[str, Settings],
    dtype: torch.dtype | None,
    name: str,
    adapters: str,
) -> dict[str, Adapter]:
    """Does all that can fail, and leaves the layers untouched."""
    require_valid_name(name)
    if adapters not in ("auto", "torch", "te"):
        raise InvalidValue(f"adapters={adapters!r} is unknown. Use 'auto', 'torch' or 'te'.")
    if dtype is not None and dtype not in DTYPES:
        raise InvalidType(f"dtype={dtype!r} cannot hold an adapter. Use one of {DTYPES}.")
    require_adaptable(sites, name)
    for path, site in sites.items():
        require_no_dropout_on_experts(path, site, settings[path])
    arithmetics = {path: _arithmetic(path, site, adapters) for path, site in sites.items()}
    return {
        path: Adapter.new(site, settings[path], dtype, arithmetics[path])
        for path, site in sites.items()
    }


def install(
    model: nn.Module, sites: Mapping[str, Site], name: str, built: Mapping[str, Adapter]
) -> None:
    if built:  # first, so that nothing has changed if warnings are errors
        unsaved.warn_of_peft_adapters(model, stacklevel=3)
        unsaved.warn_of_new_heads(model, stacklevel=3)
    for path, adapter in built.items():
        attach(sites[path], name, adapter)
    if built:
        freeze_base(model)
    activate(model, [name])


def _arithmetic(path: str, site: Site, adapters: str) -> Arithmetic:
    if adapters != "te" or site.kind == "experts":  # TE's is never the faster
        return "grouped" if site.kind in ("experts", "te.GroupedLinear") else "torch"
    resolve("Linear")
    if why := te_arithmetic_obstacle(site):
        raise Unsupported(f"adapters='te' cannot serve {path!r}, which {why}.")
    return "te"
