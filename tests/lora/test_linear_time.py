"""Ten times the layers take about ten times the work."""

from functools import partial

import pytest
from torch import nn

import compat
from tests.counting import assert_linear


def stack(blocks):
    return nn.ModuleList(
        nn.ModuleDict({name: nn.Linear(2, 2) for name in ("up", "down")}) for _ in range(blocks)
    )


@pytest.mark.parametrize("call", ["apply", "save", "load", "export", "import", "merge"])
def test_with_every_layer_named_in_full_and_two_ranks(call, tmp_path):
    def prepare(blocks):
        model, new = stack(blocks), stack(blocks)
        ranks = {f"{at}.{name}": 1 + at % 2 for at in range(blocks) for name in ("up", "down")}
        del ranks["0.up"]  # so that no short name stands for the targets
        unfused = {name: f"model.{name}" for name in ranks} if "port" in call else None
        compat.apply_lora(model, list(ranks), r=ranks)
        save = partial(compat.save_adapter, model, tmp_path, unfused=unfused)
        save()
        if call in ("load", "import"):
            return partial(compat.load_adapter, new, tmp_path, unfused=unfused)
        return {
            "apply": partial(compat.apply_lora, new, list(ranks), r=ranks),
            "merge": partial(compat.merge_lora, model, reversible=True),
        }.get(call, save)

    assert_linear(prepare, size=10)
