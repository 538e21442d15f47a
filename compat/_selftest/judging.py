"""Comparisons that say how far off a result is. None uses `assert`, which `python -O` drops."""

from collections.abc import Mapping

import torch
from torch import Tensor

# For the norm of one product's error: twice one rounding of the result.
TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference, as a share of the expected norm."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_within(errors: Mapping[str, float], limit: float) -> None:
    for name, each in errors.items():
        expect(each < limit, f"{name} is off by {each:.2g}, and the limit is {limit:.2g}")


def assert_close(
    actual: Tensor, expected: Tensor, tolerance: float | None = None, name: str = "the result"
) -> None:
    """As a whole, in the worst element, and exactly where the result is zero."""
    tolerance = tolerance or TOLERANCES[actual.dtype]
    expect(actual.shape == expected.shape, f"{name} has {actual.shape}, not {expected.shape}")
    assert_within({name: error(actual, expected)}, tolerance)
    if actual.numel():
        worst = (actual.double() - expected).abs().max() / expected.abs().max().clamp(min=1e-30)
        assert_within({f"one element of {name}": worst.item()}, 2 * tolerance)
    expect(not actual[expected == 0].any(), f"{name} is not zero where it must be")


def assert_same(actual: object, expected: object) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
