"""The `_extra_state` that our hooks give: a small portable checkpoint, in a tensor of bytes.

It is padded to a size that does not depend on the state, because `torch.distributed.checkpoint`
loads into a tensor of the saved size, which a freshly built model could not otherwise know.
"""

import io
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat._checkpoint.files import portable
from compat._checkpoint.files.limits import refusing
from compat._checkpoint.files.regions import Region
from compat._checkpoint.files.safetensors_files import read_header
from compat._checkpoint.fp8_state import Fp8State
from compat._checkpoint.lazy import Lazy, bytes_of

_MAGIC = b"tecompat"  # then the checkpoint's length in eight bytes
_START = len(_MAGIC) + 8


class Embedded(NamedTuple):
    state: Fp8State | None
    # With these, the values of per-tensor FP8 weights give back the very same codes.
    weight_scales: dict[str, float]


def size_for(slots: int, amax_history_len: int) -> int:
    """Part of the format: with another size, distributed checkpoints would no longer load."""
    return 4096 + slots * (4 * (amax_history_len + 1) + 16)


def is_embedded(value: Any) -> bool:
    if not (isinstance(value, Tensor | Lazy) and value.dtype == torch.uint8):
        return False
    if len(value.shape) != 1:
        return False
    data = value.read() if isinstance(value, Lazy) else value
    return not data.is_meta and bytes_of(data[: len(_MAGIC)]) == _MAGIC


def pack(contents: Embedded, size: int) -> Tensor:
    """Longer than `size` if it does not fit."""
    file = io.BytesIO()
    portable.write(file, contents._asdict())
    data = _MAGIC + len(file.getvalue()).to_bytes(8, "little") + file.getvalue()
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)


def unpack(packed: Tensor, name: str) -> Embedded:
    region = Region.of_bytes(bytes_of(packed), name)
    with refusing(name):
        size = int.from_bytes(region.part(len(_MAGIC), 8).read(), "little")
        contents = Embedded(**portable.read(read_header(region.part(_START, size))))
        if not isinstance(contents.state, Fp8State | None):
            raise TypeError("an FP8 state is something else")
        return contents._replace(
            weight_scales={key: float(each) for key, each in contents.weight_scales.items()}
        )
