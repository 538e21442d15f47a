"""Warnings for loads whose keys and shapes all match, and that can still give a wrong model."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._checkpoint.buffers import is_unwritten
from compat._checkpoint.matching import some
from compat._modules import ORIGINAL_WEIGHTS

Modules = Mapping[str, nn.Module]
Pairs = Mapping[str, tuple[Tensor, Any]]  # by key, the model's tensor and the checkpoint's entry

# Their load hooks only accept older keys or keep FSDP2 in step. An in-place load needs neither.
_HARMLESS_HOOKS = (
    "compat.",
    "megatron.core.extensions.",
    "megatron.core.models.",
    "megatron.core.tensor_parallel.",
    "megatron.core.transformer.",
    "peft.",
    "torch.",
    "transformer_engine.",
    "transformers.",
)


def skipped_hooks(modules: Modules) -> Iterator[str]:
    hooked = [name or "the model" for name, module in modules.items() if _has_load_hook(module)]
    if hooked:
        yield (
            f"The load_state_dict hooks of {some(hooked, 3)} do not run, since this load writes in "
            "place. If they convert values or refresh a cache, pass read_checkpoint(path).tensors "
            "to the model's load_state_dict instead."
        )


def reversible_merge(modules: Modules, pairs: Pairs) -> Iterator[str]:
    loaded = {key.rpartition(".")[0] for key in pairs}
    merged = [
        name for name in modules if name in loaded and ORIGINAL_WEIGHTS in vars(modules[name])
    ]
    if merged:
        yield (
            f"A reversible merge is in force in {some(merged, 3)}, so unmerge_lora would replace "
            "the loaded weights with those from before the merge. Unmerge before you load, or "
            "call remove_lora to make the merge final."
        )


def broken_ties(model: nn.Module, pairs: Pairs) -> Iterator[str]:
    first_keys: dict[Any, str] = {}
    untied = [
        (first, key)
        for key, (tensor, entry) in pairs.items()
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor.numel()
        if entry.identity is not None
        if pairs[first := first_keys.setdefault(entry.identity, key)][0] is not tensor
    ]
    if untied and is_unwritten(model):
        yield (
            f"{untied[0][0]!r} and {untied[0][1]!r} are tied in the checkpoint and not in the "
            "model, so they would train apart. to_empty() unties weights: tie them again before "
            "you load, with tie_weights() on a transformers model."
        )


def gamma_mismatch(modules: Modules, pairs: Pairs, is_from_te: bool) -> Iterator[str]:
    """No checkpoint records `zero_centered_gamma`, but plain gammas are positive, and zero-centered
    ones lie on both sides of 0."""
    keys: dict[bool, list[str]] = {False: [], True: []}
    for key in pairs:
        path, _, name = key.rpartition(".")
        if (is_centered := _is_zero_centered(modules.get(path), name, is_from_te)) is not None:
            keys[is_centered].append(key)
    for is_centered, group in keys.items():
        if not group:
            continue
        gammas = torch.cat([pairs[key][1].read().flatten().float() for key in group])
        positive, median = float((gammas > 0).float().mean()), float(gammas.median())
        looks_plain, looks_centered = positive > 0.99 and 0.1 < median < 1.5, positive < 0.75
        if looks_plain if is_centered else looks_centered:
            yield (
                f"{some(group, 3)} look saved with zero_centered_gamma={not is_centered} (their "
                f"median is {median:.2g}), and the model has {is_centered}. If so, each norm's "
                "scale is off by 1. Build the model as it was saved."
            )


def _is_zero_centered(module: nn.Module | None, name: str, is_from_te: bool) -> bool | None:
    """None unless the parameter is a norm's gamma."""
    if module is None:
        return None
    gamma = "layer_norm_weight" if "layer_norm_weight" in module._parameters else "weight"
    if name != gamma or getattr(module._parameters.get(name), "ndim", None) != 1:
        return None
    if is_from_te and type(module) in (nn.LayerNorm, nn.RMSNorm):
        return False
    flag = vars(module).get("zero_centered_gamma")
    return flag if isinstance(flag, bool) else None


def _has_load_hook(module: nn.Module) -> bool:
    hooks = (
        type(module)._load_from_state_dict,
        *(getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()),
        *module._load_state_dict_post_hooks.values(),
    )
    functions = (hook.func if isinstance(hook, partial) else hook for hook in hooks)
    homes = (str(getattr(function, "__module__", "")) for function in functions)
    return not all(home.startswith(_HARMLESS_HOOKS) for home in homes)
