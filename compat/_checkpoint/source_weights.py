"""How the checkpoint that a model came from holds each weight, and that weight in those terms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat._checkpoint.io.encoding import (
    Scales,
    encode,
    is_encoded_exactly,
    requantized,
    stored_scales,
)
from compat._checkpoint.io.layouts import Form, Spec
from compat._quant.fnuz import exactly_in_variant
from compat._quant.stacks import Entry, transposed
from compat._quant.tensor import Layout, Quantized
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight

SOURCE_WEIGHTS = "_compat_source_weights"  # on a module, a `SourceWeight` by parameter name


@dataclass(eq=False)
class SourceTensor:
    """One entry of the checkpoint. It holds only what the model's weight cannot give back."""

    key: str
    spec: Spec  # of its values
    form: Form | None = None  # if it is quantized
    scales: list[Scales] | None = None  # of each matrix, if the model holds only the values
    original: Tensor | None = None  # if loading has rounded it


class Matrix(NamedTuple):
    """The part of a model's weight that is one matrix of a `SourceTensor`."""

    source: SourceTensor
    position: int  # among the source's matrices
    weight: Any
    expert: int | None = None
    rows: slice = slice(None)  # gate's or up's
    is_flipped: bool = False  # whether the model holds the transpose of the source's values

    @property
    def form(self) -> Form:
        assert self.source.form
        return self.source.form

    @property
    def is_transposed(self) -> bool:
        """Whether the model holds the transpose of what the qdata encodes."""
        return self.is_flipped != self.form.layout.is_swapped

    def values(self) -> Tensor:
        """As the model holds them."""
        weight = self.weight
        if self.expert is not None and is_quantized_weight(weight):
            weight = weight._expert_values(self.expert, weight.dtype)[self.rows]
        elif self.expert is not None:
            weight = weight[self.expert, self.rows]
        values: Tensor = weight.detach()
        return values

    def scales(self) -> Scales | None:
        if is_quantized_weight(self.weight):
            return stored_scales(self.form, self._packed(), self._is_packed_across)
        return self.source.scales[self.position] if self.source.scales else None

    def is_storable(self) -> bool:
        """Whether the source's layout can hold it exactly."""
        if (scales := self.scales()) is None or is_quantized_weight(self.weight):
            return scales is not None
        return is_encoded_exactly(self.form, self._oriented(self.values()), scales)

    def part(self, field: str) -> Tensor:
        """Its share of one of the layout's tensors. It must be storable."""
        if field == "qdata" and is_quantized_weight(self.weight):
            qdata = self._packed().layout.qdata.read()
            return qdata.T if self._is_packed_across else qdata
        scales = self.scales()
        assert scales
        if field == "qdata":
            return encode(self.form, self._oriented(self.values()), scales)
        return (
            scales.grid if field == "scales" or scales.global_scale is None else scales.global_scale
        )

    def requantized(self, values: Tensor) -> tuple[Entry, Scales] | None:
        """New values for it, in the source's format and oriented as the model holds them."""
        if not (self.source.form and (old := self.scales())):
            return None
        matrix, scales = requantized(self.form, self._oriented(values), old)
        if self.form.layout.is_swapped:
            matrix = replace(matrix, shape=matrix.shape[::-1], is_swapped=True)
        return transposed(matrix) if self.is_flipped else matrix, scales

    def _oriented(self, values: Tensor) -> Tensor:
        return values.T if self.is_transposed else values

    @property
    def _is_packed_across(self) -> bool:
        return bool(self.weight._k_last) == self.is_transposed

    def _packed(self) -> Quantized:
        assert self.expert is not None
        expert = self.weight._packed.experts(slice(self.expert, self.expert + 1))
        whole = expert.as_quantized(self.weight.dtype)
        layout = Layout(*(Lazy.of(part.read()[self.rows]) for part in whole.parts))
        matrix = replace(whole, shape=(layout.qdata.shape[0], expert.k), rowwise=layout)
        return exactly_in_variant(matrix, self.form.format.is_fnuz)


