"""transformers' experts on the fused block, with quantized weights on request."""

import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compat._backends.expert_forwards import follow_experts
from compat._backends.expert_modules import (
    BACKEND,
    IMPLEMENTATION,
    NAME,
    activation_of,
    expert_weight_names,
    experts_of,
    forget_unused_activation,
    has_other_forward,
    has_parallel_forward,
    in_registry,
    is_transposed,
    register_block,
)
from compat._backends.grouped_gemm.api import requested_backend
from compat._backends.integrations.peft.stock_lora import mark_linears, patch_peft
from compat._backends.moe.block import why_unfused
from compat._backends.moe.operands import Experts, Projection
from compat._backends.quantized.weight import QuantizedWeight, quantize
from compat._te.tensors import dequantize
from compat._te.weights import dequantize_to_cpu
from compat._utils.distributed import is_fsdp_unit, is_sharded
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute
from compat._utils.modules import (
    FROZEN_BY_LORA,
    FROZEN_BY_QUANTIZING,
    execution_device,
    is_quantized_weight,
    peft_layers,
    unwrapped,
)
from compat._utils.torch import active_ddp

_REGISTRATION = "_compat_registration"
_PEFT_PREFIX = "base_model.model."
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
_SAMPLE_BYTES = 2**12  # of each tensor
_checked_ddps: "WeakSet[DistributedDataParallel]" = WeakSet()


def convert(
    model: nn.Module,
    modules: Mapping[str, nn.Module],
    backend: str,
    quantize: str | None,
    restore: ExitStack,
) -> dict[str, str | None]:
    """Put these experts modules of the model on the block. Returns why each does not run fused."""
    for name, module in modules.items():
        if (dtype := module.get_parameter("down_proj").dtype).itemsize == 1:
            raise Unsupported(f"{name!r} holds {dtype} weights. Load the model in 16 or 32 bits.")
    registered = [module for module in modules.values() if in_registry(module)]
    registration = _Registration(bool(registered))
    restore.callback(registration.unpatch_peft)
    mark_linears(model, restore)
    restore.callback(follow_experts, model)
    for module in modules.values():
        restore.callback(forget_unused_activation, module)
    if quantize is not None:
        _quantize_experts(model, modules, quantize, restore)
    for config in {id(module.config): module.config for module in registered}.values():
        restore.callback(set_attribute(config, IMPLEMENTATION, NAME))
    for module in modules.values():
        restore.callback(set_attribute(module, BACKEND, backend))
        restore.callback(set_attribute(module, _REGISTRATION, registration))
    follow_experts(model)
    return {name: _why_unfused(module, backend) for name, module in modules.items()}


def _why_unfused(module: nn.Module, backend: str) -> str | None:
    if in_registry(module) and has_other_forward(module) and not has_parallel_forward(module):
        return "something has replaced its forward, and may not call the block"
    up, down = map(module.get_parameter, expert_weight_names(module))
    device = execution_device(module, down)
    if not is_sharded(down) and device == down.device:
        return why_unfused(experts_of(module), down.dtype, requested_backend(backend))
    # Shards and offloaded weights are whole and on the device by the time they run.
    whole = (Projection(torch.empty((), device=device).expand(w.shape)) for w in (up, down))
    norm = torch.mul if getattr(module, "has_post_expert_norm", False) else None
    experts = Experts(next(whole), activation_of(module), next(whole), is_transposed(module), norm)
    return why_unfused(experts, down.dtype, requested_backend(backend))


def register() -> object:
    """Make the block known by name, for good: copies of a model and other models may use it."""
    return _Registration()


class _Registration:
    """Registers the block when it is made, and again wherever a model with it is unpickled."""

    def __init__(self, needs_registry: bool = True) -> None:
        if needs_registry:
            register_block()
        self._needs_registry, self.unpatch_peft = needs_registry, patch_peft()

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return _Registration, (self._needs_registry,)


def _quantize_experts(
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
    inner = unwrapped(model)
    ignored = _IgnoredByDdp(inner, getattr(inner, _DDP_IGNORES, ()))
    restore.callback(set_attribute(inner, _DDP_IGNORES, ignored))
    restore.callback(inner.register_forward_pre_hook(_warn_if_replicas_differ).remove)
    for module in inner.modules():
        if hasattr(type(module), "base_model_prefix"):  # not PEFT's model, which saves adapters
            save = partial(_save_values, module, module.save_pretrained)
            restore.callback(set_attribute(module, "save_pretrained", save))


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


class _IgnoredByDdp:
    """The names that DDP cannot broadcast. Lazy, since a merge can make a weight plain."""

    def __init__(self, model: nn.Module, others: Iterable[str]) -> None:
        self._model, self._others = model, others

    def __iter__(self) -> Iterator[str]:
        yield from self._others
        named = self._model.named_parameters(remove_duplicate=False)
        names = [name for name, weight in named if isinstance(weight, QuantizedWeight)]
        yield from names
        yield from (_PEFT_PREFIX + name for name in names)  # PEFT's model hands DDP this attribute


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


def _save_values(
    model: Any, save: Any, /, *args: Any, state_dict: Any = None, **options: Any
) -> Any:
    """`save_pretrained` with the weights dequantized, since its files hold only plain tensors."""
    state = model.state_dict() if state_dict is None else state_dict
    plain = {key: dequantize_to_cpu(v) if is_quantized_weight(v) else v for key, v in state.items()}
    return save(*args, state_dict=plain, **options)


def _warn_if_replicas_differ(model: nn.Module, _args: Any) -> None:
    """A forward pre-hook. It runs one collective, in the first training step under DDP."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    ddp = active_ddp()
    if ddp is None or ddp in _checked_ddps:
        return
    _checked_ddps.add(ddp)
    weights = [weight for weight in model.parameters() if isinstance(weight, QuantizedWeight)]
    if not weights:
        return
    checksum = _checksum(weights)
    extremes = torch.tensor([checksum, -checksum], device=weights[0].device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, ddp.process_group)
    if extremes.sum():
        warnings.warn(
            "DDP's ranks hold different quantized experts, so they train different models. DDP "
            "cannot broadcast these weights: load the same ones on every rank, or use one seed.",
            stacklevel=1,
        )


def _checksum(weights: Iterable[QuantizedWeight]) -> int:
    """A CRC of a sample of each weight's qdata and scales."""
    checksum = 0
    for weight in weights:
        for tensor in weight._packed.tensors:
            data = tensor.flatten().view(torch.uint8)
            sample = data[:: len(data) // _SAMPLE_BYTES | 1]  # odd, to meet every byte of a scale
            checksum = zlib.crc32(sample.cpu().numpy().tobytes(), checksum)
    return checksum
