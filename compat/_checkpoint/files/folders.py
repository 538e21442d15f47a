"""Finds the one checkpoint in a folder, and refuses a folder that holds part of one, or several."""

import re
from pathlib import Path

from compat._checkpoint.files.limits import warn
from compat._checkpoint.matching import some
from compat._errors import InvalidValue, MissingFile

# torch.distributed.checkpoint writes one index, or with use_collectives=False one for each rank.
DCP_INDEX = re.compile(r"(?:__(\d+))?\.metadata")
_DCP_SHARD = re.compile(r"__(\d+)_\d+\.distcp")
_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin")
_NUMBERED = re.compile(r"(\d+)-of-(\d+)")


def main_files(path: Path) -> list[Path]:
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


def warn_of_unread(folder: Path, files: list[Path]) -> None:
    """Warns of weights that are no part of what was read. The first file is the main one."""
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


def is_index(path: Path) -> bool:
    return path.name.endswith(".index.json") or bool(_INDEX.fullmatch(path.name))


def _names(folder: Path) -> list[str]:
    """Without the `._` files in which macOS keeps attributes."""
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("._"))


def _is_shard(name: str) -> bool:
    return any((int(number), int(count)) != (1, 1) for number, count in _NUMBERED.findall(name))


def _rank_indexes(folder: Path, names: list[str]) -> list[str]:
    ranks = {int(found[1]) for found in map(DCP_INDEX.fullmatch, names) if found and found[1]}
    if not ranks:
        return []
    writers = {int(found[1]) for found in map(_DCP_SHARD.fullmatch, names) if found}
    if (missing := (writers | set(range(len(ranks)))) - ranks) and ".metadata" not in names:
        raise InvalidValue(
            f"{folder} is incomplete: it lacks __{min(missing)}.metadata. Copy the files of every "
            "rank, or use a checkpoint whose save finished."
        )
    return [f"__{rank}.metadata" for rank in sorted(ranks)]
