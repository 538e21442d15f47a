"""Work is counted in calls, so that no test depends on the clock."""

import sys

import pytest
import torch
from torch import nn

import compat


def calls_in(function, *args, **kwargs):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return count


def stack(blocks):
    return nn.ModuleList(
        nn.ModuleDict({name: nn.Linear(2, 2) for name in ("up", "down")}) for _ in range(blocks)
    )


def work(blocks, folder):
    model = stack(blocks)
    # Every layer by its full name, all but one adapted, and half at another rank.
    ranks = {f"{at}.{name}": 1 + at % 2 for at in range(blocks) for name in ("up", "down")}
    del ranks["0.up"]
    renames = {name: f"model.{name}" for name in ranks}
    return {
        "apply": calls_in(compat.apply_lora, model, list(ranks), r=ranks),
        "save": calls_in(compat.save_adapter, model, folder),
        "load": calls_in(compat.load_adapter, stack(blocks), folder),
        "export": calls_in(compat.save_adapter, model, folder, unfused=renames),
        "import": calls_in(compat.load_adapter, stack(blocks), folder, unfused=renames),
        "merge": calls_in(compat.merge_lora, model, reversible=True),
        "unmerge": calls_in(compat.unmerge_lora, model),
        "remove": calls_in(compat.remove_lora, model),
    }


@pytest.mark.filterwarnings("error")
def test_ten_times_the_layers_take_ten_times_the_calls(tmp_path):
    torch.manual_seed(0)
    work(2, tmp_path)
    small, large = work(20, tmp_path), work(200, tmp_path)
    assert {
        name: large[name] / small[name] for name in small if large[name] > 12 * small[name]
    } == {}
