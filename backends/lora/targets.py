"""Which weights a user's targets name, and why one cannot take an adapter."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from compat._backends.expert_forwards import has_kernel_forward
from compat._backends.expert_modules import has_parallel_forward
from compat._backends.lora.adapter import Settings, adapters_of
from compat._backends.lora.frameworks import PLAIN, framework_in, framework_of
from compat._backends.lora.sharded import data_parallel_size, sharding_obstacle
from compat._backends.lora.sites import (
    PLAIN_KEY,
    TE_KINDS,
    Site,
    is_opt_in,
    kind_of,
    module_name,
    parts_of,
    possible_sites,
    site_name,
)
from compat._backends.lora.tensor_parallel import parallel_mode
from compat._backends.te_linear import device_obstacle
from compat._utils.distributed import is_sharded
from compat._utils.errors import InvalidType, InvalidValue, Unsupported
from compat._utils.modules import ADAPTER_CHILDREN, base_modules, named_by, unwrapped
from compat._utils.wrapping import replaced_forward

Target = str | re.Pattern[str]
_ALL_LINEAR = "all-linear"
_CLASSIFIER_HEADS = ("score", "classifier")
_GATE_UP = "gate_up_proj"
_HALVES = ("gate_proj", "up_proj", "w1", "w3")  # its halves, in models that keep them apart
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NOT_QUANTIZED = (
    "Load the model in a 16- or 32-bit float, leave the layer out, or adapt it with PEFT, which "
    "runs beside compat.use_experts"
)
_USERBUFFER_FLAGS = ("ub_overlap", "ub_bulk")


def find_sites(model: nn.Module, targets: Sequence[Target]) -> dict[str, Site]:
    """The sites that the targets select, in the model's order. A module selects all its parts."""
    if not targets:
        raise InvalidValue(f"`targets` is empty. Name some layers, or pass {_ALL_LINEAR!r}.")
    possible = possible_sites(model)
    index = by_ending(possible)
    named: set[str] = set()
    for target in targets:
        names = _resolve(model, target, possible, index)
        named.update([name for name in names if not is_opt_in(possible[name].module)] or names)
    return {
        name: site
        for name, site in possible.items()
        if name in named or module_name(name, site) in named
        if site.part or not parts_of(site.module)
    }


def value_per_site(
    model: nn.Module, option: str, value: Any, sites: Mapping[str, Site], default: Any = None
) -> dict[str, Any]:
    """Each site's value of an option: one for all, or by target, where the first match wins."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(sites, value)
    found: dict[str, Any] = {}
    index = defaultdict(list)
    for name, site in sites.items():
        for ending in {*endings_of(name), *endings_of(module_name(name, site))}:
            index[ending].append(name)
    for target, target_value in value.items():
        if target == _ALL_LINEAR:
            linears = set(_all_linear(model))
            names = [name for name, site in sites.items() if module_name(name, site) in linears]
        elif _is_name(target):
            names = index[target]
        else:
            names = [
                name
                for name, site in sites.items()
                if _matches(name, target) or _matches(module_name(name, site), target)
            ]
        if not names:
            raise InvalidValue(f"`{option}` names {target!r}, which is none of the targets.")
        for name in names:
            found.setdefault(name, target_value)
    missing = [name for name in sites if name not in found]
    if missing and default is None:
        raise InvalidValue(f"`{option}` has no value for {missing[0]!r}. End it with '*': VALUE.")
    return found | dict.fromkeys(missing, default)


def warn_of_missed_experts(
    model: nn.Module, targets: Sequence[Target], sites: Mapping[str, Site]
) -> None:
    """Warn of a target such as "gate_proj" where routed experts hold that in `gate_up_proj`."""
    names = set(filter(_is_name, targets))
    patterns = [target for target in targets if target not in names]
    for path, module in base_modules(model).items():
        for part in parts_of(module) if is_opt_in(module) else ():
            if part in names and site_name(path, part) not in sites:
                warnings.warn(
                    f"The target {part!r} selects linear layers, and not the routed experts in "
                    f"{path!r}. To adapt those too, add 'experts.{part}'.",
                    stacklevel=3,
                )
                return
        fused = site_name(path, _GATE_UP)
        if _GATE_UP not in module._parameters or fused in sites:
            continue
        for half in (site_name(path, name) for name in _HALVES):
            if names.intersection(endings_of(half)) or any(_matches(half, p) for p in patterns):
                remedy = (
                    f"Add {_GATE_UP!r} to the targets"
                    if kind_of(module) == "experts"
                    else "Only experts in transformers 5's registry take one; use PEFT's "
                    "target_parameters for others"
                )
                warnings.warn(
                    f"The targets name {half.rpartition('.')[2]}, which the routed experts hold in "
                    f"{fused!r}, so they get no adapter there. {remedy}.",
                    stacklevel=3,
                )
                return


def endings_of(name: str) -> list[str]:
    """The targets that select a name by PEFT's rule: for "a.b.c", "a.b.c", "b.c", "c"."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def by_ending(names: Iterable[str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for name in names:
        for ending in endings_of(name):
            index[ending].append(name)
    return dict(index)


def ending_in(endings: set[str], names: Iterable[str]) -> set[str]:
    """The names that any of these endings selects."""
    return {name for name in names if not endings.isdisjoint(endings_of(name))}


