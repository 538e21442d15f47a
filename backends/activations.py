"""The activations that the kernels fuse, and recognizing one by what a function computes.

To add one, add a row to `FUNCTIONS` and to `GATED`, and a branch to `activate` in
`kernels/activations.py`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
# The public names of the gated forms. A function's own name means that there is no gate.
GATED = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "reglu": "relu",
    "reglu2": "relu2",
}
# Small values tell GELU from its tanh form, which differ by 5e-4, and large ones show a clamp.
_MAGNITUDES = (4.0, 1e2, 1e4)


class Activation(NamedTuple):
    """`function(min(gate, limit)) * (clamp(up, limit) + offset)`, or `function(x)` if ungated."""

    function: str
    pairing: str  # how x holds gate and up: as "halves", gate first, "interleaved", or "none"
    limit: float = math.inf
    alpha: float = 1.0  # SiLU is x * sigmoid(alpha * x)
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.pairing == "none":
            return FUNCTIONS[self.function](x)
        gate, up = x.chunk(2, -1) if self.pairing == "halves" else (x[..., ::2], x[..., 1::2])
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return FUNCTIONS[self.function](gate * self.alpha) / self.alpha * (up + self.offset)


def recognize(
    function: Callable[[Tensor], Tensor], limits: Iterable[float], alphas: Iterable[float]
) -> Activation | None:
    """The activation that agrees with `function` on values small and large, or None.

    A name would not do: families clamp before the activation or after it, under the same names.
    """
    sizes = torch.logspace(-3, 0, 64, device="cpu", dtype=torch.float32)
    shuffled = torch.arange(16 * 128, device="cpu") * 997 % 1009 % 128
    sample = torch.cat([sizes, -sizes])[shuffled].view(16, 128)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            expected = {scale: function(sample * scale).float() for scale in _MAGNITUDES}
        except (RuntimeError, ValueError):  # it needs a GPU, or its model's width
            return None
        for candidate in _candidates(limits, alphas):
            if all(_is_close(candidate(sample * s), out, s) for s, out in expected.items()):
                return candidate
    return None


def _candidates(limits: Iterable[float], alphas: Iterable[float]) -> Iterator[Activation]:
    yield from (Activation(function, "none") for function in FUNCTIONS)
    functions = [*((name, 1.0) for name in FUNCTIONS), *(("silu", alpha) for alpha in alphas)]
    options = product(functions, ("halves", "interleaved"), (math.inf, *limits), (0.0, 1.0))
    for (function, alpha), pairing, limit, offset in options:
        yield Activation(function, pairing, float(limit), float(alpha), offset)


def _is_close(actual: Tensor, expected: Tensor, scale: float) -> bool:
    atol = 1e-6 * scale**2
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-5, atol)
