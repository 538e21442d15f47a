"""Writes a folder as transformers does: safetensors shards, their index and config files."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from compat._checkpoint.io import safetensors_files
from compat._utils.atomic import replacing_files
from compat._utils.errors import InvalidValue
from compat._utils.lazy import Lazy

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*([KMGT])(I?)B\s*")


def write_folder(
    folder: Path,
    groups: Iterable[Mapping[str, Lazy]],
    documents: Mapping[str, Any],
    max_shard_size: int | str,
    variant: str | None,
) -> None:
    """Stream the tensors, a whole group to a shard. The old files stay until all is written.

    `documents` are JSON files by name. One that is None is removed, as are earlier shards.
    """
    shards = _split(groups, _in_bytes(max_shard_size))
    stem, count = f"model.{variant}" if variant else "model", len(shards)
    numbers = [f"-{i + 1:05}-of-{count:05}" for i in range(count)] if count > 1 else [""]
    files = {
        f"{stem}{number}.safetensors": shard for number, shard in zip(numbers, shards, strict=True)
    }
    index = {
        "metadata": {"total_size": sum(t.nbytes for shard in shards for t in shard.values())},
        "weight_map": {key: name for name, shard in files.items() for key in shard},
    }
    index_name = f"model.safetensors.index{stem.removeprefix('model')}.json"
    documents = {index_name: index if count > 1 else None, **documents}
    texts = {name: document for name, document in documents.items() if document is not None}
    # Links lead to another checkpoint's files, or to blobs that the hub's revisions share.
    with replacing_files(folder, *files, *texts, follow_links=False) as staged:
        for name, shard in files.items():
            with staged[name].open("wb") as file:
                safetensors_files.write(file, shard)
        for name, document in texts.items():
            staged[name].write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    weights = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?\.safetensors")
    for path in list(folder.iterdir()):
        if path.name not in staged and (path.name in documents or weights.fullmatch(path.name)):
            path.unlink()


def _split(groups: Iterable[Mapping[str, Lazy]], limit: float) -> list[dict[str, Lazy]]:
    shards: list[dict[str, Lazy]] = [{}]
    used = 0
    for group in groups:
        size = sum(tensor.nbytes for tensor in group.values())
        if used and size and used + size > limit:
            shards.append({})
            used = 0
        shards[-1].update(group)
        used += size
    return shards


def _in_bytes(size: int | str) -> float:
    if not isinstance(size, str):
        return size
    if not (found := _SIZE.fullmatch(size.upper())):
        raise InvalidValue(f"max_shard_size is a number of bytes, or such as '5GB'; got {size!r}.")
    return float(found[1]) * math.pow(1024 if found[3] else 1000, "KMGT".index(found[2]) + 1)
