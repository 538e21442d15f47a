"""Reads one of transformers' experts modules, by the flags that its registry puts on them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.activations import Activation, recognize
from compat._backends.moe.block import run_block
from compat._backends.moe.operands import Experts, Projection
from compat._utils.distributed import is_sharded
from compat._utils.errors import Unsupported
from compat._utils.modules import ADAPTER_CHILDREN
from compat._utils.torch import without_dispatch_modes

BACKEND = "_compat_backend"
ACTIVATION = "_compat_gate"  # cached, since a whole-graph compile cannot recognize it
# Where families keep their activation's numbers. One counts only if it is seen to be used.
_LIMITS = ("limit", "swiglu_limit")
_ALPHAS = ("alpha", "swiglu_alpha")

Updates = Mapping[str, tuple[Tensor, Tensor, float]]  # A, B and their scale, by weight


def is_experts(module: nn.Module) -> bool:
    return "is_transposed" in vars(module) and hasattr(type(module), "_apply_gate")


def expert_weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def run_module(
    module: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    updates: Updates | None = None,
) -> Tensor:
    experts, backend = experts_of(module, updates), getattr(module, BACKEND, "auto")
    return run_block(hidden_states, top_k_index, top_k_weights, experts, backend)


def experts_of(module: Any, updates: Updates | None = None) -> Experts:
    up, down = (_projection(module, name, updates or {}) for name in expert_weight_names(module))
    norm = _post_norm(module) if getattr(module, "has_post_expert_norm", False) else None
    return Experts(up, activation_of(module), down, module.is_transposed, norm)


def activation_of(module: Any) -> Any:
    """The module's activation: an `Activation` if one matches it, or else its own function."""
    cached_key, activation = getattr(module, ACTIVATION, (None, None))
    if not torch.compiler.is_compiling():
        state = vars(module)
        numbers = [state.get(name) for name in (*_LIMITS, *_ALPHAS)]
        functions = (type(module)._apply_gate, state.get("_apply_gate"))
        key = (*functions, getattr(module, "act_fn", None), numbers)
        if key != cached_key:
            activation = _recognize(module, numbers)
            state[ACTIVATION] = (key, activation)
    elif cached_key is None:  # recognizing runs the function, which cannot be traced
        return torch.compiler.disable(activation_of)(module)
    return _own_activation(module) if activation is None else activation


def forget_unused_activation(module: nn.Module) -> None:
    """Drop the cached activation, unless `use_experts` or an adapter still runs the module."""
    if BACKEND not in vars(module) and module._modules.keys().isdisjoint(ADAPTER_CHILDREN):
        vars(module).pop(ACTIVATION, None)


def _own_activation(module: Any) -> Any:
    return module._apply_gate if getattr(module, "has_gate", True) else module.act_fn


def _projection(module: Any, name: str, updates: Updates) -> Projection:
    weight = getattr(module, name)
    if type(weight) is not nn.Parameter and is_sharded(weight):
        raise Unsupported(
            f"{type(module).__name__}.{name} is still sharded in its forward pass. Under FSDP2, "
            "call the unit that owns it; under tensor parallelism, use transformers' grouped_mm."
        )
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return Projection(weight, bias, *updates.get(name, ()))


def _post_norm(module: Any) -> Any:
    by_expert = getattr(module, "_apply_post_expert_norm", None)
    return by_expert or (lambda rows, _: module.post_expert_norm(rows))


def _recognize(module: Any, numbers: list[Any]) -> Activation | None:
    known = {
        *ADAPTER_CHILDREN,
        *(n + end for n in expert_weight_names(module) for end in ("", "_bias")),
    }
    if any(name.partition(".")[0] not in known for name, _ in module.named_parameters()):
        return None  # it may be the activation's, and would get no gradient
    limits, alphas = (
        [number for number in part if isinstance(number, int | float) and number > 0]
        for part in (numbers[: len(_LIMITS)], numbers[len(_LIMITS) :])
    )
    with without_dispatch_modes():
        return recognize(_own_activation(module), limits, alphas)
