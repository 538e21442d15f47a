"""What `apply_lora` and `load_adapter` return."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from compat._backends.lora.adapter import Adapter, Arithmetic, adapters_of
from compat._backends.lora.finding import adapted_sites
from compat._backends.lora.sites import Site
from compat._backends.lora.tensor_parallel import parallel_mode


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
