"""`apply_lora` and `remove_lora`."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from compat._backends.lora import unsaved
from compat._backends.lora.adapter import DEFAULT_NAME, Adapter, Arithmetic, attach, detach
from compat._backends.lora.finding import adapted_layers, require_adapters
from compat._backends.lora.freezing import freeze_base, unfreeze_base
from compat._backends.lora.merging import forget_originals, has_originals
from compat._backends.lora.obstacles import (
    DTYPES,
    require_adaptable,
    require_no_dropout_on_experts,
    te_arithmetic_obstacle,
)
from compat._backends.lora.report import LoraReport, report_on
from compat._backends.lora.settings import Settings
from compat._backends.lora.sites import Site
from compat._backends.lora.switching import activate, release, require_valid_name
from compat._backends.lora.targets import Target, find_sites, for_each_site, warn_of_missed_experts
from compat._errors import InvalidType, InvalidValue, Unsupported
from compat._modules import one_or_many
from compat._registry.symbols import resolve
from compat._sharding import reshard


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
