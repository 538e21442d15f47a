"""The activations that the kernels fuse, and recognising one by what a module's own computes."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
# Small values tell GELU from its tanh form, which differ by 5e-4, and large ones show a clamp.
_REACHES = (4.0, 1e2, 1e4)


class Gate(NamedTuple):
    """`function(min(gate, limit)) * (clamp(up, limit) + offset)`, or `function(x)` if ungated."""

    function: str
    # Where `up` stands: "halves" after all of `gate`, "interleaved" with it, or "none".
    pairing: str
    limit: float = math.inf
    sharpness: float = 1.0  # SiLU is x * sigmoid(sharpness * x)
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.pairing == "none":
            return _FUNCTIONS[self.function](x)
        gate, up = x.chunk(2, -1) if self.pairing == "halves" else (x[..., ::2], x[..., 1::2])
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (
            _FUNCTIONS[self.function](gate * self.sharpness) / self.sharpness * (up + self.offset)
        )


def recognise(
    own: Callable[[Tensor], Tensor], limits: Iterable[float], sharpnesses: Iterable[float]
) -> Gate | None:
    """The gate that gives what `own` gives, on values small and large, or None.

    A name would not do: families clamp before the activation or after it, under the same names.
    """
    sizes = torch.logspace(-3, 0, 64, device="cpu", dtype=torch.float32)
    shuffled = torch.arange(16 * 128, device="cpu") * 997 % 1009 % 128
    sample = torch.cat([sizes, -sizes])[shuffled].view(16, 128)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            expected = {reach: own(sample * reach).float() for reach in _REACHES}
        except (RuntimeError, ValueError):  # it needs a GPU, or its model's width
            return None
        for gate in _candidates(limits, sharpnesses):
            if all(_is_close(gate(sample * r), each, r) for r, each in expected.items()):
                return gate
    return None


def _candidates(limits: Iterable[float], sharpnesses: Iterable[float]) -> Iterator[Gate]:
    yield from (Gate(function, "none") for function in _FUNCTIONS)
    shapes = [*((function, 1.0) for function in _FUNCTIONS), *(("silu", s) for s in sharpnesses)]
    options = product(shapes, ("halves", "interleaved"), (math.inf, *limits), (0.0, 1.0))
    for (function, sharpness), pairing, limit, offset in options:
        yield Gate(function, pairing, float(limit), float(sharpness), offset)


def _is_close(actual: Tensor, expected: Tensor, reach: float) -> bool:
    return actual.shape == expected.shape and torch.allclose(
        actual, expected, 1e-5, 1e-6 * reach**2
    )
