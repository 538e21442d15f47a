"""A TE module's recipe and delayed scales: taken from it and given back, with no pickle."""

import dataclasses
import enum
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compat._quant.reference import FP8_DTYPES
from compat._registry.keywords import accepts
from compat._registry.symbols import resolve
from compat._te.objects import SLOTS_PER_PRODUCT, forget_cached_weights, is_te
from compat._te.tensors import dequantize, gpu_uses_fnuz, is_quantized
from compat._te.weights import product_weights, widen_delayed_scale
from compat._utils.distributed import local_part
from compat._utils.errors import InvalidValue

DIRECTIONS = ("fwd", "bwd")
TENSORS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
# The forward and the backward pass's elements.
FORMATS = {"E4M3": ("e4m3", "e4m3"), "E5M2": ("e5m2", "e5m2"), "HYBRID": ("e4m3", "e5m2")}


@dataclass(frozen=True, eq=False)
class Fp8State:
    recipe: dict[str, Any]  # its class under "name", then its fields
    scale_fwd: Tensor | None = None
    amax_history_fwd: Tensor | None = None
    scale_bwd: Tensor | None = None
    amax_history_bwd: Tensor | None = None
    fnuz: bool | None = None  # the flavour that the scales fit, if the writer said
    # Of per-tensor FP8 weights that were saved as values: these give their codes back.
    weight_scales: dict[str, float] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        name, margin = self.recipe["name"], self.recipe.get("margin", 0)
        if not (isinstance(name, str) and isinstance(margin, int | float) and abs(margin) < 128):
            raise ValueError("an FP8 recipe has no name, or an impossible margin")
        if name == "DelayedScaling" and self.recipe["fp8_format"] not in FORMATS:
            raise ValueError("a delayed-scaling recipe has an unknown format")
        for scale, history in map(self.pair, DIRECTIONS):
            if scale is None and history is None:
                continue
            if not (
                scale.dtype == history.dtype == torch.float32
                and (scale.dim(), history.dim()) == (1, 2)
                and history.shape[1] == len(scale)
                and history.numel()
            ):
                raise ValueError("an amax history does not fit its scales")

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name in TENSORS if (each := getattr(self, name)) is not None}

    def pair(self, direction: str) -> tuple[Any, Any]:
        return getattr(self, f"scale_{direction}"), getattr(self, f"amax_history_{direction}")


def history_len(state: Fp8State) -> int:
    return next((len(each) for name, each in state.tensors.items() if name.startswith("amax")), 0)


def rescaled(state: Fp8State, fnuz: bool) -> Fp8State:
    """With the scales that TE computes from this history on a GPU of that flavour.

    Within a flavour they stay: TE computed them before it dropped the history's oldest row.
    """
    if bool(state.fnuz) == fnuz or not state.tensors:
        return state
    recipe, scales = state.recipe, {}
    elements = FORMATS.get(str(recipe.get("fp8_format")), FORMATS["HYBRID"])
    for direction, element in zip(DIRECTIONS, elements, strict=True):
        scale, history = state.pair(direction)
        if scale is not None:
            is_latest = recipe.get("amax_compute_algo") == "most_recent"
            amax = history[-1] if is_latest else history.amax(0)
            old, new = (
                torch.finfo(FP8_DTYPES[element + "fnuz" * each]).max for each in (not fnuz, fnuz)
            )
            fitted = torch.full_like(amax, new) / amax / 2 ** recipe.get("margin", 0)
            fitted = fitted.clamp(max=torch.finfo(torch.float32).max)
            # With no amax to go by, a scale keeps its range, unless it was never set.
            kept = torch.where(scale == 1, scale, scale * (new / old))
            scales[f"scale_{direction}"] = torch.where((amax > 0) & amax.isfinite(), fitted, kept)
    return replace(state, **scales, fnuz=fnuz)  # type: ignore[arg-type]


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
        quantizer = getattr(local_part(weight), "_quantizer", None)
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


class Restoration(NamedTuple):
    state: Fp8State | None  # as it is to be restored
    note: str | None  # what differs from the checkpoint
    is_loss: bool = False  # whether training under the saved recipe will not go on as it would have


