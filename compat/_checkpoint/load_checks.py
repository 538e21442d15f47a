"""Warns of loads whose keys and shapes all match, but that can still give a wrong model."""

import math
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compat._checkpoint.buffers import is_unwritten
from compat._checkpoint.keys import is_adapter
from compat._quant.tensor import Quantized
from compat._utils.distributed import is_sharded
from compat._utils.errors import InvalidValue, some
from compat._utils.lazy import Lazy
from compat._utils.modules import ORIGINAL_WEIGHTS
from compat._utils.torch import default_store

_CHUNK_ELEMENTS = 2**22  # each chunk takes an FP64 copy
Modules = Mapping[str, nn.Module]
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


class Pair(NamedTuple):
    target: Tensor  # the model's
    entry: Any  # the checkpoint's


def describe_overflow(source: Lazy | Quantized, dtype: torch.dtype) -> str | None:
    """How many values lie beyond the range of `dtype`, in words, or None if none does."""
    if not (count := _count_overflows(source, dtype)):
        return None
    values = "1 value overflows" if count == 1 else f"{count:,} values overflow"
    return f"{source.dtype} to {dtype}, in which {values}".replace("torch.", "")


def overflow_warning(overflows: dict[str, str]) -> Iterator[str]:
    """One warning for the results of `describe_overflow`, which are given by key."""
    if overflows:
        key, first = next(iter(overflows.items()))
        yield (
            f"Loading overflows {some(overflows, 3)}: {key!r} goes from {first}. Such values "
            "become infinite, NaN, clamped or wrapped. Load into the saved dtype."
        )


def shared_path_warning(
    modules: Iterable[nn.Module], path: str | os.PathLike[str]
) -> Iterator[str]:
    """Warn if tensor-parallel ranks load one file. Uses the job's store, so no rank waits."""
    split = next(filter(_holds_a_slice, modules), None)
    if split is None or not dist.is_initialized():
        return
    rank = str(dist.get_rank(vars(split)["tp_group"]))
    key = f"te_compat/load/{socket.gethostname()}/{os.path.realpath(path)}"
    try:
        owner = default_store().compare_set(key, "", rank).decode()
    except RuntimeError:  # the rank that held the store has exited, which must not stop a load
        return
    if owner != rank:
        yield (
            f"Tensor-parallel ranks {owner} and {rank} both load {os.fspath(path)!r}. Each holds a "
            "different slice of the weights, and a file holds one. Give each rank its own path."
        )


def skipped_hooks(modules: Modules) -> Iterator[str]:
    hooked = [name or "the model" for name, module in modules.items() if _has_load_hook(module)]
    if hooked:
        yield (
            f"The load_state_dict hooks of {some(hooked, 3)} do not run, since this load writes in "
            "place. If they convert values or refresh a cache, pass read_checkpoint(path).tensors "
            "to the model's load_state_dict instead."
        )


def reversible_merge(modules: Modules, pairs: Mapping[str, Pair]) -> Iterator[str]:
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


def broken_ties(model: nn.Module, pairs: Mapping[str, Pair]) -> Iterator[str]:
    first_keys: dict[Any, str] = {}
    untied = [
        (first, key)
        for key, (tensor, entry) in pairs.items()
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor.numel()
        if entry.identity is not None
        if pairs[first := first_keys.setdefault(entry.identity, key)].target is not tensor
    ]
    if untied and is_unwritten(model):
        first, second = untied[0]
        yield (
            f"{first!r} and {second!r} are tied in the checkpoint and not in the "
            "model, so they would train apart. to_empty() unties weights: tie them again before "
            "you load, with tie_weights() on a transformers model."
        )


def refuse_untied(modules: Modules, missing: list[str]) -> None:
    """Name the cause if all that is missing are weights which a transformers config ties."""
    tied = {
        f"{path}.{key}".removeprefix(".")
        for path, module in modules.items()
        for key in vars(module).get("all_tied_weights_keys") or ()
    }
    if missing and tied.issuperset(missing) and is_unwritten(modules[""]):
        raise InvalidValue(
            f"The checkpoint lacks {some(missing)}, which the config ties to other weights. "
            "to_empty() unties weights: call the model's tie_weights() after it."
        )