def _resolve(
    model: nn.Module, target: Any, possible: Mapping[str, Site], index: Mapping[str, list[str]]
) -> Collection[str]:
    if target == _ALL_LINEAR:
        return _all_linear(model)
    if _is_name(target):
        if target in _HALVES and target not in index and _GATE_UP in index:
            raise InvalidValue(
                f"{target!r} matches no module of the model, which holds it in {_GATE_UP!r}. "
                "Name that."
            )
        return index.get(target) or named_by(target, possible)  # which raises
    # A pattern also matches containers and norms, which are skipped.
    matches = (name for name in possible if _matches(name, target))
    if names := [name for name in matches if _is_adaptable(possible[name].module)]:
        return names
    raise InvalidValue(
        f"{target!r} matches no layer that takes an adapter. See model.named_modules()."
    )


def _matches(name: str, target: Any) -> bool:
    if isinstance(target, re.Pattern):
        return target.fullmatch(name) is not None
    if not isinstance(target, str):
        raise InvalidType(
            f"Targets are module names, such as 'q_proj', or patterns for them; got {target!r}."
        )
    return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")


def _is_name(target: Any) -> bool:
    return isinstance(target, str) and not any(sign in target for sign in "*?[")


def _is_adaptable(module: nn.Module) -> bool:
    return kind_of(module) is not None and not isinstance(module, NonDynamicallyQuantizableLinear)


def _all_linear(model: nn.Module) -> list[str]:
    """Every adaptable layer but heads, and the experts and routers that are no linear layers."""
    root, heads = unwrapped(model), []
    if output_embeddings := getattr(root, "get_output_embeddings", None):  # a transformers model
        heads = [output_embeddings(), *(getattr(root, name, None) for name in _CLASSIFIER_HEADS)]
    framework = framework_in(model)
    names = [
        name
        for name, module in base_modules(model).items()
        if _is_adaptable(module) and kind_of(module) not in ("experts", "router")
        if module not in heads
        if not framework.is_head(name)
    ]
    if not names:
        raise InvalidValue(f"{_ALL_LINEAR!r} matches nothing: the model has no linear layers.")
    return names


def require_adaptable(model: nn.Module, sites: Mapping[str, Site], name: str) -> None:
    _require_called(model, sites)
    is_distributed = data_parallel_size(model) > 0
    for path, site in sites.items():
        if why := _conflict(site, name) or obstacle(site, is_distributed):
            raise Unsupported(f"LoRA cannot adapt {path!r} ({type(site.module).__name__}): {why}.")


def _require_called(model: nn.Module, sites: Mapping[str, Site]) -> None:
    """Raise for a layer whose parent would leave its adapter out of training or checkpoints."""
    parents = {
        child: (parent, name)
        for parent in model.modules()
        if framework_of(parent) is not PLAIN
        for name, child in parent.named_children()
    }
    for path, site in sites.items():
        parent, name = parents.get(site.module, (None, ""))
        if parent is not None and (why := framework_of(parent).obstacle_in(parent, name)):
            raise Unsupported(f"LoRA cannot adapt {path!r}, in a {type(parent).__name__}: {why}.")


def require_no_dropout_on_experts(path: str, site: Site, settings: Settings) -> None:
    if site.kind == "experts" and settings.dropout:
        raise Unsupported(
            f"{path!r} cannot have dropout on experts, which PEFT refuses too. Set it to 0, or "
            "give it by target, as in dropout={'all-linear': 0.05}."
        )


def obstacle(site: Site, is_distributed: bool = False) -> str | None:
    """`is_distributed`: whether transformers has sharded the site's model."""
    layer, kind = site.module, site.kind
    if why := framework_of(layer).obstacle(site):
        return why
    if kind is None:
        return (
            f"only nn.Linear, {', '.join(TE_KINDS)}, Megatron's linear layers, routers, and the "
            "experts of transformers 5 and Automodel take adapters. Name the layers inside it, "
            "or use PEFT"
        )
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it. Leave it out"
    is_known = kind == "experts" and (has_kernel_forward(layer) or has_parallel_forward(layer))
    if site.part and replaced_forward(layer) and not is_known:
        return "something has replaced its forward, which the adapter would skip. Undo that"
    why = _te_obstacle(site) if kind in TE_KINDS else None
    return why or _weight_obstacle(site, is_distributed)


def te_backend_obstacle(site: Site) -> str | None:
    if site.key != PLAIN_KEY or parallel_mode(site) or is_sharded(site.weights[0]):
        return "is fused, sharded or tensor-parallel: use adapters='auto'"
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
    if layer.tp_size > 1 and site.kind == "te.GroupedLinear":
        return (
            "it has expert tensor parallelism, whose ranks exchange results outside the layer. "
            "Use an expert tensor-parallel size of 1, or leave the experts out"
        )
    if layer.tp_size > 1 and site.part and not layer.set_parallel_mode:
        return "it is tensor-parallel without set_parallel_mode=True. Build it with that"
    if (
        layer.tp_size > 1
        and parallel_mode(site)
        and not getattr(layer, "tp_group_initialized", False)
    ):
        return "its tensor-parallel group is not set yet. Call set_tensor_parallel_group first"
    return None


def _weight_obstacle(site: Site, is_distributed: bool) -> str | None:
    weight: Any = getattr(site.module, site.weight_names[0], None)
    if nn.parameter.is_lazy(weight):
        return "its size is not known yet. Run one forward pass first"
    # bitsandbytes can pack a weight into BF16 storage, so the dtype does not tell.
    if weight is None or type(weight).__module__.startswith("bitsandbytes."):
        return f"another library has packed its weight. {_NOT_QUANTIZED}"
    if weight.dtype not in DTYPES:
        return f"its weight is {weight.dtype}. {_NOT_QUANTIZED}"
    if is_sharded(weight) and not framework_of(site.module).shards_adapters(site):
        return sharding_obstacle(site, is_distributed)
    return None
