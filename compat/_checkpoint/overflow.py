"""Finds the values that a cast on load cannot hold."""

import math
from collections.abc import Iterator
from functools import cache

import torch

from compat._checkpoint.lazy import Lazy
from compat._checkpoint.matching import some
from compat._checkpoint.quantized import FP8_DTYPES, Quantized

_CHUNK = 2**22  # elements at a time, since each takes an FP64 copy


def describe_overflow(source: Lazy | Quantized, dtype: torch.dtype) -> str | None:
    """How many values lie beyond the range of `dtype`, in words, or None if none does."""
    if not (count := _count_overflows(source, dtype)):
        return None
    values = "1 value overflows" if count == 1 else f"{count:,} values overflow"
    return f"{source.dtype} to {dtype}, in which {values}".replace("torch.", "")


def overflow_warning(overflows: dict[str, str]) -> Iterator[str]:
    """One message for all of these descriptions, which are by key."""
    if overflows:
        key, first = next(iter(overflows.items()))
        yield (
            f"Loading overflows {some(overflows, 3)}: {key!r} goes from {first}. Such values "
            "become infinite, NaN, clamped or wrapped. Load into the saved dtype."
        )


def _count_overflows(source: Lazy | Quantized, dtype: torch.dtype) -> int:
    if source.dtype == dtype or source.dtype.is_complex or not math.prod(source.shape):
        return 0
    (low, high), (source_low, source_high) = _limits(dtype), _limits(source.dtype)
    if low <= source_low and source_high <= high:
        return 0
    if isinstance(source, Quantized) and source.encoding.scale == "float32":
        # The scales bound the values, which saves dequantizing them.
        largest_code = torch.finfo(FP8_DTYPES[source.encoding.element]).max
        if float(source.layout.scales.read().abs().max()) * largest_code < min(-low, high):
            return 0
    count = 0
    for chunk in source.read().flatten().split(_CHUNK):
        # Nearly every chunk fits, and its extremes show that sooner than a count does.
        if chunk.is_floating_point() and chunk.itemsize > 1:
            smallest, largest = map(float, chunk.aminmax())
            if low < smallest and largest < high:
                continue
        values = chunk.double()
        fits = (low < values) & (values < high)
        if dtype.is_floating_point or dtype.is_complex:
            fits |= ~values.isfinite()  # as they were saved
        count += int((~fits).sum())
    return count


@cache
def _limits(dtype: torch.dtype) -> tuple[float, float]:
    """The nearest values that no longer round or truncate into the dtype's range."""
    if dtype == torch.bool:
        return -1, 2
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.iinfo(dtype).min - 1.0, torch.iinfo(dtype).max + 1.0
    info = torch.finfo(dtype)
    half_step = math.ldexp(info.eps, math.frexp(info.max)[1] - 2)
    return -info.max - half_step, info.max + half_step
