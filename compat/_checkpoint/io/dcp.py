"""Reads the folder that `torch.distributed.checkpoint` writes: a pickled index, and chunks.

Each chunk of a tensor, and each non-tensor value, is a whole `torch.save` file inside a shard.
With `use_collectives=False` every rank writes an index of its own chunks, replicas included.
"""

import io
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat._checkpoint.io.limits import Budget, refusing, shape_of, sizes, warn
from compat._checkpoint.io.pickles import AllowList, Reading, dtype_of, unpickle
from compat._checkpoint.io.records import Interpreter
from compat._checkpoint.io.regions import Region, sibling
from compat._checkpoint.io.safetensors_files import is_safetensors
from compat._checkpoint.io.torch_files import read_torch_file
from compat._utils.errors import Refusal, some
from compat._utils.lazy import Lazy

ReadValues = Callable[[Any], Tensor]  # reads a chunk, and dequantizes it if it is TE's


Bounds = list[tuple[int, int]]  # a start and a stop for each axis


@dataclass(frozen=True, eq=False, kw_only=True)
class Chunked(Lazy):
    """A tensor of which a box can be read alone, from the chunks that it touches."""

    # Takes an index into the first axes, and the bounds in the others. Beyond the tensor are zeros.
    read_box: Callable[[tuple[int, ...], Bounds], Tensor]


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    region: Region
    replicas: list[Region]  # the same chunk, as later ranks wrote it

    @property
    def bounds(self) -> Bounds:
        return [(start, start + size) for start, size in zip(self.offsets, self.shape, strict=True)]


