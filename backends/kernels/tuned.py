"""The file that `compat tune` writes: tile configs and backends, by GPU and Triton version."""

import functools
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from compat._environment.packages import load_package
from compat._environment.report import Gpu
from compat._quant.formats import WEIGHT_FORMATS
from compat._utils.atomic import replace_files
from compat._utils.errors import InvalidValue

ENV_VAR = "COMPAT_TUNING_FILE"
_VERSION_KEY, _VERSION = "te_compat_tuning_version", 1
_MAX_BYTES = 2**24

Key = tuple[Any, ...]
Entry = dict[str, Any]
_Fields = dict[str, Callable[[Any], bool]]


def _one_of(*allowed: Any) -> Callable[[Any], bool]:
    return lambda value: any(type(value) is type(a) and value == a for a in allowed)


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


_is_block, _is_flag = _one_of(16, 32, 64, 128, 256), _one_of(False, True)
VARIANT: _Fields = {
    "kernel": _one_of("gemm", "dequant", "scaled", "wgrad"),
    "access": _one_of("tma", "wide", "narrow"),
    "itemsize": _one_of(2, 4),
    "k": _is_size,
    "n": _is_size,
    "k_last": _is_flag,
    "pairing": _one_of(None, "none", "halves", "interleaved"),
    "few_rows": _is_flag,
}
CONFIG: _Fields = {
    **dict.fromkeys(("block_m", "block_n", "block_k"), _is_block),
    "num_warps": _one_of(1, 2, 4, 8, 16),
    **dict.fromkeys(("num_stages", "programs_per_unit"), _one_of(*range(1, 9))),
    "epilogue_n": _is_block,
}
PROBLEM: _Fields = {
    "dtype": _one_of("bfloat16", "float16"),
    "format": _one_of(None, *WEIGHT_FORMATS),
    **dict.fromkeys(("groups", "k", "n"), _is_size),
    "rows": lambda rows: _is_size(rows) and rows.bit_count() == 1,
}
_BACKEND: _Fields = {
    "backend": _one_of("triton", "cublaslt", "hipblaslt", "cublaslt_grouped", "torch")
}
# The fields that an entry is looked up by, and those that it gives.
_TABLES = {"tiles": (VARIANT, CONFIG), "backends": (PROBLEM, _BACKEND)}


class Tuning(NamedTuple):
    """What the file has for one machine. `problem` says what was ignored, and the remedy."""

    path: Path
    tiles: dict[Key, Entry]
    backends: dict[Key, Entry]
    problem: str | None = None


def path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = os.environ.get(ENV_VAR) or f"{cache}/te-compat/tuning.json"
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises without a home)


def machine_of(gpu: Gpu | None) -> Entry:
    return {
        "gpu": gpu.name if gpu else "interpreter",
        "triton": str(load_package("triton").version),
    }


def key_of(variant: Any) -> Key:
    return tuple(getattr(variant, name) for name in VARIANT)


@functools.cache
def for_gpu(gpu: Gpu | None) -> Tuning:
    """Read once in a process, when its first kernel is planned or backend chosen."""
    tuning = read(machine_of(gpu)) if exists() else Tuning(path(), {}, {})
    if tuning.problem:
        warnings.warn(tuning.problem, stacklevel=2)
    return tuning


def exists() -> bool:
    return os.path.exists(path())  # noqa: PTH110 (pathlib's raises in a folder that is not ours)


def read(machine: Entry) -> Tuning:
    try:
        section = _section(machines(), machine)
    except InvalidValue as error:
        return Tuning(path(), {}, {}, str(error))
    if section is None:
        problem = (
            f"The tuning file {path()} is ignored: it has nothing for {machine['gpu']} with Triton "
            f"{machine['triton']}. Run `compat tune` here to add to it, or delete it."
        )
        return Tuning(path(), {}, {}, problem)
    tiles, backends = (_valid(section, name) for name in _TABLES)
    if ignored := sum(len(section[name]) for name in _TABLES) - len(tiles) - len(backends):
        problem = (
            f"The tuning file {path()} has entries with invalid or repeated values, which are "
            f"ignored ({ignored}). Run `compat tune` again, or delete it."
        )
        return Tuning(path(), tiles, backends, problem)
    return Tuning(path(), tiles, backends)


def machines() -> list[Entry]:
    """The file's sections. Raises for a file that is not ours to read or replace."""
    if not exists():
        return []
    try:
        if not path().is_file() or path().stat().st_size > _MAX_BYTES:
            raise ValueError("it is no regular file of a few kilobytes")
        match json.loads(path().read_bytes()):
            case {"te_compat_tuning_version": version} if version != _VERSION:
                why = f"its version is {version!r}, and this te-compat reads {_VERSION}"
            case {"te_compat_tuning_version": _, "machines": list(sections)} if all(
                isinstance(section, dict) and isinstance(section.get(name), list)
                for section in sections
                for name in _TABLES
            ):
                return sections
            case _:
                why = "it is not what `compat tune` writes"
    except (OSError, ValueError, RecursionError) as error:
        why = f"it cannot be read ({error})"
    raise InvalidValue(
        f"The tuning file {path()} is ignored: {why}. Delete it or set {ENV_VAR} to another path, "
        "and run `compat tune` again."
    )


def update(machine: Entry, table: str, changes: Mapping[Key, Entry | None]) -> None:
    """Adds to the file as it is now. None removes an entry."""
    sections = machines()
    section = _section(sections, machine)
    if section is None:
        sections.append(section := {**machine, **{name: [] for name in _TABLES}})
    for name, (key_fields, _) in _TABLES.items():
        entries = {**_valid(section, name), **(changes if name == table else {})}
        section[name] = [
            dict(zip(key_fields, key, strict=True)) | entry
            for key, entry in entries.items()
            if entry is not None
        ]
    text = json.dumps({_VERSION_KEY: _VERSION, "machines": sections}, indent=1) + "\n"
    replace_files(path().parent, {path().name: text.encode()})


def _section(sections: list[Entry], machine: Entry) -> Entry | None:
    return next((s for s in sections if all(s.get(k) == v for k, v in machine.items())), None)


def _valid(section: Entry, table: str) -> dict[Key, Entry]:
    key_fields, value_fields = _TABLES[table]
    fields = key_fields | value_fields
    return {
        tuple(entry[name] for name in key_fields): {name: entry[name] for name in value_fields}
        for entry in section[table]
        if isinstance(entry, dict) and entry.keys() == fields.keys()
        if all(is_valid(entry[name]) for name, is_valid in fields.items())
    }
