"""Finds the checkpoint at a path, and reads everything in it but the tensor data."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat._checkpoint.io import dcp, megatron, portable
from compat._checkpoint.io.entries import Entries, add, flatten
from compat._checkpoint.io.extra_state import is_extra_state
from compat._checkpoint.io.joining import with_scales_applied
from compat._checkpoint.io.limits import Budget, refusing, warn
from compat._checkpoint.io.pickles import AllowList, Reading
from compat._checkpoint.io.quantization_config import CONFIG, MODELOPT_CONFIG, Configs
from compat._checkpoint.io.records import Interpreter
from compat._checkpoint.io.regions import Region, sibling
from compat._checkpoint.io.safetensors_files import is_safetensors, read_header, read_json
from compat._checkpoint.io.torch_files import PICKLE_STARTS, ZIP_START, read_torch_file
from compat._quant.fnuz import settled
from compat._quant.tensor import Quantized
from compat._te.fp8_state import Fp8State
from compat._utils.errors import InvalidType, InvalidValue, MissingFile, Refusal, some
from compat._utils.modules import one_or_many

PathLike = str | os.PathLike[str]
# torch.distributed.checkpoint writes one index, or with use_collectives=False one for each rank.
_DCP_INDEX = re.compile(r"(?:__(\d+))?\.metadata")
_DCP_SHARD = re.compile(r"__(\d+)_\d+\.distcp")
_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin")
_NUMBERED = re.compile(r"(\d+)-of-(\d+)")
_OCP_MINUS_ZERO = -0x80  # as a signed byte; in FNUZ it is NaN, which no weight holds


class Opened(NamedTuple):
    container: str  # such as "torch.save" or "sharded safetensors"
    entries: Entries
    files: list[Path]
    configs: Callable[[], Configs] = Configs  # reads the config files beside it, once

    @property
    def quantization(self) -> dict[str, Any]:
        return self.configs().quantization

    @property
    def assumes_ocp(self) -> bool:
        """Whether it holds FP8 weights or scales whose variant, OCP or FNUZ, is unknown."""
        return any(map(lacks_variant, self.entries.values()))


def open_checkpoint(path: PathLike, fnuz: bool | None, allow: str | Iterable[str]) -> Opened:
    if not isinstance(fnuz, bool | None):
        raise InvalidType(f"`fnuz` is True, False or None; got {fnuz!r}.")
    names = one_or_many(allow)
    if not all(isinstance(name, str) for name in names):
        raise InvalidType(f"`allow` takes dotted names, such as ['my.Config']; got {allow!r}.")
    given = as_path(path)
    with refusing(given):
        given = megatron.latest_save(given) if given.is_dir() else given
        with AllowList(frozenset(names)).enforced() as allow_list:
            reader = _Reader(_main_files(given), allow_list)
            container, entries = reader.read()
        if given.is_dir():
            _warn_of_unread(given, reader.files)
        reader.fnuz = _checkpoint_is_fnuz(entries, fnuz)
        configs = cache(reader.configs)
        entries = with_scales_applied(entries, str(given), configs)
        entries = {key: reader.with_variant(entry, key) for key, entry in entries.items()}
        return Opened(container, entries, reader.files, configs)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidType(f"Give the path as a string or a Path, not as a {type(path).__name__}.")
    if "\0" in os.fspath(path):
        raise InvalidValue(f"{path!r} has a NUL in it, which no path can.")
    return Path(path)


def lacks_variant(entry: Any) -> bool:
    if isinstance(entry, Fp8State):
        return entry.fnuz is None and bool(entry.tensors)
    return isinstance(entry, Quantized) and not entry.is_variant_known


class _Reader:
    def __init__(self, files: list[Path], allow_list: AllowList) -> None:
        self._path, self._allow_list = files[0], allow_list
        self.files = files
        self._is_ocp_in_doubt = True
        self.fnuz: bool | None = None  # known once all the FP8 states have been read

    def read(self) -> tuple[str, Entries]:
        if _DCP_INDEX.fullmatch(self._path.name):
            return "torch.distributed.checkpoint", self._distributed()
        if self._path.name.endswith(".index.json") or _INDEX.fullmatch(self._path.name):
            return self._shards()
        return self._file(self._path)

    def with_variant(self, entry: Any, key: str) -> Any:
        """Give an entry the checkpoint's FP8 variant. If that is unknown, reading it may warn."""
        if isinstance(entry, Fp8State) and entry.fnuz is None:
            return replace(entry, fnuz=self.fnuz)
        if not isinstance(entry, Quantized):
            return entry
        tensor = replace(settled(entry, self.fnuz, key), key=key)
        if tensor.is_variant_known or not tensor.format.has_fnuz_variant:
            return tensor
        usage = "rowwise" if tensor.rowwise else "columnwise"
        watched: Any = tensor.layout._replace(qdata=tensor.layout.qdata.changed(self._as_ocp))
        return replace(tensor, **{usage: watched})

    def configs(self) -> Configs:
        return Configs(self._json_beside(CONFIG), self._json_beside(MODELOPT_CONFIG))

    def _json_beside(self, name: str) -> dict[str, Any]:
        if not (path := self._path.with_name(name)).is_file():
            return {}
        self.files.append(path)
        with refusing(path):
            config = read_json(Region.of_file(path))
        return config if isinstance(config, dict) else {}

    def _as_ocp(self, qdata: Tensor) -> Tensor:
        """Warn once that FP8 is assumed to be OCP, unless the first qdata read proves it is."""
        if self._is_ocp_in_doubt and qdata.numel():
            self._is_ocp_in_doubt = False
            if qdata.view(torch.int8).min() != _OCP_MINUS_ZERO:
                warn(
                    f"{self._path} does not say which FP8 variant it holds, and is read as OCP. "
                    "If an MI300 wrote it, that doubles the weights: pass fnuz=True (--from fnuz). "
                    "Otherwise pass fnuz=False (--from ocp)."
                )
        return qdata

    def _interpreter(self, path: Path, size: int) -> Interpreter:
        return Interpreter(Reading(Budget(size), self._allow_list), str(path))

    def _file(self, path: Path) -> tuple[str, Entries]:
        with refusing(path):
            region = Region.of_file(path)
            interpreter = self._interpreter(path, region.size)
            if is_safetensors(region):
                if portable.is_portable(header := read_header(region)):
                    return "portable", portable.read(header)
                tensors = {name: header.tensor(name) for name in header.table}
                return "safetensors", flatten(tensors, interpreter)
            if not region.head(4).startswith((ZIP_START, *PICKLE_STARTS)):
                raise ValueError("it starts neither as torch.save's files do nor as safetensors")
            state = interpreter.plain(read_torch_file(region, interpreter.reading))
            return "torch.save", flatten(state, interpreter)

    def _shards(self) -> tuple[str, Entries]:
        weight_map = read_json(Region.of_file(self._path))["weight_map"]
        if not weight_map:
            raise ValueError("its index names no tensors")
        container = ""
        entries: Entries = {}
        for path in sorted({sibling(self._path.parent, name) for name in set(weight_map.values())}):
            self.files.append(path)
            container, shard_entries = self._file(path)
            for key, entry in shard_entries.items():
                add(entries, key, entry)
        for key in weight_map:
            if key not in entries and not is_extra_state(key):
                raise ValueError(f"no shard holds {key!r}")
        return f"sharded {container}", entries

    def _distributed(self) -> Entries:
        folder, indexes = self._path.parent, self.files[:]
        self.files += folder.glob("*.distcp")
        size = sum(file.stat().st_size for file in self.files)
        interpreter = self._interpreter(folder, size)
        state = dcp.read_distributed(
            indexes, interpreter.reading, lambda chunk: self.with_variant(chunk, "A chunk").read()
        )
        if (backend := self._json_beside(megatron.METADATA).get(megatron.BACKEND_KEY)) is None:
            return flatten(state, interpreter)
        (common,) = state.pop(megatron.COMMON_KEY, [{}])
        entries = flatten({megatron.BACKEND_KEY: backend} | common | state, interpreter)
        if (path := folder / megatron.COMMON).is_file():
            self.files.append(path)
            # A run's arguments may name anything, and nothing that they name is run.
            entries = _Reader([path], AllowList()).read()[1] | entries
        return megatron.with_experts_own_scales(entries)


