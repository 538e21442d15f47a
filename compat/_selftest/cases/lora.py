"""An adapter is the update `W + scale * B @ A` on TE's modules and torch's, against float64."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import compat
from compat._selftest.cases.expert_block import Tensors, halves
from compat._selftest.cases.recipes import RECIPES, is_fp4, precision, recipe_named, weights_held_in
from compat._selftest.suite import Suite, assert_same, assert_within, error, expect

Forward = Callable[[Any, Tensor], Any]

BF16: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
HIDDEN, INNER, HEADS, GROUPS = 256, 384, 8, 2
SPLITS = [32, 0, 96, 128]
_ATTENTION = {"num_gqa_groups": GROUPS, "attention_dropout": 0.0, "fuse_qkv_params": True}
USUAL: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "Linear": ((HIDDEN, INNER), {}),
    "LayerNormLinear": ((HIDDEN, INNER), {}),
    "LayerNormMLP": ((HIDDEN, INNER), {"activation": "swiglu"}),
    "GroupedLinear": ((len(SPLITS), HIDDEN, INNER), {}),
    "MultiheadAttention": ((HIDDEN, HEADS), {**_ATTENTION, "input_layernorm": True}),
    "TransformerLayer": ((HIDDEN, INNER, HEADS), {**_ATTENTION, "hidden_dropout": 0.0}),
}
LEAVES = list(USUAL)[:4]  # those that hold weights themselves


def build(kind: str, weights_in: str | None = None, cls: Any = None, **options: Any) -> Any:
    """A seeded module. Its norms and biases are perturbed, since TE's defaults would hide bugs."""
    torch.manual_seed(0)
    sizes, usual = USUAL[kind]
    options = {"params_dtype": torch.bfloat16, **usual, **options}
    options["init_method"] = lambda weight: nn.init.normal_(weight, std=0.05)
    if kind in ("LayerNormMLP", "MultiheadAttention", "TransformerLayer"):
        options["output_layer_init_method"] = options["init_method"]
    with weights_held_in(weights_in):
        module = (cls or compat.resolve(kind))(*sizes, **options)
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return module


def trained(module: nn.Module, targets: str = "all-linear", r: int = 8, **options: Any) -> Any:
    """Add LoRA with a scale of 2, and updates about as large as their weights."""
    compat.apply_lora(module, targets, r=r, alpha=2 * r, **options)
    return with_large_updates(module)


def with_large_updates(module: nn.Module) -> nn.Module:
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.6 * parameter.shape[-1] ** -0.5)
    return module


def adapter_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: param for name, param in module.named_parameters() if "lora_" in name}


def sample(kind: str = "Linear", times: int = 1) -> Tensor:
    """An input far from normalized. With `times=4` each expert's rows are a multiple of 128."""
    shape = (times * sum(SPLITS),) if kind == "GroupedLinear" else (64, 4)
    generator = torch.Generator("cuda").manual_seed(1)
    return (3 * torch.randn(*shape, HIDDEN, generator=generator, **BF16)).requires_grad_()


def splits_of(x: Tensor) -> list[int]:
    return [size * len(x) // sum(SPLITS) for size in SPLITS]


def call(module: Any, x: Tensor, **keywords: Any) -> Any:
    is_grouped = any(hasattr(child, "num_gemms") for child in module.modules())
    return module(x, splits_of(x), **keywords) if is_grouped else module(x, **keywords)


def under(recipe: str | None, **keywords: Any) -> Forward:
    """`call` in a precision, with one recipe object for all steps."""
    chosen = recipe and recipe_named(recipe)

    def run(module: Any, x: Tensor) -> Any:
        with precision(chosen):
            return call(module, x, **keywords)

    return run


def _clamped_swiglu(x: Tensor, limit: float = 7.0, alpha: float = 1.702) -> Tensor:
    gate, up = x.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "srelu": lambda x: x.relu().square(),
    "silu": F.silu,
}
_GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
ACTIVATIONS |= {name: halves(ACTIVATIONS[function]) for name, function in _GATED.items()}
ACTIVATIONS |= {"glu": halves(torch.sigmoid), "clamped_swiglu": _clamped_swiglu}


