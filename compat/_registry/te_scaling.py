"""Reaches a module's recipe and delayed scales, which TE's modules and operations keep apart."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from compat._registry.keywords import accepts
from compat._registry.symbols import resolve
from compat._registry.te_objects import SLOTS_PER_PRODUCT, is_te

_MODES = {"fwd": "forward", "bwd": "backward"}
_PRODUCTS = {"LayerNormMLP": 2, "DotProductAttention": 3}
_DELAYED_FIELDS = ("margin", "reduce_amax", "fp8_dpa", "fp8_mha", "backward_override")


def has_extra_state(module: object) -> bool:
    return is_te(module, "TransformerEngineBaseModule") or is_te(module, "BasicOperation")


def slot_counts(module: Any) -> dict[str, int]:
    """How many scales each direction has under delayed scaling, whether or not it has run."""
    if is_te(module, "BasicOperation"):
        counts = {direction: module.num_quantizers(mode) for direction, mode in _MODES.items()}
        return {direction: count for direction, count in counts.items() if count}
    products = _products(module)
    return {each: products * SLOTS_PER_PRODUCT[f"scaling_{each}"] for each in _MODES}


def delayed_states(module: Any) -> dict[str, Any]:
    """By direction, TE's objects that hold `scale` and `amax_history`."""
    states = {each: meta[f"scaling_{each}"] for each, meta in _metas(module).items()}
    return {k: v for k, v in states.items() if getattr(v, "amax_history", None) is not None}


def recipe_fields(module: Any) -> dict[str, Any] | None:
    """The recipe that the module last had, as plain data. A pass in BF16 leaves it in place."""
    meta = next(iter(_metas(module).values()), None)
    if meta is None:
        return None
    classes = type(meta["recipe"]).__mro__
    name = next(c.__name__ for c in classes if c.__module__.startswith("transformer_engine."))
    return {"name": name} | _fields(meta["recipe"])


def can_start_delayed(module: Any) -> bool:
    """Fusible operations had no way to be given a recipe before they had `reset_recipe_state`."""
    return hasattr(module, "init_fp8_meta_tensors") or hasattr(module, "reset_recipe_state")


def delayed_recipe(fields: Mapping[str, Any], history_len: int) -> Any:
    options = {
        k: fields[k] for k in _DELAYED_FIELDS if k in fields and accepts("DelayedScaling", k)
    }
    if fields.get("amax_compute_algo") == "most_recent":
        options["amax_compute_algo"] = "most_recent"
    fp8_format = resolve("transformer_engine.common.recipe.Format")[fields["fp8_format"]]
    return resolve("DelayedScaling")(fp8_format=fp8_format, amax_history_len=history_len, **options)


def start_delayed(module: Any, recipe: Any) -> None:
    """Gives the module its state, as its first pass under the recipe would."""
    if is_te(module, "BasicOperation"):
        module.reset_recipe_state(recipe=recipe)
    else:
        module.fp8_meta.update(recipe=recipe, num_gemms=_products(module))
        module.init_fp8_meta_tensors(recipe)
    # A history of a new length is a new tensor, and a quantised weight has a view of the old one.
    state = delayed_states(module).get("fwd")
    for weight in module.parameters(recurse=False) if state else ():
        quantizer = getattr(getattr(weight, "_local_tensor", weight), "_quantizer", None)
        scale = getattr(quantizer, "scale", None)
        if state and quantizer and scale is not None and scale._base is state.scale:
            quantizer.amax = state.amax_history[0][scale.storage_offset()]


def forget_recomputation(module: Any) -> None:
    """Scales that were set aside for a recomputed pass belong to the state that has gone."""
    for meta in _metas(module).values():
        meta.pop("global_fp8_buffer_pos_fwd_recompute", None)


def _products(module: Any) -> int:
    known = (count for name, count in _PRODUCTS.items() if is_te(module, name))
    return next(known, getattr(module, "num_gemms", 1))


def _metas(module: Any) -> dict[str, dict[str, Any]]:
    if is_te(module, "BasicOperation"):
        metas = {each: (module._fp8_metas or {}).get(mode) for each, mode in _MODES.items()}
    else:
        metas = dict.fromkeys(_MODES, module.fp8_meta)
    return {each: meta for each, meta in metas.items() if meta and f"scaling_{each}" in meta}


def _fields(value: object) -> dict[str, Any]:
    return {name: _plain(each) for name, each in vars(value).items() if not name.startswith("_")}


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool | int | float | str | None):
        return value
    if dataclasses.is_dataclass(value):
        return _fields(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"
