"""Takes the FP8 state from a TE module, and gives it back, with no pickle in between."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compat._checkpoint.fp8_state import DIRECTIONS, Fp8State, history_len, rescaled
from compat._checkpoint.te_tensors import dequantize, gpu_uses_fnuz, is_quantized
from compat._errors import InvalidValue
from compat._registry import te_scaling
from compat._registry.te_objects import forget_cached_weights, is_te
from compat._registry.te_weights import product_weights, widen_delayed_scale
from compat._sharding import local_part


class Restoration(NamedTuple):
    state: Fp8State | None  # as it is to be restored
    note: str | None  # what differs from the checkpoint
    is_loss: bool = False  # whether training under the saved recipe will not go on as it would have


def state_of(module: Any) -> Fp8State | None:
    """A copy, on the CPU."""
    if (recipe := te_scaling.recipe_fields(module)) is None:
        return None
    tensors = {
        f"{name}_{direction}": getattr(state, name).detach().to("cpu", copy=True)
        for direction, state in te_scaling.delayed_states(module).items()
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
    own = te_scaling.delayed_states(module)
    if state is None or not state.tensors:
        return Restoration(None, "no delayed scales to load; the module's stay" if own else None)
    saved = {each: len(scale) for each in DIRECTIONS if (scale := state.pair(each)[0]) is not None}
    if _has_shapes(own, state):
        obstacle = None
    elif saved != te_scaling.slot_counts(module):
        # Attention's slots follow options of the recipe, and have changed between releases.
        if not is_te(module, "DotProductAttention"):
            raise InvalidValue(
                f"The FP8 state of {name or 'the model'!r} has {saved} scales, and the module "
                f"takes {te_scaling.slot_counts(module)}. Build it as it was when it was saved."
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
    if not _has_shapes(te_scaling.delayed_states(module), state):
        te_scaling.start_delayed(module, _recipe(state))
    te_scaling.forget_recomputation(module)
    with torch.inference_mode():  # under which TE may have made them
        for direction, own in te_scaling.delayed_states(module).items():
            scale, history = state.pair(direction)
            own.scale.copy_(scale)
            own.amax_history.copy_(history)


@torch.no_grad()
def follow_new_weights(module: Any, has_new_state: bool) -> None:
    forget_cached_weights(module)
    if not has_new_state and te_scaling.delayed_states(module):
        for name, weight in product_weights(module).items():
            values: Tensor = dequantize(local_part(weight))
            if values.numel() and not values.is_meta:
                widen_delayed_scale(module, name, values)


def _recipe(state: Fp8State) -> Any:
    return te_scaling.delayed_recipe(state.recipe, history_len(state))


def _has_shapes(own: dict[str, Any], state: Fp8State) -> bool:
    histories = {each: state.pair(each)[1] for each in DIRECTIONS}
    saved = {each: history.shape for each, history in histories.items() if history is not None}
    return saved == {each: held.amax_history.shape for each, held in own.items()}


def _obstacle(module: Any, state: Fp8State) -> str | None:
    if state.recipe["name"] == "CustomRecipe":
        return "only a pass under the custom recipe makes room for them, so run one first"
    if not te_scaling.can_start_delayed(module):
        return "on this TE, only a pass under delayed scaling makes room for them, so run one first"
    return None


def _has_custom_scaling(state: Fp8State) -> bool:
    is_built_in = state.recipe.get("amax_compute_algo", "max") in ("max", "most_recent")
    return not is_built_in or state.recipe.get("scaling_factor_compute_algo") is not None


def _other_recipe(module: Any) -> str | None:
    """The recipe that the module's weights are quantized for, unless it has delayed scales."""
    own_recipe = (te_scaling.recipe_fields(module) or {}).get("name", "DelayedScaling")
    has_quantized = any(map(is_quantized, module.parameters(recurse=False)))
    return own_recipe if has_quantized and own_recipe != "DelayedScaling" else None
