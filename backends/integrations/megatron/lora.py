"""LoRA on a Megatron model: its names, its hooks, and what is refused."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.integrations.megatron import checkpoints, experts, layers
from compat._backends.integrations.megatron.layers import gather_parameters, megatron_classes
from compat._backends.lora.adapter import adapted_layers, adapters_of
from compat._backends.lora.frameworks import ROUTER_BIAS, Framework, Segments
from compat._backends.lora.sites import Kind, Site, kind_of, possible_sites, site_name
from compat._backends.lora.subclasses import Forward
from compat._backends.lora.tensor_parallel import Split, parallel_mode
from compat._checkpoint.megatron import optimizer_warning, without_numbers
from compat._utils.modules import base_modules
from compat._utils.wrapping import set_wrapper

_CUT_IN_CHECKPOINTS = ("linear_fc1", "in_proj")  # gate and up, and Mamba's five segments


class Megatron(Framework):
    def kind_of(self, layer: nn.Module) -> Kind | None:
        return layers.local_kind(layer) if getattr(layer, "weight", None) is not None else None

    def forward_of(self, layer: nn.Module) -> Forward | None:
        return layers.local_forward if layers.local_kind(layer) else None

    def split_of(self, layer: nn.Module) -> Split | None:
        return layers.split_of(layer)

    def expert_group(self, layer: nn.Module) -> Any:
        return layers.expert_group(layer)

    def obstacle(self, site: Site) -> str | None:
        return layers.obstacle(site.module)

    def obstacle_in(self, parent: nn.Module, child: str) -> str | None:
        is_fused = any("Fused" in name and "MLP" in name for name in megatron_classes(parent))
        if is_fused or getattr(parent, "_with_fused_impl", False):
            return (
                "TE's op fuser reads the layer's weight and never calls it. Build the model "
                "without use_transformer_engine_op_fuser, or leave the layer out"
            )
        return None

    def segments_of(self, name: str, sites: Mapping[str, Site]) -> Segments | None:
        path, _, child = name.rpartition(".")
        parent, classes = sites[path].module, megatron_classes(sites[path].module)
        if "Attention" in classes and child == "linear_qkv":
            config = parent.config
            queries = config.num_attention_heads // config.num_query_groups
            heads = (*[queries] * (1 + getattr(config, "attention_output_gate", False)), 1, 1)
            return Segments(tuple(count * config.kv_channels for count in heads), interleaved=True)
        sizes = _checkpoint_segments(name, sites)
        if len(sizes) == 2 and "TEGroupedMLP" in classes:
            block = getattr(parent.config, "moe_mlp_glu_interleave_size", None)
            return Segments((block, block), interleaved=True) if block else Segments(sizes)
        return Segments(sizes) if sizes else None

    def is_head(self, name: str) -> bool:
        return name.rpartition(".")[2] == "output_layer"

    def follow_adapters(self, model: nn.Module) -> None:
        sites, adapted = possible_sites(model), adapted_layers(model)
        unstacked = _unstacked_adapters(sites)
        for name, (module, _) in sites.items():
            if not (classes := megatron_classes(module)):
                continue
            if "TEGroupedMLP" in classes:
                experts.follow_adapters(module)
            elif "LanguageModelEmbedding" in classes:
                is_needed = bool(adapted and module.config.recompute_granularity)
                set_wrapper(module, _start_the_graph, is_needed)
            set_wrapper(module, _gather_adapters, module in adapted)
            if module in adapted:
                is_split = parallel_mode(sites[name]) == "column"
                segments = _checkpoint_segments(name, sites) if is_split else ()
                checkpoints.list_adapters(module, segments, unstacked[name])
            else:
                checkpoints.stop_listing_adapters(module)
        _warn_if_ddp_misses_any(model)
        if any(unstacked.values()) and _pipeline_groups(model):
            _warn_of_uneven_stages(next(filter(_is_chunk, model.modules())))

    def gather_adapters(self, model: nn.Module) -> None:
        for adapters in adapted_layers(model).values():
            gather_parameters(adapters.holders())

    def file_warnings(self, model: nn.Module, is_loading: bool) -> Iterator[str]:
        if is_loading:
            yield from optimizer_warning(p for p in model.parameters() if p.requires_grad)
            return
        routers: list[Any] = [m for m in model.modules() if getattr(m, "enable_expert_bias", False)]
        if routers and routers[0].config.moe_router_bias_update_rate:
            yield ROUTER_BIAS.format("expert_bias", "moe_router_bias_update_rate")
        chunks = [module for module in model.modules() if _is_chunk(module)]
        if chunks and len(chunks) < _number_of_chunks(chunks[0]):
            yield (
                "save_adapter got only some of this rank's virtual pipeline stages, so the file "
                "lacks the others. Pass torch.nn.ModuleList(model) with all of them."
            )

    def global_names(self, model: nn.Module) -> Mapping[str, str]:
        modules, names = base_modules(model), {"": ""}
        for path, module in list(modules.items())[1:]:
            parent_path, _, child = path.rpartition(".")
            parent: Any = modules[parent_path]
            owner: Any = modules[parent_path.rpartition(".")[0]]
            is_wrapped = child == "module" and megatron_classes(parent)  # by DDP or Float16Module
            is_listed = (
                child.isdigit() and not parent_path and any(map(_is_chunk, module.modules()))
            )
            if is_wrapped or is_listed:
                child = ""
            elif child.isdigit() and parent is getattr(owner, "layers", None):
                child = str(getattr(module, "layer_number", int(child) + 1) - 1)
            elif child.isdigit() and "SequentialMLP" in megatron_classes(owner):
                child = str(owner.ep_group.rank() * owner.num_local_experts + int(child))
            names[path] = site_name(names[parent_path], child)
        return names

    def stage_groups(self, model: nn.Module) -> list[Any]:
        sequential = (m for m in model.modules() if "SequentialMLP" in megatron_classes(m))
        groups: list[Any] = [module.ep_group for module in sequential][:1]
        return [group for group in groups if group.size() > 1] + _pipeline_groups(model)


def _checkpoint_segments(name: str, sites: Mapping[str, Site]) -> tuple[int, ...]:
    path, _, child = name.rpartition(".")
    is_cut = child in _CUT_IN_CHECKPOINTS and megatron_classes(parent := sites[path].module)
    return checkpoints.weight_segments(parent, child) if is_cut else ()


def _is_chunk(module: nn.Module) -> bool:
    """Whether it is a whole pipeline stage, or a virtual one."""
    return "LanguageModule" in megatron_classes(module)


def _number_of_chunks(chunk: Any) -> int:
    return chunk.config.virtual_pipeline_model_parallel_size or 1


def _pipeline_groups(model: nn.Module) -> list[Any]:
    groups: list[Any] = [module.pp_group for module in model.modules() if _is_chunk(module)][:1]
    return [group for group in groups if group is not None and group.size() > 1]


def _unstacked_adapters(sites: Mapping[str, Site]) -> dict[str, set[str]]:
    """For each layer, the adapters that differ among the layers that a checkpoint may stack."""
    stacks: defaultdict[str, list[dict[str, int]]] = defaultdict(list)
    for name, (module, _) in sites.items():
        if kind_of(module):
            by_name = adapters.by_name if (adapters := adapters_of(module)) else {}
            ranks = {key: a.settings.r for key, parts in by_name.items() for a in parts.values()}
            stacks[without_numbers(name)].append(ranks)
    differing = {
        pattern: {key for key in set().union(*stack) if len({own.get(key) for own in stack}) > 1}
        for pattern, stack in stacks.items()
    }
    return {name: differing.get(without_numbers(name), set()) for name in sites}


def _gather_adapters(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if adapters := adapters_of(layer):
        gather_parameters(adapters.holders())
    return forward(*args, **kwargs)


def _start_the_graph(_: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    """Megatron's recomputation gives no gradients inside a layer whose input needs none."""
    out: Tensor = forward(*args, **kwargs)
    return out if out.requires_grad else out.detach().requires_grad_(torch.is_grad_enabled())


def _warn_of_uneven_stages(chunk: Any) -> None:
    if not chunk.config.hetereogenous_dist_checkpoint:
        warnings.warn(
            "The layers have different adapters, and Megatron's checkpoints stack each over all "
            "pipeline stages, so its save can fail. Set hetereogenous_dist_checkpoint=True in the "
            "config, or keep the adapters with save_adapter.",
            stacklevel=6,
        )


def _warn_if_ddp_misses_any(model: nn.Module) -> None:
    # DDP marks what trains when it wraps the model.
    known = {id(p) for p in model.parameters() if hasattr(p, "grad_added_to_main_grad")}
    is_missed = (p.requires_grad and id(p) not in known for p in model.parameters())
    if known and any(is_missed) and adapted_layers(model):
        warnings.warn(
            "Megatron's DDP and optimizer know only what trained when they were built, so this "
            "adapter would not train. Add it and make it active first, as in your model provider.",
            stacklevel=6,
        )
