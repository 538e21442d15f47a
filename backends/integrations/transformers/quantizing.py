"""Quantizes the experts of a model that is built already."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import expert_weight_names, is_transposed, pairing_of
from compat._backends.integrations.transformers.ddp import keep_from_ddp
from compat._backends.integrations.transformers.saving import save_as_values
from compat._backends.quantized.weight import QuantizedWeight, quantized_as
from compat._quant.formats import Format
from compat._te.tensors import dequantize
from compat._training.fsdp import fit_to_shards
from compat._utils.distributed import (
    is_fsdp_unit,
    is_sharded,
    local_rows,
    local_shard,
    reshard,
    set_shard,
)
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
    model: nn.Module, modules: Mapping[str, nn.Module], format: Format, restore: ExitStack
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
        mark_frozen(module, would_train, restore)
        for name, original in weights.items():
            if isinstance(original, QuantizedWeight):
                continue
            if original not in quantized:
                weight = _quantized(
                    original, is_transposed(module), format, has_halves(module, name)
                )
                quantized[original] = nn.Parameter(weight, requires_grad=False)
            trains = name in would_train
            restore.callback(_unquantize, model, module, name, original, trains, has_peft_since)
            module._parameters[name] = quantized[original]
            if not original.is_meta:
                original.data = original.data.cpu()
    keep_from_ddp(model, restore)
    save_as_values(model, restore)


def mark_frozen(module: nn.Module, names: set[str], restore: ExitStack) -> None:
    """Record which of the module's weights would train if they were not quantized."""
    earlier = vars(module).get(FROZEN_BY_QUANTIZING, set())
    restore.callback(set_attribute(module, FROZEN_BY_QUANTIZING, earlier | names))
    for hook in (_warn_if_replaced, fit_to_shards):  # the latter for a plain `fully_shard`
        restore.callback(module.register_load_state_dict_pre_hook(hook).remove)


def has_halves(module: nn.Module, name: str) -> bool:
    return name == "gate_up_proj" and pairing_of(module) == "halves"


def _quantized(weight: Tensor, is_transposed: bool, format: Format, halves: bool) -> Any:
    result = quantized_as(weight if is_transposed else weight.mT, format, halves)
    return result if is_transposed else result.mT


@torch.no_grad()
def _unquantize(
    model: nn.Module,
    module: nn.Module,
    name: str,
    original: nn.Parameter,
    would_train: bool,
    is_frozen_by_peft: Callable[[], bool],
) -> None:
    """Undo one weight's quantization. What was merged or loaded since is kept, as values."""
    reshard(model)
    now = module.get_parameter(name)
    is_frozen = name in vars(module).get(FROZEN_BY_LORA, ()) or is_frozen_by_peft()
    trains = would_train and not is_frozen
    if not isinstance(local := local_shard(now), QuantizedWeight):
        now.requires_grad_(trains or now.requires_grad)
        return
    values = original.data[local_rows(now)]
    if values.is_meta == local.is_meta:
        values = values.to(local.device, copy=is_sharded(now))
    if values.is_meta != local.is_meta or not (local.is_meta or _is_made_from(local, values)):
        original = nn.Parameter(values := dequantize(local))
    if is_sharded(now):
        set_shard(model, module, name, values.to(now.dtype).contiguous()).requires_grad_(trains)
    else:
        original.data = values.to(now.dtype)
        original.requires_grad_(trains)
        module._parameters[name] = original


def _is_made_from(weight: QuantizedWeight, values: Tensor) -> bool:
    again = _quantized(values, not weight._k_last, weight._format, weight._packed.has_halves)
    pairs = zip(weight._packed.tensors, again._packed.tensors, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def _require_quantizable(path: str, weight: Tensor, format: Format) -> None:
    if isinstance(weight, QuantizedWeight) and weight.format != format.name:
        raise Unsupported(
            f"{path!r} is in {weight.format} already, and would be quantized twice. Undo the call "
            "that quantized it, or load the model again."
        )
    if isinstance(weight, QuantizedWeight) and weight._format.fp8_dgrad != format.fp8_dgrad:
        raise Unsupported(
            f"{path!r} has fp8_dgrad={weight._format.fp8_dgrad} already. Give the option to the "
            "call that quantizes or loads it."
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
