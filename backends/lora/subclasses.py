"""Adapters on subclasses that do more than their base class's GEMM.

Adding the update to such a layer's output would not equal updating its weight. So on a subclass of
a TE module, `around_te` intercepts its call of `super().forward`. One that runs a GEMM of its own
instead gets the update added to its output, which `require_plain_gemm` checks. On a subclass of
`nn.Linear`, `with_merged_weight` swaps in `weight + scaling * lora_b @ lora_a` during the call.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compat._backends.lora.update import Updates
from compat._registry.symbols import resolve
from compat._te.weights import high_precision
from compat._utils.errors import Unsupported
from compat._utils.torch import tree_leaves

Forward = Callable[..., Any]
_INTERCEPT = "_compat_intercept"
_PROBE_ROWS = 16
_PROBE_MAGNITUDE = 8  # large enough to show a clamp or a soft cap, and too small to overflow FP16
_TOLERANCE = 0.02  # a few roundings to BF16
_QUANTIZED_TOLERANCE = 0.3  # both operands in FP4
_plain_gemms: "WeakSet[type]" = WeakSet()
# A call briefly modifies its layer, so threads take turns. Kept here, as locks do not copy.
_locks: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()


def around_te(class_name: str, after: Forward | None = None) -> Callable[[Forward], Forward]:
    """Call the decorated function in place of TE's own `forward`, even under a subclass's.

    If a subclass never calls that, `after` is called likewise, with the output for `forward`.
    """

    def decorate(run: Forward) -> Forward:
        def adapted(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # as TE keeps its own modules out of the graph
                return torch.compiler.disable(adapted)(layer, forward, *args, **kwargs)
            te_class = resolve(class_name)
            with _lock_of(layer):
                if type(layer).forward is te_class.forward:
                    return run(layer, forward, *args, **kwargs)
                return _through_subclass(run, after, te_class, layer, forward, *args, **kwargs)

        return adapted

    return decorate


def _lock_of(layer: nn.Module) -> Any:
    return _locks.get(layer) or _locks.setdefault(layer, threading.RLock())


def _through_subclass(
    run: Forward,
    after: Forward | None,
    te_class: type,
    layer: nn.Module,
    forward: Forward,
    updates: Updates,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    subclass: Any = type(layer)
    was_reached = False

    def intercept(te_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal was_reached
        was_reached = True
        return run(layer, te_forward, updates, *args, **kwargs)

    vars(layer)[_INTERCEPT] = intercept
    object.__setattr__(layer, "__class__", _intercepting(subclass, te_class))
    try:
        output = forward(*args, **kwargs)
    finally:
        object.__setattr__(layer, "__class__", subclass)
        del vars(layer)[_INTERCEPT]
    if was_reached:
        return output
    if after is None:
        raise _not_reached(layer, "so")
    return after(layer, output, updates, *args, **kwargs)


def _not_reached(layer: nn.Module, conjunction: str) -> Unsupported:
    return Unsupported(
        f"{type(layer).__name__}.forward does not reach TE's through super().forward, "
        f"{conjunction} LoRA cannot be added to it. Call remove_lora, and leave this layer out of "
        "the targets."
    )


def is_known_plain(layer: nn.Module) -> bool:
    return type(layer) in _plain_gemms


@torch.no_grad()
def require_plain_gemm(layer: nn.Module, x: Tensor, weights: Sequence[Tensor], out: Any) -> None:
    """Raise unless a few rows of `out` are `x @ weight.T` and a bias. It holds for the class."""
    weight = torch.cat([high_precision(weight) for weight in weights]).float()
    if isinstance(out, Tensor) and out.shape == (*x.shape[:-1], len(weight)):
        x, out = (high_precision(t).flatten(0, -2)[:_PROBE_ROWS].float() for t in (x, out))
        expected = x.diff(dim=0) @ weight.T  # differences of rows leave the bias out
        if not expected.norm() > 0:  # these rows cannot tell
            return
        if (out.diff(dim=0) - expected).norm() < _QUANTIZED_TOLERANCE * expected.norm():
            _plain_gemms.add(type(layer))
            return
    raise _not_reached(layer, "and its first result is not its GEMM's, so")


@functools.cache
def _intercepting(subclass: type, te_class: Any) -> type:
    """`subclass` with one more base before TE's class, which `super().forward` reaches first."""

    class Intercept(te_class):  # type: ignore[misc]
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return vars(self)[_INTERCEPT](super().forward, *args, **kwargs)

    return type(subclass.__name__, (subclass, Intercept), {})


def with_merged_weight(
    layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kwargs: Any
) -> Any:
    with nullcontext() if torch.compiler.is_compiling() else _lock_of(layer):
        weight = layer._parameters.get("weight")
        if weight is None or weight.device != updates[""][0].lora_a.device:
            raise Unsupported(
                f"{type(layer).__name__} does more than its GEMM, so its adapter goes into its "
                "weight, which is on another device or computed from other parameters. Call "
                "remove_lora, and leave this layer out of the targets."
            )
        merged = weight
        for update in updates[""]:
            lora_a = update.lora_a
            if update.dropout:  # drops input features, with one mask for all tokens
                lora_a = lora_a * F.dropout(torch.ones_like(lora_a[0]), update.dropout)
            merged = merged + update.scaling * (update.lora_b @ lora_a)
        # Another dict, since compressed-tensors' would copy the values into the base weight.
        parameters = layer._parameters
        layer._parameters = {**parameters, "weight": merged.to(weight.dtype)}
        try:
            return forward(*args, **kwargs)
        finally:
            layer._parameters = parameters


@torch.no_grad()
def needs_merged_weight(layer: nn.Module) -> bool:
    """Whether an `nn.Linear` subclass uses its weight other than to put `x @ W.T` in its output.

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
    except Exception:  # the forward cannot be probed, and the merged weight is always correct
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
