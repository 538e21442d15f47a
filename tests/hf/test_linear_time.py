"""Calls that walk a model work in proportion to its layers. `benchmarks/scaling.py` times them."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import compat
from tests.counting import assert_linear
from tests.hf import zoo

SAMPLE = torch.ones(1, 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return self.down(self.up(x).to(self.down.weight.dtype)).float()

    # In Python, so that a search through a list of blocks counts.
    def __eq__(self, other):
        return self is other

    __hash__ = nn.Module.__hash__


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass


class ReadsWeights(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + sum(block.up.weight.sum() for block in self)


def blocks(count):
    return [Block() for _ in range(count)]


def test_loading_extra_states(tmp_path):
    def prepare(count):
        model = nn.ModuleList(WithExtraState() for _ in range(count))
        compat.save_checkpoint(model, path := tmp_path / str(count))
        return partial(compat.load_checkpoint, model, path)

    assert_linear(prepare)


def test_finding_the_blocks_to_recompute():
    assert_linear(lambda count: partial(compat.enable_recompute, nn.Sequential(*blocks(count))))


def test_planning_units_for_a_second_dtype_in_each_block():
    def prepare(count):
        model = nn.Sequential(nn.Sequential(*blocks(count)))
        for block in model[0]:
            block.down.bfloat16()
        return partial(compat.fsdp_units, model, [], SAMPLE)

    assert_linear(prepare, size=8)


def test_the_default_plan_when_every_block_is_read_from_outside():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shard = partial(compat.apply_fsdp, sample=SAMPLE, mesh=init_device_mesh("cpu", (1,)))
        assert_linear(lambda count: partial(shard, ReadsWeights(*blocks(count))), size=8)
    finally:
        dist.destroy_process_group()


def test_a_tie_listed_for_each_layer():
    def prepare(count):
        model = zoo.small_model("llama", num_hidden_layers=1)
        if not hasattr(model, "get_expanded_tied_weights_keys"):
            pytest.skip("transformers 4 reads the list itself")
        model.blocks = nn.ModuleList(blocks(count))
        for block in model.blocks:
            block.down.weight = block.up.weight
        model._tied_weights_keys = [f"blocks.{index}.down.weight" for index in range(count)]
        return partial(compat.fix_tied_weights, model)

    assert_linear(prepare)
