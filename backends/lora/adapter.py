"""What the adapters of all kinds of weight have in common, and finding them in a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from compat._backends.lora.settings import Settings
from compat._errors import InvalidValue
from compat._modules import base_modules

Arithmetic = Literal["torch", "te", "grouped"]
NAME = "default"
# On an adapted module, its adapters by `Target.parameter`.
ATTRIBUTE = "_compat_adapters"


class Target(NamedTuple):
    module: nn.Module
    parameter: str = ""  # of an experts module, which has two weights


class Adapter(ABC):
    settings: Settings
    arithmetic: Arithmetic

    @property
    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor]:
        """A and B."""

    @abstractmethod
    def attach(self, layer: nn.Module) -> None: ...

    @abstractmethod
    def detach(self, layer: nn.Module) -> None: ...

    @abstractmethod
    def weights(self, layer: nn.Module) -> dict[str, Tensor]:
        """The layer's weights that this adapter updates, by name."""

    @abstractmethod
    def updates(self, layer: nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each matrix of those weights, and two whose product is its update before scaling."""


def adapter_dtype(weight: Tensor) -> torch.dtype:
    # In FP16, Adam's epsilon and squared gradients round to zero, and one step gives NaN.
    return torch.float32 if weight.dtype == torch.float16 else weight.dtype


def target_name(module_name: str, parameter: str) -> str:
    return ".".join(filter(None, (module_name, parameter)))


def adapted_layers(model: nn.Module) -> dict[str, tuple[nn.Module, Adapter]]:
    return {
        target_name(name, parameter): (layer, adapter)
        for name, layer in base_modules(model).items()
        for parameter, adapter in vars(layer).get(ATTRIBUTE, {}).items()
    }


def require_adapters(model: nn.Module, caller: str) -> dict[str, tuple[nn.Module, Adapter]]:
    if layers := adapted_layers(model):
        return layers
    raise InvalidValue(
        f"{caller}: the model has no adapters. apply_lora and load_adapter add them; "
        "merge_lora and remove_lora take them away."
    )
