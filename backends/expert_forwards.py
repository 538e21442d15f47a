"""Keeps transformers' experts on the block where its registry does not decide their forward.

That is so for families outside the registry, and once Liger has put its forward on the instance.
Liger tells nobody, so the layer around the experts looks for that before it calls them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import (
    forward_name,
    in_registry,
    is_experts,
    is_in_use,
    run_module,
)
from compat._registry.expert_families import LIGER, SCALES_INPUT
from compat._utils.wrapping import set_forward_pre_hook, set_wrapper, wrappers_of

_FORWARD = "_compat_expected_forward"  # the instance's, such as ours or expert parallelism's
_LIGERS = "_compat_liger_forward"


def follow_experts(model: nn.Module) -> None:
    """Patch around the experts that `use_experts` or an adapter runs, and unpatch the others."""
    for module in list(model.modules()):
        if is_experts(module):
            _follow(module)
        elif (outer := module._modules.get("experts")) is not None:
            *_, experts = _wrapped(outer)
            is_wanted = is_experts(experts) and is_in_use(experts)
            if forward_name(module) == SCALES_INPUT:
                set_wrapper(module, _with_scaled_input, is_wanted, innermost=True)
            else:
                set_forward_pre_hook(module, _drop_liger_below, is_wanted)


def _follow(experts: nn.Module) -> None:
    state, is_used = vars(experts), is_in_use(experts)
    if is_used or _FORWARD in state:
        drop_liger(experts)
    wants_wrapper = is_used and not in_registry(experts)
    if not wants_wrapper or wrappers_of(experts)[:1] != (_on_block,):  # it calls no other wrapper
        set_wrapper(experts, _on_block, False)
        set_wrapper(experts, _on_block, wants_wrapper, innermost=True)
    state.pop(_FORWARD, None)  # so that a pickle has it after the patch that it names
    if is_used and "forward" in state:
        state[_FORWARD] = state["forward"]
    if not is_used and (ligers := state.pop(_LIGERS, None)):
        state.setdefault("forward", ligers)


def has_ligers_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and (getattr(forward, "__module__", None) or "").startswith(LIGER)


def drop_liger(module: nn.Module) -> None:
    if has_ligers_forward(module):
        state = vars(module)
        state[_LIGERS] = state.pop("forward")
        state.pop("_get_name", None)
        if _FORWARD in state:
            state["forward"] = state[_FORWARD]


def _wrapped(module: nn.Module | None) -> Iterator[nn.Module]:
    """The module, and what lies inside it if it is one of PEFT's wrappers."""
    while module is not None:
        yield module
        module = module._modules.get("base_layer")


def _drop_liger_below(layer: Any, _args: Any) -> None:
    """A hook, since nn.DataParallel's replicas would share a wrapper's bound method."""
    for module in _wrapped(layer.experts):
        if has_ligers_forward(module):
            torch.compiler.disable(drop_liger)(module)


def _on_block(experts: nn.Module, _: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return run_module(experts, *args, **kwargs)


def _with_scaled_input(layer: Any, _: Any, /, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's layer on the routed rows alone, since an expert with no bias maps zero to zero."""
    x = hidden_states.reshape(-1, layer.hidden_dim)
    scores, logits = layer.router(x)
    topk_weights, topk_ids = scores.topk(layer.top_k, sorted=False)
    rows = (x[:, None] * topk_weights[..., None]).flatten(0, 1)
    out = layer.experts(rows, topk_ids.reshape(-1, 1), rows.new_ones(len(rows), 1))
    return layer.shared_expert(x) + out.unflatten(0, topk_ids.shape).sum(1), logits
