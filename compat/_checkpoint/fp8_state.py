"""What a TE module keeps between steps: its recipe and, under delayed scaling, its scales."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.quantized import FP8_DTYPES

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
