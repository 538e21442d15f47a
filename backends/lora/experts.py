"""The adapter of one weight of an experts module: an A and a B for each expert."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from compat._backends.experts.modules import forget_gate, gate_of, run_module
from compat._backends.lora.adapter import ATTRIBUTE, NAME, Adapter, Arithmetic, adapter_dtype
from compat._backends.lora.settings import Settings
from compat._modules import ADAPTER_CHILDREN
from compat._wrapping import unwrap_forward, wrap_forward


@dataclass
class ExpertsAdapter(Adapter):
    """A and B are stored as the weight is, so that the kernels read all three alike."""

    parameter: str
    holders: tuple[Any, Any]  # ParameterDicts, since FSDP2 and `to_empty` replace parameters
    settings: Settings
    arithmetic: Arithmetic = "grouped"

    @classmethod
    def new(cls, module: nn.Module, parameter: str, settings: Settings) -> "ExpertsAdapter":
        weight = module.get_parameter(parameter)
        count, outputs, inputs = (weight.mT if module.is_transposed else weight).shape
        shapes = [(settings.r, inputs), (outputs, settings.r)]
        a, b = (
            weight.new_zeros(
                count, *shape[:: -1 if module.is_transposed else 1], dtype=adapter_dtype(weight)
            )
            for shape in shapes
        )
        a.uniform_(-(inputs**-0.5), inputs**-0.5)  # as PEFT starts it
        return cls(parameter, (_holding(parameter, a), _holding(parameter, b)), settings)

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        a, b = self.holders  # whose own indexing is slow, for something done on each forward
        return a._parameters[self.parameter], b._parameters[self.parameter]

    def attach(self, layer: nn.Module) -> None:
        if ATTRIBUTE not in vars(layer):
            setattr(layer, ATTRIBUTE, {})
            for child in ADAPTER_CHILDREN:
                layer.add_module(child, nn.ModuleDict({NAME: nn.ParameterDict()}))
            wrap_forward(layer, _adapted_forward)
            gate_of(layer)  # now, since a first forward may be compiled
        a, b = self.factors
        self.holders = _holders(layer)
        self.holders[0][self.parameter], self.holders[1][self.parameter] = a, b
        getattr(layer, ATTRIBUTE)[self.parameter] = self

    def detach(self, layer: nn.Module) -> None:
        adapters = getattr(layer, ATTRIBUTE)
        for holder in (adapters, *self.holders):
            del holder[self.parameter]
        if not adapters:
            unwrap_forward(layer, _adapted_forward)
            forget_gate(layer)
            for name in (*ADAPTER_CHILDREN, ATTRIBUTE):
                delattr(layer, name)

    def weights(self, layer: nn.Module) -> dict[str, Tensor]:
        return {self.parameter: getattr(layer, self.parameter)}

    def updates(self, layer: nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        a, b = self.factors
        left, right = (a, b) if layer.is_transposed else (b, a)
        return zip(getattr(layer, self.parameter), left, right, strict=True)


def _holding(name: str, factor: Tensor) -> nn.ParameterDict:
    return nn.ParameterDict({name: nn.Parameter(factor)})


def _holders(layer: nn.Module) -> Any:
    return tuple(getattr(layer, child)[NAME] for child in ADAPTER_CHILDREN)


def _adapted_forward(module: nn.Module, _: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The module's own forward has no place for the update, whichever implementation it picks."""
    adapters = getattr(module, ATTRIBUTE)
    updates = {name: (*each.factors, each.settings.scale) for name, each in adapters.items()}
    return run_module(module, *args, **kwargs, updates=updates)
