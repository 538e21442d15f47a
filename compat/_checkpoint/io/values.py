"""Python values that JSON lacks, as a kind and plain parts. Pickles, files and hashes share it."""

import re
from collections import deque
from typing import Any

import numpy as np

_NUMPY_CODE = re.compile(r"[<>|=]?([biufcSU]\d{1,8}|[Mm]8(\[\d{0,9}[a-zA-Z]{1,2}\])?)", re.ASCII)


def to_parts(value: Any) -> tuple[str, list[Any]] | None:
    """The value's kind and parts, or None if it is of no kind known here."""
    match value:
        case np.generic() if _NUMPY_CODE.fullmatch(value.dtype.str):
            return "numpy", [value.dtype.str, value.tobytes()]
        case complex():
            return "complex", [value.real, value.imag]
        case range() | slice():
            return type(value).__name__, [value.start, value.stop, value.step]
        case set() | frozenset() if all(map(is_safe_key, value)):
            return "set" if isinstance(value, set) else "frozenset", sorted(value, key=_sort_key)
        case bytearray():
            return "bytearray", [bytes(value)]
        case deque() if all(map(is_safe_key, value)):
            return "deque", [value.maxlen, *value]
    return None


def from_parts(kind: str, parts: list[Any]) -> Any:
    """Undo `to_parts`. None if the parts do not fit the kind, as when they are tensors."""
    match kind, parts:
        case "numpy", [str(code), bytes(data)] if (dtype := numpy_dtype(code)) is not None:
            return np.ndarray((), dtype, data)[()]
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "range", [int(start), int(stop), int(step)]:
            return range(start, stop, step)
        case "slice", [_, _, _] if all(map(is_safe_key, parts)):
            return slice(*parts)
        case "set" | "frozenset", _ if all(map(is_safe_key, parts)):
            return set(parts) if kind == "set" else frozenset(parts)
        case "bytearray", [bytes(data)]:
            return bytearray(data)
        case "deque", [int() | None as length, *items] if all(map(is_safe_key, items)):
            return deque(items, length)
    return None


def numpy_dtype(code: str) -> "np.dtype[Any] | None":
    """The dtype of numbers, text or times that the code names. None for objects and records."""
    return np.dtype(code) if _NUMPY_CODE.fullmatch(code) else None


def is_safe_key(value: Any) -> bool:
    """Whether it is plain data that is safe to hash. Long integers could share one hash."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_safe_key, value))
    if isinstance(value, int):
        return not abs(value) >> 64
    return isinstance(value, str | bytes | float | complex | range | np.generic | None)


def _sort_key(member: Any) -> tuple[int, Any]:
    """An order that does not depend on Python's hash seed."""
    if isinstance(member, frozenset | tuple):
        inner = [*map(_sort_key, member)]
        return (2, inner) if isinstance(member, tuple) else (3, sorted(inner))
    return (0, member) if isinstance(member, int) else (1, repr(member))