class SourceWeight(NamedTuple):
    """One of the model's tensors: a single entry, or each expert's in turn, gate before up."""

    shape: tuple[int, ...]
    sources: Sequence[SourceTensor]
    is_flipped: bool = False

    @property
    def is_by_expert(self) -> bool:
        return len(self.sources[0].spec.shape) < len(self.shape)

    def matrices(self, weight: Tensor, expert: int | None) -> list[Matrix]:
        """Those of one expert, or with None of a dense weight."""
        if expert is None or not self.is_by_expert:
            return [
                Matrix(self.sources[0], expert or 0, weight, expert, is_flipped=self.is_flipped)
            ]
        count = len(self.sources) // self.shape[0]
        rows = self.shape[1] // count
        return [
            Matrix(source, 0, weight, expert, slice(half * rows, (half + 1) * rows))
            for half, source in enumerate(self.sources[expert * count : (expert + 1) * count])
        ]

    def by_source(self, weight: Tensor) -> Iterator[list[Matrix]]:
        """The matrices of each source."""
        is_split = self.is_by_expert or self.sources[0].form or is_quantized_weight(weight)
        experts = range(self.shape[0]) if is_split and len(self.shape) == 3 else [None]
        matrices = [matrix for expert in experts for matrix in self.matrices(weight, expert)]
        return ([matrix] for matrix in matrices) if self.is_by_expert else iter([matrices])

    def requantized(self, weight: Tensor, expert: int | None, values: Tensor) -> list[Entry] | None:
        """New values for one expert or a dense weight, as the source's layout can hold them.

        None if it does not quantize them. Scales that the weight will not hold are kept here.
        """
        if tuple(weight.shape) != self.shape:
            return None
        matrices = self.matrices(weight, expert)
        results = [found for m in matrices if (found := m.requantized(values[m.rows]))]
        if len(results) < len(matrices):
            return None
        for matrix, (_, scales) in zip(matrices, results, strict=True):
            if matrix.source.scales:
                matrix.source.scales[matrix.position] = scales
        return [quantized for quantized, _ in results]


def source_weight(module: torch.nn.Module, name: str) -> SourceWeight | None:
    found: SourceWeight | None = vars(module).get(SOURCE_WEIGHTS, {}).get(name)
    return found


class KeptScales:
    """A backup of the scales that `SourceWeight.requantized` replaces."""

    def __init__(self, layer: Any, name: str) -> None:
        sources = vars(layer)[SOURCE_WEIGHTS][name].sources
        self._scales = [(source, source.scales[:]) for source in sources if source.scales]

    def release(self, layer: Any) -> None:
        """Nothing to free."""

    def restore(self, layer: Any) -> None:
        for source, scales in self._scales:
            source.scales = scales[:]


def quantized_tensors(matrices: Sequence[Matrix]) -> dict[str, Lazy]:
    """The file's tensors for one quantized source, by key. Its matrices must be storable."""
    form, tensors = matrices[0].form, {}
    for field, key in form.layout.keys(matrices[0].source.key).items():
        shape, dtype = form.specs[field]
        if field == "shape":
            tensors[key] = Lazy.of(torch.tensor(form.shape, dtype=dtype, device="cpu"))
        else:
            # A stack has one global scale.
            own = matrices[:1] if field == "global_scale" else matrices
            read = partial(_joined, own, partial(Matrix.part, field=field), shape, dtype)
            tensors[key] = Lazy(shape, dtype, read)
    return tensors


def plain_tensor(matrices: Sequence[Matrix]) -> Lazy:
    """One source's values. They have its dtype if that loses nothing, and else the model's."""
    source, weight = matrices[0].source, matrices[0].weight
    shape, dtype = source.spec

    def values(matrix: Matrix) -> Tensor:
        return matrix.values().mT if matrix.is_flipped else matrix.values()

    def read() -> Tensor:
        return _joined(matrices, values, shape, weight.dtype)

    plain = Lazy(shape, weight.dtype, read)
    if dtype == weight.dtype or source.form or is_quantized_weight(weight):
        return plain
    now = read()
    if source.original is not None and torch.equal(source.original.to(now.dtype), now):
        return Lazy.of(source.original)
    is_narrower = dtype.itemsize < now.itemsize or not now.is_floating_point()
    is_exact = is_narrower and torch.equal(now.to(dtype).to(now.dtype), now)
    return plain.viewed(lambda tensor: tensor.to(dtype)) if is_exact else plain


def _joined(
    matrices: Sequence[Matrix],
    read: Callable[[Matrix], Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> Tensor:
    """The bytes of each matrix's tensor in turn, on the CPU."""
    result = torch.empty(shape, dtype=dtype, device="cpu")
    shares = result.view(-1).view(torch.uint8).chunk(len(matrices))
    for share, matrix in zip(shares, matrices, strict=False):
        part = read(matrix)
        share.view(part.dtype).view(part.shape).copy_(part)
    return result
