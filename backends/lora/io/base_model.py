"""An adapter's base model on the meta device: its layers, and their names in hub checkpoints."""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from compat._backends.expert_modules import pairing_of
from compat._backends.lora.sites import Site, parts_of, possible_sites
from compat._checkpoint.io.opening import as_path
from compat._registry.peft_layouts import DOWN, GATE, NUMBERED, UP
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidValue, Unsupported


class BaseModel:
    def __init__(self, model: Any, family: str) -> None:
        self._model, self.family, self.sites = model, family, possible_sites(model)
        self.linears = {name: s for name, s in self.sites.items() if s.kind == "nn.Linear"}
        self.weights = {n: s for n, s in self.sites.items() if s.kind == "experts" and s.part}
        self.experts = {name.rpartition(".")[0]: s.module for name, s in self.weights.items()}
        in_hub = {path: self._hub_experts(path) for path in self.experts}
        self.hub_names = self._hub_linears() | {path: name for path, (name, _) in in_hub.items()}
        self.has_numbered_experts = any(is_numbered for _, is_numbered in in_hub.values())
        self._own_names = {hub: name for name, hub in self.hub_names.items()}
        text = {*model.get_decoder().modules(), model.get_output_embeddings()}
        self.text_layers = {name for name, site in self.sites.items() if site.module in text}

    def own_name(self, name: str) -> str:
        """Adapters from transformers 4 have the hub's names."""
        return name if name in self.sites else self._own_names.get(name, name)

    def expert_shapes(self, path: str) -> dict[str, tuple[int, int, int]]:
        """[E, N, K] for each projection of an experts module, with gate and up apart."""
        first, _ = parts_of(self.experts[path])
        E, H, width = Site(self.experts[path], DOWN).shape
        ups = (UP,) if first == UP else (GATE, UP)
        return {**dict.fromkeys(ups, (E, width, H)), DOWN: (E, H, width)}

    def is_interleaved(self, path: str) -> bool:
        return pairing_of(self.experts[path]) == "interleaved"

    def _hub_experts(self, path: str) -> tuple[str, bool]:
        """The module's name in a checkpoint, and whether its layers there are `NUMBERED`."""
        weight = getattr(self.experts[path], DOWN)
        key = next(iter(self._as_saved({f"{path}.{DOWN}": weight})))
        if found := re.fullmatch(r"(.+)\.\d+\.(\w+)\.weight", key):
            return found[1], found[2] == NUMBERED[DOWN]
        # The checkpoint stacks them, maybe under other names. Only renames match this made-up key.
        return next(iter(self._as_saved({f"{path}.any": weight}))).removesuffix(".any"), False

    def _hub_linears(self) -> dict[str, str]:
        """Without the layers that a checkpoint holds split, fused or permuted."""
        weights = {n: torch.empty(site.shape, device="meta") for n, site in self.linears.items()}
        saved = self._as_saved({f"{name}.weight": weight for name, weight in weights.items()})
        keys = {id(weight): key.removesuffix(".weight") for key, weight in saved.items()}
        return {name: keys[id(weight)] for name, weight in weights.items() if id(weight) in keys}

    def _as_saved(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        revert = resolve("transformers.core_model_loading.revert_weight_conversion", None)
        return dict(revert(self._model, state)) if revert else state


def read_base_model(
    base: str | os.PathLike[str], revision: str | None, layers: Collection[str]
) -> BaseModel:
    """The model that has most of `layers`. A multimodal one may have trained as its text model."""
    read = resolve("transformers.AutoConfig").from_pretrained
    name = str(as_path(base))
    try:
        config = read(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InvalidValue(
            f"Cannot read the config of the base model {name!r}. As `base`, pass a hub "
            f"id or a folder with the config.json of a model that transformers has. {error}"
        ) from error
    if not (models := [BaseModel(model, config.model_type) for model in _on_meta(config)]):
        raise Unsupported(
            f"{name!r} is a {config.model_type}, which is no language model of the "
            "installed transformers. Check `base`, or upgrade transformers."
        )
    parents = {layer.rpartition(".")[0] for layer in layers}
    return max(models, key=lambda model: sum(model.own_name(p) in model.sites for p in parents))


def _on_meta(config: Any) -> Iterator[nn.Module]:
    for auto in ("AutoModelForImageTextToText", "AutoModelForCausalLM"):
        if type(config) in (builder := resolve(f"transformers.{auto}"))._model_mapping:
            with torch.device("meta"):
                model = builder.from_config(config, trust_remote_code=False)
            yield model
