"""The folder that `torch.distributed.checkpoint` writes: a pickled index, and chunks.

Each chunk of a tensor, and each value that is no tensor, is a whole `torch.save` file in a shard.
"""

import io
import itertools
import math
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat._checkpoint.files.allowed import TORCH_DTYPES
from compat._checkpoint.files.limits import Budget, Refusal, refusing, shape_of, sizes
from compat._checkpoint.files.pickles import Reading, unpickle
from compat._checkpoint.files.records import Interpreter
from compat._checkpoint.files.regions import Region, sibling
from compat._checkpoint.files.safetensors_files import is_safetensors
from compat._checkpoint.files.torch_files import read_torch_file
from compat._checkpoint.lazy import Lazy

INDEX = ".metadata"
Values = Callable[[Any], Tensor]  # of a chunk, which may be one of TE's tensors


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    region: Region


def read_distributed(folder: Path, reading: Reading, values: Values) -> dict[str, Any]:
    index = Region.of_file(folder / INDEX)
    reading.budget.spend(size=index.size)
    metadata = unpickle(io.BytesIO(index.read()), reading).fields
    regions = _regions(folder, metadata["storage_data"])
    entries = {}
    for key, record in metadata["state_dict_metadata"].items():
        if record.name.endswith(".BytesStorageMetadata"):
            entries[key] = _contents(regions.pop((key, None)), reading)
            continue
        fields, chunks = record.fields, []
        for chunk in fields["chunks"]:
            offsets, size = sizes(chunk.fields["offsets"]), shape_of(chunk.fields["sizes"])
            reading.budget.spend(1)
            if math.prod(size):
                chunks.append(_Chunk(offsets, size, regions.pop((key, offsets))))
        shape, properties = shape_of(fields["size"]), fields["properties"]
        dtype = TORCH_DTYPES[(properties.fields.get("dtype") or properties.state[0]).name]
        _check_cover(shape, chunks, reading.budget)
        assemble = partial(_assembled, shape, dtype, chunks, reading, values)
        entries[key] = Lazy(shape, dtype, assemble)
    return entries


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


def _contents(region: Region, reading: Reading) -> Any:
    with refusing(region.name):
        return Interpreter(reading, region.name).plain(read_torch_file(region, reading))


def _check_cover(shape: tuple[int, ...], chunks: list[_Chunk], budget: Budget) -> None:
    """Boxes tile a box exactly when their corners, counted with signs, cancel its own."""
    if not math.prod(shape):
        return
    for chunk in chunks:
        if len(chunk.shape) != len(shape) or math.prod(chunk.shape) > chunk.region.size * 2:
            raise ValueError("a chunk does not fit its tensor or its bytes")
    whole = ((0,) * len(shape), shape)
    boxes = [(1, chunk[:2]) for chunk in chunks] + [(-1, whole)]
    spans = [(sign, list(zip(*box, strict=True))) for sign, box in boxes]
    split = [axis for axis in range(len(shape)) if len({each[axis] for _, each in spans}) > 1]
    budget.spend(len(boxes) << len(split))
    corners = Counter[tuple[int, ...]]()
    for (sign, each), ends in itertools.product(
        spans, itertools.product((0, 1), repeat=len(split))
    ):
        corner = (
            each[axis][0] + end * each[axis][1] for axis, end in zip(split, ends, strict=True)
        )
        corners[tuple(corner)] += sign * (-1) ** sum(ends)
    if any(corners.values()):
        raise ValueError("a tensor's chunks overlap, or leave a gap")


def _assembled(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    chunks: list[_Chunk],
    reading: Reading,
    values: Values,
) -> Tensor:
    def read(chunk: _Chunk) -> Tensor:
        own = Reading(Budget(chunk.region.size), reading.also_allowed)
        with refusing(chunk.region.name):
            found = _contents(chunk.region, own)
            if (found.shape, found.dtype) != (chunk.shape, dtype):
                raise ValueError("a chunk is not what the index says")
            return values(found)

    if len(chunks) == 1:
        return read(chunks[0])
    whole = torch.empty(shape, dtype=dtype, device="cpu")
    for chunk in chunks:
        box = (slice(start, start + size) for start, size in zip(*chunk[:2], strict=True))
        whole[tuple(box)] = read(chunk)
    return whole
