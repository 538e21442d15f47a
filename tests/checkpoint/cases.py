"""The models behind the recorded checkpoints, and how TE itself says what they hold."""

from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn

import compat

DATA = Path(__file__).parents[1] / "data" / "checkpoints"
BF16 = {"params_dtype": torch.bfloat16}
ROWS = 128


def te(name, *args, **options):
    return compat.resolve(f"transformer_engine.pytorch.{name}")(*args, **options)


class Modules(nn.Module):
    width = 32

    def __init__(self):
        super().__init__()
        self.linear = te("Linear", 32, 48, **BF16)
        self.ln_linear = te("LayerNormLinear", 48, 32, **BF16)
        gated = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
        self.mlp = te("LayerNormMLP", 32, 64, **gated, **BF16)
        self.experts = te("GroupedLinear", 2, 32, 16, bias=False, **BF16)

    def forward(self, x):
        return self.experts(self.mlp(self.ln_linear(self.linear(x))), [32, ROWS - 32])


def linear():
    """Neither size is a whole number of blocks."""
    module = te("Linear", 144, 160, **BF16)
    module.width = 144
    return module


class Layer(nn.Module):
    width = 32

    def __init__(self):
        super().__init__()
        options = {"fuse_qkv_params": True, "attention_dropout": 0.0, "hidden_dropout": 0.1}
        self.layer = te("TransformerLayer", 32, 32, 2, **options, **BF16)
        self.norm = te("RMSNorm", 32, **BF16)

    def forward(self, x):
        return self.norm(self.layer(x.view(-1, 2, 32)))


def operations():
    bf16 = {"dtype": torch.bfloat16}
    first, second = te("ops.Linear", 32, 48, **bf16), te("ops.BasicLinear", 48, 32, **bf16)
    model = te("ops.Sequential", te("ops.LayerNorm", 32, **bf16), first, te("ops.GELU"), second)
    model.width = 32
    return model


class Grouped(nn.Module):
    """With all experts in one parameter, where TE can."""

    width = 32

    def __init__(self):
        super().__init__()
        single = {"single_grouped_weight": True} if has_grouped_weights() else {}
        self.experts = te("GroupedLinear", 2, 32, 48, bias=False, **single, **BF16)

    def forward(self, x):
        if hasattr(self.experts, "use_grouped_tensor"):  # its only product needs cuBLAS 13.4
            members = self.experts.weight.split_into_quantized_tensors()
            return x @ sum(each.detach().dequantize() for each in members).T.to(x.dtype)
        return self.experts(x, [32, ROWS - 32])


def has_grouped_weights():
    return compat.accepts("transformer_engine.pytorch.GroupedLinear", "single_grouped_weight")


def recipe_named(name):
    formats = compat.resolve("transformer_engine.common.recipe.Format")
    unusual = {"margin": 1, "amax_compute_algo": "most_recent", "fp8_format": formats.E4M3}
    kind, options = {
        "delayed": ("DelayedScaling", {"amax_history_len": 4}),
        "unusual": ("DelayedScaling", {"amax_history_len": 3, **unusual}),
        "current": ("Float8CurrentScaling", {}),
        "block": ("Float8BlockScaling", {}),
        "rows": ("Float8BlockScaling", {"w_block_scaling_dim": 1}),
    }[name]
    return compat.resolve(kind)(**options)


class Case(NamedTuple):
    model: object
    recipe_name: str | None = None
    has_fp8_weights: bool = False

    @property
    def recipe(self):
        return self.recipe_name and recipe_named(self.recipe_name)

    def build(self, seed):
        torch.manual_seed(seed)
        quantized = compat.adapt("quantized_model_init")
        with quantized(recipe=self.recipe) if self.has_fp8_weights else nullcontext():
            return self.model()

    def passes(self, model, x=None):
        """Forward and backward. Gives the output and the input's gradient."""
        if x is None:
            x = torch.randn(ROWS, model.width, device="cuda", dtype=torch.bfloat16)
        x = x.detach().requires_grad_()
        with compat.adapt("autocast")(bool(self.recipe_name), recipe=self.recipe):
            y = model(x)
        y.float().sin().sum().backward()
        return y.detach(), x.grad

    def used(self, seed, steps=3):
        """With scales, cached layouts and vectors that are not those of a new model."""
        model = self.build(seed)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        for _ in range(steps):
            self.passes(model)
        model.zero_grad()
        return model


CASES = {
    "bf16": Case(Modules),
    "current": Case(Modules, "current"),
    "delayed": Case(Modules, "delayed"),
    "current-fp8weights": Case(Modules, "current", True),
    "delayed-fp8weights": Case(Modules, "delayed", True),
    "block-fp8weights": Case(linear, "block", True),
    "rows-fp8weights": Case(linear, "rows", True),
    "layer-unusual": Case(Layer, "unusual"),
    "ops-delayed": Case(operations, "delayed"),
    "ops-delayed-fp8weights": Case(operations, "delayed", True),
    "grouped-bf16": Case(Grouped),
    "grouped-current-fp8weights": Case(Grouped, "current", True),
}
RECORDED = sorted([*DATA.glob("te*.pt"), *DATA.glob("te*.portable")])
HOOKED = sorted(DATA.glob("hooked-*[0-9].safetensors"))


def case_of(path):
    return CASES[path.stem.partition("-")[2]]


def expected_for(path):
    return load_file(path.with_suffix(".expected.safetensors"))


def held_by(model):
    """Values and delayed scales, by TE's own methods and attributes."""
    held = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if hasattr(value, "split_into_quantized_tensors"):
            held |= {f"{key}{i}": v for i, v in enumerate(value.split_into_quantized_tensors())}
        elif not key.endswith("_extra_state"):
            held[key] = value
    held = {k: v.dequantize() if hasattr(v, "_get_quantizer") else v for k, v in held.items()}
    for name, module in model.named_modules():
        metas = [
            getattr(module, "fp8_meta", None),
            *(getattr(module, "_fp8_metas", {}) or {}).values(),
        ]
        for meta in filter(None, metas):
            for direction in ("fwd", "bwd"):
                if hasattr(state := meta.get(f"scaling_{direction}"), "amax_history"):
                    held[f"{name}.scale_{direction}".lstrip(".")] = state.scale
                    held[f"{name}.amax_history_{direction}".lstrip(".")] = state.amax_history
    return {key: value.detach().to("cpu", copy=True) for key, value in held.items()}


def read_as_held(path, **options):
    checkpoint = compat.read_checkpoint(path, **options)
    return dict(checkpoint.tensors) | {
        f"{module}.{name}".lstrip("."): tensor
        for module, state in checkpoint.fp8.items()
        for name in ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
        if (tensor := getattr(state, name)) is not None
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def forget_other_models():
    """TE goes on updating the scales of every module that it has ever run."""
    compat.resolve("FP8GlobalStateManager").reset()
