"""Subclasses of `nn.Linear` that do more than their GEMM, such as Llama 4's router.

An update added to such a layer's output is no update of its weight. So the layer's own `forward`
runs with `W + scale * B @ A` in the place of its weight.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compat._backends.lora.forwards.subclasses import Forward, Updates, lock_of
from compat._errors import Unsupported

_PROBE_ROWS = 16
_PROBE_MAGNITUDE = 8  # large enough to show a clamp or a soft cap, and too small to overflow FP16
_TOLERANCE = 0.02  # a few roundings to BF16


def with_merged_weight(
    layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kwargs: Any
) -> Any:
    with nullcontext() if torch.compiler.is_compiling() else lock_of(layer):
        weight = layer._parameters.get("weight")
        if weight is None or weight.device != updates[""][0].a.device:
            raise Unsupported(
                f"{type(layer).__name__} does more than its GEMM, so its adapter goes into its "
                "weight, which is offloaded or computed from other parameters. Call remove_lora, "
                "and leave this layer out of the targets."
            )
        merged = weight
        for update in updates[""]:
            a = update.a
            if update.dropout:  # of the input's columns, with one mask for all tokens
                a = a * F.dropout(torch.ones_like(a[0]), update.dropout)
            merged = merged + update.scale * (update.b @ a)
        layer._parameters["weight"] = merged.to(weight.dtype)
        try:
            return forward(*args, **kwargs)
        finally:
            layer._parameters["weight"] = weight


@torch.no_grad()
def needs_merged_weight(layer: nn.Module) -> bool:
    """Whether the weight reaches the layer's results other than as `x @ W.T` in the first.

    Runs a stand-in of the layer with a random weight and with zeros. All values have one magnitude,
    so a subclass that only quantizes its operands still counts as a plain GEMM.
    """
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return False
    device = torch.device("cpu") if layer.weight.is_meta else layer.weight.device
    generator, dtype = torch.Generator(device).manual_seed(0), layer.weight.dtype
    outputs, inputs = layer.weight.shape

    def signs(*shape: int) -> Tensor:
        return torch.randint(2, shape, generator=generator, dtype=dtype, device=device) * 2 - 1

    x, weight = signs(_PROBE_ROWS, inputs) * _PROBE_MAGNITUDE, signs(outputs, 1) * signs(1, inputs)
    expected = F.linear(x, weight).float()
    stand_in = _stand_in(layer, generator)
    try:
        results = []
        for values in (weight, torch.zeros_like(weight)):
            stand_in._parameters["weight"] = nn.Parameter(values, requires_grad=False)
            results.append(type(layer).forward(stand_in, x.clone()))
        (out, *others), (offset, *unchanged) = map(tree_leaves, results)
        torch.testing.assert_close(others, unchanged)
        error = (out.float() - offset - expected).norm() / expected.norm()
    except Exception:  # a forward that cannot be tried out gets the way that is always right
        return True
    return out.shape != expected.shape or not error < _TOLERANCE


def _stand_in(module: Any, generator: torch.Generator) -> Any:
    """A shallow copy in eval mode. Its parameters are random, since a learned scale starts at 1."""
    device = generator.device

    def copied(tensor: Tensor | None, is_random: bool) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.is_floating_point() and (is_random or tensor.is_meta):
            return torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype, device=device)
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.clone()

    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        training=False,
        _parameters={name: copied(value, True) for name, value in module._parameters.items()},
        _buffers={name: copied(value, False) for name, value in module._buffers.items()},
        _modules={name: _stand_in(child, generator) for name, child in module.named_children()},
    )
    return twin