def _checkpoint_is_fnuz(entries: Entries, given: bool | None) -> bool | None:
    stated = {entry.fnuz for entry in entries.values() if isinstance(entry, Fp8State)} - {None}
    weights = (entry for entry in entries.values() if isinstance(entry, Quantized))
    stated |= {
        w.format.is_fnuz for w in weights if w.is_variant_known and w.format.has_fnuz_variant
    }
    if given is not None and stated == {not given}:
        raise Refusal(f"says that its FP8 is {'OCP' if given else 'FNUZ'}. Leave `fnuz` out.")
    return stated.pop() if len(stated) == 1 else given


def _main_files(path: Path) -> list[Path]:
    """The file to start from, or the indexes of all ranks."""
    if not path.exists():
        raise MissingFile(f"{path} does not exist. Pass a local checkpoint's file or folder.")
    if not path.is_dir():
        return [path]
    names = _names(path)
    by_rank = _rank_indexes(path, names)
    indexes = [name for name in names if _INDEX.fullmatch(name)]
    weights = [name for name in names if _WEIGHTS.fullmatch(name)]
    # transformers prefers these to any other weights beside them.
    preferred = [name for name in names if name in (".metadata", "model.safetensors")]
    preferred += by_rank[:1] + [name for name in indexes if name.endswith("tensors.index.json")]
    whole = [name for name in weights if not _is_shard(name)]
    candidates = preferred or indexes + whole
    if len(candidates) > 1:
        raise InvalidValue(
            f"{path} holds several checkpoints: {some(candidates)}. Pass the file of the one that "
            "you mean, or move the others."
        )
    if candidates:
        return [path / name for name in by_rank or candidates]
    if shards := weights + [name for name in names if _DCP_SHARD.fullmatch(name)]:
        raise InvalidValue(
            f"{path} is incomplete: it holds {some(shards, 2)} and no index of the shards. Copy "
            "the whole checkpoint, with its .index.json or its hidden .metadata."
        )
    raise MissingFile(
        f"{path} holds none of .metadata, *.safetensors, pytorch_model.bin and *.index.json. "
        "Pass the checkpoint's own file."
    )


