"""Saves and restores a TE module's recipe and delayed-scaling state, with no pickle."""

import dataclasses
import enum
import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compat._quant.formats import ELEMENTS
from compat._registry.keywords import accepts
from compat._registry.symbols import resolve
from compat._te.objects import SLOTS_PER_GEMM, forget_cached_weights, is_te
from compat._te.tensors import dequantize, gpu_uses_fnuz, is_quantized
from compat._utils.distributed import local_shard
from compat._utils.errors import InvalidValue

DIRECTIONS = ("fwd", "bwd")
TENSORS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
# For each of TE's `recipe.Format`s, the element types of the forward and the backward pass.
_RECIPE_ELEMENTS = {"E4M3": ("e4m3", "e4m3"), "E5M2": ("e5m2", "e5m2"), "HYBRID": ("e4m3", "e5m2")}
_MODES = {"fwd": "forward", "bwd": "backward"}
_NUM_GEMMS = {"LayerNormMLP": 2, "DotProductAttention": 3}
_DELAYED_FIELDS = ("margin", "reduce_amax", "fp8_dpa", "fp8_mha", "backward_override")


@dataclass(frozen=True, eq=False)
class Fp8State:
    recipe: dict[str, Any]  # its class under "name", then its fields
    scale_fwd: Tensor | None = None
    amax_history_fwd: Tensor | None = None
    scale_bwd: Tensor | None = None
    amax_history_bwd: Tensor | None = None
    fnuz: bool | None = None  # the FP8 variant that the scales are for, if known
    # The scales of per-tensor FP8 weights that were saved dequantized, to recover their qdata.
    weight_scales: dict[str, float] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        name, margin = self.recipe["name"], self.recipe.get("margin", 0)
        if not (isinstance(name, str) and isinstance(margin, int | float) and abs(margin) < 128):
            raise ValueError("an FP8 recipe has no name, or an impossible margin")
        if name == "DelayedScaling" and self.recipe["fp8_format"] not in _RECIPE_ELEMENTS:
            raise ValueError("a delayed-scaling recipe has an unknown format")
        for direction in DIRECTIONS:
            scale, history = self.scale(direction), self.history(direction)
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
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    @property
    def history_len(self) -> int:
        return next((len(t) for name, t in self.tensors.items() if name.startswith("amax")), 0)

    def scale(self, direction: str) -> Any:
        return getattr(self, f"scale_{direction}")

    def history(self, direction: str) -> Any:
        return getattr(self, f"amax_history_{direction}")


class Restoration(NamedTuple):
    state: Fp8State | None  # as it is to be restored
    note: str | None  # what differs from the checkpoint
    is_lossy: bool = False  # whether training will differ from an uninterrupted run


def has_extra_state(module: object) -> bool:
    return is_te(module, "TransformerEngineBaseModule") or is_te(module, "BasicOperation")


def slot_counts(module: Any) -> dict[str, int]:
    """How many scales each direction has under delayed scaling, whether or not it has run."""
    if is_te(module, "BasicOperation"):
        counts = {direction: module.num_quantizers(mode) for direction, mode in _MODES.items()}
        return {direction: count for direction, count in counts.items() if count}
    gemms = _num_gemms(module)
    return {direction: gemms * SLOTS_PER_GEMM[f"scaling_{direction}"] for direction in DIRECTIONS}