class _IndexEntry(NamedTuple):
    """An entry of the index: a tensor, or a plain value, which has no dtype and one chunk."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    chunks: dict[Hashable, _Chunk]  # by offsets and shape


def read_distributed(
    indexes: list[Path], reading: Reading, read_values: ReadValues
) -> dict[str, Any]:
    """Merge the ranks' indexes, given in rank order. The first rank's copy of a replica wins."""
    merged: dict[str, _IndexEntry] = {}
    differing: dict[str, None] = {}
    for index in indexes:
        for key, saved in _read_index(index, reading):
            if (first := merged.setdefault(key, saved)) is saved:
                continue
            if (first.shape, first.dtype) != (saved.shape, saved.dtype):
                differing[key] = None
                continue
            for box, chunk in saved.chunks.items():
                if (original := first.chunks.setdefault(box, chunk)) is not chunk:
                    original.replicas.append(chunk.region)
    entries, folder = {}, indexes[0].parent
    for key, saved in merged.items():
        chunks = list(saved.chunks.values())
        if saved.dtype is None:
            entries[key] = _read_chunk(chunks[0].region, reading)
            if _replicas_differ(chunks[0]):
                differing[key] = None
            continue
        if not _is_covered(saved.shape, chunks, reading.budget):
            if indexes[0].name == ".metadata":
                raise ValueError("a tensor's chunks overlap, or leave a gap")
            raise Refusal(
                f"has chunks of {key!r} that overlap or leave a gap. Pass a folder with the files "
                "of every rank, all from one save."
            )
        tensor = _Tensor(folder, key, saved, reading, read_values)
        entries[key] = Chunked(saved.shape, saved.dtype, tensor.read, read_box=tensor.read_box)
    if differing:
        _warn_of_replicas(folder, differing)
    return entries


def _read_index(path: Path, reading: Reading) -> Iterator[tuple[str, _IndexEntry]]:
    index = Region.of_file(path)
    reading.budget.spend(size=index.size)
    metadata = unpickle(io.BytesIO(index.read()), reading).fields
    regions = _regions(path.parent, metadata["storage_data"])
    for key, record in metadata["state_dict_metadata"].items():
        if record.name.endswith(".BytesStorageMetadata"):
            yield key, _IndexEntry((), None, {(): _Chunk((), (), regions.pop((key, None)), [])})
            continue
        fields, chunks = record.fields, dict[Hashable, _Chunk]()
        for chunk in fields["chunks"]:
            offsets, size = sizes(chunk.fields["offsets"]), shape_of(chunk.fields["sizes"])
            reading.budget.spend(1)
            if math.prod(size):
                chunks[offsets, size] = _Chunk(offsets, size, regions.pop((key, offsets)), [])
        properties = fields["properties"]
        dtype = dtype_of((properties.fields.get("dtype") or properties.state[0]).name)
        yield key, _IndexEntry(shape_of(fields["size"]), dtype, chunks)


def _replicas_differ(chunk: _Chunk) -> bool:
    return any(
        own != theirs
        for replica in chunk.replicas
        for own, theirs in itertools.zip_longest(chunk.region.pieces(), replica.pieces())
    )


def _warn_of_replicas(folder: Path, keys: Collection[str]) -> None:
    warn(
        f"The ranks that wrote {folder} saved different values of {some(keys)}, and the first "
        "rank's are read. For another rank's, pass its own __N.metadata."
    )


def _regions(folder: Path, storage_data: dict[Any, Any]) -> dict[tuple[str, Any], Region]:
    shard = cache(lambda name: Region.of_file(sibling(folder, name)))
    regions, used = {}, Counter[str]()
    for index, place in storage_data.items():
        key, offsets, fields = index.fields["fqn"], index.fields.get("offset"), place.fields
        if fields.get("transform_descriptors"):
            raise Refusal("has compressed or transformed chunks. Save it without extensions.")
        whole = shard(fields["relative_path"])
        if whole.name not in used and is_safetensors(whole):
            raise Refusal("keeps its chunks as safetensors. Save it in torch's default format.")
        with refusing(whole.name):
            region = whole.part(fields["offset"], fields["length"])
        used[whole.name] += region.size
        if used[whole.name] > whole.size:
            raise ValueError("its chunks share their bytes")
        regions[key, None if offsets is None else sizes(offsets)] = region
    return regions


def _read_chunk(region: Region, reading: Reading) -> Any:
    with refusing(region.name):
        return Interpreter(reading, region.name).plain(read_torch_file(region, reading))


def _is_covered(shape: tuple[int, ...], chunks: list[_Chunk], budget: Budget) -> bool:
    """Whether the chunks tile the tensor: their signed corners must cancel its own."""
    if not math.prod(shape):
        return True
    for chunk in chunks:
        if len(chunk.shape) != len(shape) or math.prod(chunk.shape) > chunk.region.size * 2:
            raise ValueError("a chunk does not fit its tensor or its bytes")
    # A box is a sign, and a (start, stop) for each axis.
    boxes = [(1, chunk.bounds) for chunk in chunks] + [(-1, [(0, size) for size in shape])]
    split_axes = [axis for axis in range(len(shape)) if len({box[axis] for _, box in boxes}) > 1]
    budget.spend(len(boxes) << len(split_axes))
    corners = Counter[tuple[int, ...]]()
    for sign, box in boxes:
        for ends in itertools.product((0, 1), repeat=len(split_axes)):
            corner = tuple(box[axis][end] for axis, end in zip(split_axes, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())


@dataclass
class _Tensor:
    folder: Path
    key: str
    saved: _IndexEntry
    reading: Reading
    read_values: ReadValues

    def __post_init__(self) -> None:
        self._by_index = cache(self._index_chunks)

    def read(self) -> Tensor:
        if len(chunks := list(self.saved.chunks.values())) != 1:
            return self.read_box((), [(0, size) for size in self.saved.shape])
        self._check_replicas(chunks)
        return self._read_chunk(chunks[0])

    def read_box(self, index: tuple[int, ...], box: Bounds) -> Tensor:
        bounds = [(at, at + 1) for at in index] + box
        chunks = self._by_index(len(index)).get(index, ())
        overlaps = [(chunk, part) for chunk in chunks if (part := _overlap(bounds, chunk.bounds))]
        self._check_replicas([chunk for chunk, _ in overlaps])
        with refusing(self.folder):
            shape = [stop - start for start, stop in bounds]
            out = torch.zeros(shape, dtype=self.saved.dtype, device="cpu")
        for chunk, overlap in overlaps:
            out[_within(overlap, bounds)] = self._read_chunk(chunk)[_within(overlap, chunk.bounds)]
        return out.view(shape[len(index) :])

    def _index_chunks(self, axes: int) -> dict[tuple[int, ...], list[_Chunk]]:
        by_index = defaultdict(list)
        for chunk in self.saved.chunks.values():
            for index in itertools.product(*itertools.starmap(range, chunk.bounds[:axes])):
                by_index[index].append(chunk)
        return by_index

    def _check_replicas(self, chunks: list[_Chunk]) -> None:
        with refusing(self.folder):
            is_different = any(map(_replicas_differ, chunks))
        if is_different:
            _warn_of_replicas(self.folder, [self.key])

    def _read_chunk(self, chunk: _Chunk) -> Tensor:
        allow_list = AllowList(self.reading.allow_list.also_allowed)
        with refusing(chunk.region.name), allow_list.enforced():
            found = _read_chunk(chunk.region, Reading(Budget(chunk.region.size), allow_list))
            if (found.shape, found.dtype) != (chunk.shape, self.saved.dtype):
                raise ValueError("a chunk is not what the index says")
            return self.read_values(found)


def _overlap(first: Bounds, second: Bounds) -> Bounds | None:
    both = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)]
    return both if all(start < stop for start, stop in both) else None


def _within(inner: Bounds, outer: Bounds) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in pairs)