def state_of(module: Any) -> Fp8State | None:
    """A copy, on the CPU."""
    if (recipe := recipe_fields(module)) is None:
        return None
    tensors = {
        f"{name}_{direction}": getattr(state, name).detach().to("cpu", copy=True)
        for direction, state in delayed_states(module).items()
        for name in ("scale", "amax_history")
    }
    is_per_rank = bool(tensors) and recipe.get("reduce_amax") is False
    if is_per_rank and dist.is_initialized() and dist.get_world_size() > 1:
        warnings.warn(
            "With reduce_amax=False each rank has its own delayed scales, and a checkpoint that "
            "the ranks share keeps one rank's. Use reduce_amax=True, or save a file for each rank.",
            stacklevel=1,
        )
    return Fp8State(recipe, **tensors, fnuz=gpu_uses_fnuz())


def plan_restoration(module: Any, state: Fp8State | None, name: str) -> Restoration:
    """Raises if the state is another module's."""
    own = delayed_states(module)
    if state is None or not state.tensors:
        return Restoration(None, "no delayed scales to load; the module's stay" if own else None)
    saved = {each: len(scale) for each in DIRECTIONS if (scale := state.pair(each)[0]) is not None}
    if _has_shapes(own, state):
        obstacle = None
    elif saved != slot_counts(module):
        # Attention's slots follow options of the recipe, and have changed between releases.
        if not is_te(module, "DotProductAttention"):
            raise InvalidValue(
                f"The FP8 state of {name or 'the model'!r} has {saved} scales, and the module "
                f"takes {slot_counts(module)}. Build it as it was when it was saved."
            )
        obstacle = "this attention module lays them out differently"
    elif state.recipe["name"] != "CustomRecipe" and (other_recipe := _other_recipe(module)):
        why = f"the module's weights are quantised for {other_recipe}"
        return Restoration(None, f"delayed scales left out: {why}")
    elif not (obstacle := _obstacle(module, state)):
        try:
            _recipe(state)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InvalidValue(
                f"This TE refuses the recipe of {name or 'the model'!r}: {error}. To load the "
                "weights alone, use `compat checkpoint strip`."
            ) from error
    if obstacle:
        return Restoration(None, f"delayed scales left out: {obstacle}", is_loss=True)
    fitting = rescaled(state, gpu_uses_fnuz())
    if fitting is state:
        return Restoration(state, None)
    note = f"scales recomputed for {'FNUZ' if fitting.fnuz else 'OCP'}"
    if _has_custom_scaling(state):
        return Restoration(fitting, f"{note}, without the recipe's own functions", is_loss=True)
    return Restoration(fitting, note)


def restore(module: Any, state: Fp8State) -> None:
    """In place, since TE's quantizers and its global buffers are views of these tensors."""
    if not _has_shapes(delayed_states(module), state):
        start_delayed(module, _recipe(state))
    forget_recomputation(module)
    with torch.inference_mode():  # under which TE may have made them
        for direction, own in delayed_states(module).items():
            scale, history = state.pair(direction)
            own.scale.copy_(scale)
            own.amax_history.copy_(history)


@torch.no_grad()
def follow_new_weights(module: Any, has_new_state: bool) -> None:
    forget_cached_weights(module)
    if not has_new_state and delayed_states(module):
        for name, weight in product_weights(module).items():
            values: Tensor = dequantize(local_part(weight))
            if values.numel() and not values.is_meta:
                widen_delayed_scale(module, name, values)


def _recipe(state: Fp8State) -> Any:
    return delayed_recipe(state.recipe, history_len(state))


def _has_shapes(own: dict[str, Any], state: Fp8State) -> bool:
    histories = {each: state.pair(each)[1] for each in DIRECTIONS}
    saved = {each: history.shape for each, history in histories.items() if history is not None}
    return saved == {each: held.amax_history.shape for each, held in own.items()}


def _obstacle(module: Any, state: Fp8State) -> str | None:
    if state.recipe["name"] == "CustomRecipe":
        return "only a pass under the custom recipe makes room for them, so run one first"
    if not can_start_delayed(module):
        return "on this TE, only a pass under delayed scaling makes room for them, so run one first"
    return None


def _has_custom_scaling(state: Fp8State) -> bool:
    is_built_in = state.recipe.get("amax_compute_algo", "max") in ("max", "most_recent")
    return not is_built_in or state.recipe.get("scaling_factor_compute_algo") is not None


def _other_recipe(module: Any) -> str | None:
    """The recipe that the module's weights are quantized for, unless it has delayed scales."""
    own_recipe = (recipe_fields(module) or {}).get("name", "DelayedScaling")
    has_quantized = any(map(is_quantized, module.parameters(recurse=False)))
    return own_recipe if has_quantized and own_recipe != "DelayedScaling" else None
