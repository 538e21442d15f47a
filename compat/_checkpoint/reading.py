"""`read_checkpoint`: a checkpoint's tensors, FP8 state and other values, with no model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from compat._checkpoint.io.entries import is_tensor, with_tensors_read
from compat._checkpoint.io.extra_state import module_of
from compat._checkpoint.io.opening import PathLike, open_checkpoint
from compat._checkpoint.io.published import refuse_unread
from compat._te.fp8_state import Fp8State


@dataclass(frozen=True, eq=False)
class SavedFp8:
    """The public part of an `Fp8State`."""

    recipe: dict[str, Any]
    scale_fwd: Tensor | None
    amax_history_fwd: Tensor | None
    scale_bwd: Tensor | None
    amax_history_bwd: Tensor | None
    fnuz: bool | None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    tensors: Mapping[str, Tensor]
    fp8: Mapping[str, SavedFp8]
    values: Mapping[str, Any]
    assumes_ocp: bool  # whether it holds FP8 whose variant neither the file nor `fnuz` gives


def read_checkpoint(
    path: PathLike, *, fnuz: bool | None = None, allow: str | Iterable[str] = ()
) -> Checkpoint:
    """Open a checkpoint with no TE and no GPU, and without running anything that it names.

    The keys of a nested state are joined with dots. `.tensors[key]` reads and dequantizes a tensor,
    `.fp8[module]` is a module's recipe, scales and amax history, and `.values` holds the rest.

    `fnuz` says whether an MI300 wrote a file that does not say so itself. `allow` names further
    classes to read as plain data.
    """
    tensors, states, values = {}, {}, {}
    opened = open_checkpoint(path, fnuz, allow)
    refuse_unread(opened.entries)
    for key, entry in opened.entries.items():
        if isinstance(entry, Fp8State):
            public = (getattr(entry, field.name) for field in fields(SavedFp8))
            states[module_of(key)] = SavedFp8(*public)
        elif is_tensor(entry):
            tensors[key] = entry
        else:
            values[key] = entry
    return Checkpoint(_OnDemand(tensors), states, _OnDemand(values), opened.assumes_ocp)


class _OnDemand(Mapping[str, Any]):
    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: str) -> Any:
        return with_tensors_read(self._entries[key])

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{len(self)} entries, read on demand>"
