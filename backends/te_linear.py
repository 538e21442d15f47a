"""`use_te`: every `nn.Linear` becomes a `te.Linear`, in place."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from compat._errors import InvalidValue, Unsupported
from compat._handle import Handle
from compat._modules import base_modules, name_list, named_by
from compat._registry.adapting import adapt
from compat._registry.formats import SIZE_RULES
from compat._registry.symbols import resolve
from compat._sharding import is_sharded
from compat._wrapping import has_foreign_forward

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Conversion(Handle):
    """`converted` names the layers that now run on TE; `skipped` says why each other does not."""

    def __init__(self, layers: Mapping[str, nn.Linear], skipped: Mapping[str, str]) -> None:
        self.converted = tuple(layers)
        self.skipped = skipped
        # All that can fail happens before the first layer changes.
        self._added = {layer: _te_attributes(layer) for layer in layers.values()}
        for layer, attributes in self._added.items():
            vars(layer).update(attributes)
            layer.__class__ = resolve("Linear")
        super().__init__(self._restore)

    def _restore(self) -> None:
        if any(type(layer) is not resolve("Linear") for layer in self._added):
            raise Unsupported(
                "use_te cannot be undone: something, such as fully_shard, has changed a layer's "
                "class since. Build the model again instead."
            )
        for layer, attributes in self._added.items():
            layer.__class__ = nn.Linear
            for name in attributes:
                vars(layer).pop(name, None)


def use_te(model: nn.Module, *, exclude: str | Iterable[str] = ()) -> Conversion:
    """Turn the model's `nn.Linear` layers into `te.Linear`, except those named in `exclude`.

    Each layer stays the same object, with the same parameters, hooks and adapters, so ties and
    optimisers remain valid. A layer that cannot be converted is left as it is, with a warning.
    """
    modules = base_modules(model)
    resolve("Linear")
    roots = [root for each in name_list(exclude, "exclude") for root in named_by(each, modules)]
    excluded = {module for root in roots for module in modules[root].modules()}
    linears = {
        name: module
        for name, module in modules.items()
        if isinstance(module, nn.Linear) and module not in excluded
    }
    if not linears:
        raise InvalidValue(
            "use_te finds no nn.Linear to convert: each is excluded or converted, or there is none."
        )
    skipped = {name: why for name, layer in linears.items() if (why := _obstacle(layer))}
    if skipped:
        listing = "; ".join(f"{name!r} {why}" for name, why in list(skipped.items())[:3])
        if len(skipped) == len(linears):
            raise Unsupported(f"use_te can convert none of {len(linears)} layers: {listing}.")
        warnings.warn(
            f"use_te leaves {len(skipped)} of {len(linears)} layers on torch: {listing}. "
            "The result's `skipped` lists all; name them in `exclude` to silence this.",
            stacklevel=2,
        )
    return Conversion({n: layer for n, layer in linears.items() if n not in skipped}, skipped)


def new_te_linear(
    in_features: int, out_features: int, *, bias: bool, dtype: torch.dtype, device: torch.device
) -> nn.Module:
    """With high-precision weights, even inside `quantized_model_init`."""
    with adapt("quantized_model_init")(enabled=False):
        layer: nn.Module = resolve("Linear")(
            in_features,
            out_features,
            bias=bias,
            params_dtype=dtype,
            device="meta" if device.type == "meta" else device,  # TE compares with the string
        )
    return layer


def device_obstacle(weight: torch.Tensor) -> str | None:
    if not (weight.is_cuda or (weight.is_meta and torch.cuda.is_available())):
        return f"is on {weight.device}, and TE needs a GPU: move the model first"
    return None if weight.dtype in _DTYPES else f"is {weight.dtype}, which TE does not multiply"


def _obstacle(layer: nn.Linear) -> str | None:
    if type(layer) is not nn.Linear or has_foreign_forward(layer):
        return f"is a {type(layer).__name__} with behaviour of its own, which would be lost"
    if is_sharded(layer.weight):
        return "is sharded already: call use_te first"
    multiple = SIZE_RULES["fp8"].multiple
    if layer.in_features % multiple or layer.out_features % multiple:
        return (
            f"is {layer.out_features} x {layer.in_features}, and TE would raise under FP8, "
            f"which needs multiples of {multiple}"
        )
    return device_obstacle(layer.weight)


def _te_attributes(layer: nn.Linear) -> dict[str, Any]:
    """What TE's constructor would have set, beyond what the layer has."""
    template = new_te_linear(
        layer.in_features,
        layer.out_features,
        bias=layer.bias is not None,
        dtype=layer.weight.dtype,
        device=torch.device("meta"),
    )
    # TE marks no bias with an empty tensor that it never reads; model code expects None.
    kept = {*vars(layer), "bias"}
    return {name: value for name, value in vars(template).items() if name not in kept}
