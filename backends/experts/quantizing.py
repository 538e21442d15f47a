"""Swaps experts' weights for frozen, quantised ones, and back."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.experts.modules import expert_weight_names
from compat._backends.experts.replicas import warn_if_replicas_differ
from compat._backends.quantized.quantizing import quantize
from compat._backends.quantized.weight import QuantizedWeight
from compat._checkpoint.te_tensors import dequantize
from compat._checkpoint.weights import values_off_gpu
from compat._errors import Unsupported
from compat._handle import set_attribute
from compat._modules import FROZEN_BY_LORA, FROZEN_BY_QUANTIZING, is_packed, unwrapped
from compat._sharding import is_fsdp_unit, is_sharded

_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


def quantize_experts(
    model: nn.Module, modules: Mapping[str, nn.Module], format: str, restore: ExitStack
) -> None:
    """The originals wait on the CPU, and only `restore` holds them."""
    for path, module in modules.items():
        for name in expert_weight_names(module):
            _require_quantizable(f"{path}.{name}".lstrip("."), getattr(module, name), format)
    _require_undistributed(model)
    made: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for module in modules.values():
        weights = {name: module.get_parameter(name) for name in expert_weight_names(module)}
        frozen = vars(module).get(FROZEN_BY_LORA, ())
        would_train = {k for k, each in weights.items() if each.requires_grad or k in frozen}
        earlier = vars(module).get(FROZEN_BY_QUANTIZING, set())
        restore.callback(set_attribute(module, FROZEN_BY_QUANTIZING, earlier | would_train))
        restore.callback(module.register_load_state_dict_pre_hook(_warn_if_replaced).remove)
        for name, original in weights.items():
            if isinstance(original, QuantizedWeight):
                continue
            if original not in made:
                made[original] = _quantized(original, bool(module.is_transposed), format)
            restore.callback(partial(_put_back, module, name, original, name in would_train))
            module._parameters[name] = made[original]
            if not original.is_meta:
                original.data = original.data.cpu()
    inner = unwrapped(model)
    ignored = _IgnoredByDdp(inner, getattr(inner, _DDP_IGNORES, ()))
    restore.callback(set_attribute(inner, _DDP_IGNORES, ignored))
    restore.callback(inner.register_forward_pre_hook(warn_if_replicas_differ).remove)
    for each in inner.modules():
        if hasattr(type(each), "save_pretrained"):
            save = partial(_save_values, each, each.save_pretrained)
            restore.callback(set_attribute(each, "save_pretrained", save))


class _IgnoredByDdp:
    """DDP cannot broadcast a quantised weight. One that a merge has made plain counts again."""

    def __init__(self, model: nn.Module, others: Iterable[str]) -> None:
        self._model, self._others = model, others

    def __iter__(self) -> Iterator[str]:
        yield from self._others
        named = self._model.named_parameters(remove_duplicate=False)
        yield from (name for name, each in named if isinstance(each, QuantizedWeight))


def _warn_if_replaced(
    module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *_: Any
) -> None:
    """Warn when `load_state_dict(assign=True)` is about to make a quantized weight plain."""
    if metadata.get("assign_to_params_buffers") and any(
        is_packed(getattr(module, name)) and not is_packed(state[prefix + name])
        for name in expert_weight_names(module)
        if prefix + name in state
    ):
        warnings.warn(
            "load_state_dict(assign=True) replaces quantized experts with plain weights, which "
            "stay frozen and take their full size. To quantize them, load without `assign`, or "
            "call use_experts(quantize=...) again. To train them, call the handle's undo().",
            stacklevel=1,
        )


def _save_values(
    model: Any, save: Any, /, *args: Any, state_dict: Any = None, **options: Any
) -> Any:
    """transformers' files hold plain tensors alone."""
    state = model.state_dict() if state_dict is None else state_dict
    plain = {key: values_off_gpu(v) if is_packed(v) else v for key, v in state.items()}
    return save(*args, state_dict=plain, **options)


def _quantized(weight: Tensor, is_transposed: bool, format: str) -> nn.Parameter:
    made = quantize(weight, format) if is_transposed else quantize(weight.mT, format).mT
    return nn.Parameter(made, requires_grad=False)


@torch.no_grad()
def _put_back(module: nn.Module, name: str, original: nn.Parameter, would_train: bool) -> None:
    """Whatever has been merged or loaded since is kept, as values."""
    now = module.get_parameter(name)
    trains = would_train and name not in vars(module).get(FROZEN_BY_LORA, ())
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
            f"{path!r} is in {weight.format} already, and would be rounded twice. Undo the call "
            "that quantised it, or load the model again."
        )
    if is_sharded(weight) or not isinstance(weight, nn.Parameter):
        raise Unsupported(
            f"{path!r} is sharded, or computed from other parameters. Quantise before that."
        )


def _require_undistributed(model: nn.Module) -> None:
    is_fsdp = any(map(is_fsdp_unit, model.modules()))
    if is_fsdp or isinstance(model, nn.parallel.DistributedDataParallel):
        raise Unsupported("FSDP2 or DDP holds the model's weights already. Quantise before that.")
