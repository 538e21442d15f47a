"""Megatron's linear layers: how each is split over ranks, and what its DDP expects of them."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from compat._backends.lora.forwards import around_gemm
from compat._backends.lora.sites import Kind
from compat._backends.lora.subclasses import Forward
from compat._backends.lora.tensor_parallel import Split
from compat._backends.lora.update import Updates
from compat._checkpoint.megatron import is_ddp_hook
from compat._registry.symbols import resolve

_LOCAL_KINDS: tuple[Kind, ...] = ("ColumnParallelLinear", "RowParallelLinear")
_COLUMN = {
    "TEColumnParallelLinear",
    "TELayerNormColumnParallelLinear",
    "TEColumnParallelGroupedLinear",
}
_ROW = {"TERowParallelLinear", "TERowParallelGroupedLinear"}


def megatron_classes(module: object) -> dict[str, Any]:
    """Megatron's among the module's classes, by name. Many exist only if TE is installed."""
    classes = type(module).__mro__
    return {cls.__name__: cls for cls in classes if cls.__module__.startswith("megatron.core.")}


def local_kind(layer: nn.Module) -> Kind | None:
    """The kind of a linear layer that needs no TE."""
    classes = megatron_classes(layer)
    return next((kind for kind in _LOCAL_KINDS if kind in classes), None)


def split_of(layer: Any) -> Split | None:
    """The layer's tensor parallelism, where TE does not know of it."""
    if kind := local_kind(layer):
        if layer.tp_group is None or layer.tp_group.size() == 1:
            return None
        is_column, is_outside = kind == "ColumnParallelLinear", layer.explicit_expert_comm
        return Split(is_column, layer.sequence_parallel, layer.tp_group, is_outside)
    # For experts, Megatron splits the weights and tells TE that they are whole.
    classes, group = megatron_classes(layer).keys(), getattr(layer, "_tp_group", None)
    if classes & (_COLUMN | _ROW) and layer.parallel_mode is None and group and group.size() > 1:
        return Split(bool(classes & _COLUMN), False, group, is_reduced_outside=True)
    return None


def expert_group(layer: Any) -> Any:
    if "TEGroupedLinear" not in megatron_classes(layer):
        return None
    group = layer._pg_collection.ep
    return group if group is not None and group.size() > 1 else None


def obstacle(layer: Any) -> str | None:
    kind, split = local_kind(layer), split_of(layer)
    if kind and layer.weight is None:
        return "it has no weight of its own, as with tied embeddings. Leave it out"
    if kind and type(layer).forward is not megatron_classes(layer)[kind].forward:
        return "it has a forward of its own. Leave it out"
    if any(getattr(weight, "gtp_remat_size", 1) > 1 for weight in layer.parameters(recurse=False)):
        return "its weight is sharded by GTP. Build it without"
    if getattr(layer, "num_virtual_experts", 0):
        return "its virtual experts would run without their adapters. Build it without"
    if split and getattr(layer.config, "batch_invariant_mode", False):
        return "batch_invariant_mode reduces over ranks in ways of its own. Turn that off"
    if split and not getattr(layer, "input_is_parallel", True):
        return "it splits its own input over ranks. Build it with input_is_parallel=True"
    if split and getattr(layer, "disable_grad_reduce", False):
        return "it leaves its dgrad unreduced. Build it without disable_grad_reduce"
    return None


def local_forward(layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    """The adapted forward of `ColumnParallelLinear` and `RowParallelLinear`."""
    if len(args) != 1:
        kw |= zip(list(inspect.signature(type(layer).forward).parameters)[1:], args, strict=False)
    x, gathers = args[0] if len(args) == 1 else kw.pop("input_"), kw.get("runtime_gather_output")
    gathers = getattr(layer, "gather_output", False) if gathers is None else gathers
    if gathers:  # once this rank's columns have their update
        kw["runtime_gather_output"] = False
    out, bias = around_gemm(lambda x: forward(x, **kw), updates[""], False, x)
    if gathers:
        gather = resolve("megatron.core.tensor_parallel.gather_from_tensor_model_parallel_region")
        out = gather(out, group=layer.tp_group)
    return out, bias


def gather_parameters(modules: Iterable[nn.Module]) -> None:
    """For modules whose parameters are read without a call.

    With `overlap_param_gather`, Megatron's DDP finishes gathering them in a forward pre-hook.
    """
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            # It asserts that what trained when DDP was built still does.
            if is_ddp_hook(hook) and next(module.parameters(recurse=False)).requires_grad:
                hook(module, ())
