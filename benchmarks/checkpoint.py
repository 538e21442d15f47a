"""`checkpoint.py FOLDER` converts 10 GB checkpoints beside copying them. Needs Linux, and no GPU.

The folder needs 21 GB. Each command starts with its source out of the page cache, and ends once
its result is on the disk. This process never imports torch, since a child inherits its peak memory.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3
# Llama 3 8B's embeddings, and 18 of its layers, in BF16.
SAVE = """
import sys, torch, torch.distributed.checkpoint as dcp
layer = {"qkv": (6144, 4096), "proj": (4096, 4096), "fc1": (28672, 4096), "fc2": (4096, 14336)}
shapes = {"embedding": (128256, 4096), "head": (128256, 4096)}
shapes |= {f"layers.{i}.{name}": shape for i in range(18) for name, shape in layer.items()}
bits = {key: torch.empty(shape, dtype=torch.int16).random_() for key, shape in shapes.items()}
state = {key: tensor.view(torch.bfloat16) for key, tensor in bits.items()}
form, path = sys.argv[1:]
torch.save(state, path) if form == "torch.save" else dcp.save(state, checkpoint_id=path)
"""


def files(path):
    return sorted(path.iterdir()) if path.is_dir() else [path]


def measure(command, source, result):
    """Seconds, and the peak of resident memory in GB, shared libraries included."""
    os.sync()
    for path in files(source):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([*command, source, result], **quiet).pid, 0)
    assert status == 0, command
    os.sync()
    seconds = time.perf_counter() - start
    subprocess.run(["rm", "-r", result], check=True)
    return seconds, usage.ru_maxrss * 1024 / 1e9


def row(form, folder):
    source, result = folder / "source", folder / "result"
    subprocess.run([sys.executable, "-W", "ignore", "-c", SAVE, form, source], check=True)
    size = sum(path.stat().st_size for path in files(source))
    commands = (
        ["cp", "-r", "--reflink=never"],
        [sys.executable, "-m", "compat", "checkpoint", "convert"],
    )
    rounds = [[measure(command, source, result) for command in commands] for _ in range(ROUNDS)]
    copy, convert = (statistics.median(turn[i][0] for turn in rounds) for i in range(2))
    peak = max(turn[1][1] for turn in rounds)
    times = f"{copy:.1f} s | {convert:.1f} s | {convert / copy:.2f}x"
    return f"| `{form}`, {size / 1e9:.1f} GB | {times} | {peak:.2f} GB |"


if __name__ == "__main__":
    print("| Source | `cp` | `convert` | Against `cp` | Peak memory |\n" + "| --- " * 5 + "|")
    for form in ("torch.save", "torch.distributed.checkpoint"):
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
            print(row(form, Path(folder)), flush=True)
