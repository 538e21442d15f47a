"""Byte ranges of a file, and the lazy tensors stored in them.

Files are read, never mapped: a mapped file that shrinks kills the process. No file stays open.
"""

import io
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.io.limits import MAX_EXPANDED, MAX_HEADER, over_limit, refusing
from compat._utils.errors import MissingFile, Refusal
from compat._utils.lazy import Lazy, bytes_of

# By safetensors' names.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_PIECE_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class Region:
    name: str  # for messages
    fill: Callable[[memoryview, int], None]  # fills a buffer from an offset in the whole file
    start: int
    size: int

    @classmethod
    def of_bytes(cls, data: bytes | memoryview, name: str) -> "Region":
        def fill(buffer: memoryview, offset: int) -> None:
            buffer[:] = memoryview(data)[offset : offset + len(buffer)]

        return cls(name, fill, 0, len(data))

    @classmethod
    def of_file(cls, path: Path) -> "Region":
        if not path.is_file():
            raise MissingFile(f"{path} does not exist, or is no file. Copy the whole checkpoint.")
        first, absolute = path.stat(), path.absolute()

        def fill(buffer: memoryview, offset: int) -> None:
            with absolute.open("rb") as file:
                file.seek(offset)
                is_whole = file.readinto(buffer) == len(buffer)
                if not is_whole or _stamp(os.fstat(file.fileno())) != _stamp(first):
                    raise Refusal("has changed since it was opened. Read it again.")

        return cls(str(path), fill, 0, first.st_size)

    def part(self, offset: int, size: int) -> "Region":
        if not (type(offset) is type(size) is int and 0 <= offset <= offset + size <= self.size):
            raise EOFError("it ends before its data does")
        return Region(self.name, self.fill, self.start + offset, size)

    def head(self, size: int) -> bytes:
        return self.part(0, min(size, self.size)).read()

    def read(self) -> bytes:
        data = bytearray(self.size)
        self.fill(memoryview(data), self.start)
        return bytes(data)

    def pieces(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _PIECE_BYTES):
            yield self.part(offset, min(_PIECE_BYTES, self.size - offset)).read()


class RegionFile(io.RawIOBase):
    """A region as a file for `zipfile`, with a limit on the size of the directory it reads."""

    def __init__(self, region: Region) -> None:
        self._region, self._position = region, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._region.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._region.size - self._position, 0)
        size = left if size < 0 else min(size, left)
        if size > MAX_HEADER:
            raise over_limit(f"{MAX_HEADER:,} bytes in a header")
        self._position += size
        return self._region.part(self._position - size, size).read()


@dataclass(eq=False)
class Storage:
    """The bytes behind some tensors. Their checksum is verified when they are first read."""

    name: str  # for messages
    size: int
    locate: Callable[[], Region]
    crc32: int | None = None

    @classmethod
    def of(cls, region: Region, crc32: int | None = None) -> "Storage":
        return cls(region.name, region.size, lambda: region, crc32)

    def read(self, offset: int, size: int) -> Tensor:
        with refusing(self.name):
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
            region = self.locate()
            region.fill(bytes_of(data), region.part(offset, size).start)
            if self.crc32 is not None:
                pieces = [bytes_of(data)] if size == region.size else region.pieces()
                if crc32_of(pieces) != self.crc32:
                    raise ValueError("a checksum does not match")
                self.crc32 = None
        return data

    def tensor(
        self, dtype: torch.dtype, shape: tuple[int, ...], offset: int = 0, strides: Any = None
    ) -> Lazy:
        """Without strides, the tensor is contiguous and fills the storage."""
        count = span = math.prod(shape)
        if strides is None and count * dtype.itemsize != self.size:
            raise ValueError("a tensor's shape does not match its size in bytes")
        if strides is not None and count:
            span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        start, size = offset * dtype.itemsize * bool(count), span * dtype.itemsize
        if start + size > self.size:
            raise ValueError("a tensor reaches past the end of its storage")
        if count > max(span, MAX_EXPANDED):
            raise over_limit(f"{MAX_EXPANDED:,} elements in an expanded tensor")

        def read() -> Tensor:
            if not count:
                return torch.empty(shape, dtype=dtype, device="cpu")
            flat = self.read(start, size).view(dtype)
            return flat.view(shape) if strides is None else flat.as_strided(shape, strides)

        identity = (self, dtype, shape, offset, strides)
        if strides is None or strides == _strides(shape):
            return StoredTensor(shape, dtype, read, identity, storage=self, offset=offset)
        return Lazy(shape, dtype, read, identity)


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredTensor(Lazy):
    """A contiguous tensor in a storage, of which a part can be read alone."""

    storage: Storage
    offset: int

    def chunk(self, index: int, count: int) -> Lazy:
        """The `index`-th of `count` equal parts, flattened."""
        size, remainder = divmod(math.prod(self.shape), count)
        if remainder:
            raise ValueError("a buffer does not divide among its tensors")
        return self.storage.tensor(self.dtype, (size,), self.offset + index * size, (1,))

    def reinterpreted(self, shape: tuple[int, ...], dtype: torch.dtype) -> Lazy:
        offset, remainder = divmod(self.offset * self.dtype.itemsize, dtype.itemsize)
        if remainder:
            return super().reinterpreted(shape, dtype)
        return self.storage.tensor(dtype, shape, offset, _strides(shape))

    def slabs(self, count: int, which: Iterable[int]) -> Iterator[Lazy]:
        shape = (self.shape[0] // count, *self.shape[1:])
        return (self.chunk(index, count).reinterpreted(shape, self.dtype) for index in which)


def sibling(folder: Path, name: Any) -> Path:
    """The path of a file that an index names, which must lie in the index's folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
        raise Refusal("names a file outside its folder. Save it again.")
    return folder / name


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def crc32_of(pieces: Iterable[bytes | memoryview]) -> int:
    return reduce(lambda crc32, piece: zlib.crc32(piece, crc32), pieces, 0)
