"""Small modules of real TE, and the same computations in plain torch and float64."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F

import compat

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
HIDDEN, INNER, HEADS, GROUPS = 256, 384, 8, 2
SPLITS = [32, 0, 96, 128]
ATTENTION = {"num_gqa_groups": GROUPS, "attention_dropout": 0.0, "fuse_qkv_params": True}
USUAL = {
    "Linear": ((HIDDEN, INNER), {}),
    "LayerNormLinear": ((HIDDEN, INNER), {}),
    "LayerNormMLP": ((HIDDEN, INNER), {"activation": "swiglu"}),
    "GroupedLinear": ((len(SPLITS), HIDDEN, INNER), {}),
    "MultiheadAttention": ((HIDDEN, HEADS), {**ATTENTION, "input_layernorm": True}),
    "TransformerLayer": ((HIDDEN, INNER, HEADS), {**ATTENTION, "hidden_dropout": 0.0}),
}
LEAVES = list(USUAL)[:4]  # those that hold weights themselves
RECIPES = ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling")


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def precision(recipe):
    """`recipe` is TE's object, its class's name, or None for BF16."""
    recipe = compat.resolve(recipe)() if isinstance(recipe, str) else recipe
    return compat.adapt("autocast")(recipe is not None, recipe=recipe)


def build(kind, weights_in=None, cls=None, **options):
    """The same values each time. No norm is the identity and no bias is zero, as TE starts them."""
    torch.manual_seed(0)
    sizes, usual = USUAL[kind]
    options = {"params_dtype": torch.bfloat16, **usual, **options}
    options["init_method"] = lambda weight: torch.nn.init.normal_(weight, std=0.05)
    if kind in ("LayerNormMLP", "MultiheadAttention", "TransformerLayer"):
        options["output_layer_init_method"] = options["init_method"]
    quantized = compat.adapt("quantized_model_init")
    with quantized(recipe=compat.resolve(weights_in)()) if weights_in else nullcontext():
        module = (cls or compat.resolve(kind))(*sizes, **options)
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return module


def trained(module, targets="all-linear", r=8, **options):
    """With a scale of 2, and updates about as large as their weights."""
    compat.apply_lora(module, targets, r=r, alpha=2 * r, **options)
    return with_large_updates(module)


@torch.no_grad()
def with_large_updates(module):
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.6 * parameter.shape[-1] ** -0.5)
    return module


def adapter_parameters(module):
    return {name: each for name, each in module.named_parameters() if "lora_" in name}


def sample(kind="Linear"):
    """Far from what a norm makes of it."""
    shape = (sum(SPLITS),) if kind == "GroupedLinear" else (64, 4)
    generator = torch.Generator("cuda").manual_seed(1)
    return (3 * torch.randn(*shape, HIDDEN, generator=generator, **BF16)).requires_grad_()


def call(module, x, **keywords):
    is_grouped = any(hasattr(each, "num_gemms") for each in module.modules())
    return module(x, SPLITS, **keywords) if is_grouped else module(x, **keywords)


def under(recipe, **keywords):
    """`call` in a precision, with one recipe object for all steps."""
    chosen = recipe and compat.resolve(recipe)()

    def run(module, x):
        with precision(chosen):
            return call(module, x, **keywords)

    return run


def plain(tensor):
    is_quantized = isinstance(tensor, compat.resolve("QuantizedTensor"))
    return (tensor.dequantize(dtype=torch.float32) if is_quantized else tensor).double()


def gated(function):
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def clamped_swiglu(x, limit=7.0, alpha=1.702):
    gate, up = x.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


ACTIVATIONS = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "srelu": lambda x: x.relu().square(),
    "silu": F.silu,
}
GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
ACTIVATIONS |= {name: gated(ACTIVATIONS[function]) for name, function in GATED.items()}
ACTIVATIONS |= {"glu": gated(torch.sigmoid), "clamped_swiglu": clamped_swiglu}


class Reference:
    """Reads a TE module's parameters, and computes with `W + scale * B @ A`."""

    def __init__(self, scale=2):
        self.scale = scale

    def __call__(self, module, x):
        kind = next(kind for kind in USUAL if isinstance(module, compat.resolve(kind)))
        return getattr(self, kind)(module, x.double())

    def update(self, module, key):
        if not hasattr(getattr(module, "lora_A", {"default": None})["default"], key):
            return None
        a, b = (getattr(each["default"], key).double() for each in (module.lora_A, module.lora_B))
        return self.scale * b @ a

    def product(self, module, x, weights, biases, update):
        weight = torch.cat([plain(getattr(module, name)) for name in weights])
        out = F.linear(x, weight if update is None else weight + update)
        return out + torch.cat([getattr(module, n) for n in biases]) if module.use_bias else out

    def normed(self, module, x):
        gain = module.layer_norm_weight.double() + module.zero_centered_gamma
        if module.normalization == "RMSNorm":
            return F.rms_norm(x, [HIDDEN], gain, module.eps)
        return F.layer_norm(x, [HIDDEN], gain, module.layer_norm_bias.double(), module.eps)

    def Linear(self, module, x, key="weight"):
        update = self.update(module, key)
        return self.product(module, x, module.weight_names, module.bias_names, update)

    def LayerNormLinear(self, module, x):
        return self.Linear(module, self.normed(module, x), "linear")

    def LayerNormMLP(self, module, x):
        def half(x, part):
            names = [f"{part}_weight"], [f"{part}_bias"]
            return self.product(module, x, *names, self.update(module, part))

        options = getattr(module, "activation_params", None) or {}
        return half(
            ACTIVATIONS[module.activation](half(self.normed(module, x), "fc1"), **options), "fc2"
        )

    def GroupedLinear(self, module, x):
        updates = self.update(module, "experts")
        updates = [None] * len(SPLITS) if updates is None else updates
        return torch.cat(
            [
                self.product(module, rows, [f"weight{at}"], [f"bias{at}"], updates[at])
                for at, rows in enumerate(x.split(SPLITS))
            ]
        )

    def MultiheadAttention(self, module, x):
        size, queries = HIDDEN // HEADS, HEADS // GROUPS
        mixed = self.LayerNormLinear(module.layernorm_qkv, x)
        if module.qkv_weight_interleaved:
            parts = mixed.unflatten(-1, (GROUPS, -1, size)).split([queries, 1, 1], -2)
        else:
            parts = mixed.split([HEADS * size, GROUPS * size, GROUPS * size], -1)
        q, k, v = (each.reshape(*x.shape[:2], -1, size).permute(1, 2, 0, 3) for each in parts)
        k, v = (each.repeat_interleave(queries, 1) for each in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.Linear(module.proj, out.permute(2, 0, 1, 3).flatten(2))

    def TransformerLayer(self, module, x):
        x = x + self.MultiheadAttention(module.self_attention, x)
        return x + self.LayerNormMLP(module.layernorm_mlp, x)


def results(run, module, x):
    """The output, x's gradient, and the gradient of each A and B that was used."""
    out = run(module, x)
    generator = torch.Generator("cuda").manual_seed(2)
    grad = torch.randn(out.shape, generator=generator, **BF16).to(out.dtype)
    wanted = {"x": x, **adapter_parameters(module)}
    grads = torch.autograd.grad(out, list(wanted.values()), grad, allow_unused=True)
    return {"out": out.detach(), **dict(zip(wanted, grads, strict=True))}


def errors_of(module, x, run=call, expected=None):
    """Of what the adapters add to the output and to x's gradient, and of their own gradients."""
    with compat.disable_adapters(module):
        off = results(run, module, x)
    actual, expected = contribution(results(run, module, x), off), expected or truth(module, x)
    return {name: error(actual[name], expected[name]) for name in expected}


def truth(module, x):
    return contribution(*(results(Reference(scale), module, x) for scale in (2, 0)))


def contribution(on, off):
    return on | {name: on[name].double() - off[name].double() for name in ("out", "x")}
