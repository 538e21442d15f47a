"""The adapters that a model has, by layer, by site and by name."""

from torch import nn

from compat._backends.lora.adapter import DEFAULT_NAME, Adapter, Adapters, adapters_of
from compat._backends.lora.sites import Site, site_name
from compat._errors import InvalidValue, did_you_mean
from compat._modules import base_modules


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
