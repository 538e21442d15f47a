"""Reads one of transformers' experts modules, by the flags that its registry puts on them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.activations import Gate, recognise
from compat._backends.moe.block import run_block
from compat._backends.moe.operands import Experts, Projection
from compat._utils.distributed import is_sharded
from compat._utils.errors import Unsupported
from compat._utils.modules import ADAPTER_CHILDREN
from compat._utils.torch import without_dispatch_modes

BACKEND = "_compat_backend"
_RECOGNISED = "_compat_gate"
# Where families keep their gate's numbers. One counts only if the gate is seen to use it.
_LIMITS = ("limit", "swiglu_limit")
_SHARPNESSES = ("alpha", "swiglu_alpha")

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
    return Experts(up, gate_of(module), down, module.is_transposed, norm)


def gate_of(module: Any) -> Any:
    """A `Gate`, or else the module's own function."""
    known = getattr(module, _RECOGNISED, None)
    if not torch.compiler.is_compiling():
        state = vars(module)
        numbers = [state.get(name) for name in (*_LIMITS, *_SHARPNESSES)]
        functions = (type(module)._apply_gate, state.get("_apply_gate"))
        seen = (*functions, getattr(module, "act_fn", None), numbers)
        if known is None or known[0] != seen:
            known = state[_RECOGNISED] = (seen, _recognise(module, numbers))
    elif known is None:  # trying the gate out cannot be traced
        return torch.compiler.disable(gate_of)(module)
    return _own_gate(module) if known[1] is None else known[1]


def forget_unused_gate(module: nn.Module) -> None:
    """While `use_experts` or an adapter runs the module, a whole-graph compile needs it known."""
    if BACKEND not in vars(module) and module._modules.keys().isdisjoint(ADAPTER_CHILDREN):
        vars(module).pop(_RECOGNISED, None)


def _own_gate(module: Any) -> Any:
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


def _recognise(module: Any, numbers: list[Any]) -> Gate | None:
    known = {
        *ADAPTER_CHILDREN,
        *(n + end for n in expert_weight_names(module) for end in ("", "_bias")),
    }
    if any(name.partition(".")[0] not in known for name, _ in module.named_parameters()):
        return None  # it may be the gate's, and would get no gradient
    limits, sharpnesses = (
        [each for each in part if isinstance(each, int | float) and each > 0]
        for part in (numbers[: len(_LIMITS)], numbers[len(_LIMITS) :])
    )
    with without_dispatch_modes():
        return recognise(_own_gate(module), limits, sharpnesses)
