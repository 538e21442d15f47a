"""Reads the two containers of `torch.save`: a zip, and before torch 1.6 a run of pickles."""

import io
import struct
import zipfile
from functools import partial
from typing import Any, NamedTuple

import torch

from compat._checkpoint.io.limits import over_limit, sizes
from compat._checkpoint.io.pickles import Reading, dtype_of, unpickle
from compat._checkpoint.io.regions import Region, RegionFile, Storage
from compat._utils.errors import Refusal
from compat._utils.lazy import bytes_of

ZIP_START = b"PK\x03\x04"
PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_LIMIT = 2**26  # bytes within which the legacy container's pickles must end


class TypedStorage(NamedTuple):
    storage: Storage
    dtype: torch.dtype


def read_torch_file(region: Region, reading: Reading) -> Any:
    """What was saved, with records in place of its objects."""
    is_zip = region.head(len(ZIP_START)) == ZIP_START
    return _read_zip(region, reading) if is_zip else _read_legacy(region, reading)


def _read_zip(region: Region, reading: Reading) -> Any:
    with zipfile.ZipFile(RegionFile(region)) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    reading.budget.spend(len(members))
    storages: dict[str, Storage] = {}

    def storage(name: str) -> Storage:
        if name not in storages:
            member = members[name]
            if member.compress_type != zipfile.ZIP_STORED:
                raise Refusal("is a compressed archive. Pass the file as torch.save wrote it.")
            region.part(member.header_offset, member.file_size)
            crc32 = member.CRC or None  # torch can be told to write none
            locate = partial(_member_region, region, member)
            storages[name] = Storage(region.name, member.file_size, locate, crc32)
        return storages[name]

    def whole(name: str) -> bytes:
        reading.budget.spend(size=(size := storage(name).size))
        return bytes(bytes_of(storage(name).read(0, size)))

    def find_storage(identifier: Any) -> TypedStorage:
        _, kind, key, *_ = identifier
        return TypedStorage(storage("data/" + key), dtype_of(kind.name))

    if "byteorder" in members and whole("byteorder") != b"little":
        raise Refusal("was saved on a big-endian machine. Save it again on a little-endian one.")
    return unpickle(io.BytesIO(whole("data.pkl")), reading, find_storage)


def _member_region(archive: Region, member: zipfile.ZipInfo) -> Region:
    header = archive.part(member.header_offset, 30).read()
    start, name_size, extra_size = struct.unpack("<4s22xHH", header)
    if start != ZIP_START:
        raise ValueError("its directory points at no member")
    return archive.part(member.header_offset + 30 + name_size + extra_size, member.file_size)


def _read_legacy(region: Region, reading: Reading) -> Any:
    reading.budget.spend(size=min(region.size, _LEGACY_LIMIT))
    stream = io.BytesIO(region.head(_LEGACY_LIMIT))
    storages: dict[str, TypedStorage] = {}
    regions: dict[str, Region] = {}

    def find_storage(identifier: Any) -> TypedStorage:
        _, kind, key, _, count, view = identifier
        if view is not None or not isinstance(key, str):
            raise ValueError("a storage is described in an unknown way")
        dtype = dtype_of(kind.name)
        storage = Storage(region.name, sizes([count])[0] * dtype.itemsize, lambda: regions[key])
        return storages.setdefault(key, TypedStorage(storage, dtype))

    if unpickle(stream, reading) != _LEGACY_MAGIC:
        raise ValueError("it is a pickle that torch.save did not write")
    _protocol, _machine = unpickle(stream, reading), unpickle(stream, reading)
    try:
        saved = unpickle(stream, reading, find_storage)
    except ValueError:
        if stream.tell() == _LEGACY_LIMIT < region.size:
            raise over_limit(f"{_LEGACY_LIMIT:,} bytes of pickle in torch's older form") from None
        raise
    keys, offset = unpickle(stream, reading), stream.tell()
    for key in keys:  # each storage follows its length, in eight bytes
        regions[key] = region.part(offset + 8, storages[key].storage.size)
        offset += 8 + regions[key].size
    if len(regions) != len(storages):
        raise ValueError("a storage has no data")
    return saved