def emptied_adapters(model: nn.Module, new_adapters: list[str]) -> Iterator[str]:
    """`to_empty` initializes the adapters of `apply_lora`, and not those of PEFT."""
    if not (new_adapters and hasattr(model, "peft_config") and is_unwritten(model)):
        return
    if blank := [k for k, p in model.named_parameters() if is_adapter(k) and not p._version]:
        yield (
            f"The checkpoint has no adapters, and PEFT's {some(blank, 2)} may be uninitialized, "
            "as to_empty() leaves them. Call reset_lora_parameters(name, True) on each of PEFT's "
            "LoRA layers, or load an adapter."
        )


def gamma_mismatch(modules: Modules, pairs: Mapping[str, Pair], is_from_te: bool) -> Iterator[str]:
    """Guess `zero_centered_gamma`, which no file records: only plain gammas are all positive."""
    keys: dict[bool, list[str]] = {False: [], True: []}
    for key in pairs:
        path, _, name = key.rpartition(".")
        if (is_centered := _is_zero_centered(modules.get(path), name, is_from_te)) is not None:
            keys[is_centered].append(key)
    for is_centered, group in keys.items():
        if not group:
            continue
        gammas = torch.cat([pairs[key].entry.read().flatten().float() for key in group])
        positive, median = float((gammas > 0).float().mean()), float(gammas.median())
        looks_plain, looks_centered = positive > 0.99 and 0.1 < median < 1.5, positive < 0.75
        if looks_plain if is_centered else looks_centered:
            yield (
                f"{some(group, 3)} look saved with zero_centered_gamma={not is_centered} (their "
                f"median is {median:.2g}), and the model has {is_centered}. If so, each norm's "
                "scale is off by 1. Build the model as it was saved."
            )


def _count_overflows(source: Lazy | Quantized, dtype: torch.dtype) -> int:
    if source.dtype == dtype or source.dtype.is_complex or not math.prod(source.shape):
        return 0
    (low, high), (source_low, source_high) = _limits(dtype), _limits(source.dtype)
    if low <= source_low and source_high <= high:
        return 0
    if isinstance(source, Quantized) and source.format.has_fnuz_variant:
        # The scales bound the values, which saves dequantizing them.
        qdata_max = source.format.scaled_max
        if float(source.layout.scales.read().abs().max()) * qdata_max < min(-low, high):
            return 0
    count = 0
    for chunk in source.read().flatten().split(_CHUNK_ELEMENTS):
        # Nearly every chunk fits, and its extremes show that sooner than a count does.
        if chunk.is_floating_point() and chunk.itemsize > 1:
            smallest, largest = map(float, chunk.aminmax())
            if low < smallest and largest < high:
                continue
        values = chunk.double()
        fits = (low < values) & (values < high)
        if dtype.is_floating_point or dtype.is_complex:
            fits |= ~values.isfinite()  # as they were saved
        count += int((~fits).sum())
    return count


@cache
def _limits(dtype: torch.dtype) -> tuple[float, float]:
    """The nearest values that no longer round or truncate into the dtype's range."""
    if dtype == torch.bool:
        return -1, 2
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.iinfo(dtype).min - 1.0, torch.iinfo(dtype).max + 1.0
    info = torch.finfo(dtype)
    half_step = math.ldexp(info.eps, math.frexp(info.max)[1] - 2)
    return -info.max - half_step, info.max + half_step


def _holds_a_slice(module: nn.Module) -> bool:
    is_parallel = vars(module).get("tp_size", 1) != 1 and vars(module).get("tp_group") is not None
    return is_parallel and any(
        getattr(parameter, "tensor_model_parallel", False) and not is_sharded(parameter)
        for parameter in module.parameters(recurse=False)
    )


def _is_zero_centered(module: nn.Module | None, name: str, is_from_te: bool) -> bool | None:
    """Whether a norm's gamma is zero-centered. None for any other parameter."""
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
