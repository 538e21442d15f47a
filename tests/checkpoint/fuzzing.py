"""`python -m tests.checkpoint.fuzzing SEED COUNT` reads that many damaged checkpoints.

Each must be read, or refused with one of our errors, in seconds and under a cap on memory.
"""

import io
import json
import pickletools
import random
import resource
import shutil
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import compat
from compat._checkpoint import hashing
from compat._checkpoint.io import portable
from compat._checkpoint.io.opening import open_checkpoint
from tests.checkpoint import older_forms
from tests.checkpoint.cases import DATA

ODD_NUMBERS = (0, 1, -1, 2, 7, 255, 2**16, 2**31 - 1, 2**40, 2**62, 2**63, 2**70)
ODD_VALUES = (*ODD_NUMBERS, None, True, 1e308, "", "e4m3", "nvfp4", [], {}, [[]], [2**40, 2**40, 0])


def cap_memory(more=2**30):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + more
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def read_all(path):
    entries = open_checkpoint(path, None, ()).entries
    hashing.digests(entries)
    portable.write(io.BytesIO(), entries)


def with_bytes_changed(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Headers and directories are at the ends.
        reach = min(len(data), rng.choice([len(data), 2000]))
        at, size = rng.choice([1, -1]) * rng.randint(0, reach), rng.randint(1, 8)
        noise = rng.choice([rng.randbytes(size), b"\xff" * size, b"\0" * size, b""])
        data[at : at + size or None] = noise
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.1 else data)


def with_instructions_changed(data, rng):
    """So that most of the pickle still parses, and what it builds is of a wrong type or size."""
    try:
        starts = [position for _, _, position in pickletools.genops(data)]
    except ValueError:
        return with_bytes_changed(data, rng)
    steps = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    number = b"\x8a\x09" + rng.choice(ODD_NUMBERS).to_bytes(9, "little", signed=True)
    values = [i for i, step in enumerate(steps) if step[:1] in b"KMJhXN\x88\x89\x8c"]
    at = rng.choice(values if values and rng.random() < 0.8 else range(len(steps)))
    other = steps[rng.choice(values or [0])]
    steps[at] = rng.choice([number, number, other, other, rng.choice(steps), b"", b"N", b"]", b"}"])
    return b"".join(steps)


def with_a_member_changed(data, rng):
    """With its checksum made right, which would otherwise stop the reader first."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(
        [n for n, content in members.items() if content[:2] in (b"\x80\x02", b"\x80\x04")]
    )
    name = rng.choice([name, next(n for n in members if n.endswith("data.pkl"))])
    changed = rng.choice([with_instructions_changed] * 3 + [with_bytes_changed])(members[name], rng)
    size = len(members[name])
    members[name] = changed if name.endswith(".pkl") else changed[:size].ljust(size, b".")
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return result.getvalue()


def with_a_node_changed(tree, rng):
    if not (isinstance(tree, dict | list) and tree) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    tree[key] = with_a_node_changed(tree[key], rng)
    return tree


def with_the_header_changed(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    table = json.loads(data[8:end])
    metadata = table.pop("__metadata__", None) or {}
    if (text := metadata.get("te_compat_checkpoint")) and rng.random() < 0.8:
        text = json.dumps(with_a_node_changed(json.loads(text), rng))
    else:
        with_a_node_changed(table, rng)
    if text:
        metadata["te_compat_checkpoint"] = text
        metadata["te_compat_checkpoint_crc32"] = portable._checksum(table, text)
    header = json.dumps({"__metadata__": metadata, **table}).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def damaged(data, rng):
    if rng.random() < 0.25:
        return with_bytes_changed(data, rng)
    if data[8:9] == b"{":
        return with_the_header_changed(data, rng)
    if data.startswith(b"PK") and data.count(b"data.pkl") <= 2:
        return with_a_member_changed(data, rng)
    return (
        with_instructions_changed(data, rng) if data[0] == 0x80 else with_bytes_changed(data, rng)
    )


def samples(folder):
    """Pairs of a checkpoint and a file in it."""
    state = {"w": torch.ones(4, 3).T, "rng": np.arange(4), "groups": [{"betas": (0.9, 0.99)}]}
    state |= {"plain": [{1, "a"}, 1j, range(3), np.datetime64("2020"), np.array([["a"], ["b"]])]}
    state |= {"weight": torch.ones(2, 130, 3).to(torch.float8_e4m3fn)}
    state |= {"weight_scale_inv": torch.ones(2, 2, 1)}
    torch.save(state, folder / "nested")
    with (folder / "converted").open("wb") as file:
        portable.write(file, open_checkpoint(folder / "nested", None, ()).entries)
    torch.save(state, folder / "old", _use_new_zipfile_serialization=False)
    for form in older_forms.STATES:
        older_forms.write_linear(folder / form, form)
    for file in DATA.iterdir():
        if file.is_file() and "expected" not in file.name:
            shutil.copy(file, folder)
    files = [(file, file) for file in sorted(folder.iterdir())]
    dcp.save({"w": torch.ones(4, 3), "v": torch.ones(2), "step": 3}, checkpoint_id=folder / "dcp")
    return files + [(folder / "dcp", file) for file in sorted((folder / "dcp").iterdir())] * 8


def fuzz(seed, count):
    outcomes, slowest = Counter(), 0.0
    with tempfile.TemporaryDirectory() as folder:
        pairs = samples(Path(folder))
        for checkpoint, _ in pairs:
            read_all(checkpoint)
        cap_memory()
        for index in range(count):
            rng = random.Random(f"{seed} {index}")
            checkpoint, file = rng.choice(pairs)
            file.write_bytes(damaged(intact := file.read_bytes(), rng))
            start = time.perf_counter()
            try:
                read_all(checkpoint)
                outcomes["read"] += 1
            except BaseException as error:
                if not isinstance(error, compat.Error) or isinstance(error, MemoryError):
                    print(f"Case {index} of seed {seed}, from {file.name}", file=sys.stderr)
                    raise
                outcomes["refused"] += 1
            slowest = max(slowest, time.perf_counter() - start)
            file.write_bytes(intact)
    return {**outcomes, "slowest_seconds": round(slowest, 2)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(json.dumps(fuzz(*map(int, sys.argv[1:]))))
