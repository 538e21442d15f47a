"""A model that is saved and loaded holds and computes what it did before."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import compat
from compat._selftest.cases.quantized import FORMATS, uneven
from compat._selftest.cases.recipes import (
    forget_other_models,
    precision,
    recipe_named,
    weights_held_in,
)
from compat._selftest.suite import Suite, assert_same, expect

BF16 = {"params_dtype": torch.bfloat16}
ROWS = 128
_RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "delayed": ("DelayedScaling", {"amax_history_len": 4}),
    "unusual": (
        "DelayedScaling",
        {"amax_history_len": 3, "margin": 1, "amax_compute_algo": "most_recent"},
    ),
    "current": ("Float8CurrentScaling", {}),
    "block": ("Float8BlockScaling", {}),
    "rows": ("Float8BlockScaling", {"w_block_scaling_dim": 1}),
    "mxfp8": ("MXFP8BlockScaling", {}),
    "nvfp4": ("NVFP4BlockScaling", {}),
}


def te(name: str, *args: Any, **options: Any) -> Any:
    return compat.resolve(f"transformer_engine.pytorch.{name}")(*args, **options)


class Modules(nn.Module):
    width = 32

    def __init__(self) -> None:
        super().__init__()
        self.linear = te("Linear", 32, 48, **BF16)
        self.ln_linear = te("LayerNormLinear", 48, 32, **BF16)
        gated = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
        self.mlp = te("LayerNormMLP", 32, 64, **gated, **BF16)
        self.experts = te("GroupedLinear", 2, 32, 16, bias=False, **BF16)

    def forward(self, x: Tensor) -> Any:
        return self.experts(self.mlp(self.ln_linear(self.linear(x))), [32, ROWS - 32])


def linear(inputs: int = 144, outputs: int = 160, bias: bool = True) -> Any:
    """By default neither size is a whole number of blocks."""
    module = te("Linear", inputs, outputs, bias=bias, **BF16)
    module.width = inputs
    return module


class Case(NamedTuple):
    model: Callable[[], Any]
    recipe_name: str | None = None
    has_fp8_weights: bool = False

    @property
    def recipe(self) -> Any:
        if self.recipe_name is None:
            return None
        kind, options = _RECIPES[self.recipe_name]
        if self.recipe_name == "unusual":
            formats = compat.resolve("transformer_engine.common.recipe.Format")
            options = options | {"fp8_format": formats.E4M3}
        return recipe_named(kind, **options)

    def build(self, seed: int) -> Any:
        torch.manual_seed(seed)
        with weights_held_in(self.recipe if self.has_fp8_weights else None):
            return self.model()

    def passes(self, model: Any, x: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Forward and backward. Gives the output and the input's gradient."""
        if x is None:
            x = torch.randn(ROWS, model.width, device="cuda", dtype=torch.bfloat16)
        x = x.detach().requires_grad_()
        with precision(self.recipe):
            y = model(x)
        y.float().sin().sum().backward()
        return y.detach(), x.grad

    def seeded_passes(self, model: Any) -> list[tuple[Tensor, Tensor | None]]:
        torch.manual_seed(7)
        return [self.passes(model) for _ in range(2)]

    def used(self, seed: int, steps: int = 3) -> Any:
        """With scales, cached layouts and vectors that are not those of a new model."""
        model = self.build(seed)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        for _ in range(steps):
            self.passes(model)
        model.zero_grad()
        return model


def held_by(model: Any) -> dict[str, Tensor]:
    """Values and delayed scales, by TE's own methods and attributes."""
    held: dict[str, Any] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if hasattr(value, "split_into_quantized_tensors"):
            held |= {f"{key}{i}": v for i, v in enumerate(value.split_into_quantized_tensors())}
        elif not key.endswith("_extra_state"):
            held[key] = value
    held = {k: v.dequantize() if hasattr(v, "_get_quantizer") else v for k, v in held.items()}
    for name, module in model.named_modules():
        of_operation = getattr(module, "_fp8_metas", None) or {}
        for meta in filter(None, [getattr(module, "fp8_meta", None), *of_operation.values()]):
            for direction in ("fwd", "bwd"):
                if hasattr(state := meta.get(f"scaling_{direction}"), "amax_history"):
                    held[f"{name}.scale_{direction}".lstrip(".")] = state.scale
                    held[f"{name}.amax_history_{direction}".lstrip(".")] = state.amax_history
    return {key: value.detach().to("cpu", copy=True) for key, value in held.items()}


def read_as_held(path: Path, **options: Any) -> dict[str, Tensor]:
    checkpoint = compat.read_checkpoint(path, **options)
    return dict(checkpoint.tensors) | {
        f"{module}.{name}".lstrip("."): tensor
        for module, state in checkpoint.fp8.items()
        for name in ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
        if (tensor := getattr(state, name)) is not None
    }


OF_TE, OF_TORCH = Suite(), Suite()
MODELS = {
    "bf16": Case(Modules),
    "current": Case(Modules, "current"),
    "delayed": Case(Modules, "delayed"),
    "current-fp8weights": Case(Modules, "current", True),
    "delayed-fp8weights": Case(Modules, "delayed", True),
    "block-fp8weights": Case(linear, "block", True),
    "rows-fp8weights": Case(linear, "rows", True),
}
_IN_WHOLE_BLOCKS = {
    f"{name}-whole-blocks": Case(partial(linear, 256, 512, bias=False), name, True)
    for name in ("block", "mxfp8", "nvfp4")
}


@contextmanager
def _saved(model: nn.Module) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        compat.save_checkpoint(model, path := Path(folder, "model.safetensors"))
        yield path


@OF_TE.case(case=MODELS | _IN_WHOLE_BLOCKS, has_run={"into a new one": False, "a used one": True})
def round_trip(_: object, case: Case, has_run: bool) -> None:
    """The input's gradient comes from the column-wise layout, so a stale one would show."""
    saved = case.used(seed=0)
    with _saved(saved) as path:
        assert_same(read_as_held(path), held_by(saved))
        expected = case.seeded_passes(saved)
        forget_other_models()
        model = case.used(seed=1) if has_run else case.build(seed=1)
        parameters = list(map(id, model.parameters()))
        compat.load_checkpoint(model, path)
    expect(parameters == list(map(id, model.parameters())), "loading replaced a parameter")
    assert_same(case.seeded_passes(model), expected)


@OF_TORCH.case(format=[None, *FORMATS])
def round_trip_of_experts(device: str, format: str | None) -> None:
    def experts(seed: int) -> nn.ParameterDict:
        torch.manual_seed(seed)
        weight = uneven(3, 160, 48, device=device)
        weight = compat.quantize(weight, format) if format else weight
        return nn.ParameterDict({"weight": nn.Parameter(weight, requires_grad=False)})

    saved, model = experts(0), experts(1)
    expected = compat.dequantize(saved["weight"])
    with _saved(saved) as path:
        assert_same(read_as_held(path), {"weight": expected.cpu()})
        compat.load_checkpoint(model, path)
    assert_same(compat.dequantize(model["weight"]), expected)
