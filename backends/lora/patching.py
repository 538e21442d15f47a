"""`apply_lora` and `remove_lora`, and the report of what was patched."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from compat._backends.lora import save_warnings
from compat._backends.lora.adapter import (
    DEFAULT_NAME,
    Adapter,
    Backend,
    Settings,
    adapted_layers,
    attach,
    detach,
    merges_weight,
    named_adapters,
    require_adapters,
)
from compat._backends.lora.merging import forget_originals, originals_of
from compat._backends.lora.sharded import batches_at, data_parallel_size, first_ranks_seeds
from compat._backends.lora.sites import Site
from compat._backends.lora.switching import (
    activate,
    freeze_base,
    remove_unused_hooks,
    unfreeze_base,
)
from compat._backends.lora.targets import (
    DTYPES,
    Target,
    find_sites,
    require_adaptable,
    require_no_dropout_on_experts,
    te_backend_obstacle,
    value_per_site,
    warn_of_missed_experts,
)
from compat._backends.lora.tensor_parallel import parallel_mode
from compat._registry.symbols import resolve
from compat._utils.distributed import reshard
from compat._utils.errors import InvalidType, InvalidValue, Unsupported
from compat._utils.modules import one_or_many


@dataclass(frozen=True)
class PatchedLayer:
    name: str
    base: str
    adapters: Backend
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
            f"{layer.base}: rank {layer.r}, alpha {layer.alpha:g}, adapters on {layer.adapters}"
            + "".join(f"; {note}" for note in layer.notes)
            for layer in self.layers
        )
        lines = [f"{count} x {kind}" for kind, count in kinds.items()]
        lines.append(f"{self.trainable_parameters:,} of {self.total_parameters:,} parameters train")
        return "\n".join(lines)


def apply_lora(
    model: nn.Module,
    targets: Target | Iterable[Target],
    *,
    r: int | Mapping[Target, int] = 8,
    alpha: float | Mapping[Target, float] = 16,
    dropout: float | Mapping[Target, float] = 0.0,
    rslora: bool = False,
    dtype: torch.dtype | None = None,
    name: str = DEFAULT_NAME,
    adapters: str = "auto",
) -> LoraReport:
    """Give each target a rank-`r` update scaled by `alpha / r`, and freeze all else. In place.

    A target is the name of a module or of one of its weights, the last parts of one, a pattern, or
    "all-linear". The adapter `name` becomes the active one. `adapters` picks what runs a linear
    layer's LoRA GEMMs: "torch", "te", or "auto" for the faster. On an error nothing changes.
    """
    targets = one_or_many(targets)
    sites = find_sites(model, targets)
    ranks = value_per_site(model, "r", r, sites)
    alphas = value_per_site(model, "alpha", alpha, sites)
    dropouts = value_per_site(model, "dropout", dropout, sites, default=0.0)
    settings = {path: Settings(ranks[path], alphas[path], dropouts[path], rslora) for path in sites}
    reshard(model)
    built = build_adapters(model, sites, settings, dtype, name, adapters)
    warn_of_missed_experts(model, targets, sites)
    install(model, sites, name, built)
    return make_report(model, name, sites)


def remove_lora(model: nn.Module, *, name: str | None = None) -> None:
    """Discard one adapter, or all. With the last, unfreeze what `apply_lora` froze.

    Discarding all makes a reversible merge final.
    """
    if name is not None:
        require_adapters(model, "remove_lora", name)
    elif originals_of(model):
        forget_originals(model)
    else:
        require_adapters(model, "remove_lora")
    for layer, adapters in adapted_layers(model).items():
        for adapter_name in list(adapters.by_name):
            if name in (None, adapter_name):
                detach(layer, adapter_name)
    if not adapted_layers(model) and not originals_of(model):
        reshard(model)
        unfreeze_base(model)
    remove_unused_hooks(model)


def build_adapters(
    model: nn.Module,
    sites: Mapping[str, Site],
    settings: Mapping[str, Settings],
    dtype: torch.dtype | None,
    name: str,
    adapters: str,
) -> dict[str, Adapter]:
    """Check the request and create its adapters. All that can fail is here; no layer is changed."""
    if not isinstance(name, str):
        raise InvalidType(f"An adapter's name must be a string, not {name!r}.")
    if not name or "." in name or hasattr(nn.ModuleDict(), name):
        raise InvalidValue(
            f"{name!r} cannot name an adapter, since it cannot name a module in a ModuleDict. "
            "Choose a word with no dot that is none of its methods."
        )
    if adapters not in ("auto", "torch", "te"):
        raise InvalidValue(f"adapters={adapters!r} is unknown. Use 'auto', 'torch' or 'te'.")
    if dtype is not None and dtype not in DTYPES:
        raise InvalidType(f"dtype={dtype!r} cannot hold an adapter. Use one of {DTYPES}.")
    require_adaptable(model, sites, name)
    for path, site in sites.items():
        require_no_dropout_on_experts(path, site, settings[path])
    backends = {path: _backend(path, site, adapters) for path, site in sites.items()}
    size, built = data_parallel_size(model), {}
    with first_ranks_seeds(model):
        for path, site in sites.items():
            batches = batches_at(site, size)
            built[path] = Adapter.new(site, settings[path], dtype, backends[path], batches)
    return built


def install(
    model: nn.Module, sites: Mapping[str, Site], name: str, built: Mapping[str, Adapter]
) -> None:
    """Attach the adapters, freeze the base model, and make `name` the active adapter."""
    if built:  # the warnings first, so that nothing has changed if they are errors
        save_warnings.warn_of_peft_adapters(model, stacklevel=3)
        save_warnings.warn_of_new_heads(model)
        for path, adapter in built.items():
            attach(sites[path], name, adapter)
        freeze_base(model)
    activate(model, [name])


def _backend(path: str, site: Site, adapters: str) -> Backend:
    if adapters != "te" or site.kind in ("experts", "router"):  # "auto" never picks TE, the slower
        return "grouped" if site.kind in ("experts", "te.GroupedLinear") else "torch"
    resolve("Linear")
    if why := te_backend_obstacle(site):
        raise Unsupported(f"adapters='te' cannot run {path!r}, which {why}.")
    return "te"


def make_report(model: nn.Module, name: str, paths: Iterable[str]) -> LoraReport:
    adapted, layers = named_adapters(model, name), []
    for path in paths:
        site, adapter = adapted[path]
        r, alpha, notes = adapter.settings.r, adapter.settings.alpha, _notes(site, adapter)
        layers.append(PatchedLayer(path, str(site.kind), adapter.arithmetic, r, alpha, notes))
    return LoraReport(
        tuple(layers),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        total_parameters=sum(p.numel() for p in model.parameters()),
    )


def _notes(site: Site, adapter: Adapter) -> tuple[str, ...]:
    notes = [f"{mode}-parallel"] if (mode := parallel_mode(site)) else []
    if adapter.batches:
        notes.append("sharded as its weight is")
    if site.kind == "te.LayerNormMLP":
        notes.append("runs as LayerNormLinear, activation and Linear while an adapter is active")
    if merges_weight(site.module):
        notes.append(f"{type(site.module).__name__} does more than its GEMM, so W + sBA is formed")
    if adapter.lora_a.dtype == torch.bfloat16:
        notes.append(
            "BF16 adapters round small steps away (at a learning rate of 1e-6, 98% of A never "
            "moves), which dtype=torch.float32 avoids"
        )
    return tuple(notes)
