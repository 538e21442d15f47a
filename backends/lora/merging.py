"""`merge_lora`: the update becomes a part of the weight."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from compat._backends.lora.adapter import Adapter, require_adapters
from compat._backends.lora.patching import unfreeze_base
from compat._errors import InvalidValue, Unsupported
from compat._modules import base_modules, is_sharded
from compat._registry.te_objects import forget_cached_weights, is_te


def merge_lora(model: nn.Module) -> None:
    """Add each update to its weight, rounding once, then remove the adapters as `remove_lora` does.

    Every layer is checked first, so on an error nothing changes.
    """
    layers = require_adapters(model, "merge_lora")
    owners = defaultdict(list)
    for name, module in base_modules(model).items():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append((name, module))

    with torch.no_grad():
        for name, (layer, adapter) in layers.items():
            if why := _obstacle(layer, adapter, owners):
                raise Unsupported(f"merge_lora cannot merge into {name!r}: {why}.")
            if not all(merged.isfinite().all() for _, merged in _merged_weights(layer, adapter)):
                raise InvalidValue(
                    f"merge_lora: the merged weight of {name!r} would hold NaN or infinity. "
                    "Load an adapter from before the training diverged."
                )
        # Computed again, since keeping every result would double the model's memory.
        for layer, adapter in layers.values():
            for weight, merged in _merged_weights(layer, adapter):
                weight.copy_(merged)
            forget_cached_weights(layer)
            adapter.detach(layer)
    unfreeze_base(model)


def _merged_weights(layer: nn.Module, adapter: Adapter) -> Iterator[tuple[Tensor, Tensor]]:
    for weight, left, right in adapter.updates(layer):
        dtype = torch.promote_types(weight.dtype, torch.float32)
        # In place, which autocast leaves alone.
        merged = weight.to(dtype, copy=True)
        merged.addmm_(left.to(dtype), right.to(dtype), alpha=adapter.settings.scale)
        yield weight, merged.to(weight.dtype)


def _obstacle(
    layer: nn.Module, adapter: Adapter, owners: dict[int, list[tuple[str, nn.Module]]]
) -> str | None:
    keep = "Keep the adapter unmerged"
    for weight_name, weight in adapter.weights(layer).items():
        if not isinstance(weight, nn.Parameter):
            return f"its {weight_name} is computed from other parameters. {keep}"
        if is_te(weight, "QuantizedTensor"):
            return f"its weight is quantised. {keep}, or load it into a high-precision model"
        if is_sharded(weight) or weight.is_meta:
            return f"its weight is sharded or has no values. {keep}, or merge in a whole model"
        if weight.is_inference() and not torch.is_inference_mode_enabled():
            return "its weight was made under torch.inference_mode(). Merge under it too"
        if others := [name for name, owner in owners[id(weight)] if owner is not layer]:
            return (
                f"its weight is tied to {others[0]!r}, which would change too. "
                f"{keep}, or give the layer a copy of the weight first"
            )
    return None
