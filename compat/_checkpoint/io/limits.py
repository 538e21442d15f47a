"""Limits on what a file may cost the reader, and the errors for a file that is damaged."""

import errno
import math
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from compat._utils.errors import Error, FileFailure, InvalidValue, OutOfMemory, Refusal

MAX_DEPTH = 64
MAX_DIMENSIONS = 16
MAX_EXPANDED = 2**24  # elements of a tensor that has more elements than its storage
MAX_HEADER = 100_000_000  # bytes of JSON or of a zip's directory; safetensors has the same limit
MAX_INNER_TUPLES = 10_000
MAX_INTEGER_BITS = 256
MAX_KEY = 1024

# What Python and torch raise when data has another type or shape than the format says.
_MISMATCHES = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
)
_NO_MEMORY = ("DefaultCPUAllocator", "bad_alloc")
_REMEDIES: dict[int | None, str] = {
    errno.EIO: "Check the disk or the mount, and try again",
    errno.ESTALE: "Check the disk or the mount, and try again",
    errno.EMFILE: "Close some files or raise their limit (ulimit -n)",
}


class Budget:
    """Bounds the time and memory spent on all but tensor data. Grows with the file's size."""

    def __init__(self, size: int) -> None:
        # A sound file of tiny tensors takes a step for every few bytes.
        self._steps = self.steps = 5_000_000 + size // 4
        self._bytes = self.bytes = 2**28 + size // 16

    def spend(self, steps: int = 0, size: int = 0) -> None:
        self.steps -= steps
        self.bytes -= size
        if self.steps < 0:
            raise over_limit(f"{self._steps:,} objects and pickle instructions")
        if self.bytes < 0:
            raise over_limit(f"{self._bytes:,} bytes of pickles, keys, text and expanded tensors")


def over_limit(limit: str) -> Refusal:
    return Refusal(
        f"is past the limit of {limit}. If it is not damaged, save it again with only the state "
        "dicts in it."
    )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise over_limit(f"{MAX_DEPTH} levels of nesting")


def check_key(key: str) -> None:
    if len(key) > MAX_KEY:
        raise over_limit(f"{MAX_KEY} characters in a key")


def sizes(value: Any) -> tuple[int, ...]:
    """Validate a shape, strides or offsets."""
    if not isinstance(value, list | tuple):
        raise TypeError("a tensor's sizes are no sequence")
    if len(value) > MAX_DIMENSIONS:
        raise over_limit(f"{MAX_DIMENSIONS} dimensions")
    if not all(type(size) is int and 0 <= size < 2**62 for size in value):
        raise ValueError("a tensor has an impossible size")
    return tuple(value)


def shape_of(value: Any) -> tuple[int, ...]:
    shape = sizes(value)
    # A tensor with no elements takes no room in the file, whatever its other sizes.
    if math.prod(filter(None, shape)) >= 2**48:
        raise ValueError("a tensor has an impossible size")
    return shape


def warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)


@contextmanager
def allocating(name: object) -> Iterator[None]:
    """Turn any lack of memory into `OutOfMemory`. torch's CPU allocator raises RuntimeError."""
    try:
        yield
    except Error:
        raise
    except (MemoryError, OSError, RuntimeError) as error:
        if not (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or any(text in str(error) for text in _NO_MEMORY)
        ):
            raise
        raise OutOfMemory(
            f"There is not enough memory to read {name}. Free some, or raise the process's limit."
        ) from error


@contextmanager
def refusing(name: object) -> Iterator[None]:
    """Turn whatever reading the file `name` raises into one of our errors, which names it."""
    try:
        with allocating(name):
            yield
    except Error:
        raise
    except Refusal as refusal:
        raise InvalidValue(f"{name} {refusal}") from None
    except RecursionError:
        raise InvalidValue(f"{name} {over_limit(f'{MAX_DEPTH} levels of nesting')}") from None
    except OSError as error:
        remedy = _REMEDIES.get(error.errno, "Check its path and rights")
        raise FileFailure(f"Cannot read {name}: {error}. {remedy}.") from error
    except _MISMATCHES as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InvalidValue(
            f"{name} is damaged, or is no checkpoint: {cause[:200]}. Copy or save it again."
        ) from error
