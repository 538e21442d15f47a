"""`low_memory_resume` with torch's optimizers, in one process and on two ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import compat
from compat._cli import main
from compat._selftest.suite import assert_same
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, amsgrad=True),
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "NAdam": torch.optim.NAdam,
    "Adafactor": torch.optim.Adafactor,
}


def start(seed, kind="AdamW", wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(*(nn.Linear(5, 5) for _ in range(6))))
    groups = [
        {"params": [layer.weight for layer in model]},
        {"params": [layer.bias for layer in model]},
    ]
    groups[1]["lr"] = 0.01 * (1 + seed)
    return model, OPTIMIZERS[kind](groups)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        model(torch.ones(2, 5)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {key: value.clone() for key, value in model.state_dict().items()}


def save_file(model, optimizer, path):
    torch.save({"net": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def save_distributed(model, optimizer, path):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)


def save_converted(model, optimizer, path):
    save_file(model, optimizer, raw := path.with_name("raw"))
    assert main(["checkpoint", "convert", str(raw), str(path)]) == 0


@pytest.mark.parametrize("save", [save_file, save_distributed, save_converted])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_continues_bit_for_bit(kind, save, path):
    train(*(saved := start(0, kind)))
    save(*saved, path)
    train(*(resumed := start(1, kind)), steps=1)
    compat.low_memory_resume(*resumed, path)
    assert_same(train(*resumed), train(*saved))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: torch.optim.AdamW(model.parameters()), r"groups of \[6, 6\]"),
        (
            lambda model: torch.optim.SGD(
                [{"params": [m.weight for m in model]}, {"params": [m.bias for m in model]}]
            ),
            "SGD needs",
        ),
        (
            lambda model: torch.optim.AdamW(
                [{"params": [m.bias for m in model]}, {"params": [m.weight for m in model]}]
            ),
            "saved order",
        ),
    ],
    ids=["groups", "class", "order"],
)
def test_another_optimizer_is_refused_before_anything_changes(build, message, path):
    train(*(saved := start(0)))
    save_file(*saved, path)
    model, _ = start(1)
    before = train(model, optimizer := build(model), steps=1)
    count = len(optimizer.state)
    with pytest.raises(ValueError, match=message):
        compat.low_memory_resume(model, optimizer, path)
    assert_same(dict(model.state_dict()), before)
    assert len(optimizer.state) == count


def test_the_optimizer_may_have_a_file_of_its_own(path, tmp_path):
    train(*(saved := start(0)))
    compat.save_checkpoint(saved[0], path)
    torch.save(saved[1].state_dict(), tmp_path / "optimizer.pt")
    compat.low_memory_resume(*(resumed := start(1)), path, optimizer_path=tmp_path / "optimizer.pt")
    assert_same(train(*resumed), train(*saved))


def test_named_groups_in_another_order_and_master_copies_are_refused(path):
    train(*(saved := start(0)))
    save_distributed(*saved, path)
    model, optimizer = start(1)
    optimizer.param_groups.reverse()
    with pytest.raises(ValueError, match="in another group"):
        compat.low_memory_resume(model, optimizer, path)
    with pytest.raises(NotImplementedError, match="master copies"):
        compat.low_memory_resume(model, start(2)[1], path)


def test_a_checkpoint_of_the_model_alone_is_refused(path):
    model, optimizer = start(0)
    compat.save_checkpoint(model, path)
    with pytest.raises(ValueError, match="holds no optimizer"):
        compat.low_memory_resume(model, optimizer, path)


def step(model, optimizer):
    """With made-up gradients, since torch 2.8 sums real ones over gloo, where it should average."""
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 1
    optimizer.step()
    return dict(model.state_dict())


def sharded(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, optimizer = start(1, wrap=partial(fully_shard, mesh=init_device_mesh("cpu", (2,))))
    compat.low_memory_resume(model, optimizer, folder / "one")
    save_distributed(model, optimizer, folder / "two")
    with torch.no_grad():
        model(torch.ones(2, 5))  # which leaves whole copies in the parameters' places
    compat.low_memory_resume(model, optimizer, folder / "two")
    step(model, optimizer)
    compat.save_checkpoint(model, folder / "end")
    assert (folder / "end").exists()  # on every rank, once the call returns
    with pytest.raises(OSError, match="Cannot save"):
        compat.save_checkpoint(model, folder / "end" / "below a file")
    dist.barrier()


@pytest.mark.slow
def test_two_ranks_resume_from_one_and_one_from_two(tmp_path):
    train(*(saved := start(0)))
    save_file(*saved, tmp_path / "one")
    on_two_ranks(sharded, tmp_path)
    compat.low_memory_resume(*(resumed := start(2)), tmp_path / "two")
    assert_same(step(*resumed), expected := step(*saved))
    end = dict(compat.read_checkpoint(tmp_path / "end").tensors)
    torch.testing.assert_close(end, expected, rtol=0, atol=1e-7)
