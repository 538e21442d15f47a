"""Quantizes the experts of a model that is built already."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import (
    expert_weight_names,
    is_transposed,
)
from compat._backends.integrations.transformers.ddp import keep_from_ddp
from compat._backends.integrations.transformers.saving import save_as_values
from compat._backends.quantized.weight import QuantizedWeight, quantize
from compat._te.tensors import dequantize
from compat._utils.distributed import is_fsdp_unit, is_sharded
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute
from compat._utils.modules import (
    FROZEN_BY_LORA,
    FROZEN_BY_QUANTIZING,
    execution_device,
    is_quantized_weight,
    peft_layers,
)


def quantize_experts(
    model: nn.Module, modules: Mapping[str, nn.Module], format: str, restore: ExitStack
) -> None:
    """Replace the weights with quantized ones. The originals wait on the CPU, for `restore`."""
    for path, module in modules.items():
        for name in expert_weight_names(module):
            _require_quantizable(f"{path}.{name}".lstrip("."), getattr(module, name), format)
        if execution_device(module, weight := module.get_parameter("down_proj")) != weight.device:
            raise Unsupported(
                f"A device map has offloaded {path!r}, and would bring back its plain weights. "
                "Load the model without offloading, on the CPU if need be, and quantize it then."
            )
    _require_undistributed(model)
    of_peft = peft_layers(model).values()
    if any(layer.merged and layer.get_base_layer() in modules.values() for layer in of_peft):
        raise Unsupported(
            "PEFT has merged an adapter into the experts, and could not take it out of quantized "
            "ones. Call unmerge_adapter or merge_and_unload first."
        )
    # PEFT freezes the base model, and would not save experts that trained again after an undo.
    has_peft_since = cache(lambda: not of_peft and bool(peft_layers(model)))
    quantized: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for module in modules.values():
        weights = {name: module.get_parameter(name) for name in expert_weight_names(module)}
        frozen = vars(module).get(FROZEN_BY_LORA, ())
        would_train = {k for k, weight in weights.items() if weight.requires_grad or k in frozen}
        earlier = vars(module).get(FROZEN_BY_QUANTIZING, set())
        restore.callback(set_attribute(module, FROZEN_BY_QUANTIZING, earlier | would_train))
        restore.callback(module.register_load_state_dict_pre_hook(_warn_if_replaced).remove)
        for name, original in weights.items():
            if isinstance(original, QuantizedWeight):
                continue
            if original not in quantized:
                quantized[original] = _quantized(original, is_transposed(module), format)
            restore.callback(
                partial(_unquantize, module, name, original, name in would_train, has_peft_since)
            )
            module._parameters[name] = quantized[original]
            if not original.is_meta:
                original.data = original.data.cpu()
    keep_from_ddp(model, restore)
    save_as_values(model, restore)


def _quantized(weight: Tensor, is_transposed: bool, format: str) -> nn.Parameter:
    result = quantize(weight, format) if is_transposed else quantize(weight.mT, format).mT
    return nn.Parameter(result, requires_grad=False)


@torch.no_grad()
def _unquantize(
    module: nn.Module,
    name: str,
    original: nn.Parameter,
    would_train: bool,
    is_frozen_by_peft: Callable[[], bool],
) -> None:
    """Undo one weight's quantization. What was merged or loaded since is kept, as values."""
    now = module.get_parameter(name)
    is_frozen = name in vars(module).get(FROZEN_BY_LORA, ()) or is_frozen_by_peft()
    trains = would_train and not is_frozen
    if not isinstance(now, QuantizedWeight):
        now.requires_grad_(trains or now.requires_grad)
        return
    if original.is_meta == now.is_meta:
        original.data = original.data.to(now.device)
    if original.is_meta != now.is_meta or not (now.is_meta or _is_made_from(now, original)):
        original = nn.Parameter(dequantize(now))
    original.data = original.data.to(now.dtype)
    original.requires_grad_(trains)
    module._parameters[name] = original


def _is_made_from(weight: QuantizedWeight, values: Tensor) -> bool:
    again = quantize(values.mT if weight._k_last else values, weight.format)
    pairs = zip(weight._packed.tensors, again._packed.tensors, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def _require_quantizable(path: str, weight: Tensor, format: str) -> None:
    if isinstance(weight, QuantizedWeight) and weight.format != format:
        raise Unsupported(
            f"{path!r} is in {weight.format} already, and would be quantized twice. Undo the call "
            "that quantized it, or load the model again."
        )
    if is_sharded(weight) or not isinstance(weight, nn.Parameter):
        raise Unsupported(
            f"{path!r} is sharded, or computed from other parameters. Quantize before that."
        )


def _require_undistributed(model: nn.Module) -> None:
    is_fsdp = any(map(is_fsdp_unit, model.modules()))
    if is_fsdp or isinstance(model, nn.parallel.DistributedDataParallel):
        raise Unsupported("FSDP2 or DDP holds the model's weights already. Quantize before that.")


def _warn_if_replaced(
    module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *_: Any
) -> None:
    """Warn when `load_state_dict(assign=True)` is about to make a quantized weight plain."""
    if metadata.get("assign_to_params_buffers") and any(
        is_quantized_weight(getattr(module, name)) and not is_quantized_weight(state[prefix + name])
        for name in expert_weight_names(module)
        if prefix + name in state
    ):
        warnings.warn(
            "load_state_dict(assign=True) replaces quantized experts with plain weights, which "
            "stay frozen and take their full size. To quantize them, load without `assign`, or "
            "call use_experts(quantize=...) again. To train them, call the handle's undo().",
            stacklevel=1,
        )
