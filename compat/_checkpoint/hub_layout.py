"""Finds a transformers model's state in a checkpoint that has the hub's names and layout."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from compat._checkpoint.conversions import ByModelKeys, Conversions, Source, in_dtype_of
from compat._checkpoint.io.entries import Entries, is_tensor, under
from compat._checkpoint.io.published import refuse_unread, scales_activations
from compat._checkpoint.keys import is_adapter, without_base_layer, without_peft_wrappers
from compat._quant.stacks import Stack
from compat._quant.tensor import Quantized
from compat._utils.distributed import is_fsdp_unit
from compat._utils.errors import InvalidValue
from compat._utils.modules import base_modules, unwrapped

_PEFT_ORIGINALS = ("base_layer", "original_module")


class Converted(NamedTuple):
    prefix: str
    entries: Entries  # by the model's keys, and then any unexpected
    notes: dict[str, str]  # by key, what became of it


def convert(
    model: nn.Module, targets: Mapping[str, Any], saved: Entries, prefixes: list[str]
) -> Converted | None:
    """The checkpoint by the model's keys, or None if converting fills no more of the model.

    The model's own keys match best under the first of `prefixes`, and the hub's may under another.
    """
    model = unwrapped(model)
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    if not hasattr(type(inner), "base_model_prefix"):
        return None
    unfilled = _unfilled(targets, under(saved, prefixes[0]))
    if not (unfilled or any(map(scales_activations, saved))):
        return None
    path = next(name for name, module in base_modules(model).items() if module is inner)
    # By the name in the plain model. PEFT's `modules_to_save` gives one name a second key.
    keys: defaultdict[str, list[str]] = defaultdict(list)
    for name, key in under({key: key for key in targets}, path).items():
        keys[without_peft_wrappers(name)].append(key)
    conversions = Conversions(_as_built(inner), dict(keys))

    def gain(groups: dict[str, list[Source]]) -> int:
        return sum(
            key in unfilled and (key != sources[0].key or sources[0].pattern is not None)
            for name, sources in groups.items()
            for key in keys.get(name, ())
        )

    by_prefix = {prefix: conversions.group(under(saved, prefix)) for prefix in prefixes}
    prefix, groups = max(by_prefix.items(), key=lambda item: gain(item[1]))
    if not (gain(groups) or any(map(scales_activations, groups.keys() - keys.keys()))):
        return None
    return Converted(prefix, *conversions.apply(groups)[:2])


def by_model_keys(model: nn.Module, saved: Entries) -> ByModelKeys:
    """As `convert`, for a transformers model that may be on the meta device. Reads no tensor.

    3-D weights come as `Stack`s. Raises unless they and all quantized weights fit the model.
    """
    refuse_unread(saved)
    state = model.state_dict(keep_vars=True)
    conversions = Conversions(_as_built(model), {without_base_layer(key): [key] for key in state})
    result = conversions.apply(conversions.group(saved))
    for key, sources in result.sources.items():
        entry, target = result.entries[key], state.get(key)
        if not (is_tensor(entry) and isinstance(target, Tensor)):
            continue
        if entry.shape != target.shape and (target.ndim == 3 or isinstance(entry, Quantized)):
            raise InvalidValue(
                f"{[*sources, key][0]!r} is {entry.shape} in the checkpoint and "
                f"{tuple(target.shape)} in the model. Build the model as it was saved."
            )
        if target.ndim == 3:
            result.entries[key] = Stack.of(in_dtype_of(target, entry))
    return result


def _unfilled(targets: Mapping[str, Any], saved: Entries) -> set[str]:
    """The keys of the base model's tensors that the checkpoint does not hold as they are."""
    tensors = {k: v for k, v in targets.items() if isinstance(v, Tensor) and not is_adapter(k)}
    filled = {
        id(tensor)
        for key, tensor in tensors.items()
        if is_tensor(saved.get(key)) and saved[key].shape == tuple(tensor.shape)
    }
    return {key for key, tensor in tensors.items() if id(tensor) not in filled}


def _as_built(module: nn.Module) -> Any:
    """A view of the module without wrappers. transformers takes FSDP2's classes for custom code."""
    module = unwrapped(module)
    if original := next((name for name in _PEFT_ORIGINALS if name in module._modules), None):
        return _as_built(module.get_submodule(original))
    built = type(module).__bases__[-1] if is_fsdp_unit(module) else type(module)
    view: Any = object.__new__(built)
    children = {k: _as_built(child) for k, child in module._modules.items() if child is not None}
    vars(view).update(vars(module), _modules=children)
    return view
