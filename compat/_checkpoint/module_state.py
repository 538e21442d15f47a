"""Takes the FP8 state from a TE module, and gives it back, with no pickle in between."""

from typing import Any, NamedTuple

import torch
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


def state_of(module: Any) -> Fp8State | None:
    """A copy, on the CPU."""
    if (recipe := te_scaling.recipe_fields(module)) is None:
        return None
    tensors = {
        f"{name}_{direction}": getattr(state, name).detach().to("cpu", copy=True)
        for direction, state in te_scaling.delayed_states(module).items()
        for name in ("scale", "amax_history")
    }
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
    elif not (obstacle := _obstacle(module, state)):
        try:
            _recipe(state)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InvalidValue(
                f"This TE refuses the recipe of {name or 'the model'!r}: {error}. To load the "
                "weights alone, use `compat checkpoint strip`."
            ) from error
    if obstacle:
        return Restoration(None, f"delayed scales left out: {obstacle}")
    fitting = rescaled(state, gpu_uses_fnuz())
    flavour = "FNUZ" if fitting.fnuz else "OCP"
    return Restoration(fitting, None if fitting is state else f"scales recomputed for {flavour}")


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
    own_recipe = (te_scaling.recipe_fields(module) or {}).get("name", "DelayedScaling")
    if own_recipe != "DelayedScaling" and any(map(is_quantized, module.parameters(recurse=False))):
        return f"the module's weights are quantised for {own_recipe}"
    return None
