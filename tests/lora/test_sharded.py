"""LoRA under FSDP2 and DDP on two gloo ranks, beside one process."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import compat
from tests.lora.models import two_blocks
from tests.ranks import on_two_ranks

BATCHES = torch.randn(6, 8, 32, generator=torch.Generator().manual_seed(0))
TENSORS = "adapter_model.safetensors"


def patched(device):
    model = two_blocks().to(device)
    # Rank 1 leaves one process no row of A, and rank 3 shards unevenly.
    compat.apply_lora(model, "all-linear", r={"up": 3, "down": 1})
    return model


def sharded():
    model, mesh = patched("meta"), init_device_mesh("cpu", (2,))
    for unit in (model[0], model):  # the root keeps its parameters whole after a forward pass
        fully_shard(unit, mesh=mesh)
    model.to_empty(device="cpu")
    for name, values in two_blocks().state_dict().items():
        model.get_parameter(name).detach().to_local().copy_(values.chunk(2)[dist.get_rank()])
    return model


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def save_and_resume(folder):
    own, whole = BATCHES.chunk(2, 1)[dist.get_rank()], patched("cpu")
    train(whole, adam(whole), BATCHES)
    compat.save_adapter(whole, folder / str(dist.get_rank()))

    model = sharded()
    train(model, optimizer := adam(model), own[:3])
    with torch.no_grad():
        model(own[0])
    compat.save_adapter(model, folder / "halfway")
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "optimizer")

    optimizer = adam(resumed := sharded())
    with torch.no_grad():
        resumed(own[0])
    compat.load_adapter(resumed, folder / "halfway")
    dcp.load(
        state := get_optimizer_state_dict(resumed, optimizer), checkpoint_id=folder / "optimizer"
    )
    set_optimizer_state_dict(resumed, optimizer, state)
    train(resumed, optimizer, own[3:])
    compat.save_adapter(resumed, folder / "end")

    end, halfway, expected = (
        load_file(folder / name / TENSORS) for name in ("end", "halfway", str(dist.get_rank()))
    )
    assert_close(end, expected, atol=1e-5, rtol=1e-4)
    assert not any(torch.allclose(end[key], halfway[key], atol=1e-3) for key in end)
    with torch.no_grad():
        assert_close(resumed(own[0]), whole(own[0]), atol=1e-4, rtol=1e-4)
        with compat.disable_adapters(resumed):
            assert_close(resumed(own[0]), two_blocks()(own[0]))

    for refused in (compat.merge_lora, lambda m: compat.apply_lora(m, "1.up", name="late")):
        with pytest.raises(NotImplementedError, match="sharded"):
            refused(resumed)
    with pytest.raises(OSError, match="Cannot save"):  # on the rank that does not write, too
        compat.save_adapter(resumed, folder / "end" / TENSORS)


def test_fsdp2_matches_one_process_through_a_save_and_a_resume(tmp_path):
    on_two_ranks(save_and_resume, tmp_path)


def mixed_dtypes():
    model = two_blocks().bfloat16()
    compat.apply_lora(model, "all-linear", dtype=torch.float32)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    model(BATCHES[0].bfloat16()).square().mean().backward()
    grad = model[0].up.lora_B["default"].weight.grad
    assert grad.dtype == torch.float32
    assert grad.full_tensor().any()


def under_ddp():
    model = two_blocks()
    for name in ("first", "second"):
        compat.apply_lora(model, "up", name=name)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    with pytest.warns(UserWarning, match="each rank would train this adapter apart"):
        compat.set_adapter(wrapped, "first")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compat.set_adapter(wrapped, "second")
    wrapped(BATCHES[dist.get_rank()]).square().mean().backward()
    grad = model[0].up.lora_B["second"].weight.grad
    assert_close(
        grad,
        torch.autograd.grad(
            model(BATCHES[:2]).square().mean(), model[0].up.lora_B["second"].weight
        )[0],
    )


@pytest.mark.slow
def test_ddp_averages_the_adapter_that_it_knows_and_warns_of_another():
    on_two_ranks(under_ddp)


@pytest.mark.slow
def test_fp32_adapters_shard_with_a_bf16_base():
    on_two_ranks(mixed_dtypes)


def stage(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    compat.apply_lora(model, "all-linear")
    return model


def save_replicas_and_stages(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compat.save_adapter(stage(0), folder / "replicas")
        assert not caught
        compat.save_adapter(stage(dist.get_rank()), folder / "stages")
    dist.all_gather_object(by_rank := [None, None], [str(found.message) for found in caught])
    (text,) = by_rank[0] + by_rank[1]
    assert "give each stage a directory of its own" in text


@pytest.mark.slow
def test_stages_that_save_to_one_directory_keep_both_adapters(tmp_path):
    on_two_ranks(save_replicas_and_stages, tmp_path)
    assert len(list((tmp_path / "replicas").iterdir())) == 2
    (second,) = (tmp_path / "stages").glob("rank?")
    rank = int(second.name[-1])
    for directory, seed in ((second, rank), (second.parent, 1 - rank)):
        model = stage(2)
        compat.load_adapter(model, directory)
        for name, tensor in stage(seed).state_dict().items():
            assert "lora" not in name or torch.equal(model.state_dict()[name], tensor)
