"""A folder is read as one whole checkpoint, or not at all."""

import inspect
import json
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import compat
from compat._selftest.suite import assert_same
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00002.safetensors"


def fill(folder, names):
    """Each file holds one tensor, under the file's own name."""
    for name in names:
        if name == INDEX:
            save_file({"indexed": torch.ones(1)}, folder / "part.safetensors")
            (folder / name).write_text(json.dumps({"weight_map": {"indexed": "part.safetensors"}}))
        elif name == ".metadata":
            dcp.save({name: torch.ones(1)}, checkpoint_id=folder)
        else:
            write = save_file if name.endswith("safetensors") else torch.save
            write({name: torch.ones(1)}, folder / name)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([SHARD], "incomplete"),
        (["pytorch_model-00002-of-00002.bin"], "incomplete"),
        (["__0_0.distcp"], "incomplete"),
        (["model.safetensors", INDEX], "several"),
        (["model.safetensors", ".metadata"], "several"),
        (["adapter_model.safetensors", "pytorch_model.bin"], "several"),
    ],
    ids=str,
)
def test_part_of_a_checkpoint_or_several_are_refused(names, message, tmp_path):
    fill(tmp_path, names)
    with pytest.raises(ValueError, match=rf"{message}.*{names[0]}"):
        compat.read_checkpoint(tmp_path)
    assert list(compat.read_checkpoint(tmp_path / names[0]).tensors) == names[:1]


@pytest.mark.parametrize(
    ("main", "other"),
    [
        ("model.safetensors", "pytorch_model.bin"),
        ("model.safetensors", SHARD),
        (INDEX, "consolidated.safetensors"),
    ],
)
def test_weights_beside_the_ones_that_transformers_reads_are_named(main, other, tmp_path):
    fill(tmp_path, [main, other])
    with pytest.warns(RuntimeWarning, match=f"read from '{main}', and also holds '{other}'"):
        assert other not in compat.read_checkpoint(tmp_path).tensors


def test_an_index_that_leaves_out_shards_is_reported(tmp_path):
    fill(tmp_path, [SHARD])
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {SHARD: SHARD}}))
    with pytest.warns(RuntimeWarning, match="names only 1 of 2 shards"):
        compat.read_checkpoint(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["model.safetensors", INDEX, "model-00001-of-00001.safetensors"])
def test_a_trainer_s_other_files_are_no_candidates(name, tmp_path):
    fill(tmp_path, [name, "optimizer.pt", "training_args.bin", "._model.safetensors"])
    assert len(compat.read_checkpoint(tmp_path).tensors) == 1


WEIGHT = torch.arange(15.0).view(5, 3)


def save_without_collectives(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    rank = dist.get_rank()
    state = {"weight": distribute_tensor(WEIGHT, init_device_mesh("cpu", (2,)), [Shard(0)])}
    state |= {"replica": torch.ones(2), "step": 3, f"stage{rank}": torch.tensor(rank)}
    dcp.save(state, checkpoint_id=folder / "alike", use_collectives=False)
    state = {"own": torch.tensor(rank), "seed": rank}
    dcp.save(state, checkpoint_id=folder / "unlike", use_collectives=False)


@pytest.mark.slow
@pytest.mark.skipif(
    "use_collectives" not in inspect.signature(dcp.save).parameters, reason="needs torch 2.9"
)
def test_a_distributed_checkpoint_with_an_index_for_each_rank(tmp_path):
    on_two_ranks(save_without_collectives, tmp_path)
    expected = {"weight": WEIGHT, "replica": torch.ones(2)}
    expected |= {f"stage{rank}": torch.tensor(rank) for rank in range(2)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checkpoint = compat.read_checkpoint(folder := tmp_path / "alike")
        assert_same(dict(checkpoint.tensors), expected)
        assert dict(checkpoint.values) == {"step": 3}
        assert compat.read_checkpoint(tmp_path / "unlike" / "__1.metadata").tensors["own"] == 1

    with pytest.warns(RuntimeWarning, match="different values of 'seed'"):
        checkpoint = compat.read_checkpoint(tmp_path / "unlike")
    with pytest.warns(RuntimeWarning, match="different values of 'own'"):
        assert checkpoint.tensors["own"] == 0

    (folder / "__1.metadata").unlink()
    with pytest.raises(ValueError, match=r"incomplete: it lacks __1\.metadata"):
        compat.read_checkpoint(folder)
    (folder / "__1_0.distcp").unlink()
    with pytest.raises(ValueError, match=r"'weight' that overlap or leave a gap.*every rank"):
        compat.read_checkpoint(folder)