def _warn_of_unread(folder: Path, files: list[Path]) -> None:
    """Warn of weight files in the folder that were not read. `files[0]` is the main file."""
    read = set(files)
    counts = [int(count) for file in files[1:] for _, count in _NUMBERED.findall(file.name)]
    if unread := [n for n in _names(folder) if _WEIGHTS.fullmatch(n) and folder / n not in read]:
        warn(
            f"{folder} was read from {files[0].name!r}, and also holds {some(unread)}, "
            "which were not read. Pass the file that you mean."
        )
    elif len(counts) < max(counts, default=0):
        warn(
            f"{files[0]} names only {len(counts)} of {max(counts)} shards, so the checkpoint may "
            "be incomplete. If the others were left out on purpose, pass the index itself."
        )


def _names(folder: Path) -> list[str]:
    """The folder's files, without the `._` ones in which macOS keeps attributes."""
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("._"))


def _is_shard(name: str) -> bool:
    return any((int(number), int(count)) != (1, 1) for number, count in _NUMBERED.findall(name))


def _rank_indexes(folder: Path, names: list[str]) -> list[str]:
    ranks = {int(found[1]) for found in map(_DCP_INDEX.fullmatch, names) if found and found[1]}
    if not ranks:
        return []
    writers = {int(found[1]) for found in map(_DCP_SHARD.fullmatch, names) if found}
    if (missing := (writers | set(range(len(ranks)))) - ranks) and ".metadata" not in names:
        raise InvalidValue(
            f"{folder} is incomplete: it lacks __{min(missing)}.metadata. Copy the files of every "
            "rank, or use a checkpoint whose save finished."
        )
    return [f"__{rank}.metadata" for rank in sorted(ranks)]
