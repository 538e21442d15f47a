"""`apply_lora` and `remove_lora`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from compat._backends.lora.adapter import (
    Adapter,
    Arithmetic,
    Target,
    adapted_layers,
    require_adapters,
)
from compat._backends.lora.experts import ExpertsAdapter
from compat._backends.lora.linear import LinearAdapter, base_weights
from compat._backends.lora.settings import Settings
from compat._backends.lora.targets import find_targets, require_adaptable
from compat._backends.te_linear import device_obstacle
from compat._errors import InvalidValue, Unsupported
from compat._modules import base_modules
from compat._registry.symbols import resolve
from compat._registry.te_objects import is_te

# On each module, the names of the parameters that were trainable before.
_FROZEN = "_compat_frozen"


@dataclass(frozen=True)
class PatchedLayer:
    name: str
    base: str
    adapters: Arithmetic
    r: int
    alpha: float


@dataclass(frozen=True)
class LoraReport:
    layers: tuple[PatchedLayer, ...]
    trainable_parameters: int
    total_parameters: int

    def __str__(self) -> str:
        kinds = Counter((each.base, each.r, each.alpha, each.adapters) for each in self.layers)
        lines = [
            f"{count} x {base}: rank {r}, alpha {alpha:g}, adapters on {adapters}"
            for (base, r, alpha, adapters), count in kinds.items()
        ]
        lines.append(f"{self.trainable_parameters:,} of {self.total_parameters:,} parameters train")
        return "\n".join(lines)


def apply_lora(
    model: nn.Module,
    targets: str | Iterable[str],
    *,
    r: int = 8,
    alpha: float = 16,
    adapters: str = "auto",
) -> LoraReport:
    """Give each target a rank-`r` update scaled by `alpha / r`, and freeze all else. In place.

    A target is the name of a module or of an experts' weight, the last parts of one, or
    "all-linear". `adapters` says what multiplies by a linear layer's A and B: "torch", "te", or
    "auto" for the faster. On an error nothing changes.
    """
    settings = Settings(r, alpha)
    layers = find_targets(model, targets)
    built = build_adapters(layers, dict.fromkeys(layers, settings), adapters)
    for name, adapter in built.items():
        adapter.attach(layers[name].module)
    freeze_base(model)
    return report_on(model, layers)


def remove_lora(model: nn.Module) -> None:
    """Discard the adapters, and unfreeze the parameters that `apply_lora` froze."""
    for layer, adapter in require_adapters(model, "remove_lora").values():
        adapter.detach(layer)
    unfreeze_base(model)


def build_adapters(
    layers: Mapping[str, Target], settings: Mapping[str, Settings], adapters: str
) -> dict[str, Adapter]:
    """Does all that can fail, and leaves the layers untouched."""
    if adapters not in ("auto", "torch", "te"):
        raise InvalidValue(f"adapters={adapters!r} is unknown. Use 'auto', 'torch' or 'te'.")
    require_adaptable(layers)
    # TE's arithmetic at best ties with torch's, and needs more host time: see benchmarks/lora.py.
    arithmetic: Arithmetic = "te" if adapters == "te" else "torch"
    if arithmetic == "te":
        resolve("Linear")
        for name, (layer, parameter) in layers.items():
            if not parameter and (why := device_obstacle(base_weights(layer)[0])):
                raise Unsupported(f"adapters='te' cannot serve {name!r}, which {why}.")
    return {
        name: ExpertsAdapter.new(layer, parameter, settings[name])
        if parameter
        else LinearAdapter.new(layer, settings[name], arithmetic)
        for name, (layer, parameter) in layers.items()
    }


def freeze_base(model: nn.Module) -> None:
    for module in base_modules(model).values():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                parameter.requires_grad_(False)
                vars(module).setdefault(_FROZEN, set()).add(name)


def unfreeze_base(model: nn.Module) -> None:
    for module in base_modules(model).values():
        frozen = vars(module).pop(_FROZEN, ())
        for name, parameter in module.named_parameters(recurse=False):
            if name in frozen:
                parameter.requires_grad_(True)


def report_on(model: nn.Module, names: Iterable[str]) -> LoraReport:
    adapted, layers = adapted_layers(model), []
    for name in names:
        layer, adapter = adapted[name]
        linear = "te.Linear" if is_te(layer, "Linear") else "nn.Linear"
        base = "experts" if isinstance(adapter, ExpertsAdapter) else linear
        settings = adapter.settings
        layers.append(PatchedLayer(name, base, adapter.arithmetic, settings.r, settings.alpha))
    return LoraReport(
        tuple(layers),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        total_parameters=sum(p.numel() for p in model.parameters()),
    )
