"""Puts transformers' experts on the fused block."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import nn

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
from compat._backends.integrations.transformers.quantizing import quantize_experts
from compat._backends.moe.block import why_unfused
from compat._backends.moe.operands import Experts, Projection
from compat._quant.formats import Format
from compat._utils.distributed import is_sharded
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute
from compat._utils.modules import (
    execution_device,
)

_REGISTRATION = "_compat_registration"


def convert(
    model: nn.Module,
    modules: Mapping[str, nn.Module],
    backend: str,
    format: Format | None,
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
    if format is not None:
        quantize_experts(model, modules, format, restore)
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
