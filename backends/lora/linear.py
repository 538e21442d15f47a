"""A linear layer's adapter: how it is built, attached and computed.

The layer's own `forward` still computes the base product. A and B are children named as PEFT names
them, and the layer's own state keys do not change.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from compat._backends.lora.adapter import ATTRIBUTE, NAME, Adapter, Arithmetic, adapter_dtype
from compat._backends.lora.settings import Settings
from compat._backends.te_linear import new_te_linear
from compat._errors import Unsupported
from compat._hf.casting import cast_input
from compat._modules import ADAPTER_CHILDREN
from compat._registry.adapting import adapt
from compat._registry.te_objects import allow_other_parameter_dtypes, is_te
from compat._wrapping import unwrap_forward, wrap_forward


@dataclass
class LinearAdapter(Adapter):
    down: nn.Linear  # A; with TE's arithmetic both are te.Linear, which has the same fields
    up: nn.Linear  # B
    settings: Settings
    arithmetic: Arithmetic
    _hook: RemovableHandle | None = None

    @classmethod
    def new(cls, layer: nn.Module, settings: Settings, arithmetic: Arithmetic) -> "LinearAdapter":
        """As PEFT starts one: A random and B zero, so the layer's output is unchanged."""
        (out_features, in_features), like = _features(layer), base_weights(layer)[0]
        build: Any = new_te_linear if arithmetic == "te" else nn.Linear
        options = {"bias": False, "dtype": adapter_dtype(like), "device": like.device}
        down = build(in_features, settings.r, **options)
        up = build(settings.r, out_features, **options)
        nn.init.kaiming_uniform_(down.weight, a=math.sqrt(5))
        nn.init.zeros_(up.weight)
        return cls(down, up, settings, arithmetic)

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return self.down.weight, self.up.weight

    def weights(self, layer: nn.Module) -> dict[str, Tensor]:
        return dict(zip(_weight_names(layer), base_weights(layer), strict=True))

    def updates(self, layer: nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        weights = base_weights(layer)
        ups = self.up.weight.split([len(weight) for weight in weights])
        return ((weight, up, self.down.weight) for weight, up in zip(weights, ups, strict=True))

    def attach(self, layer: nn.Module) -> None:
        for child, factor in zip(ADAPTER_CHILDREN, (self.down, self.up), strict=True):
            layer.add_module(child, nn.ModuleDict({NAME: factor}).train(layer.training))
        wrap_forward(layer, _adapted_forward)
        # torch's fused encoder layer reads the weight directly, unless it finds a hook.
        self._hook = layer.register_forward_pre_hook(_do_nothing)
        setattr(layer, ATTRIBUTE, {"": self})

    def detach(self, layer: nn.Module) -> None:
        if self._hook is not None:
            self._hook.remove()
        unwrap_forward(layer, _adapted_forward)
        for name in (*ADAPTER_CHILDREN, ATTRIBUTE):
            delattr(layer, name)

    def added_to(self, out: Tensor, x: Tensor, layer: nn.Module) -> Tensor:
        x, out = cast_input(layer, _high_precision(x), self.down.weight.dtype), _high_precision(out)
        if self.settings.dropout:
            x = F.dropout(x, self.settings.dropout, layer.training)
        if self.arithmetic == "te":
            with adapt("autocast")(enabled=False):  # FP8 would refuse most ranks
                update = self.up(self.down(x))
            return torch.add(out, update, alpha=self.settings.scale).to(out.dtype)
        # One product scales and adds, so the full-width update is never written out.
        low = F.linear(x, self.down.weight).reshape(-1, self.settings.r).to(out.dtype)
        flat, up = out.reshape(-1, out.shape[-1]), self.up.weight.to(out.dtype)
        return torch.addmm(flat, low, up.T, alpha=self.settings.scale).to(out.dtype).view(out.shape)


def _weight_names(layer: nn.Module) -> list[str]:
    """TE can split one weight's rows over several parameters."""
    return list(getattr(layer, "weight_names", ["weight"]))


def base_weights(layer: nn.Module) -> list[Tensor]:
    return [getattr(layer, name) for name in _weight_names(layer)]


def _features(layer: nn.Module) -> tuple[int, int]:
    """Output and input features."""
    weights = base_weights(layer)
    return sum(weight.shape[0] for weight in weights), weights[0].shape[1]


def _do_nothing(*_: Any) -> None:
    pass


def _adapted_forward(
    layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    adapter: LinearAdapter = getattr(layer, ATTRIBUTE)[""]
    if (dtype := base_weights(layer)[0].dtype) != adapter.down.weight.dtype:
        allow_other_parameter_dtypes(layer, dtype)
    output = forward(*args, **kwargs)
    x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    out = output[0] if isinstance(output, (tuple, list)) else output
    if not isinstance(out, Tensor) or out.shape != (*x.shape[:-1], adapter.up.out_features):
        raise Unsupported(
            f"{type(layer).__name__}.forward does not return its linear product first, so LoRA "
            "cannot be added to it. Call remove_lora, and leave this layer out of the targets."
        )
    adapted = adapter.added_to(out, x, layer)
    if output is out:
        return adapted
    rebuild = getattr(output, "_make", type(output))  # a named tuple stays one
    return rebuild((adapted, *output[1:]))


def _high_precision(tensor: Tensor) -> Tensor:
    is_quantized = type(tensor) is not Tensor and is_te(tensor, "QuantizedTensor")
    return tensor.dequantize() if is_quantized else tensor
