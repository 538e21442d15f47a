"""Why a site cannot take an adapter. Each reason ends with what the user can do about it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from compat._backends.lora.adapter import Settings, adapters_of
from compat._backends.lora.sites import PLAIN_KEY, TE_KINDS, Site
from compat._backends.lora.subclasses import may_reach_te
from compat._backends.lora.tensor_parallel import parallel_mode
from compat._backends.te_linear import device_obstacle
from compat._utils.distributed import is_sharded
from compat._utils.errors import Unsupported
from compat._utils.modules import ADAPTER_CHILDREN
from compat._utils.wrapping import has_foreign_forward

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_USERBUFFER_FLAGS = ("ub_overlap", "ub_bulk")


def require_adaptable(sites: Mapping[str, Site], name: str) -> None:
    for path, site in sites.items():
        if why := _conflict(site, name) or obstacle(site):
            raise Unsupported(f"LoRA cannot adapt {path!r} ({type(site.module).__name__}): {why}.")


def require_no_dropout_on_experts(path: str, site: Site, settings: Settings) -> None:
    if site.kind == "experts" and settings.dropout:
        raise Unsupported(
            f"{path!r} cannot have dropout on experts, which PEFT refuses too. Set it to 0."
        )


def obstacle(site: Site) -> str | None:
    layer, kind = site.module, site.kind
    if kind is None:
        return (
            f"only nn.Linear, {', '.join(TE_KINDS)} and transformers 5's experts take adapters. "
            "Name the layers inside it"
        )
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it. Leave it out"
    if site.part and has_foreign_forward(layer):
        return "something, such as a device map, has replaced its forward. Apply LoRA before that"
    return (_te_obstacle(site) if kind in TE_KINDS else None) or _weight_obstacle(site.weights[0])


def te_backend_obstacle(site: Site) -> str | None:
    if site.key != PLAIN_KEY or parallel_mode(site) or site.weights[0].is_meta:
        return "is fused, tensor-parallel or on the meta device: use adapters='auto'"
    return device_obstacle(site.weights[0])


def _conflict(site: Site, name: str) -> str | None:
    if adapters := adapters_of(site.module):
        if site.part in adapters.by_name.get(name, ()):
            return "it has an adapter already. Merge or remove that, or pass another name"
    elif any(hasattr(site.module, child) for child in ADAPTER_CHILDREN):
        return "it has another library's adapter. Merge or unload that first"
    return None


def _te_obstacle(site: Site) -> str | None:
    layer = site.module
    if not may_reach_te(layer, str(site.kind).removeprefix("te.")):
        return (
            f"{type(layer).__name__}.forward does not reach TE's through super().forward. "
            "Leave it out"
        )
    for name, is_set in vars(layer).items():
        if name.startswith(_USERBUFFER_FLAGS) and is_set:
            return f"it uses userbuffer overlap ({name}). Build it without"
    if getattr(layer, "return_layernorm_output_gathered", False):
        return (
            "with return_layernorm_output_gathered, TE drops the gradient of the normalized "
            "input, which the adapter needs. Build it without"
        )
    if site.part and getattr(layer, "checkpoint", False):
        return "its checkpoint=True would be lost. Build it without, and call enable_recompute"
    if _has_megatron_expert_shards(site) or (layer.tp_size > 1 and site.kind == "te.GroupedLinear"):
        return (
            "it has expert tensor parallelism, whose ranks exchange results outside the layer. "
            "Use an expert tensor-parallel size of 1, or leave the experts out"
        )
    if layer.tp_size > 1 and site.part and not layer.set_parallel_mode:
        return "it is tensor-parallel without set_parallel_mode=True. Build it with that"
    if parallel_mode(site) and not getattr(layer, "tp_group_initialized", False):
        return "its tensor-parallel group is not set yet. Call set_tensor_parallel_group first"
    return None


def _has_megatron_expert_shards(site: Site) -> bool:
    """Whether Megatron has split the experts' weights. It tells TE that they are whole."""
    layer: Any = site.module
    # Releases differ in how they mark a grouped layer's weights, and a layer that is duplicated.
    is_duplicated = getattr(layer, "rng_tracker_name", None) == "data-parallel-rng"
    is_marked = getattr(site.weights[0], "tensor_model_parallel", False) and not is_duplicated
    if layer.tp_size > 1 or not (is_marked or getattr(layer, "explicit_expert_comm", False)):
        return False
    if (group := getattr(layer, "_tp_group", None)) is not None:
        return bool(group.size() > 1)
    size = getattr(getattr(layer, "config", None), "expert_tensor_parallel_size", None) or 1
    return size > 1 and bool(getattr(layer, "explicit_expert_comm", False))


def _weight_obstacle(weight: Tensor) -> str | None:
    if nn.parameter.is_lazy(weight):
        return "its size is not known yet. Run one forward pass first"
    if weight.dtype not in DTYPES:
        return f"its weight is {weight.dtype}. Load the model in a 16- or 32-bit float"
    if is_sharded(weight):
        return "its weight is sharded. Apply LoRA before sharding"
    return None
