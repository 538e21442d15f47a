"""Keeps transformers' experts on the block where its registry does not decide their forward.

That is so for families outside the registry, and once Liger has put its forward on the instance.
The `kernels` package does that to routers, on each `train()` and `eval()`. Neither tells anybody,
so the MoE layer looks for it before it calls them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import (
    forward_name,
    has_parallel_forward,
    in_registry,
    is_experts,
    is_in_use,
    run_module,
)
from compat._registry.expert_families import HUB_KERNEL, LIGER, SCALES_INPUT, TAKES_HUB_KERNEL
from compat._utils.wrapping import (
    replaced_forward,
    restore_forward,
    set_forward_pre_hook,
    set_wrapper,
    wrappers_of,
)

_PARALLEL = "_compat_parallel_forward"  # transformers' exchange of tokens, which it keeps nowhere
_DROPPED = "_compat_dropped_forward"
_CHILDREN = ("experts", "gate", "router")  # of an MoE layer


def follow_experts(model: nn.Module) -> None:
    """Patch around the experts and routers that we run, and unpatch the others."""
    for module in model.modules():
        if _is_contested(module):
            _follow(module)
        elif forward_name(module) == SCALES_INPUT:
            set_wrapper(module, _with_scaled_input, bool(_in_use_below(module)), innermost=True)
        else:
            set_forward_pre_hook(module, _reclaim_below, bool(_in_use_below(module)))


def has_kernel_forward(module: nn.Module) -> bool:
    """Whether Liger or the `kernels` package has put its forward on the instance."""
    if (forward := vars(module).get("forward")) is None:
        return False
    return HUB_KERNEL in vars(module) or str(getattr(forward, "__module__", "")).startswith(LIGER)


def reclaim(module: nn.Module) -> None:
    """Put back the forward that such a library has replaced or removed."""
    state = vars(module)
    if has_kernel_forward(module):
        state[_DROPPED] = state.pop("forward")
        for name in ("_get_name", HUB_KERNEL):
            state.pop(name, None)
    if "forward" not in state and not restore_forward(module) and _PARALLEL in state:
        state["forward"] = state[_PARALLEL]


def _is_contested(module: nn.Module) -> bool:
    has_hub_kernel = hasattr(type(module), TAKES_HUB_KERNEL) and "weight" in module._parameters
    return is_experts(module) or has_hub_kernel


def _has_lost_forward(module: nn.Module) -> bool:
    is_removed = len(wrappers_of(module)) > 0 and "forward" not in vars(module)
    return is_removed or has_kernel_forward(module)


def _follow(module: nn.Module) -> None:
    state, is_used = vars(module), is_in_use(module)
    if is_used and _has_lost_forward(module):
        reclaim(module)
    wants_wrapper = is_used and is_experts(module) and not in_registry(module)
    if not wants_wrapper or wrappers_of(module)[:1] != (_on_block,):  # it calls no other wrapper
        set_wrapper(module, _on_block, False)
        set_wrapper(module, _on_block, wants_wrapper, innermost=True)
    state.pop(_PARALLEL, None)
    if is_used and has_parallel_forward(module) and (forward := replaced_forward(module)):
        state[_PARALLEL] = forward
    if not is_used and (dropped := state.pop(_DROPPED, None)):
        state.setdefault("forward", dropped)


def _in_use_below(layer: nn.Module) -> list[nn.Module]:
    """The layer's experts and router, if we run them, and PEFT's wrappers around those."""
    found: list[nn.Module] = []
    for name in _CHILDREN:
        chain, module = [], layer._modules.get(name)
        while module is not None:
            chain.append(module)
            module = module._modules.get("base_layer")
        if chain and is_in_use(chain[-1]) and _is_contested(chain[-1]):
            found += chain
    return found


def _reclaim_below(layer: nn.Module, _args: Any) -> None:
    """A hook, since nn.DataParallel's replicas would share a wrapper's bound method."""
    for module in _in_use_below(layer):
        if _has_lost_forward(module):
            torch.compiler.disable(reclaim)(module)


def _on_block(experts: nn.Module, _: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return run_module(experts, *args, **kwargs)


def _with_scaled_input(layer: Any, forward: Any, /, hidden_states: Tensor) -> Any:
    """Llama 4's layer on the routed rows alone, since an expert with no bias maps zero to zero."""
    if not _in_use_below(layer):  # they were unpatched on their own
        return forward(hidden_states)
    x = hidden_states.reshape(-1, layer.hidden_dim)
    scores, logits = layer.router(x)
    topk_weights, topk_ids = scores.topk(layer.top_k, sorted=False)
    rows = (x[:, None] * topk_weights[..., None]).flatten(0, 1)
    out = layer.experts(rows, topk_ids.reshape(-1, 1), rows.new_ones(len(rows), 1))
    return layer.shared_expert(x) + out.unflatten(0, topk_ids.shape).sum(1), logits