def plain(tensor: Any) -> Tensor:
    """By TE's own method, which ours would not be independent of."""
    is_quantized = isinstance(tensor, compat.resolve("QuantizedTensor"))
    values: Tensor = tensor.dequantize(dtype=torch.float32) if is_quantized else tensor
    return values.double()


class Reference:
    """Has a method for each kind of module, which reads that module's parameters."""

    def __init__(self, scale: float = 2) -> None:
        self.scale = scale

    def __call__(self, module: Any, x: Tensor) -> Any:
        kind = next(kind for kind in USUAL if isinstance(module, compat.resolve(kind)))
        return getattr(self, kind)(module, x.double())

    def update(self, module: Any, key: str) -> Any:
        if not hasattr(getattr(module, "lora_A", {"default": None})["default"], key):
            return None
        a, b = (getattr(lora["default"], key).double() for lora in (module.lora_A, module.lora_B))
        return self.scale * b @ a

    def linear(
        self, module: Any, x: Tensor, weights: Sequence[str], biases: Sequence[str], update: Any
    ) -> Tensor:
        weight = torch.cat([plain(getattr(module, name)) for name in weights])
        out = F.linear(x, weight if update is None else weight + update)
        return out + torch.cat([getattr(module, n) for n in biases]) if module.use_bias else out

    def normed(self, module: Any, x: Tensor) -> Tensor:
        gain = module.layer_norm_weight.double() + module.zero_centered_gamma
        if module.normalization == "RMSNorm":
            return F.rms_norm(x, [HIDDEN], gain, module.eps)
        return F.layer_norm(x, [HIDDEN], gain, module.layer_norm_bias.double(), module.eps)

    def Linear(self, module: Any, x: Tensor, key: str = "weight") -> Tensor:
        update = self.update(module, key)
        return self.linear(module, x, module.weight_names, module.bias_names, update)

    def LayerNormLinear(self, module: Any, x: Tensor) -> Tensor:
        return self.Linear(module, self.normed(module, x), "linear")

    def LayerNormMLP(self, module: Any, x: Tensor) -> Tensor:
        def half(x: Tensor, part: str) -> Tensor:
            names = [f"{part}_weight"], [f"{part}_bias"]
            return self.linear(module, x, *names, self.update(module, part))

        options = getattr(module, "activation_params", None) or {}
        hidden = ACTIVATIONS[module.activation](half(self.normed(module, x), "fc1"), **options)
        return half(hidden, "fc2")

    def GroupedLinear(self, module: Any, x: Tensor) -> Tensor:
        updates = self.update(module, "experts")
        updates = [None] * len(SPLITS) if updates is None else updates
        return torch.cat(
            [
                self.linear(module, rows, [f"weight{at}"], [f"bias{at}"], updates[at])
                for at, rows in enumerate(x.split(splits_of(x)))
            ]
        )

    def MultiheadAttention(self, module: Any, x: Tensor) -> Tensor:
        size, queries = HIDDEN // HEADS, HEADS // GROUPS
        mixed = self.LayerNormLinear(module.layernorm_qkv, x)
        if module.qkv_weight_interleaved:
            parts = mixed.unflatten(-1, (GROUPS, -1, size)).split([queries, 1, 1], -2)
        else:
            parts = mixed.split([HEADS * size, GROUPS * size, GROUPS * size], -1)
        q, k, v = (part.reshape(*x.shape[:2], -1, size).permute(1, 2, 0, 3) for part in parts)
        k, v = (heads.repeat_interleave(queries, 1) for heads in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.Linear(module.proj, out.permute(2, 0, 1, 3).flatten(2))

    def TransformerLayer(self, module: Any, x: Tensor) -> Tensor:
        x = x + self.MultiheadAttention(module.self_attention, x)
        return x + self.LayerNormMLP(module.layernorm_mlp, x)


def results(run: Forward, module: Any, x: Tensor) -> Tensors:
    """The output, x's gradient, and the gradient of each A and B that was used."""
    out = run(module, x)
    generator = torch.Generator(x.device).manual_seed(2)
    grad = torch.randn(out.shape, generator=generator, device=x.device, dtype=torch.bfloat16)
    wanted = {"x": x, **adapter_parameters(module)}
    grads = torch.autograd.grad(out, list(wanted.values()), grad.to(out.dtype), allow_unused=True)
    return {"out": out.detach(), **dict(zip(wanted, grads, strict=True))}


def errors_of(
    module: Any, x: Tensor, run: Forward = call, expected: Tensors | None = None
) -> dict[str, float]:
    """The errors of the adapters' gradients, and of what they add to the output and dgrad."""
    with compat.disable_adapters(module):
        off = results(run, module, x)
    actual, expected = _contribution(results(run, module, x), off), expected or truth(module, x)
    return {name: error(actual[name], expected[name]) for name in expected}


def truth(module: Any, x: Tensor, reference: Callable[[float], Forward] = Reference) -> Tensors:
    return _contribution(*(results(reference(scale), module, x) for scale in (2, 0)))


def _contribution(on: Tensors, off: Tensors) -> Tensors:
    return on | {name: on[name].double() - off[name].double() for name in ("out", "x")}


ON_TE, ON_TORCH = Suite(), Suite()
IN_BF16 = 0.03
_RANKS = [1, 8, 64]
_PRECISIONS = {
    "BF16": (None, None),
    **{name: (name, None) for name in RECIPES},
    **{f"{name} with quantised weights": (name, name) for name in RECIPES},
}


def limit_for(kind: str, recipe: str | None) -> float:
    """Behind a second GEMM, an adapter's effect and gradients are rounded themselves."""
    if recipe is None or kind.endswith("Linear"):
        return IN_BF16
    return 0.45 if is_fp4(recipe) else 0.12


@ON_TE.case(precision=_PRECISIONS, r=_RANKS)
def contribution_and_gradients(kind: str, precision: tuple[str | None, str | None], r: int) -> None:
    recipe, weights_in = precision
    has_bias = r != 8 and recipe != "MXFP8BlockScaling"  # hipBLASLt's MXFP8 GEMM takes none
    run, x = under(recipe), sample(kind, times=4)
    module = trained(build(kind, weights_in, bias=has_bias), r=r)
    for _ in range(2):  # for delayed scaling to find its scales
        results(run, module, x)
    assert_within(errors_of(module, x, run), limit_for(kind, recipe))
    ran_in_recipe = {bool(child.fp8) for child in module.modules() if hasattr(child, "lora_A")}
    expect(ran_in_recipe == {bool(recipe)}, "a base GEMM did not follow the recipe")


@ON_TE.case()
def a_saved_adapter_loads_into_a_new_module(kind: str) -> None:
    saved, loaded, x = nn.Sequential(build(kind)), nn.Sequential(build(kind)), sample(kind)
    with tempfile.TemporaryDirectory() as folder:
        compat.save_adapter(trained(saved), folder)
        compat.load_adapter(loaded, folder)
    assert_same(call(loaded[0], x), call(saved[0], x))


@ON_TE.case()
def merging_keeps_the_output(kind: str) -> None:
    module, x = trained(build(kind)), sample(kind)
    expected = Reference()(module, x)
    compat.merge_lora(module)
    assert_within({"the output": error(call(module, x), expected)}, IN_BF16)


@ON_TORCH.case(r=_RANKS)
def contribution_and_gradients_on_torch(device: str, r: int) -> None:
    def reference(scale: float) -> Forward:
        return lambda layer, x: (
            x.double() @ (layer.weight.double() + Reference(scale).update(layer, "weight")).T
        )

    torch.manual_seed(0)
    module = trained(nn.Linear(256, 384, device=device, dtype=torch.bfloat16), r=r)
    x = torch.randn(700, 256).to(module.weight).requires_grad_()
    assert_within(errors_of(module, x, expected=truth(module, x, reference)), IN_BF16)
