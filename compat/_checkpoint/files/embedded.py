"""The `_extra_state` that our hooks give: a small portable checkpoint, in a tensor of bytes.

It is padded to a size that does not depend on the state, because `torch.distributed.checkpoint`
loads into a tensor of the saved size, which a freshly built model could not otherwise know.
"""

import io
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.files import portable
from compat._checkpoint.files.regions import Region
from compat._checkpoint.files.safetensors_files import read_header
from compat._checkpoint.fp8_state import Fp8State
from compat._checkpoint.lazy import bytes_of

# TE unpickles this where the hooks are absent. It may pass over a state with no scales in it.
_PICKLED_NONE, _NO_PICKLE = b"\x80\x04N.", bytes(4)
_MAGIC = b"tecompat"  # follows one of those, and is followed by a length in eight bytes
_LENGTH, _START = 12, 20


def size_for(slots: int, amax_history_len: int) -> int:
    """Part of the format: with another size, distributed checkpoints would no longer load."""
    return 4096 + slots * (4 * (amax_history_len + 1) + 16)


def is_embedded(value: Any) -> bool:
    if not (isinstance(value, Tensor) and value.dtype == torch.uint8 and value.dim() == 1):
        return False
    return not value.is_meta and bytes_of(value[len(_NO_PICKLE) : _LENGTH]) == _MAGIC


def pack(state: Fp8State | None, size: int) -> Tensor:
    """Longer than `size` if it does not fit."""
    file = io.BytesIO()
    portable.write(file, {"state": state})
    start = _NO_PICKLE if state and state.tensors else _PICKLED_NONE
    data = start + _MAGIC + len(file.getvalue()).to_bytes(8, "little") + file.getvalue()
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)


def unpack(packed: Tensor, name: str) -> Fp8State | None:
    region = Region.of_bytes(bytes_of(packed), name)
    size = int.from_bytes(region.part(_LENGTH, 8).read(), "little")
    state = portable.read(read_header(region.part(_START, size)))["state"]
    if not isinstance(state, Fp8State | None):
        raise TypeError("an FP8 state is something else")
    return state
