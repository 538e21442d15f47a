"""Named cases and comparisons, for a command that cannot count on pytest or on `assert`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any, TypeVar
from unittest import SkipTest

import torch
from torch import Tensor

Check = TypeVar("Check", bound=Callable[..., object])


class Suite(dict[str, Callable[[Any], object]]):
    """Each case is called with what it should try, such as a backend. It passes by returning."""

    def case(self, **choices: Iterable[Any]) -> Callable[[Check], Check]:
        """Add the function once for each combination. A mapping's keys name its values."""

        def add(check: Check) -> Check:
            for chosen in product(*(_labeled(*choice) for choice in choices.items())):
                labels = ", ".join(label for label, _ in chosen)
                name = f"{check.__name__}[{labels}]" if labels else check.__name__
                values = (value for _, value in chosen)
                self[name] = partial(check, **dict(zip(choices, values, strict=True)))
            return check

        return add


def skip_if(condition: object, reason: str) -> None:
    if condition:
        raise SkipTest(reason)  # which pytest knows too


def skip_for(obstacles: Iterable[str]) -> None:
    reason = "; ".join(obstacles)
    skip_if(reason, reason)


def _labeled(name: str, values: Iterable[Any]) -> list[tuple[str, Any]]:
    if isinstance(values, Mapping):
        return list(values.items())
    return [(f"{name}={str(value).removeprefix('torch.')}", value) for value in values]


# For the norm of one GEMM's error: twice one rounding of the result.
TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference, relative to the expected norm."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_within(errors: Mapping[str, float], limit: float) -> None:
    for name, value in errors.items():
        expect(value < limit, f"{name} is off by {value:.2g}, and the limit is {limit:.2g}")


def assert_close(
    actual: Tensor, expected: Tensor, tolerance: float | None = None, name: str = "the result"
) -> None:
    """As a whole, in the worst element, and exactly in the rows and columns that are zero."""
    tolerance = tolerance or TOLERANCES[actual.dtype]
    expect(actual.shape == expected.shape, f"{name} has {actual.shape}, not {expected.shape}")
    assert_within({name: error(actual, expected)}, tolerance)
    if actual.numel():
        worst = (actual.double() - expected).abs().max() / expected.abs().max().clamp(min=1e-30)
        assert_within({f"one element of {name}": worst.item()}, 2 * tolerance)
    is_zero = expected == 0
    if is_zero.ndim > 1:  # a lone zero is a sum that cancels, which it need not do when rounded
        is_zero = is_zero.all(-1, keepdim=True) | is_zero.all(-2, keepdim=True)
    expect(not actual[is_zero].any(), f"{name} is not zero where it must be")


def assert_same(actual: object, expected: object) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
