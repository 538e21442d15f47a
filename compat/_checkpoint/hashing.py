"""Digests of a checkpoint's values, equal for any container, dtype and FP8 variant."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compat._checkpoint.io.entries import Entries, is_tensor
from compat._checkpoint.io.extra_state import is_extra_state
from compat._checkpoint.io.safetensors_files import Progress
from compat._checkpoint.io.values import to_parts
from compat._te.fp8_state import DIRECTIONS, Fp8State
from compat._utils.lazy import bytes_of

_PIECE_ELEMENTS = 2**22


def digests(entries: Entries, progress: Progress | None = None) -> dict[str, dict[str, str]]:
    """Digests by kind, then key. For FP8 state only amax counts, since scales depend on the GPU."""
    found: dict[str, dict[str, str]] = {"tensors": {}, "fp8": {}, "values": {}}
    done, total = 0, sum(entry.nbytes for entry in entries.values() if is_tensor(entry))
    for key, entry in entries.items():
        if isinstance(entry, Fp8State):
            if entry.tensors:
                found["fp8"][key] = _digest([entry.history(direction) for direction in DIRECTIONS])
        elif entry is None and is_extra_state(key):
            continue
        elif not is_tensor(entry):
            found["values"][key] = _digest(entry)
        elif entry.nbytes:
            found["tensors"][key] = _digest(entry)
            done += entry.nbytes
            if progress:
                progress(done, total)
    return found


def combined(by_key: Mapping[str, str]) -> str:
    return _digest(sorted(by_key.items()))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()


def _canonical(value: Any) -> Any:
    if is_tensor(value):
        return _canonical(value.read())
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), "sha256": _tensor_digest(value)}
    if isinstance(value, dict):
        return {"dict": sorted((str(key), _digest(item)) for key, item in value.items())}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, np.longdouble | np.clongdouble):  # their padding bytes are arbitrary
        return str(value)
    if described := to_parts(value):
        kind, parts = described
        # Only the contents count, as they do for lists and tuples.
        contents = parts[1:] if kind == "deque" else parts
        return _canonical(contents[0] if kind == "bytearray" else contents)
    return {"bytes": value.hex()} if isinstance(value, bytes) else value


def _tensor_digest(tensor: Tensor) -> str:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    digest = hashlib.sha256()
    for piece in tensor.reshape(-1).split(_PIECE_ELEMENTS):
        digest.update(bytes_of(_widened(piece)))
    return digest.hexdigest()


def _widened(piece: Tensor) -> Tensor:
    """Integers as int64, floats as float32 if that is exact. -0 and all NaNs are normalized."""
    if not piece.is_floating_point():
        return piece.long()
    wide = piece.float()
    if piece.dtype == torch.float64 and not ((wide == piece) | piece.isnan()).all():
        wide = piece
    return (wide + 0.0).masked_fill_(wide.isnan(), torch.nan)
