"""Reads one of transformers' experts modules, mostly by its registry's flags, and runs it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compat._backends.activations import Activation, recognize
from compat._backends.moe.block import run_block, run_sorted
from compat._backends.moe.operands import Experts, Projection
from compat._registry.expert_families import IS_TRANSPOSED, REGISTRY_MODULE
from compat._registry.symbols import resolve
from compat._utils.compiling import constant_when_compiled
from compat._utils.distributed import is_sharded
from compat._utils.errors import Unsupported
from compat._utils.modules import ADAPTER_CHILDREN
from compat._utils.torch import without_dispatch_modes
from compat._utils.wrapping import replaced_forward

NAME = "compat"  # in transformers' registry
IMPLEMENTATION = "_experts_implementation_internal"  # the setter would change sub-configs too
BACKEND = "_compat_backend"
_UPDATES = "_compat_updates"  # during `run_inside`
ACTIVATION = "_compat_gate"  # cached, since a whole-graph compile cannot recognize it
# Where families keep their activation's numbers. One counts only if it is seen to be used.
_LIMITS = ("limit", "swiglu_limit")
_ALPHAS = ("alpha", "swiglu_alpha")

Lora = tuple[Tensor, Tensor, float]  # A, B and their scale
Updates = Mapping[str, Lora]  # by weight


def is_experts(module: nn.Module) -> bool:
    return in_registry(module) or forward_name(module) in IS_TRANSPOSED


def in_registry(module: nn.Module) -> bool:
    return "is_transposed" in vars(module) and hasattr(type(module), "_apply_gate")


def forward_name(module: nn.Module) -> str:
    """Unlike the class's name, it survives FSDP2's subclass and a parametrization's."""
    forward = type(module).forward
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"


def is_transposed(module: Any) -> bool:
    """Never set on a module that lacks it, since PEFT lays out its adapters by that attribute."""
    return module.is_transposed if in_registry(module) else IS_TRANSPOSED[forward_name(module)]


def is_selected(module: Any) -> bool:
    """Whether these are transformers' experts, and their own forward leads to the block."""
    if in_registry(module):
        return getattr(module.config, IMPLEMENTATION, None) == NAME
    return BACKEND in vars(module) and is_experts(module)


def has_other_forward(module: nn.Module) -> bool:
    """Whether a call may not reach the block as it was made, for a patch or a subclass."""
    is_overridden = in_registry(module) and not _asks_registry(type(module))
    return is_overridden or replaced_forward(module) is not None


@constant_when_compiled
def _asks_registry(cls: Any) -> bool:
    return getattr(cls.forward, "__globals__", {}).get("__name__") == REGISTRY_MODULE


def is_in_use(module: nn.Module) -> bool:
    """Whether `use_experts` or an adapter of ours runs the module."""
    return BACKEND in vars(module) or ADAPTER_CHILDREN[0] in module._modules


def has_parallel_forward(module: nn.Module) -> bool:
    """Whether transformers has put an exchange of tokens around the class's forward."""
    return in_registry(module) and "_is_hooked" in vars(module)


def register_block() -> None:
    resolve(f"{REGISTRY_MODULE}.ALL_EXPERTS_FUNCTIONS").register(NAME, run_module)


def expert_weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def run_module(
    module: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
    *,
    updates: Updates | None = None,
) -> Tensor:
    """Without routing, as Llama 4 calls its experts, each takes an equal share of the rows."""
    state = vars(module)
    experts = experts_of(module, state.pop(_UPDATES) if _UPDATES in state else updates)
    backend = state.get(BACKEND, "auto")
    if top_k_index is not None and top_k_weights is not None:
        return run_block(hidden_states, top_k_index, top_k_weights, experts, backend)
    rows, E = hidden_states.flatten(0, -2), len(experts.up.weight)
    offs = torch.arange(1, E + 1, device=rows.device) * (len(rows) // E)
    return run_sorted(rows, offs, None, experts, backend)


def run_inside(module: Any, call: Callable[[], Any], updates: Updates) -> Any:
    """Run the block where `call`, such as an exchange of tokens, reaches the class's forward."""
    state, config = vars(module), vars(module.config)
    register_block()
    selected, config[IMPLEMENTATION], state[_UPDATES] = config.get(IMPLEMENTATION), NAME, updates
    try:
        out = call()
    finally:
        config[IMPLEMENTATION], unused = selected, state.pop(_UPDATES, None)
    if unused is not None:
        raise Unsupported(
            f"{type(module).__name__}'s exchange of tokens never calls its forward, so LoRA cannot "
            "be added to it. Use ep_implementation='all_to_all'."
        )
    return out


def cat_ranks(loras: Sequence[Lora], is_transposed: bool) -> Lora:
    """One lora_a [E, R, K], lora_b [E, N, R] and scale for all; if transposed, their `.mT`."""
    if len(loras) == 1:
        return loras[0]
    dim_a, dim_b = (2, 1) if is_transposed else (1, 2)
    lora_a = torch.cat([a for a, _, _ in loras], dim_a)
    return lora_a, torch.cat([b * scale for _, b, scale in loras], dim_b), 1.0


def experts_of(module: Any, updates: Updates | None = None) -> Experts:
    up, down = (_projection(module, name, updates or {}) for name in expert_weight_names(module))
    norm = _post_norm(module) if getattr(module, "has_post_expert_norm", False) else None
    return Experts(up, activation_of(module), down, is_transposed(module), norm)


def activation_of(module: Any) -> Any:
    """The module's activation: an `Activation` if one matches it, or else its own function."""
    cached_key, activation = getattr(module, ACTIVATION, (None, None))
    if not torch.compiler.is_compiling():
        state = vars(module)
        numbers = [state.get(name) for name in (*_LIMITS, *_ALPHAS)]
        functions = (getattr(type(module), "_apply_gate", None), state.get("_apply_gate"))
        key = (*functions, getattr(module, "act_fn", None), numbers)
        if key != cached_key:
            activation = _recognize(module, numbers)
            state[ACTIVATION] = (key, activation)
    elif cached_key is None:  # recognizing runs the function, which cannot be traced
        return torch.compiler.disable(activation_of)(module)
    return _own_activation(module) if activation is None else activation


def pairing_of(module: Any) -> str:
    """How `gate_up_proj` holds gate and up. Early releases of transformers 5 have no flag."""
    flagged = "halves" if getattr(module, "is_concatenated", True) else "interleaved"
    return getattr(activation_of(module), "pairing", flagged)


def forget_unused_activation(module: nn.Module) -> None:
    if not is_in_use(module):
        vars(module).pop(ACTIVATION, None)


def _own_activation(module: Any) -> Any:
    if not in_registry(module):
        return partial(_gated, getattr(module, "act_fn", F.silu))
    return module._apply_gate if getattr(module, "has_gate", True) else module.act_fn


def _gated(act: Callable[[Tensor], Tensor], preact: Tensor) -> Tensor:
    gate, up = preact.chunk(2, -1)
    return act(gate) * up


def _projection(module: Any, name: str, updates: Updates) -> Projection:
    weight = getattr(module, name)
    if type(weight) is not nn.Parameter and is_sharded(weight):
        raise Unsupported(
            f"{type(module).__name__}.{name} is still sharded in its forward pass. Under FSDP2, "
            "call the unit that owns it; under tensor parallelism, use transformers' grouped_mm."
        )
    bias = getattr(module, f"{name}_bias") if getattr(module, "has_bias", False) else None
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
