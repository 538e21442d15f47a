"""The safetensors container: an 8-byte length, a JSON table, then the tensors' bytes.

The safetensors library (as of 0.8) cannot serve here:
- It writes only tensors that are all in memory, and orders the metadata anew in each call.
- It gives the metadata only of a whole file, and an `_extra_state` lies inside another.
- It maps the whole file to open it, even with `backend="pread"`, which fails under `ulimit -v`.
"""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from compat._checkpoint.io.limits import MAX_HEADER, over_limit, shape_of, sizes
from compat._checkpoint.io.regions import DTYPES, Region, Storage
from compat._utils.errors import Refusal, Unsupported
from compat._utils.lazy import Lazy, bytes_of

Progress = Callable[[int, int], object]  # called with bytes done and bytes in all
_WRITE_BACK_BYTES = 2**24
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Header(NamedTuple):
    table: dict[str, Any]
    metadata: dict[str, str]
    data: Region

    def tensor(self, name: str, crc32: int | None = None) -> Lazy:
        entry = self.table[name]
        start, end = sizes(entry["data_offsets"])
        if entry["dtype"] not in DTYPES:
            raise Refusal(
                f"holds {name!r} as {entry['dtype']!s:.20}, a dtype that is not read. Load it with "
                "safetensors, and save that tensor dequantized or as bytes."
            )
        storage = Storage.of(self.data.part(start, end - start), crc32)
        return storage.tensor(DTYPES[entry["dtype"]], shape_of(entry["shape"]))


def is_safetensors(region: Region) -> bool:
    return region.head(9)[4:] == b"\0\0\0\0{"


def read_json(region: Region) -> Any:
    if region.size > MAX_HEADER:
        raise over_limit(f"{MAX_HEADER:,} bytes in a header")
    return json.loads(region.read())


def read_header(region: Region) -> Header:
    start = 8 + int.from_bytes(region.head(8), "little")
    table = read_json(region.part(8, start - 8))
    metadata = table.pop("__metadata__", None) or {}
    end = 0
    for first, last in sorted(sizes(entry["data_offsets"]) for entry in table.values()):
        if first != end:
            raise ValueError("its tensors overlap, or have gaps between them")
        end = last
    if start + end < region.size:
        raise ValueError("it goes on after its last tensor")
    return Header(table, metadata, region.part(start, end))


def write(
    file: BinaryIO,
    tensors: Mapping[str, Lazy],
    metadata: Callable[[dict[str, Any], dict[str, int]], dict[str, str]] | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> None:
    """Stream the tensors to the file, then rewrite the header with their checksums.

    `metadata(table, checksums)` must give text of the same length for any checksums. With an
    executor, reading one tensor overlaps writing the last. Without one no thread is started, so
    this works while Python exits.
    """
    table = _table(tensors)
    checksums = dict.fromkeys(table, 0)

    def header() -> bytes:
        extra = {"format": "pt"} | (metadata(table, checksums) if metadata else {})
        text = json.dumps({"__metadata__": extra} | table, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER:
            raise Unsupported(
                f"The keys and plain values take {len(text):,} bytes, and safetensors has room "
                f"for {MAX_HEADER:,}. Save large values as tensors."
            )
        return len(text).to_bytes(8, "little") + text

    def append(name: str, data: memoryview) -> None:
        file.write(data)
        if len(data) >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # Start the write-back now, rather than at the final fsync.
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), file.tell() - len(data), 0, os.POSIX_FADV_DONTNEED)
        if metadata:
            checksums[name] = zlib.crc32(data)
        if progress:
            progress(table[name]["data_offsets"][1], total)

    start, total = file.tell(), sum(tensor.nbytes for tensor in tensors.values())
    file.write(header())
    writing = None
    for name in table:
        data = bytes_of(tensors[name].read())
        if writing:
            writing.result()
        if executor:
            writing = executor.submit(append, name, data)
        else:
            append(name, data)
        del data
    if writing:
        writing.result()
    file.seek(start)
    file.write(header())


def _table(tensors: Mapping[str, Lazy]) -> dict[str, Any]:
    table, offset = {}, 0
    # The widest first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype not in _NAMES or name == "__metadata__":
            raise Unsupported(f"safetensors cannot hold {name!r}, a {tensor.dtype}. Convert it.")
        span = [offset, offset := offset + tensor.nbytes]
        table[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    return table
