"""A write replaces the file that it was meant to, and loses nothing else."""

import errno
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import compat
from compat._cli import main
from compat._selftest.suite import assert_same
from compat._utils.atomic import replace_files
from tests.ranks import on_two_ranks


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 4)


def assert_holds(path, model):
    assert_same(dict(compat.read_checkpoint(path).tensors), dict(model.state_dict()))


@pytest.mark.parametrize("action", ["convert", "strip"])
@pytest.mark.parametrize(
    "destination",
    [
        "absent/../source/part.safetensors",
        "absent/../source/model.safetensors.index.json",
        "absent/../link",
        "absent/../hard-link",
        "folder-link/part.safetensors",
    ],
)
def test_no_spelling_of_a_source_file_is_a_destination(
    action, destination, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (source := Path("source")).mkdir()
    save_file({"a.w": torch.ones(1), "b.w": torch.ones(1)}, shard := source / "part.safetensors")
    index = {"weight_map": dict.fromkeys(["a.w", "b.w"], shard.name)}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    Path("link").symlink_to(shard)
    Path("hard-link").hardlink_to(shard)
    Path("folder-link").symlink_to(source)
    before = {file: file.read_bytes() for file in source.iterdir()}
    assert main(["checkpoint", action, "source", destination, "--prefix", "a"]) == 1
    assert "is what is being read" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in source.iterdir()} == before


def test_a_link_is_written_through(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (link := tmp_path / "latest").symlink_to("scratch/model")
    for seed in range(2):  # at first it leads to no file
        compat.save_checkpoint(model := linear(seed), link)
        assert link.is_symlink()
        assert_holds(scratch / "model", model)
    replace_files(tmp_path, {"latest": b"linked", "other": b"plain"})
    assert (scratch / "model").read_bytes() == b"linked"
    assert sorted(file.name for file in tmp_path.rglob("*")) == [
        "latest",
        "model",
        "other",
        "scratch",
    ]


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for destination in (pipe, link):
        with pytest.raises(OSError, match=r"pipe or socket\. Name a regular file"):
            compat.save_checkpoint(linear(0), destination)
    with pytest.raises(OSError, match="Name a regular file"):
        replace_files(tmp_path, {"first": b"", "pipe": b""})
    assert pipe.is_fifo()
    assert sorted(tmp_path.iterdir()) == [link, pipe]


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("file/below", "Move the file"),
        ("loop", "Remove the link"),
        ("dangling", "Create the folder"),
        ("x" * 300, "Shorten the name"),
        ("", "Name a regular file"),
    ],
    ids=lambda text: text[:12],
)
def test_the_advice_fits_the_path(name, remedy, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("unmounted/model")
    with pytest.raises(OSError, match=remedy):
        compat.save_checkpoint(linear(0), tmp_path / name)


@pytest.mark.parametrize(
    ("number", "remedy"),
    [(errno.ENOSPC, "Free some space"), (errno.EACCES, "Get permission"), (errno.EROFS, "Mount")],
)
def test_the_advice_fits_the_errno(number, remedy, path, monkeypatch):
    def fail(descriptor):  # root is refused nothing, so the error is injected
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=rf"{os.strerror(number)}\. {remedy}"):
        compat.save_checkpoint(linear(0), path)


@pytest.mark.slow
def test_a_first_save_works_while_python_exits(tmp_path):
    program = f"""
import atexit, threading, torch, compat
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
def save(name):
    threading.main_thread().join() if name == "thread" else None
    compat.save_checkpoint(model, {str(tmp_path)!r} + "/" + name)
atexit.register(save, "atexit")
threading.Thread(target=save, args=["thread"]).start()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["atexit", "thread"], result.stderr
    for file in tmp_path.iterdir():
        assert_holds(file, linear(0))


def warnings_of_saving(model, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compat.save_checkpoint(model, path)
    dist.all_gather_object(by_rank := [None, None], [str(found.message) for found in caught])
    return [text for texts in by_rank for text in texts]


def save_on_both_ranks(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank = dist.get_rank()
    if rank == 0:  # no other rank has to call
        compat.save_checkpoint(linear(0), folder / "alone")
    assert not warnings_of_saving(linear(rank), folder / f"own{rank}")
    for step in range(2):
        replica = nn.Sequential(linear(step), nn.BatchNorm1d(4))
        replica(torch.full((2, 4), float(rank)))
        assert not warnings_of_saving(replica, folder / "replicas")
        (text,) = warnings_of_saving(linear(2 * step + rank), folder / f"{step}" / "stages.st")
        assert "give each rank a path of its own" in text

    model = nn.Sequential(linear(0), linear(0))
    fully_shard(model[0], mesh=init_device_mesh("cpu", (2,)))
    assert not warnings_of_saving(model, folder / "sharded")
    model[1] = linear(rank)  # as the local experts are under expert parallelism
    assert "different values of '1.bias', '1.weight'" in warnings_of_saving(model, folder / "e")[0]


@pytest.mark.slow
def test_ranks_that_save_different_weights_to_one_path_keep_both(tmp_path):
    on_two_ranks(save_on_both_ranks, tmp_path)
    for step in range(2):
        (second,) = (tmp_path / f"{step}").glob("stages.rank?.st")
        rank = int(second.stem[-1])
        assert_holds(second, linear(2 * step + rank))
        assert_holds(second.with_name("stages.st"), linear(2 * step + 1 - rank))
