"""A weight of stacked experts in a checkpoint, which is read one expert at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import repeat

import torch
from torch import Tensor

from compat._quant.formats import WEIGHT_FORMATS, Format, weight_format_for
from compat._quant.packed import Packed
from compat._quant.tensor import Layout, Quantized
from compat._utils.lazy import Lazy

Entry = Lazy | Quantized
# For a range of experts: each one's matrix, or its two halves.
_Experts = Callable[[range], Iterator[Sequence[Entry]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Stack(Lazy):
    """`[E, rows, columns]`, as the model holds it. `read` gives all values, dequantized."""

    entries: Sequence[Entry]  # all that the checkpoint holds of it
    halves: bool  # whether gate and up are stored apart
    experts: _Experts
    is_flipped: bool = False  # whether the checkpoint holds its `mT`

    @classmethod
    def of(cls, entry: Entry) -> "Stack":  # type: ignore[override]
        """Of any entry with three axes."""
        if isinstance(entry, Stack):
            return entry
        entry = entry.essential() if isinstance(entry, Quantized) else entry
        experts = partial(_matrices, entry)
        return cls(
            entry.shape,
            entry.dtype,
            entry.read,
            entry.identity,
            entries=[entry],
            halves=False,
            experts=experts,
        )

    @classmethod
    def of_experts(cls, matrices: Sequence[Sequence[Entry]]) -> "Stack":
        """Of each expert's matrix, or of its gate's and its up's."""
        entries = [matrix for expert in matrices for matrix in expert]
        (rows, columns), count = entries[0].shape, len(matrices[0])
        shape = (len(matrices), count * rows, columns)
        dtype = reduce(torch.promote_types, {entry.dtype for entry in entries})

        def experts(which: range) -> Iterator[Sequence[Entry]]:
            return (matrices[expert] for expert in which)

        read = partial(_values, experts, range(shape[0]), shape, dtype)
        return cls(shape, dtype, read, entries=entries, halves=count == 2, experts=experts)

    def flipped(self) -> "Stack":
        """Its `mT`, if each expert is one matrix."""
        count, rows, columns = self.shape

        def experts(which: range) -> Iterator[Sequence[Entry]]:
            return ([transposed(matrix)] for (matrix,) in self.experts(which))

        shape = (count, columns, rows)
        read = partial(_values, experts, range(count), shape, self.dtype)
        return replace(
            self, shape=shape, read=read, identity=None, experts=experts, is_flipped=True
        )

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(entry, Quantized) for entry in self.entries)

    @property
    def stored_format(self) -> Format | None:
        """The one format in which the checkpoint holds all of it, if there is one."""
        formats = {entry.format if isinstance(entry, Quantized) else None for entry in self.entries}
        return formats.pop() if len(formats) == 1 else None

    @property
    def format(self) -> Format | None:
        """The weight format that keeps its codes and scales, if there is one."""
        formats = {_weight_format(entry) for entry in self.entries}
        return formats.pop() if len(formats) == 1 else None

    @property
    def k_last(self) -> bool | None:
        """Whether its blocks lie along the last axis. None if it is plain."""
        first = self.entries[0]
        if not isinstance(first, Quantized):
            return None
        return first.is_swapped == (self.is_flipped and not _has_square_blocks(first))

    @property
    def parts(self) -> list[Lazy]:
        return [p for e in self.entries for p in (e.parts if isinstance(e, Quantized) else [e])]

    def values(self, which: range, dtype: torch.dtype | None = None) -> Tensor:
        """Those experts, dequantized, on the CPU."""
        return _values(self.experts, which, self.shape, dtype or self.dtype)

    def fill(self, packed: Packed, k_last: bool, first: int = 0) -> None:
        """Overwrite `packed` with the experts from `first` on. Codes are kept where they can be."""
        which = range(first, first + len(packed.qdata))
        are_all_kept = True
        for index, matrices in enumerate(self.experts(which)):
            target = packed.experts(slice(index, index + 1))
            if not _copy_qdata(target, matrices, k_last):
                values = torch.cat([matrix.read() for matrix in matrices])
                target.quantize_from((values if k_last else values.T)[None])
                are_all_kept = False
        if not are_all_kept and self.format and self.format.name == packed.format.name:
            warnings.warn(
                f"Experts in {self.format.name} were quantized again, which rounds them: the "
                "model's weight cannot hold their scales, or they hold NaN. To keep their codes, "
                "load them with from_pretrained under compat.install_quantizers().",
                stacklevel=1,
            )


def transposed(matrix: Entry) -> Entry:
    """Square blocks of FP8 are the transpose's too, so they stay along its last axis."""
    if not isinstance(matrix, Quantized):
        return matrix.viewed(torch.t)
    if _has_square_blocks(matrix):
        return replace(matrix, shape=matrix.shape[::-1], rowwise=matrix.layout.transposed())
    return replace(matrix, shape=matrix.shape[::-1], is_swapped=not matrix.is_swapped)


def _has_square_blocks(entry: Quantized) -> bool:
    rows, columns = entry.format.block or (1, 1)
    return rows == columns and entry.format.has_fnuz_variant and entry.rowwise is not None


def _weight_format(entry: Entry) -> Format | None:
    if not (isinstance(entry, Quantized) and entry.rowwise):
        return None
    format = entry.format
    spans_rows = format.element == "e4m3" and (format.block_size or 0) >= entry.stored_shape[-1]
    return weight_format_for(format) or (WEIGHT_FORMATS["fp8"] if spans_rows else None)


def _copy_qdata(target: Packed, matrices: Sequence[Entry], k_last: bool) -> bool:
    stored = [m for m in matrices if isinstance(m, Quantized) and m.is_swapped != k_last]
    if len(stored) < len(matrices):
        return False
    if len(stored) == 1:
        return target.copy_qdata(stored[0])
    can_halve = k_last and (target.global_scale is None or target.has_halves)
    return can_halve and all(target.half(i).copy_qdata(half) for i, half in enumerate(stored))


def _values(experts: _Experts, which: range, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    values = torch.empty((len(which), *shape[1:]), dtype=dtype, device="cpu")
    for expert, matrices in zip(values, experts(which), strict=True):
        for rows, matrix in zip(expert.chunk(len(matrices)), matrices, strict=True):
            rows.copy_(matrix.read(dtype) if isinstance(matrix, Quantized) else matrix.read())
    return values


def _matrices(stack: Entry, which: range) -> Iterator[Sequence[Entry]]:
    count, shape = stack.shape[0], stack.shape[1:]
    if not which:
        return
    if isinstance(stack, Quantized):
        block_rows = stack.format.block[0] if stack.format.block else 1
        if stack.rowwise and stack.stored_shape[1] % block_rows == 0:
            parts = (_slabs(part, count, which) for part in stack.rowwise if part)
            for layout in zip(*parts, strict=True):
                fields = (stack.dtype, stack.format, Layout(*layout))
                yield [Quantized(shape, *fields, is_swapped=stack.is_swapped, key=stack.key)]
            return
        stack = Lazy(stack.shape, stack.dtype, stack.read)  # its blocks span experts
    for slab in stack.slabs(count, which):
        yield [slab.reinterpreted(shape, slab.dtype)]


def _slabs(part: Lazy, count: int, which: range) -> Iterator[Lazy]:
    """Each expert's rows, or for all the one scale that they share."""
    return repeat(part, len(which)) if part.shape[0] == 1 else part.slabs(count, which)