def state_of(module: Any) -> Fp8State | None:
    """A copy of the module's state, on the CPU. None if it has never had a recipe."""
    if (recipe := _recipe_fields(module)) is None:
        return None
    tensors = {
        f"{name}_{direction}": getattr(state, name).detach().to("cpu", copy=True)
        for direction, state in _delayed_states(module).items()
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
    """Decide what of `state` the module can take. Raises if it is another module's."""
    current = _delayed_states(module)
    if state is None or not state.tensors:
        note = "no delayed scales to load; the module's stay" if current else None
        return Restoration(None, note)
    saved = {d: len(scale) for d in DIRECTIONS if (scale := state.scale(d)) is not None}
    if _histories_match(current, state):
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
        why = f"the module's weights are quantized for {other_recipe}"
        return Restoration(None, f"delayed scales left out: {why}")
    elif not (obstacle := _obstacle(module, state)):
        try:
            _delayed_recipe(state)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InvalidValue(
                f"This TE refuses the recipe of {name or 'the model'!r}: {error}. To load the "
                "weights alone, use `compat checkpoint strip`."
            ) from error
    if obstacle:
        return Restoration(None, f"delayed scales left out: {obstacle}", is_lossy=True)
    fitting = rescaled(state, gpu_uses_fnuz())
    if fitting is state:
        return Restoration(state, None)
    note = f"scales recomputed for {'FNUZ' if fitting.fnuz else 'OCP'}"
    is_built_in = state.recipe.get("amax_compute_algo", "max") in ("max", "most_recent")
    if not is_built_in or state.recipe.get("scaling_factor_compute_algo") is not None:
        return Restoration(fitting, f"{note}, without the recipe's own functions", is_lossy=True)
    return Restoration(fitting, note)


def restore(module: Any, state: Fp8State) -> None:
    """Copy the state in place, since TE's quantizers and global buffers view these tensors."""
    if not _histories_match(_delayed_states(module), state):
        _start_delayed(module, _delayed_recipe(state))
    for meta in _metas(module).values():  # scales stashed for a recomputation are now stale
        meta.pop("global_fp8_buffer_pos_fwd_recompute", None)
    with torch.inference_mode():  # under which TE may have made them
        for direction, current in _delayed_states(module).items():
            current.scale.copy_(state.scale(direction))
            current.amax_history.copy_(state.history(direction))


def rescaled(state: Fp8State, fnuz: bool) -> Fp8State:
    """The state with the scales that TE would compute from its history in that FP8 variant.

    Within one variant the scales stay: TE computed them before it dropped the oldest amax.
    """
    if bool(state.fnuz) == fnuz or not state.tensors:
        return state
    recipe, scales = state.recipe, {}
    elements = _RECIPE_ELEMENTS.get(str(recipe.get("fp8_format")), _RECIPE_ELEMENTS["HYBRID"])
    for direction, element in zip(DIRECTIONS, elements, strict=True):
        scale, history = state.scale(direction), state.history(direction)
        if scale is not None:
            is_latest = recipe.get("amax_compute_algo") == "most_recent"
            amax = history[-1] if is_latest else history.amax(0)
            ocp_max, fnuz_max = ELEMENTS[element].max, ELEMENTS[f"{element}fnuz"].max
            old, new = (ocp_max, fnuz_max) if fnuz else (fnuz_max, ocp_max)
            fitted = torch.full_like(amax, new) / amax / 2 ** recipe.get("margin", 0)
            fitted = fitted.clamp(max=torch.finfo(torch.float32).max)
            # With no amax to go by, a scale keeps its range, unless it was never set.
            shifted = torch.where(scale == 1, scale, scale * (new / old))
            has_amax = (amax > 0) & amax.isfinite()
            scales[f"scale_{direction}"] = torch.where(has_amax, fitted, shifted)
    return replace(state, **scales, fnuz=fnuz)  # type: ignore[arg-type]


@torch.no_grad()
def follow_new_weights(module: Any, has_new_state: bool) -> None:
    """After a load, drop cached FP8 weights, and widen delayed scales that were not loaded."""
    forget_cached_weights(module)
    if has_new_state or not _delayed_states(module):
        return
    split_names = getattr(module, "weight_names", ())
    for name, weight in module.named_parameters(recurse=False):
        if name in split_names or re.fullmatch(r"(fc\d_)?weight\d*", name):  # not norms or biases
            values: Tensor = dequantize(local_shard(weight))
            if values.numel() and not values.is_meta:
                widen_delayed_scale(module, name, values)


def weight_scaling(layer: Any, name: str) -> list[Tensor]:
    """Views of the weight's scale and its latest amax, if the layer keeps them."""
    state: Any = getattr(layer, "fp8_meta", {}).get("scaling_fwd")
    if not hasattr(state, "amax_history"):
        return []
    expert = re.fullmatch(r"weight(\d+)", name)
    gemm = int(expert[1]) if expert else int(name == "fc2_weight")
    slot = SLOTS_PER_GEMM["scaling_fwd"] * gemm + 1
    return [state.scale[slot], state.amax_history[0, slot]]


@torch.inference_mode()  # under which TE may have made its state
def widen_delayed_scale(layer: Any, name: str, values: Tensor) -> None:
    """Lower the weight's scale, which was fitted to old values and would clip larger ones."""
    if scaling := weight_scaling(layer, name):
        (scale, latest), recipe = scaling, layer.fp8_meta["recipe"]
        amax = values.abs().max().float()
        scale.clamp_(max=recipe.fp8_format.value.max_fwd / 2**recipe.margin / amax)
        latest.clamp_(min=amax)


def _delayed_states(module: Any) -> dict[str, Any]:
    """By direction, TE's objects that hold `scale` and `amax_history`."""
    states = {direction: meta[f"scaling_{direction}"] for direction, meta in _metas(module).items()}
    return {k: v for k, v in states.items() if getattr(v, "amax_history", None) is not None}


def _recipe_fields(module: Any) -> dict[str, Any] | None:
    """The recipe that the module last had, as plain data. A pass in BF16 leaves it in place."""
    if (meta := next(iter(_metas(module).values()), None)) is None:
        return None
    classes = type(meta["recipe"]).__mro__
    name = next(c.__name__ for c in classes if c.__module__.startswith("transformer_engine."))
    return {"name": name} | _fields(meta["recipe"])


def _delayed_recipe(state: Fp8State) -> Any:
    saved = state.recipe
    options = {k: saved[k] for k in _DELAYED_FIELDS if k in saved and accepts("DelayedScaling", k)}
    if saved.get("amax_compute_algo") == "most_recent":
        options["amax_compute_algo"] = "most_recent"
    options["fp8_format"] = resolve("transformer_engine.common.recipe.Format")[saved["fp8_format"]]
    return resolve("DelayedScaling")(amax_history_len=state.history_len, **options)


def _start_delayed(module: Any, recipe: Any) -> None:
    """Create the module's scaling state, as its first pass under the recipe would."""
    if is_te(module, "BasicOperation"):
        module.reset_recipe_state(recipe=recipe)
    else:
        module.fp8_meta.update(recipe=recipe, num_gemms=_num_gemms(module))
        module.init_fp8_meta_tensors(recipe)
    # A history of a new length is a new tensor, and a quantized weight has a view of the old one.
    state = _delayed_states(module).get("fwd")
    for weight in module.parameters(recurse=False) if state else ():
        quantizer = getattr(local_shard(weight), "_quantizer", None)
        scale = getattr(quantizer, "scale", None)
        if state and quantizer and scale is not None and scale._base is state.scale:
            quantizer.amax = state.amax_history[0][scale.storage_offset()]


def _num_gemms(module: Any) -> int:
    known = (count for name, count in _NUM_GEMMS.items() if is_te(module, name))
    return next(known, getattr(module, "num_gemms", 1))


def _metas(module: Any) -> dict[str, dict[str, Any]]:
    """By direction, the module's `fp8_meta`, where it has scaling state."""
    if is_te(module, "BasicOperation"):
        metas = {name: (module._fp8_metas or {}).get(mode) for name, mode in _MODES.items()}
    else:
        metas = dict.fromkeys(DIRECTIONS, module.fp8_meta)
    return {name: meta for name, meta in metas.items() if meta and f"scaling_{name}" in meta}


def _fields(value: object) -> dict[str, Any]:
    return {name: _plain(item) for name, item in vars(value).items() if not name.startswith("_")}


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool | int | float | str | None):
        return value
    if dataclasses.is_dataclass(value):
        return _fields(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _histories_match(current: dict[str, Any], state: Fp8State) -> bool:
    saved = {d: history.shape for d in DIRECTIONS if (history := state.history(d)) is not None}
    return saved == {d: scaling.amax_history.shape for d, scaling in current.items()}


def _obstacle(module: Any, state: Fp8State) -> str | None:
    if state.recipe["name"] == "CustomRecipe":
        return "only a pass under the custom recipe makes room for them, so run one first"
    # Fusible operations could not be given a recipe before they had `reset_recipe_state`.
    if not (hasattr(module, "init_fp8_meta_tensors") or hasattr(module, "reset_recipe_state")):
        return "on this TE, only a pass under delayed scaling makes room for them, so run one first"
    return None


def _other_recipe(module: Any) -> str | None:
    """The recipe that the module's weights are quantized for, unless it has delayed scales."""
    own_recipe = (_recipe_fields(module) or {}).get("name", "DelayedScaling")
    has_quantized = any(map(is_quantized, module.parameters(recurse=False)))
    return own_recipe if has_quantized and own_recipe != "DelayedScaling" else None
